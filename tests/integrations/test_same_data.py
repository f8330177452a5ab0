"""Under a framework, a resume has the same batches, random numbers and metrics, or fails."""

import pytest
from local import train

from prefect_gpusafe.controller.events import Launching

FITS = {
    "trainer": {"integration": "huggingface", "preload": "transformers.trainer"},
    "lightning_fit": {"integration": "lightning", "preload": ["lightning.pytorch", "torch._dynamo"]},
}
KINDS = ["plain", "own generators", "persistent"]
each_framework = pytest.mark.parametrize("fit", FITS)


@pytest.mark.timeout(600)
@each_framework
@pytest.mark.parametrize(
    ("workers", "steps"),
    [
        (1, [29]),
        pytest.param(1, [3, 12, 17, 24], marks=pytest.mark.long),
        pytest.param(2, [2, 6, 15], marks=pytest.mark.long),
    ],
)
def test_random_data_persistent_workers_samplers_and_metrics_resume_exactly(tmp_path, fit, workers, steps):
    options = {"workers": workers, "max_preemptions": 20, **FITS[fit]}
    calm = train(f"framework_data:{fit}", tmp_path, KINDS, **options).result
    disturbed = train(f"framework_data:{fit}", tmp_path, KINDS, steps, **options)
    assert dict(zip(KINDS, disturbed.result, strict=True)) == dict(zip(KINDS, calm, strict=True))
    assert len(disturbed.of_kind(Launching)) == 1 + len(KINDS) * len(steps)


@pytest.mark.long
@each_framework
def test_data_in_another_order_fails_and_would_otherwise_give_another_model(tmp_path, fit):
    arguments = f"framework_data:{fit}", tmp_path, ["listed"]
    assert "other samples than before the restart" in str(train(*arguments, [5], **FITS[fit]).error)
    assert train(*arguments, [5], on_difference="continue", **FITS[fit]).result != train(*arguments, **FITS[fit]).result


@pytest.mark.long
@each_framework
def test_a_fit_without_a_batch_fails(tmp_path, fit):
    assert "has made no step" in str(train(f"framework_data:{fit}", tmp_path, ["empty stream"], **FITS[fit]).error)


@pytest.mark.long
def test_a_resume_from_the_trainers_own_checkpoint_finds_its_best_model_or_fails(tmp_path):
    target = "framework_cases:trainer_from_its_own_checkpoint"
    assert train(target, tmp_path / "kept", True).result == 4
    assert "The best model so far, checkpoint-4, is gone" in str(train(target, tmp_path / "lost", False).error)
