"""Retries of every kind resume from a whole checkpoint, and only from the call's own."""

import os
import threading
import time

import pytest
from prefect import flow, task
from prefect.runtime import flow_run
from processes import TARGETS, eventually, python
from tables import rows

from flows import all_free, train
from prefect_gpusafe import GPUSafeTaskRunner, RankError, gpu_task

pytestmark = pytest.mark.usefixtures("cpus")

count_up = gpu_task("jobs:count_up", gpus_per_worker=0)


def test_training_that_is_killed_even_within_saves_ends_with_the_same_weights(tmp_path):
    runner = GPUSafeTaskRunner(storage=tmp_path / "a b [1]")
    calm = train("jobs:learn", 30, workers=2, preload=None).result
    kills = [(3, 0, False), (8, 1, False), (15, 1, True), (20, 0, True), (29, 1, False)]
    ran = train("jobs:learn", kwargs={"steps": 30, "kills": kills}, workers=2, retries=5, runner=runner, preload=None)

    assert ran.result["weights"] == calm["weights"]
    assert ran.result["attempt"] == 6
    assert [error.rank for error in ran.errors] == [rank for _, rank, _ in kills]
    resumed = [row["Resumed from"] for row in rows(ran.artifacts["attempts"])]
    assert resumed == ["-", "-", "step 5", "step 10", "step 15", "step 25"]
    folders = [path for path in ran.result["checkpoint"].path.parent.iterdir() if path.suffix != ".json"]
    assert sorted(int(folder.name[:8]) for folder in folders) == [5, 10, 15, 20, 25, 30]  # nothing torn is left


@pytest.mark.long
def test_a_downstream_task_opens_a_returned_checkpoint():
    @task
    def publish(both):
        return both[1].step, both[1].metrics, (both[1].path / "state").read_text(), os.listdir(both[1].path)

    @flow(task_runner=GPUSafeTaskRunner())
    def pipeline():
        return publish.submit(gpu_task("jobs:save_many", workers=2, gpus_per_worker=0).submit([3, 4])).result()

    assert pipeline() == (2, {"score": 4}, "step 2 of rank 0", ["state"])


def test_the_retry_condition_sees_the_remote_type_and_delays_apply():
    seen = []

    async def only_once(task, task_run, state):
        seen.append((time.monotonic(), task_run.id, state.data))
        return len(seen) < 2

    ran = train("jobs:fail", retries=5, retry_delay_seconds=2, retry_condition_fn=only_once)
    (first, run_id, error), (second, same_id, _) = seen
    assert second - first >= 2
    assert run_id == same_id
    assert isinstance(error, RankError)
    assert (error.rank, error.remote_type) == (0, "KeyError")
    assert 'raise KeyError("on purpose")' in error.remote_traceback
    assert isinstance(ran.error, RankError)
    assert eventually(all_free)


def test_a_long_retry_delay_gives_the_reservation_back_and_can_be_interrupted():
    failed, futures = threading.Event(), []
    waiting = gpu_task(
        "jobs:fail",
        gpus_per_worker=0,
        retries=1,
        retry_delay_seconds=3600,
        retry_condition_fn=lambda *_: not failed.set(),
    )

    @flow(task_runner=GPUSafeTaskRunner())
    def interrupted():
        futures.append(waiting.submit())
        assert failed.wait(120)
        assert eventually(all_free)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert futures[0].state.is_cancelled()


@pytest.mark.long
def test_a_flow_retry_resumes_each_call_in_any_order_and_a_new_run_starts_afresh(tmp_path):
    tries = []

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path), retries=1)
    def twice(names):
        order = names if flow_run.run_count == 1 else names[::-1]
        tries.append(sorted(zip(order, count_up.map(order).result(), strict=True), key=str))
        assert flow_run.run_count > 1 or len(names) == 1

    twice(["a", "a", "b"])
    twice(["a"])
    assert tries == [
        [("a", None), ("a", None), ("b", None)],
        [("a", (1, "a")), ("a", (1, "a")), ("b", (1, "b"))],
        [("a", None)],
    ]
    assert len(list(tmp_path.glob("*/count-up-*"))) == 4


@pytest.mark.long
def test_equal_arguments_name_the_same_folder_in_any_process():
    code = """if True:
        import numpy, torch
        from prefect_gpusafe.flow.identity import digest
        array = numpy.arange(9.0)
        array.flags.writeable = hash("seed") % 2
        loop = [{"a", "b", "c", "d"}, array, torch.arange(4), torch.nn.ReLU()]
        loop.append(loop)
        print(digest(loop), digest(torch.arange(4)), digest(torch.arange(4) + 1))
    """
    [same] = {python("-c", code, cwd=TARGETS, env={"PYTHONHASHSEED": seed}).stdout for seed in "12"}
    assert len(set(same.split())) == 3


def test_a_training_that_keeps_its_best_model_in_variables_ends_the_same():
    calm = train("ordinary:killed_in_each_attempt", "early_stopping", preload=None)
    ran = train("ordinary:killed_in_each_attempt", "early_stopping", retries=9, preload=None, env={"KILLS": 1})
    assert (ran.result, len(ran.errors) >= 3) == (calm.result, True)
