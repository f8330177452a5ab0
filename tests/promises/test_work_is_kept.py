"""Saved work is not given up silently, and no other call's work is taken for this one's."""

import numpy as np
import pytest
from prefect import flow, task
from prefect.cache_policies import INPUTS, TASK_SOURCE
from prefect.runtime import flow_run

from flows import Ran, train
from prefect_gpusafe import GPUSafeTaskRunner, StorageError, gpu_task, list_checkpoints

pytestmark = pytest.mark.usefixtures("cpus")

ON_CPU = {"gpus_per_worker": 0, "preload": []}


def test_a_save_of_nothing_does_not_push_out_the_last_good_checkpoint(tmp_path):
    ran = train("saves:save_nothing", False, keep_checkpoints=1, runner=GPUSafeTaskRunner(storage=tmp_path))
    assert isinstance(ran.error, StorageError)
    assert [(saved.path / "state").read_text() for saved in list_checkpoints(tmp_path)] == ["weights"]


def test_neither_a_task_retry_nor_a_flow_retry_starts_again_when_the_storage_has_gone(tmp_path):
    errors, storage = [], tmp_path / "storage"

    @flow(task_runner=GPUSafeTaskRunner(storage=storage), retries=1)
    def night():
        state = gpu_task("saves:lose_the_storage", retries=1, **ON_CPU)(storage, return_state=True)
        errors.append(state.result(raise_on_failure=False))
        assert flow_run.run_count > 1

    night()
    assert [(type(error), "none is there now" in str(error)) for error in errors] == [(StorageError, True)] * 2


@pytest.mark.long
def test_a_variable_that_is_named_like_a_secret_still_tells_two_trainings_apart():
    options = ON_CPU | {"persist_result": True, "cache_policy": INPUTS + TASK_SOURCE}

    @flow(task_runner=GPUSafeTaskRunner())
    def nights():
        states = [
            gpu_task("saves:variable", env={"DATA_KEY": data, "HF_TOKEN": token}, **options)(
                "DATA_KEY", return_state=True
            )
            for data, token in (
                ("datasets/cats", "hf_first_one"),
                ("datasets/dogs", "hf_first_one"),
                ("datasets/dogs", "hf_the_next"),
            )
        ]
        return [(state.name, state.result()) for state in states]

    assert nights() == [("Completed", "datasets/cats"), ("Completed", "datasets/dogs"), ("Cached", "datasets/dogs")]


def test_a_flow_retry_resumes_with_equal_arguments_and_names_the_one_that_differs(tmp_path):
    array, tries = task(lambda size: np.arange(size), name="array", persist_result=True), []
    count = gpu_task("jobs:count_calls", **ON_CPU)

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path), retries=1)
    def night():
        same = count(array(2), array(3))
        other = count(array(2), lr=0.1, seed=flow_run.run_count, return_state=True)
        tries.append((same, other.result(), Ran(other, [])))
        assert flow_run.run_count > 1

    night()
    assert [found[:2] for found in tries] == [(None, None), (1, None)]
    assert ["argument seed" in ran.logs for *_, ran in tries] == [False, True]
