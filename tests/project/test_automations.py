"""The shipped automations, on a real Prefect server that runs them."""

import http.server
import json
import os
import threading
from datetime import UTC, datetime

import psutil
import pytest
import yaml
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from prefect.events.worker import EventsWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.workers.process import ProcessWorker
from processes import BIN, ROOT, background, eventually, python, unused_port

from flows import Server, read, request, train
from prefect_gpusafe import GPUSafeTaskRunner, list_checkpoints
from prefect_gpusafe.flow import reruns


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    EventsWorker.drain_all()  # it keeps to the server that it first talked to
    with pytest.MonkeyPatch.context() as patch:
        for service in ("TRIGGERS", "EVENT_PERSISTER"):
            patch.setenv(f"PREFECT_SERVER_SERVICES_{service}_ENABLED", "true")
        patch.setenv("PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL", "1")
        patch.setenv("PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY", "PT1S")
        with (
            Server(unused_port(), tmp_path_factory.mktemp("server")) as server,
            temporary_settings({PREFECT_API_URL: server.url}),
        ):
            patch.setenv("PREFECT_API_URL", server.url)
            yield server
            EventsWorker.drain_all()


@pytest.fixture
def webhook():
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}/", received
        listener.shutdown()


def test_a_failed_attempt_emits_events_without_secrets_and_notifies_a_webhook(server, webhook, tmp_path):
    url, received = webhook
    block = CustomWebhookNotificationBlock(
        name="hook", url=url, json_data={"subject": "{{subject}}", "text": "{{body}}"}
    )
    block.save("team")
    python(ROOT / "deployments" / "notify.py", "custom-webhook/team")
    # A second call must not make a second automation.
    python(ROOT / "deployments" / "notify.py", "custom-webhook/team")
    assert [automation["name"] for automation in read("automations")].count("gpusafe-notify") == 1

    runner = GPUSafeTaskRunner(init_kwargs={"num_gpus": 0})
    options = {"runner": runner, "retries": 1, "env": {"HF_TOKEN": "hf_do_not_show"}}
    ran = train("paced:says_and_fails", "{{ bad }} batch", tmp_path / "id", **options)
    assert ran.result is None
    [message] = eventually(lambda: received)
    assert "says_and_fails" in message["subject"]
    assert "Rank 0 on node 127.0.0.1 raised ValueError: {{ bad }} batch ***" in message["text"]
    assert str(ran.state.state_details.flow_run_id) in message["text"]

    def emitted():
        found = request("POST", "events/filter", filter={"event": {"prefix": ["prefect-gpusafe."]}})["events"]
        return len(found) == 3 and {event["event"].partition(".")[2]: event for event in found}

    events = eventually(emitted)
    assert {name: event["payload"]["attempt"] for name, event in events.items()} == {
        "attempt.failed": 1,
        "attempt.preempted": 2,
        "usage": 3,
    }
    assert "hf_do_not_show" not in json.dumps(events)
    related = {resource["prefect.resource.id"] for resource in events["usage"]["related"]}
    assert related >= {f"prefect.task-run.{ran.id}", f"prefect.flow-run.{ran.state.state_details.flow_run_id}"}


@pytest.mark.long
def test_an_event_of_a_rank_belongs_to_its_task_run(server):
    ran = train("nightly:emits_an_event", runner=GPUSafeTaskRunner(init_kwargs={"num_gpus": 0}))
    [event] = eventually(lambda: request("POST", "events/filter", filter={"event": {"name": ["trained"]}})["events"])
    assert f"prefect.task-run.{ran.id}" in {related["prefect.resource.id"] for related in event["related"]}


@pytest.mark.long
def test_a_resume_that_differs_and_weights_that_are_not_finite_are_events(server, tmp_path):
    options = {"runner": GPUSafeTaskRunner(init_kwargs={"num_gpus": 0}), "retries": 1, "preload": None}
    options["on_difference"] = "continue"
    train("rehearsed:train", tmp_path, "own generator", kwargs={"kill_at": 5, "nan_at": [11]}, **options)

    def payloads(name):
        found = request("POST", "events/filter", filter={"event": {"name": [f"prefect-gpusafe.{name}"]}})["events"]
        return sorted((event["payload"] for event in found), key=lambda payload: payload["attempt"])

    differs = eventually(lambda: payloads("resume.differs"))[0]
    assert (differs["attempt"], differs["step"], differs["parts"][0]) == (2, 3, "the change of the weights")
    assert eventually(lambda: payloads("weights.not-finite"))[0]["tensor"] == "model.module.0.weight"


@pytest.fixture(scope="module")
def automations(server, tmp_path_factory):
    """The shipped ones, with the least waits that Prefect allows."""
    shipped = yaml.safe_load((ROOT / "deployments" / "automations.yaml").read_text())
    for automation in shipped["automations"]:
        if automation["trigger"]["posture"] == "Proactive":
            automation["trigger"]["within"] = 10
    # A real flow sends a heartbeat only every three minutes.
    silence = shipped["automations"][0]["trigger"]
    silence["match_related"] = [silence["match_related"], {"prefect.resource.id": "prefect.tag.silent"}]
    (file := tmp_path_factory.mktemp("automations") / "automations.yaml").write_text(yaml.safe_dump(shipped))
    python(BIN / "prefect", "automation", "create", "--from-file", file)


KILLED = """
import os
import time
from pathlib import Path

from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, current_rank, gpu_task

@gpu_task(gpus_per_worker=0, preload=[])
def save_and_stay():
    me = current_rank()
    if last := me.latest_checkpoint():
        return (last.path / "work").read_text()
    with me.save_checkpoint(1) as folder:
        (folder / "work").write_text("of the first process")
    time.sleep(600)

@flow(task_runner=GPUSafeTaskRunner(init_kwargs={"num_gpus": 0}))
def killed(folder: str):
    Path(folder, "flow").write_text(str(os.getpid()))
    Path(folder, "resumed").write_text(save_and_stay.submit().result())
"""


@pytest.mark.timeout(480)
@pytest.mark.long
def test_a_flow_process_that_is_killed_under_a_real_worker_is_run_again_and_resumes(automations, project, tmp_path):
    project("mine.py", KILLED)
    template = ProcessWorker.get_default_base_job_template()
    request("POST", "work_pools/", name="gpu", type="process", base_job_template=template)
    place = {"entrypoint": "mine.py:killed", "path": str(tmp_path), "work_pool_name": "gpu"}
    flow_id = request("POST", "flows/", name="killed")["id"]
    deployment = request("POST", "deployments/", name="night", flow_id=flow_id, tags=["gpusafe"], **place)["id"]
    scheduled = {"parameters": {"folder": str(tmp_path)}, "state": {"type": "SCHEDULED"}}
    run = request("POST", f"deployments/{deployment}/create_flow_run", **scheduled)["id"]
    env = os.environ | {
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PREFECT_GPUSAFE_STORAGE": str(tmp_path / "storage"),
    }
    with background(BIN / "prefect", "worker", "start", "--pool", "gpu", log=tmp_path / "log", env=env):
        eventually(lambda: list_checkpoints(tmp_path / "storage"), 200)
        eventually(lambda: read("task_runs", flow_runs={"id": {"any_": [run]}}))
        psutil.Process(int((tmp_path / "flow").read_text())).kill()
        eventually(lambda: request("GET", f"flow_runs/{run}")["state_name"] == "Completed", 200)
    assert (tmp_path / "resumed").read_text() == "of the first process"

    def states():
        return sorted(task_run["state_name"] for task_run in read("task_runs", flow_runs={"id": {"any_": [run]}}))

    assert eventually(lambda: states() == ["Completed", "Crashed"])


@pytest.mark.long
def test_a_run_that_goes_silent_is_crashed_and_then_run_again_at_most_three_times(automations):
    flow_id = request("POST", "flows/", name="night")["id"]
    deployment = request("POST", "deployments/", name="night", flow_id=flow_id, tags=["gpusafe"])["id"]
    run, witness = (request("POST", f"deployments/{deployment}/create_flow_run")["id"] for _ in range(2))

    def enter(run_id, *kinds):
        for kind in kinds:
            assert request("POST", f"flow_runs/{run_id}/set_state", state={"type": kind})["status"] == "ACCEPT"

    def state(run_id):
        return request("GET", f"flow_runs/{run_id}")["state_name"]

    enter(run, "PENDING", "RUNNING")
    tags = [
        {"prefect.resource.id": f"prefect.tag.{tag}", "prefect.resource.role": "tag"} for tag in ("gpusafe", "silent")
    ]
    emit_event("prefect.flow-run.heartbeat", {"prefect.resource.id": f"prefect.flow-run.{run}"}, related=tags)
    for _ in range(3):
        eventually(lambda: state(run) == "AwaitingRetry")
        enter(run, "PENDING", "RUNNING", "CRASHED")
    enter(witness, "PENDING", "RUNNING", "CRASHED")
    eventually(lambda: state(witness) == "AwaitingRetry")  # By then the fourth crash has been seen.
    assert (state(run), request("GET", f"flow_runs/{run}")["run_count"]) == ("Crashed", 4)


def test_each_crash_of_a_running_flow_counts_once_until_its_training_advances():
    kinds = "RUNNING SCHEDULED RUNNING CRASHED CRASHED SCHEDULED PENDING CRASHED RUNNING CRASHED RUNNING"
    moments = [datetime(2030, 1, 1, hour, tzinfo=UTC) for hour in range(11)]
    states = [State(type=kind, timestamp=moment) for kind, moment in zip(kinds.split(), moments, strict=True)]
    assert [reruns.crashes_since(states[::-1], moment) for moment in (None, moments[8], moments[10])] == [2, 1, 0]


@pytest.mark.long
@pytest.mark.timeout(480)
def test_evictions_use_up_no_rerun_and_a_later_checkpoint_starts_the_count_anew(automations, monkeypatch, tmp_path):
    flow_id = request("POST", "flows/", name="evicted")["id"]
    deployment = request("POST", "deployments/", name="evicted", flow_id=flow_id, tags=["gpusafe"])["id"]
    run, witness = (request("POST", f"deployments/{deployment}/create_flow_run")["id"] for _ in range(2))
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", run)

    def enter(run_id, *kinds):
        for kind in kinds:
            request("POST", f"flow_runs/{run_id}/set_state", state={"type": kind}, force=kind == "SCHEDULED")

    def state(run_id):
        return request("GET", f"flow_runs/{run_id}")["state_name"]

    def start_and_crash(work=reruns.allow_rerun_after_few_crashes):
        enter(run, "PENDING", "RUNNING")
        work()
        EventsWorker.drain_all()
        enter(run, "CRASHED")

    def save():
        train("loops:count", tmp_path, 2, runner=GPUSafeTaskRunner(init_kwargs={"num_gpus": 0}))
        eventually(lambda: reruns.ADVANCED_AT in request("GET", f"flow_runs/{run}")["labels"])

    for _ in range(4):
        enter(run, "PENDING", "RUNNING", "SCHEDULED")
    for work in ([], [], [], [save], [], []):
        start_and_crash(*work)
        eventually(lambda: state(run) == "AwaitingRetry")
    start_and_crash()
    enter(witness, "PENDING", "RUNNING", "CRASHED")
    eventually(lambda: state(witness) == "AwaitingRetry")
    assert (state(run), request("GET", f"flow_runs/{run}")["run_count"]) == ("Crashed", 11)
