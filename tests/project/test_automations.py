"""The shipped automations, on a real Prefect server that runs them."""

import http.server
import json
import socket
import threading

import pytest
import yaml
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.events import emit_event
from prefect.events.worker import EventsWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from processes import BIN, ROOT, eventually, python

from flows import Server, read, request, train
from prefect_gpusafe import GPUSafeTaskRunner


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    EventsWorker.drain_all()  # it keeps to the server that it first talked to
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        for service in ("TRIGGERS", "EVENT_PERSISTER"):
            patch.setenv(f"PREFECT_SERVER_SERVICES_{service}_ENABLED", "true")
        patch.setenv("PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL", "1")
        patch.setenv("PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY", "PT1S")
        with (
            Server(port, tmp_path_factory.mktemp("server")) as server,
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
    python(ROOT / "deployments" / "notify.py", "custom-webhook/team")  # which makes no second one
    assert len(read("automations")) == 1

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
    related = {one["prefect.resource.id"] for one in events["usage"]["related"]}
    assert related >= {f"prefect.task-run.{ran.id}", f"prefect.flow-run.{ran.state.state_details.flow_run_id}"}


@pytest.mark.long
def test_a_resume_that_differs_and_weights_that_are_not_finite_are_events(server, tmp_path):
    options = {"runner": GPUSafeTaskRunner(init_kwargs={"num_gpus": 0}), "retries": 1, "preload": None}
    train("rehearsed:train", tmp_path, "own generator", kwargs={"kill_at": 5, "nan_at": [11]}, **options)

    def payloads(name):
        found = request("POST", "events/filter", filter={"event": {"name": [f"prefect-gpusafe.{name}"]}})["events"]
        return sorted((event["payload"] for event in found), key=lambda payload: payload["attempt"])

    differs = eventually(lambda: payloads("resume.differs"))[0]
    assert (differs["attempt"], differs["step"], differs["parts"][0]) == (2, 3, "the change of the weights")
    assert eventually(lambda: payloads("weights.not-finite"))[0]["tensor"] == "model.module.0.weight"


@pytest.mark.long
def test_a_run_that_goes_silent_is_crashed_and_then_run_again_at_most_three_times(server, tmp_path):
    shipped = yaml.safe_load((ROOT / "deployments" / "automations.yaml").read_text())
    shipped["automations"][0]["trigger"]["within"] = 10
    (tmp_path / "automations.yaml").write_text(yaml.safe_dump(shipped))
    python(BIN / "prefect", "automation", "create", "--from-file", tmp_path / "automations.yaml")
    flow_id = request("POST", "flows/", name="night")["id"]
    deployment = request("POST", "deployments/", name="night", flow_id=flow_id, tags=["gpusafe"])["id"]
    run, witness = (request("POST", f"deployments/{deployment}/create_flow_run")["id"] for _ in range(2))

    def enter(run_id, *kinds):
        for kind in kinds:
            assert request("POST", f"flow_runs/{run_id}/set_state", state={"type": kind})["status"] == "ACCEPT"

    def state(run_id):
        return request("GET", f"flow_runs/{run_id}")["state_name"]

    enter(run, "PENDING", "RUNNING")
    tag = {"prefect.resource.id": "prefect.tag.gpusafe", "prefect.resource.role": "tag"}
    emit_event("prefect.flow-run.heartbeat", {"prefect.resource.id": f"prefect.flow-run.{run}"}, related=[tag])
    for _ in range(3):
        eventually(lambda: state(run) == "AwaitingRetry")
        enter(run, "PENDING", "RUNNING", "CRASHED")
    enter(witness, "PENDING", "RUNNING", "CRASHED")
    eventually(lambda: state(witness) == "AwaitingRetry")  # so the fourth crash has been seen
    assert (state(run), request("GET", f"flow_runs/{run}")["run_count"]) == ("Crashed", 4)
