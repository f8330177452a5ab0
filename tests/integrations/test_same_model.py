"""However a framework's fits are disturbed, they end as undisturbed ones do. `make chaos` tries every moment."""

import functools
import tempfile
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pytest
from local import train

FRAMEWORKS = {"trainer_fits": "transformers.trainer", "lightning_fits": ["lightning.pytorch", "torch._dynamo"]}
A_FEW = {
    "trainer_fits": [
        (0, "step_end", 5, SIGTERM),
        (0, "step_begin", 7, SIGKILL),
        (0, "export", 0, SIGKILL),
        (1, "epoch_end", 6, SIGKILL),
        (1, "train_end", 0, SIGKILL),
    ],
    "lightning_fits": [
        (0, "train_batch_end", 2, SIGTERM),
        (0, "validation_end", 12, SIGKILL),
        (0, "export", 0, SIGKILL),
        (1, "train_batch_end", 7, SIGTERM),
        (1, "train_end", 0, SIGKILL),
    ],
}
STEP_MOMENTS = {
    "trainer_fits": ["step_begin", "step_end", "prediction_step", "evaluate", "save", "epoch_end"],
    "lightning_fits": [
        "train_batch_start",
        "train_batch_end",
        "validation_batch_end",
        "validation_end",
        "train_epoch_end",
    ],
}


def run(framework, plan, fits, **options):
    """Each rank's results, the moments at which it was struck, and the steps that the lines behind a fit saw."""
    safe = options.pop("safe", True)
    options |= {"workers": 2, "retries": len(plan), "max_preemptions": len(plan), "preload": FRAMEWORKS[framework]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "struck").touch()
        ran = train(f"{framework}:train", folder, plan, fits, safe, keep_checkpoints=1, **options)
        assert all("SIGKILL" in str(error) for error in ran.errors), ran.errors[0]
        struck, exported = (Path(folder, name).read_text().splitlines() for name in ("struck", "exported"))
        return ran.result, struck, set(exported)


undisturbed = functools.cache(lambda framework, fits: run(framework, [], fits))


@pytest.mark.parametrize("framework", ["trainer_fits", pytest.param("lightning_fits", marks=pytest.mark.long)])
def test_fits_that_are_disturbed_at_a_few_moments_end_the_same(framework):
    calm, _, exported = undisturbed(framework, (0, 1))
    (_, stopped_at, *_), (_, second_steps, *_) = calm[0]
    assert 7 < stopped_at < 40, "the first fit stops early"
    assert second_steps >= 9
    plan = A_FEW[framework]
    assert run(framework, plan, (0, 1)) == (calm, [moment for _, moment, _, _ in plan], exported)


@pytest.mark.parametrize("framework", ["trainer_fits", pytest.param("lightning_fits", marks=pytest.mark.long)])
def test_with_the_frameworks_own_checkpoints_alone_a_fit_that_had_stopped_ends_otherwise(framework):
    weights, steps, *_ = undisturbed(framework, (0, 1))[0][0][0]
    other_weights, other_steps, *_ = run(framework, [(0, "export", 0, SIGKILL)], (0,), safe=False)[0][0][0]
    assert other_weights != weights
    assert other_steps > steps


@pytest.mark.chaos
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("signal", [SIGKILL, SIGTERM], ids=lambda signal: signal.name)
@pytest.mark.parametrize("fit", range(4))
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_fit_that_is_disturbed_at_every_moment_ends_the_same(framework, fit, signal):
    calm, _, exported = undisturbed(framework, (fit,))
    steps, moments = calm[0][0][1], STEP_MOMENTS[framework]
    if signal == SIGKILL:
        plan = [(fit, moment, step, signal) for step in range(1, steps, 2) for moment in moments]
    else:
        # Each preemption saves, so a step can be struck only once. That is at its start: at its end, the other rank
        # may have passed the boundary, and the stop would then come a step later.
        plan = [(fit, moments[0], step, signal) for step in range(steps)]
    plan += [(fit, "train_end", 0, signal), (fit, "export", 0, signal)]
    results, struck, seen = run(framework, plan, (fit,))
    assert (results, seen) == (calm, exported)
    if signal == SIGKILL:
        assert len(struck) > len(plan) / 2
    else:
        assert struck == [moment for _, moment, _, _ in plan]
