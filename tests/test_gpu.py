"""Real NVIDIA GPUs, NCCL and tensors: `make test-gpu`. The tests use as many GPUs as there are, up to two."""

import pytest
import ray
from rig import train

from prefect_gpusafe import GPUSafeTaskRunner, PayloadError

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus(api):
    with GPUSafeTaskRunner():
        count = int(ray.cluster_resources().get("GPU", 0))
        assert count, "Ray finds no GPU on this machine"
        yield min(count, 2)


def test_ranks_reduce_real_tensors_over_nccl_on_gpus_of_their_own_and_resume(gpus):
    ran = train("on_gpu:reduce_and_resume", workers=gpus, gpus_per_worker=1, retries=1)
    assert [error.rank for error in ran.errors] == [gpus - 1]
    assert ran.result["backend"] == "nccl"
    assert ran.result["sum"] == sum(range(1, gpus + 1))
    assert len(set(ran.result["uuids"])) == gpus


def test_a_fraction_caps_memory(gpus):
    error = train("on_gpu:allocate_half", gpus_per_worker=0.25).error
    assert error.remote_type == "OutOfMemoryError"
    assert "Lower the batch size" in str(error)


def test_a_cuda_tensor_is_refused_as_a_result(gpus):
    assert isinstance(train("on_gpu:return_tensor", gpus_per_worker=1).error, PayloadError)
