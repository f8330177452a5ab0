"""Flows against a real Prefect server that limits their requests."""

import contextlib
import json
import os
import sys

import httpx
import pytest
from processes import SUPPORT, TARGETS, background, eventually, python, unused_port

from flows import read

SWEEP = """
import sys
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, current_rank, gpu_task

@gpu_task(gpus_per_worker=0, preload=[])
def trial(seconds):
    import time
    for step in range(10 * seconds):
        current_rank().report({"loss": 1 / (step + 1)}, step=step + 1)
        print("step", step) if step % 10 == 0 else time.sleep(0.1)

@flow(task_runner=GPUSafeTaskRunner(init_kwargs={"num_cpus": 8, "num_gpus": 0}))
def sweep(tasks: int, seconds: int):
    trial.map([seconds] * tasks).result()

if __name__ == "__main__":
    sweep(*map(int, sys.argv[1:]))
"""


def sweep(folder, tasks, seconds, *, limit, budget):
    """Returns the requests that the server saw, and the `usage` artifacts that it has in the end."""
    port, journal = unused_port(), folder / "requests"
    env = {"PREFECT_HOME": str(folder), "PREFECT_API_URL": (url := f"http://127.0.0.1:{port}/api")}
    command = sys.executable, SUPPORT / "limited_api.py", port, *limit, journal

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/ready").is_success

    with background(*command, log=folder / "log", env=os.environ | env | {"PREFECT_UI_ENABLED": "false"}):
        eventually(is_up, 120)
        (folder / "sweep.py").write_text(SWEEP)
        env |= {"PREFECT_GPUSAFE_REQUESTS_PER_MINUTE": str(budget), "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "2"}
        python(folder / "sweep.py", tasks, seconds, env=env, cwd=TARGETS, timeout=900)
        finished = read("artifacts", url, artifacts={"key": {"any_": ["trial-usage"]}})
    return [json.loads(line) for line in journal.read_text().splitlines()], finished


def busiest_minute(requests):
    times = [request["time"] for request in requests]
    return max(sum(start <= moment < start + 60 for moment in times) for start in times)


def of_artifacts(requests):
    return [request for request in requests if "/artifacts/" in request["path"]]


@pytest.mark.long
def test_a_flow_that_is_refused_waits_as_long_as_it_is_told_and_loses_no_artifact(tmp_path):
    requests, finished = sweep(tmp_path, 3, 3, limit=(8, 5), budget=1500)
    refusals = [request for request in of_artifacts(requests) if request["retry_after"]]
    too_early = [
        request
        for refusal in refusals
        for request in of_artifacts(requests)
        if refusal["time"] + 1 < request["time"] < refusal["time"] + refusal["retry_after"]  # Some were under way.
    ]
    assert (bool(refusals), too_early, len(finished)) == (True, [], 3)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("tasks", "seconds"), [(1, 130), (64, 4)])
def test_a_gang_and_a_sweep_stay_within_half_of_the_smallest_plan_of_prefect_cloud(tmp_path, tasks, seconds):
    requests, finished = sweep(tmp_path, tasks, seconds, limit=(400, 60), budget=150)
    print(f"{len(requests)} requests, and {busiest_minute(requests)} in the busiest minute")
    assert busiest_minute(of_artifacts(requests)) <= 150
    assert busiest_minute(requests) <= 200
    assert len(finished) == tasks
