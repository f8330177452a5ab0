"""However a run ends, no process and no reservation stays behind, and Prefect's states are true."""

import functools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from prefect import flow
from processes import TARGETS, background, eventually, marked, node_process

from flows import all_free, read, task_runs, train
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

FLOW = """
import os, sys
from prefect import flow, runtime
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

@flow(task_runner=GPUSafeTaskRunner(sys.argv[1]))
def doomed():
    print(runtime.flow_run.id, file=open("run", "w"), flush=True)
    stay = gpu_task("faults:stay", workers=2, gpus_per_worker=0, retries=5, preload=[], env={"MARK": os.getcwd()})
    stay.submit(os.getcwd()).wait()

doomed()
"""

pytestmark = pytest.mark.usefixtures("cpus")


def agents():
    """The oldest comes first, so a gang's own comes before the spare one."""
    below = psutil.Process().children(recursive=True)
    found = [process for process in psutil.process_iter(["name", "status"]) if process in below]
    alive = (process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE)
    return sorted((p for p in alive if p.info["name"].startswith("ray::Agent")), key=psutil.Process.create_time)


def find(mark, part):
    return agents()[0] if part == "agent" else node_process(mark, part)


def test_one_spare_agent_waits_for_the_next_task_which_does_not_depend_on_it():
    def run_a_task():
        ran = train("jobs:scale", 1)
        assert (ran.state.name, ran.errors) == ("Completed", [])

    run_a_task()
    [first] = eventually(lambda: len(found := agents()) == 1 and found)
    run_a_task()
    [second] = eventually(lambda: len(found := agents()) == 1 and found != [first] and found)
    second.kill()
    run_a_task()
    assert eventually(all_free, 10)


@pytest.mark.parametrize(
    ("part", "number"),
    [("agent", signal.SIGTERM), ("agent", signal.SIGKILL)],
)
def test_when_a_process_of_the_node_is_killed_the_ranks_go_and_the_retry_is_placed_again(part, number, tmp_path):
    retries = int(part == "agent" and number == signal.SIGKILL)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, "faults:stay", tmp_path, retries=retries, env={"MARK": tmp_path})
        eventually((tmp_path / "running").exists)
        first = marked(tmp_path)
        assert len(first) == 7  # reaper, launcher, checkpoint service, output keeper, store, rank and its child
        find(tmp_path, part).send_signal(number)
        eventually(lambda: not set(first) & set(marked(tmp_path)), 10)
        ran = running.result()
    [error] = ran.errors or [ran.error]
    assert str(error).startswith("Lost node 127.0.0.1")
    assert error.rank is None
    assert not retries or ran.result == 2
    assert not marked(tmp_path)
    assert eventually(all_free, 10)


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.long), signal.SIGKILL]
)
def test_when_the_flow_process_is_stopped_a_standing_cluster_is_left_clean(number, tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    command = sys.executable, "flow.py", ray.get_runtime_context().gcs_address
    env = os.environ | {"PYTHONPATH": str(TARGETS)}
    for name in ("faults.py", "jobs.py"):
        (tmp_path / name).write_text((TARGETS / name).read_text())
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with background(*command, log=tmp_path / "out", cwd=tmp_path, env=env, preexec_fn=interruptible) as process:
        eventually(lambda: (tmp_path / "running").exists() or process.poll(), 120)
        assert marked(tmp_path), (tmp_path / "out").read_text()
        process.send_signal(number)
        process.wait(30)
        eventually(lambda: not marked(tmp_path) and all_free(), 10)
    if number != signal.SIGKILL:
        run_id = (tmp_path / "run").read_text().strip()
        run = task_runs(run_id, 1)["stay"]
        assert (run["state_type"], run["run_count"]) == ("CANCELLED", 1)
        assert read("flow_runs", flow_runs={"id": {"any_": [run_id]}})[0]["state_type"] == "CRASHED"


@pytest.mark.long
def test_a_tasks_timeout_stops_its_ranks(tmp_path):
    ran = train("faults:stay", tmp_path, timeout_seconds=30, env={"MARK": tmp_path})
    assert (tmp_path / "running").exists()
    assert ran.state.name == "TimedOut"
    assert not marked(tmp_path)
    assert eventually(all_free, 10)
    assert "cannot interrupt" not in ran.logs


def test_a_flows_timeout_stops_its_tasks(tmp_path):
    futures = []

    @flow(task_runner=GPUSafeTaskRunner(), timeout_seconds=8)
    def overdue():
        futures.append(gpu_task("faults:stay", gpus_per_worker=0, env={"MARK": tmp_path}).submit(tmp_path))
        futures[0].wait()

    assert overdue(return_state=True).name == "TimedOut"
    assert futures[0].state.is_cancelled()
    assert not marked(tmp_path)
    assert eventually(all_free, 10)
