"""A dataset of Ray Data's arrives in each rank as its shard, and each row counts once in each epoch."""

import logging

import pytest
import ray
from prefect import flow
from processes import python
from sim import Machine, needs_sim

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task


class TestOnTwoCpus:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def small_ray(api):
        with GPUSafeTaskRunner(init_kwargs={"num_cpus": 2, "num_gpus": 0}):
            yield

    def test_each_row_of_two_datasets_counts_once_in_each_epoch_through_a_kill(self):
        """The gang asks for all CPUs, and 33 rows do not divide by 2."""
        datasets = [ray.data.range(33), ray.data.from_items([{"id": row} for row in range(33)])]
        ran = train("nightly:counts_rows", datasets, 33, 13, workers=2, cpus_per_worker=1, retries=1)
        assert (ran.result, len(ran.errors)) == (([[2] * 33] * 2, 10), 1)
        assert [log["message"] for log in ran.records if log["level"] > logging.INFO] == []

    @pytest.mark.long
    def test_outside_the_loop_scoring_gets_every_row_and_a_training_equal_shards(self):
        assert train("nightly:rows_outside_the_loop", ray.data.range(33), workers=2).result == ([17, 16], [16, 16])

    @pytest.mark.long
    def test_a_flows_retry_resumes_the_call_with_the_same_dataset(self, tmp_path):
        task, restored = gpu_task("nightly:counts_rows", workers=2, gpus_per_worker=0), []

        @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path), retries=1)
        def night():
            restored.append(task.submit([ray.data.range(16).map(lambda row: row)], 16).result()[1])
            assert restored[1:], "the flow's first try fails"

        night()
        assert restored == [0, 4]

    @pytest.mark.long
    def test_a_rehearsal_finds_no_difference(self):
        task = gpu_task("nightly:learns_from_a_shard", workers=2, gpus_per_worker=0)
        rehearsal = task.rehearse((ray.data.range(640), None, 10), steps=20)
        assert rehearsal.same, rehearsal

    @pytest.mark.long
    def test_another_number_of_ranks_goes_on_with_each_row_once(self, tmp_path):
        options = {"checkpoint_key": "resized", "runner": GPUSafeTaskRunner(storage=tmp_path)}
        assert train("nightly:sums_rows", ray.data.range(48), 8, workers=2, **options).error
        assert train("nightly:sums_rows", ray.data.range(48), workers=3, **options).result == ([2] * 48, 6)


@pytest.mark.long
@needs_sim
def test_a_training_on_gpus_gets_its_batches_there_and_a_resume_raises_no_false_difference(api, tmp_path):
    with Machine(tmp_path, 2).ray(num_cpus=2):
        shuffled = ray.data.range(64).random_shuffle()
        ran = train("nightly:learns_from_a_shard", shuffled, 11, workers=2, gpus_per_worker=1, retries=1)
    assert (ran.result, len(ran.errors)) == ((["cuda:0", "cuda:1"], 24), 1)


IDENTITIES = """
import sys, numpy, ray
from prefect_gpusafe.flow.identity import digest

def scaled(factor):
    return ray.data.range(8).map(lambda row: {"id": row["id"] * factor})

ray.init(sys.argv[1])
made = [scaled(2), scaled(3), scaled(2).random_shuffle(), scaled(2).union(scaled(3)), ray.data.range(9)]
made += [scaled(2).random_shuffle().materialize(), scaled(3).materialize(), ray.data.from_numpy(numpy.eye(2))]
made += [ray.data.from_items(["a"]), ray.data.from_items(["b"]), ray.data.read_parquet(sys.argv[2])]
print(*map(digest, made))
"""


@pytest.mark.long
def test_a_dataset_has_the_same_identity_in_another_process_and_no_other_dataset_has_it(api, project, tmp_path):
    with GPUSafeTaskRunner(init_kwargs={"num_cpus": 2, "num_gpus": 0}):
        ray.data.range(4).write_parquet(table := str(tmp_path / "table"))
        script, address = project("identities.py", IDENTITIES), ray.get_runtime_context().gcs_address
        first, second = (python(script, address, table).stdout.splitlines()[-1].split() for _ in range(2))
    assert (first, len(set(first))) == (second, 11)
