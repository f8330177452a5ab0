"""A resume that trains something else is found and said, before the night and during it, and NaN is never kept."""

import os

import pytest
from prefect import flow
from prefect.settings import PREFECT_API_URL, temporary_settings

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner, RankError, Rehearsal, gpu_task


def test_a_rehearsal_in_a_flow_finds_a_fault_and_touches_no_key(cpus, tmp_path):
    task = gpu_task("rehearsed:train", gpus_per_worker=0, checkpoint_key="nightly")

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"))
    def evening():
        return task.rehearse((tmp_path, "scheduler"), steps=8)

    rehearsal = evening()
    assert isinstance(rehearsal, Rehearsal)
    assert not rehearsal.same
    assert "Likely cause: another learning rate" in str(rehearsal)
    assert os.listdir(tmp_path / "storage") == []
    assert not (tmp_path / "after the loop").exists()
    with pytest.raises(TypeError, match=r"Write rehearse\(\(0.1,\)\)"):
        task.rehearse(0.1)


@pytest.mark.long
def test_a_rehearsal_needs_neither_a_flow_nor_a_server_and_warns_of_its_doubts(cpus, tmp_path):
    task = gpu_task("rehearsed:train", gpus_per_worker=0)
    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:9/api"}), pytest.warns(match="too large to judge"):
        assert task.rehearse([tmp_path], {"noise": 3}).same


def test_a_retry_that_trains_something_else_says_so_and_nan_fails_the_task(cpus, tmp_path):
    kwargs = {"kill_at": 5, "nan_at": [11]}
    ran = train("rehearsed:train", tmp_path, "own generator", kwargs=kwargs, retries=3, preload=None)
    assert "step 3 differs from its first run in the change of the weights" in ran.logs
    assert "Attempt 2: The resumed run differs" in ran.artifacts["attempts"]
    assert isinstance(ran.error, RankError)
    assert str(ran.error).startswith("Step 11 has made")


def test_a_rate_that_the_restore_overrides_is_said_and_not_recorded(cpus, tmp_path):
    options = {"checkpoint_key": "nightly", "runner": GPUSafeTaskRunner(storage=tmp_path)}
    train("rehearsed:at_a_rate", kwargs={"lr": 0.1, "steps": 3}, **options)
    ran = train("rehearsed:at_a_rate", kwargs={"lr": 0.001, "steps": 6}, **options)
    assert (
        "This has changed since the save at step 3: the argument lr was 0.1 and is 0.001; the argument steps was 3 and "
        "is 6; the lr of optimizer was 0.1 and is 0.001 in the code, but the restore overrides that."
    ) in ran.logs
    rate, checkpoint = ran.result
    assert (rate, checkpoint.parameters) == (0.1, {"lr": 0.1, "steps": 6})
