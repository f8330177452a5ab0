"""A loop's work outlasts a kill, a timeout, a signal to the flow and `stop()`."""

import os
import signal
import sys
import time

import pytest
import ray
from prefect import flow
from prefect.cache_policies import INPUTS
from processes import TARGETS, background, eventually, marked

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task, list_checkpoints

pytestmark = pytest.mark.usefixtures("cpus")

ON_CPU = {"gpus_per_worker": 0, "preload": []}
FLOW = """
import signal, sys
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
target, folder, how = sys.argv[1:]
task = gpu_task(target, gpus_per_worker=0, preload=[], grace_seconds=600, env={"MARK": folder})

@flow(task_runner=GPUSafeTaskRunner(storage=folder + "/storage"))
def night():
    task.submit(folder).result() if how == "submit" else task(folder)

night()
"""


def saved_steps(folder):
    return [saved.step for saved in list_checkpoints(folder / "storage")]


def last_step(folder):
    return int((folder / "step").read_text())


@pytest.fixture
def night(project, tmp_path):
    env = os.environ | {"PREFECT_GPUSAFE_ADDRESS": ray.get_runtime_context().gcs_address, "PYTHONPATH": str(TARGETS)}
    script = project("night.py", FLOW)
    return lambda target, how: background(sys.executable, script, target, tmp_path, how, log=tmp_path / "log", env=env)


def test_a_killed_loop_goes_on_from_memory_and_stop_ends_it_in_success(tmp_path):
    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"))
    def stopped():
        options = {"workers": 2, "retries": 1, "env": {"MARK": tmp_path}}
        future = gpu_task("loops:count", **options, **ON_CPU).submit(tmp_path)
        eventually(lambda: (tmp_path / "step").exists() and last_step(tmp_path) > 100, 120)
        assert saved_steps(tmp_path) == []
        (tmp_path / "die").touch()
        [kept] = eventually(lambda: saved_steps(tmp_path))
        reached = max(kept, last_step(tmp_path))  # the file may still be the first attempt's
        eventually(lambda: last_step(tmp_path) > reached + 100)
        future.stop()
        return kept, future.result()

    kept, result = stopped()
    assert result["restored"] == kept > 0
    assert result["counted"] == result["last"].step == last_step(tmp_path)
    assert eventually(lambda: not marked(tmp_path), 10), "and with them goes the snapshots' memory"


def test_a_timeout_saves_the_last_step_and_stays_a_timeout(tmp_path):
    began = time.monotonic()
    train("jobs:scale", 1)
    seconds = 2 * (time.monotonic() - began) + 3  # enough to start, on a machine of any speed
    runner = GPUSafeTaskRunner(storage=tmp_path / "storage")
    assert train("loops:until_stopped", tmp_path, timeout_seconds=seconds, runner=runner).state.name == "TimedOut"
    assert saved_steps(tmp_path) == [last_step(tmp_path)]


def test_sigusr1_saves_and_sigterm_saves_the_last_step_and_runs_nothing_behind_the_loop(night, tmp_path):
    with night("loops:count", "submit") as process:
        eventually((tmp_path / "step").exists, 180)
        process.send_signal(signal.SIGUSR1)
        [first] = eventually(lambda: saved_steps(tmp_path))
        eventually(lambda: last_step(tmp_path) > first)
        process.terminate()
        process.wait(60)
    assert saved_steps(tmp_path) == [last_step(tmp_path), first]
    assert not (tmp_path / "behind").exists()
    assert process.returncode


@pytest.mark.parametrize("how", ["submit", "call"])
@pytest.mark.long
def test_a_second_ctrl_c_ends_all_at_once(night, tmp_path, how):
    with night("loops:slow_to_stop", how) as process:
        eventually((tmp_path / "step").exists, 180)
        process.send_signal(signal.SIGINT)
        eventually((tmp_path / "stopping").exists)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(60)
        assert eventually(lambda: not marked(tmp_path), 10)


def test_a_result_that_a_stop_cut_short_is_not_cached_so_the_next_night_goes_on(tmp_path):
    options = {"checkpoint_key": "nightly", "persist_result": True, "cache_policy": INPUTS}
    nightly = gpu_task("stops:until_stopped_or", **options, **ON_CPU)

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"))
    def night():
        future = nightly.submit(10, str(tmp_path))
        if (tmp_path / "slow").exists():
            eventually((tmp_path / "waiting").exists, 120)
            future.stop()
        return future.result(), future.state.name

    (tmp_path / "slow").touch()
    assert night() == ((3, True), "Completed")
    (tmp_path / "slow").unlink()
    assert [night(), night()] == [((10, False), "Completed"), ((10, False), "Cached")]


def test_stop_ends_a_retry_delay_and_a_task_whose_training_raised_stays_failed():
    failures = []

    def note(task, run, state):
        return not failures.append(state.data)

    @flow(task_runner=GPUSafeTaskRunner())
    def night():
        options = {"retries": 3, "retry_delay_seconds": 3600, "retry_condition_fn": note}
        future = gpu_task("stops:always_raises", **options, **ON_CPU).submit()
        eventually(lambda: failures, 120)
        future.stop()
        error = future.result(raise_on_failure=False)
        return future.state.name, error.remote_type

    assert night() == ("Failed", "ValueError")
