"""The Trainer and Lightning see the samples and reach the weights of an undisturbed fit, or say what has changed."""

import math
import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from framework_cases import SAMPLES
from hypothesis import given
from hypothesis import strategies as st
from local import preempted_and_smaller, train, train_on_gpus, with_room_to_grow
from processes import OUTSIDE, needs_outside
from sim import Machine, needs_sim

from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.controller import events
from prefect_gpusafe.integrations.huggingface_state import Layout
from prefect_gpusafe.protocol import messages

TRAINER = {"integration": "huggingface", "preload": "transformers.trainer"}
LIGHTNING = {"integration": "lightning", "preload": ["lightning.pytorch", "torch._dynamo"]}
FITS = {"trainer": TRAINER, "lightning_fit": LIGHTNING}
DEEPSPEED = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": {"stage": 2}}


def run(function, *args, runner=train, **options):
    """Returns what ran, and how often each sample was trained on."""
    with tempfile.TemporaryDirectory() as folder:
        ran = runner(f"framework_cases:{function}", folder, *args, **{"max_preemptions": 9} | options)
        ran.result  # noqa: B018
        return ran, seen_in(folder)


def seen_in(folder):
    return Counter(map(int, Path(folder, "seen").read_text().split()))


def assert_ends_the_same(function, plan, *args, preemptions=None, **options):
    calm, calm_samples = run(function, [], *args, **options)
    rough, samples = run(function, plan, *args, **options)
    assert len(rough.of_kind(events.Restarting)) == (preemptions or len(plan))
    assert samples == calm_samples
    assert rough.result == calm.result


@needs_sim
@pytest.mark.parametrize(
    "strategy",
    [
        "model_parallel",
        pytest.param("fsdp", marks=pytest.mark.long),
        pytest.param("deepspeed", marks=[pytest.mark.long, needs_outside]),
    ],
)
def test_lightning_keeps_its_place_and_random_state_under_a_sharding_strategy(tmp_path, strategy):
    env = {"PYTHONPATH": str(OUTSIDE)} if strategy == "deepspeed" else {}
    with Machine(tmp_path, 2).environment():
        options = {"runner": train_on_gpus, "workers": 2, "env": env} | LIGHTNING
        assert_ends_the_same("lightning_strategy", [3, 6, 8], strategy, **options)


@needs_sim
@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "strategy",
    [{"fsdp": True}, pytest.param({"deepspeed": DEEPSPEED}, marks=needs_outside)],
    ids=["fsdp", "deepspeed"],
)
def test_the_trainer_keeps_its_place_and_random_state_under_a_sharding_strategy(tmp_path, strategy):
    env = {"PYTHONPATH": str(OUTSIDE)} if "deepspeed" in strategy else {}
    with Machine(tmp_path, 2).environment():
        options = {"runner": train_on_gpus, "workers": 2, "env": env, "kwargs": {"noise": 0.2} | strategy} | TRAINER
        assert_ends_the_same("trainer", [3, 6, 8], **options)


@pytest.mark.long
def test_lightning_keeps_the_place_of_each_ranks_stateful_loader():
    assert_ends_the_same("lightning_loaders", [2, 5, 7], preemptions=9, workers=2, **LIGHTNING)


@pytest.mark.long
def test_lightning_keeps_a_thawed_backbone_and_the_rate_that_a_finder_found():
    assert_ends_the_same("lightning_tuned", [17], preemptions=3, **LIGHTNING)


def test_a_checkpoint_of_the_trainer_has_only_the_metrics_of_its_own_weights(tmp_path):
    options = {"keep_best": ("eval_loss", "min"), **TRAINER}
    ran = train("framework_cases:trainer_with_its_best_at_step_four", tmp_path, "steps", **options)
    assert 5 in [event.marker.part.step for event in ran.of_kind(messages.Saved)]
    assert [(stored.step, stored.metrics["eval_loss"]) for stored in ran.kept] == [(12, 64), (4, 0)]


@pytest.mark.long
def test_a_trainer_that_saves_nothing_itself_ends_with_a_checkpoint_of_its_end(tmp_path):
    ran = train("framework_cases:trainer_with_its_best_at_step_four", tmp_path, "no", **TRAINER)
    assert ran.result.step == 12
    assert [(stored.step, stored.metrics.get("eval_loss")) for stored in ran.kept] == [(12, 64), (5, None)]


@pytest.mark.long
def test_a_checkpoint_of_lightning_has_only_the_metrics_of_its_own_weights(tmp_path):
    ran = train("framework_cases:lightning_validating_now_and_then", tmp_path, **LIGHTNING)
    assert [(stored.step, "val" in stored.metrics) for stored in ran.kept] == [(36, False), (24, True), (12, False)]


def resized(function, before, after, *, at=None, **kwargs):
    """It grows at its second step, or shrinks after the step `at`. Returns the step of the resume too."""
    options = (preempted_and_smaller if at else with_room_to_grow)(before, after) | FITS[function]
    ran, samples = run(function, [at], kwargs={"slow": not at} | kwargs, **options)
    assert [(event.before, event.after) for event in ran.of_kind(events.Resized)] == [(before, after)]
    return ran, samples, ran.resumed[min(ran.resumed)]


EACH_IN_BOTH_EPOCHS = Counter(2 * list(range(SAMPLES)))


@pytest.mark.parametrize(
    ("function", "options"),
    [("trainer", {}), pytest.param("lightning_fit", {"accumulate_grad_batches": 2}, marks=pytest.mark.long)],
)
@pytest.mark.long
def test_a_gang_that_can_keep_its_global_batch_grows_at_once_to_the_same_weights(shorten, function, options):
    shorten(growth_check=0.2)
    ran, samples, step = resized(function, 1, 2, **options)
    calm, _ = run(function, kwargs=options, workers=(1, 2), cluster=LocalCluster(cpus=1), **FITS[function])
    assert step < 6
    assert samples == EACH_IN_BOTH_EPOCHS
    assert ran.result[0][0] == calm.result[0][0]
    torch.testing.assert_close(ran.result[0][1], calm.result[0][1], atol=1e-4, rtol=0)
    assert "global batch" not in ran.logs


@pytest.mark.parametrize(
    ("function", "options", "steps_per_epoch"),
    [
        pytest.param("trainer", {"per_device_train_batch_size": 3}, 16, marks=pytest.mark.long),
        ("lightning_fit", {}, 12),
    ],
)
def test_a_gang_that_cannot_keep_its_global_batch_grows_between_epochs(shorten, function, options, steps_per_epoch):
    shorten(growth_check=0.2)
    ran, samples, step = resized(function, 1, 2, **options)
    assert (step, ran.result[0][0]) == (steps_per_epoch, steps_per_epoch * 3 // 2)
    assert samples == EACH_IN_BOTH_EPOCHS
    assert "global batch" in ran.logs


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "options", "repeated", "said"),
    [
        ("trainer", {"per_device_train_batch_size": 1}, 1, "from 3 samples to 2: .* step 38, .* 1 sample comes twice"),
        ("lightning_fit", {}, 4, r"0.67 times what it was.*The samples of 1 of one rank's batches come twice"),
    ],
)
def test_a_forced_shrink_leaves_out_no_sample_and_says_what_it_changed(function, options, repeated, said):
    ran, samples, _ = resized(function, 3, 2, at=21 if function == "trainer" else 5, **options)
    assert not EACH_IN_BOTH_EPOCHS - samples
    assert (samples - EACH_IN_BOTH_EPOCHS).total() == repeated
    assert re.search(said, ran.logs), ran.logs


SIZES = st.integers(1, 8)


@given(SIZES, SIZES, SIZES, st.integers(1, 200), st.integers(0, 100))
def test_a_layout_goes_on_in_the_same_epoch_and_skips_no_sample(before, after, size, samples, step):
    def layout(ranks):
        return Layout(ranks, (size, 1), (size, 1), size * ranks, -(-samples // (size * ranks)))

    saved = layout(before)
    new, repeated = layout(after).going_on_from(saved, step)
    (epoch, steps), (new_epoch, new_steps) = (
        divmod(step + place.offset, place.steps_per_epoch) for place in (saved, new)
    )
    assert (new_epoch, new_steps * new.global_batch + repeated) == (epoch, steps * saved.global_batch)
    assert 0 <= repeated < new.global_batch
    if kept := saved.keeping_batch(after):
        assert math.prod(kept.used) * after == saved.global_batch
        assert kept.used[0] <= size
    assert bool(kept) == (size * before % after == 0)
