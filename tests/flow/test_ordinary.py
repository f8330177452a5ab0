"""Ordinary tasks whose worker dies, and those that submit tasks themselves."""

import os
import signal

import pytest
from prefect import flow, task
from prefect.runtime import flow_run

from flows import task_runs
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

pytestmark = pytest.mark.usefixtures("two_cpus")


@pytest.fixture(scope="module")
def two_cpus(api):
    with GPUSafeTaskRunner(init_kwargs={"num_cpus": 2, "num_gpus": 0}):
        yield


@pytest.mark.parametrize(
    ("retries", "runs", "state"), [(0, 1, "CRASHED"), pytest.param(1, 2, "COMPLETED", marks=pytest.mark.long)]
)
def test_a_task_whose_worker_is_killed_runs_again_only_if_it_has_retries(tmp_path, retries, runs, state):
    @task(retries=retries)
    def charge():
        (tmp_path / str(os.getpid())).touch()
        if len(os.listdir(tmp_path)) == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    @flow(task_runner=GPUSafeTaskRunner())
    def billing():
        future = charge.submit()
        future.wait()
        return future.state.type.value, flow_run.id

    seen, run_id = billing()
    assert (len(os.listdir(tmp_path)), seen) == (runs, state)
    assert task_runs(run_id, 1)["charge"]["state_type"] == state


@pytest.mark.timeout(420)
@pytest.mark.long
def test_tasks_that_hold_every_cpu_can_map_and_submit():
    """A task that reserved CPUs of its own would wait for ever for those that its parents hold."""
    scale = gpu_task("jobs:scale", gpus_per_worker=0, preload=[], placement_timeout_seconds=120)
    add_one = task(lambda x: x + 1)

    @task
    def fold(number):
        return add_one.map(scale.map([number, number + 1])).result(), scale.submit(number, factor=2).result()

    @flow(task_runner=GPUSafeTaskRunner())
    def folds():
        return fold.map([1, 3]).result()

    assert folds() == [([11, 21], 2), ([31, 41], 6)]
