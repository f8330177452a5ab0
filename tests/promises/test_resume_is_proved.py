"""A resume that trains something else is found, before the night and during it, and NaN is never kept."""

import os

import pytest
from prefect import flow
from prefect.settings import PREFECT_API_URL, temporary_settings
from tables import rows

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
        rehearsal = task.rehearse([tmp_path], {"noise": 3})
    assert (rehearsal.same, rehearsal.differences) == (False, [])


def test_a_retry_that_trains_something_else_fails_once_the_noise_is_measured(cpus, tmp_path):
    ran = train("rehearsed:train", tmp_path, "own generator", kwargs={"kill_at": 5}, retries=3, preload=None)
    assert "step 3 of rank 0 differs from its first run in the change of the weights" in str(ran.error)
    assert "Attempt 3: After the resume" in ran.artifacts["attempts"]
    assert len(rows(ran.artifacts["attempts"])) == 3


def test_told_to_continue_it_goes_on_and_nan_fails_the_task(cpus, tmp_path):
    options = {"kwargs": {"kill_at": 5, "nan_at": [11]}, "on_difference": "continue", "retries": 3, "preload": None}
    ran = train("rehearsed:train", tmp_path, "own generator", **options)
    assert "differs from its first run in the change of the weights" in ran.artifacts["attempts"]
    assert isinstance(ran.error, RankError)
    assert str(ran.error).startswith("Step 11 has made")
