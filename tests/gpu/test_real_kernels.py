"""The loop on kernels that the simulated driver lacks. `tests/gpu/run` runs these tests."""

import local
import pytest
from real_kernels import MODELS, PLAN

from prefect_gpusafe.protocol.messages import ResumeDiffers

pytestmark = pytest.mark.gpu


def train(name, plan=(), **kwargs):
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    return local.train_on_gpus("real_kernels:learn", name, plan, kwargs=kwargs, retries=2, env=env)


@pytest.mark.parametrize("name", MODELS)
def test_deterministic_kernels_end_with_the_same_weights_after_kills_and_a_preemption(name):
    calm, rough = train(name), train(name, PLAN)
    assert (rough.result, len(rough.errors)) == (calm.result, 2)


@pytest.mark.parametrize("name", ["attention", "convolutions"])
def test_the_noise_of_real_kernels_is_not_taken_for_a_wrong_resume(name):
    calm, rough = train(name, deterministic=False), train(name, PLAN, deterministic=False)
    print(name, calm.result, rough.result, rough.of_kind(ResumeDiffers))
    assert rough.result[0] == pytest.approx(calm.result[0], rel=0.01)


def test_a_wrong_resume_is_found_in_spite_of_that_noise():
    assert "differs from its first run" in str(train("attention", PLAN, deterministic=False, forget=True).error)
