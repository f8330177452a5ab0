"""A rehearsal finds each planted fault, and calls no correct code wrong, however noisy that is."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from local import rehearse
from sim import Machine, needs_sim

from prefect_gpusafe import PayloadError
from prefect_gpusafe.controller import events
from prefect_gpusafe.controller.comparing import compare
from prefect_gpusafe.protocol.messages import Resumed
from prefect_gpusafe.protocol.step_digests import RandomDigests, StepDigest

FIRST = "Step 4, the first after the restart from a preemption: "


def of(tmp_path, fault=None, *, options=None, **kwargs):
    return rehearse("rehearsed:train", tmp_path, fault, kwargs=kwargs, **options or {})


@needs_sim
@pytest.mark.slow
def test_correct_code_on_two_gpus_is_restarted_in_each_way_and_found_the_same(tmp_path):
    with Machine(tmp_path, 2).environment():
        rehearsal, seen = of(tmp_path, seeding="unseeded", options={"workers": 2, "gpus_per_worker": 1})
    assert (rehearsal.same, rehearsal.doubts, rehearsal.steps, rehearsal.restarts) == (True, [], 20, 3), rehearsal
    ended = [event.result for event in seen if isinstance(event, events.AttemptEnded)]
    assert ended == ["succeeded", "succeeded", "preempted", "failed", "failed", "succeeded"]
    assert [event.step for event in seen if isinstance(event, Resumed) and event.rank == 0] == [3, 7, 13]
    assert sum(isinstance(event, events.Placed) for event in seen) == 4, "only the last restart has new nodes"
    assert not (tmp_path / "after the loop").exists()


@pytest.mark.parametrize(
    ("fault", "part", "cause"),
    [
        ("unseeded data", "the batch", "another batch"),
        ("scheduler", "the learning rate", "another learning rate"),
        ("first step draws", "the random state", "other random numbers"),
        ("own generator", "the state of model", "state that the loop does not keep"),
        ("running total", "the metric 'total'", "state that the loop does not keep"),
    ],
)
@pytest.mark.long
def test_a_planted_fault_is_named_with_its_step_rank_part_and_cause(tmp_path, fault, part, cause):
    rehearsal, _ = of(tmp_path, fault)
    assert not rehearsal.same
    assert any(
        difference.startswith(f"{FIRST}{part} differs on rank 0. Likely cause: {cause}")
        for difference in rehearsal.differences
    )
    assert not any("seconds" in difference for difference in rehearsal.differences)


@pytest.mark.long
def test_with_a_noisy_kernel_correct_code_is_the_same_and_a_fault_is_still_found(tmp_path):
    correct, _ = of(tmp_path, noise=1e-4)
    assert (correct.same, correct.doubts) == (True, []), correct
    faulty, _ = of(tmp_path, "counter", noise=1e-4)
    assert any(difference.startswith(f"{FIRST}the state of model differs") for difference in faulty.differences), faulty


@pytest.mark.long
def test_noise_that_is_too_large_is_said_and_is_no_difference(tmp_path):
    with_noise, _ = of(tmp_path, noise=3)
    assert (with_noise.same, with_noise.differences) == (False, [])
    assert "the noise is too large to judge" in with_noise.doubts[0]


@pytest.mark.long
def test_code_that_seeds_from_the_system_begins_all_runs_from_one_state(tmp_path):
    rehearsal, _ = of(tmp_path, seeding="from the system", accumulate=2)
    assert (rehearsal.same, rehearsal.doubts) == (True, []), rehearsal


@pytest.mark.long
def test_an_error_that_only_a_restart_brings_is_a_difference():
    [difference] = rehearse("rehearsed:needs_its_first_epoch")[0].differences
    assert "after the restart from a preemption, the run failed" in difference
    assert "UnboundLocalError" in difference


def test_a_task_without_a_loop_cannot_be_rehearsed(shorten):
    with pytest.raises(PayloadError, match=r"saw no step. It needs the loop of me.resumable\(\)"):
        rehearse("rehearsed:without_a_loop", preload=[])
    shorten(first_rehearsed_step=1)
    with pytest.raises(PayloadError, match="saw no step within 1 s"):
        rehearse("rehearsed:without_a_loop", 600, preload=[])
    with pytest.raises(ValueError, match="give steps=4 or more"):
        rehearse("rehearsed:without_a_loop", steps=1)


def simulated(seed, noise, growth, *, fault_at=None, size=8):
    """Weights that make the same steps in each run. Their errors grow, and each step adds to them."""
    path, draw, weights, error, run = random.Random(0), random.Random(seed), [0.0] * size, [0.0] * size, {}
    for step in range(21):
        weights = [weight + path.gauss() for weight in weights]
        error = [growth * offset + draw.gauss(0, noise) + (step == fault_at) * 0.5 for offset in error]
        sketch = tuple(map(sum, zip(weights, error, strict=True)))
        metrics = {"loss": sketch[0], "seconds": draw.expovariate(1) * (100 if step == 4 and seed < 0 else 1)}
        run[1, step] = {0: StepDigest(1, step, (), RandomDigests(0, 0, 0), metrics=metrics, state={"": sketch})}
    return run


def verdict(seed, noise, growth, **fault):
    """As a rehearsal does, it adds undisturbed runs for as long as those could explain a difference."""
    disturbed = simulated(-seed - 1, noise, growth, **fault)
    for count in (2, 3, 4):
        found = compare([simulated(4 * seed + n, noise, growth) for n in range(count)], disturbed, {(1, 4): "a kill"})
        if not found.could_be_noise:
            break
    return found


SEEDS, GROWTH = st.integers(0, 10**6), st.floats(1, 3)


@given(SEEDS, st.sampled_from([0, 1e-9, 1e-6, 1e-3, 0.1, 1]), GROWTH)
def test_noise_of_any_size_and_growth_is_never_a_difference(seed, noise, growth):
    assert verdict(seed, noise, growth).differences == []


@given(SEEDS, st.sampled_from([0, 1e-9, 1e-6]), GROWTH)
def test_a_fault_stands_out_from_small_noise_at_its_first_step(seed, noise, growth):
    assert verdict(seed, noise, growth, fault_at=4).differences[0].startswith("Step 4, the first after")


def test_rounding_that_only_the_restarted_run_shows_is_a_doubt():
    calm = [simulated(seed, 0, 1) for seed in range(2)]
    found = compare(calm, simulated(2, 1e-7, 3), {})
    assert (found.differences, len(found.doubts)) == ([], 1)
    assert "That may be rounding" in found.doubts[0]


def test_pythons_random_state_alone_is_a_doubt_and_with_other_weights_the_cause():
    def shifted(run):
        return {key: {0: by_rank[0]._replace(random=RandomDigests(0, key[1] >= 4, 0))} for key, by_rank in run.items()}

    calm = [simulated(seed, 0, 1) for seed in range(2)]
    harmless, harmful = (compare(calm, shifted(simulated(2, 0, 1, fault_at=step)), {}) for step in (None, 6))
    assert (harmless.differences, "nothing has followed" in harmless.doubts[0]) == ([], True)
    assert "the trained weights differ on rank 0. Likely cause: other random numbers" in " ".join(harmful.differences)
