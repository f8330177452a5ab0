"""At night, a resume is compared with the run before it, says what has changed, and never goes on from NaN."""

import contextlib
import math
import re

import pytest
import torch
from in_process import next_attempt
from local import train, train_on_gpus
from sim import Machine, needs_sim

from prefect_gpusafe import RankError, StorageError
from prefect_gpusafe.checkpoints.checkpoint import reference_to
from prefect_gpusafe.controller import events
from prefect_gpusafe.controller.policy import MOST_RECHECKS, NanHistory, judge
from prefect_gpusafe.proofs.digests import digest_of
from prefect_gpusafe.protocol.messages import NotFinite, ResumeDiffers

FORKED = {"preload": None, "retries": 1}


def run(tmp_path, fault=None, *, runner=train, options=None, **kwargs):
    return runner("rehearsed:train", tmp_path, fault, kwargs=kwargs, **FORKED | (options or {}))


@needs_sim
@pytest.mark.slow
def test_on_two_gpus_a_redone_step_is_said_to_agree_in_spite_of_noise(tmp_path):
    with Machine(tmp_path, 2).environment():
        ran = run(tmp_path, runner=train_on_gpus, options={"workers": 2}, kill_at=10, noise=1e-3)
    assert not ran.of_kind(ResumeDiffers)
    assert ran.of_kind(events.ResumeAgrees)
    assert re.search(r"Attempt 2: Step \d+ was done again, and agrees", ran.artifacts["attempts"])


@pytest.mark.parametrize(
    ("fault", "part"),
    [
        ("own generator", "the change of the weights"),
        ("unseeded data", "the batch"),
        ("scheduler", "the learning rate"),
    ],
)
@pytest.mark.long
def test_a_redone_step_that_differs_fails_the_task_with_what_differs(tmp_path, fault, part):
    ran = run(tmp_path, fault, kill_at=5, seeding="unseeded")
    assert isinstance(ran.error, StorageError)
    assert [event.parts for event in ran.of_kind(ResumeDiffers) if event.verdict == "wrong"] == [(part,)]
    assert not ran.of_kind(events.ResumeAgrees)


@pytest.mark.long
@pytest.mark.parametrize(("fault", "noise"), [("first step draws", 0), (None, 0.3), (None, 3)])
def test_other_random_numbers_and_noisy_kernels_do_not_fail_it(tmp_path, fault, noise):
    ran = run(tmp_path, fault, kill_at=5, noise=noise)
    assert (len(ran.errors), ran.failure) == (1, None)
    assert {event.verdict for event in ran.of_kind(ResumeDiffers)} <= {"harmless", "noise"}


def is_finite(stored):
    return all(tensor.isfinite().all() for tensor in reference_to(stored).state_dict("model").values())


@pytest.mark.slow
def test_a_bad_batch_fails_the_task_after_a_recheck_and_leaves_only_finite_checkpoints(tmp_path):
    ran = run(tmp_path, nan_at=[11], options={"keep_checkpoints": 2})
    assert isinstance(ran.error, RankError)
    assert re.match(
        r"Step 11 has made model.module.0.weight NaN.*last good checkpoint is of step 10: /", str(ran.error)
    )
    assert (len(ran.of_kind(events.Launching)), ran.errors) == (2, [])
    assert [(stored.step, is_finite(stored)) for stored in ran.kept] == [(10, True), (6, True)]


@pytest.mark.long
def test_when_nan_is_ignored_the_task_succeeds_with_it_and_a_later_call_goes_back_to_a_finite_checkpoint(tmp_path):
    options = {"folder": tmp_path / "keys" / "nightly"}
    ignoring = run(tmp_path, nan_at=[63], options=options | {"on_nan": "ignore"})
    assert math.isnan(ignoring.result[0][0][0][0])
    assert [is_finite(stored) for stored in ignoring.kept[:2]] == [False, True]
    later = run(tmp_path, options=options)
    assert [event.uri for event in later.of_kind(events.CheckpointPassedOver)] == [ignoring.kept[0].uri]
    assert later.resumed == {1: 64, 2: 62}
    assert math.isfinite(later.result[0][0][0][0])


@pytest.mark.long
def test_a_fault_that_does_not_repeat_costs_a_recheck_and_changes_nothing(tmp_path):
    ran = run(tmp_path, "hardware", nan_at=[11])
    assert ran.result == run(tmp_path).result
    assert [event.weights_are_not_finite for event in ran.of_kind(events.Restarting)] == [True]
    assert not ran.errors


@needs_sim
@pytest.mark.slow
def test_on_two_gpus_skip_passes_over_the_batches_of_the_bad_step_and_says_which(tmp_path):
    with Machine(tmp_path, 2).environment():
        options = {"workers": 2, "on_nan": "skip"}
        ran = run(tmp_path, runner=train_on_gpus, options=options, nan_at=[11, 24], accumulate=2)
    assert ran.bad_steps == [(11, 12), (23, 24)]
    assert [ran.warnings_about(steps) for steps in ("11 to 12", "23 to 24")] == [1, 1]
    assert ran.result[0] == ran.result[1]
    assert all(map(is_finite, ran.kept))
    assert (ran.kept[0].step, ran.errors) == (32, [])


@pytest.mark.long
def test_the_step_is_found_also_where_it_ends_with_a_save_or_is_a_whole_epoch(tmp_path):
    assert str(run(tmp_path, nan_at=[10]).error).startswith("Step 10 has made")
    assert str(train("rehearsed:with_only_epochs", 3, **FORKED).error).startswith("Step 4 has made weights NaN")


@pytest.mark.long
def test_skip_gives_up_after_five_batches(tmp_path):
    ran = run(tmp_path, nan_at=range(3, 60, 2), options={"on_nan": "skip"})
    assert re.match(r"Step 13 has made .* has passed over a batch 5 times, so it gives up", str(ran.error))


def test_rechecks_that_never_show_the_fault_again_have_an_end():
    history, found = NanHistory(), NotFinite(0, fit_id=1, step=9, tensor="w")
    for _ in range(MOST_RECHECKS):
        verdict = judge(found, "fail", history, None)
        history = verdict.history
        assert (verdict.error, history.plan.recheck_until) == (None, (1, 9))
    assert "Check the hardware" in str(judge(found, "fail", history, None).error)


@pytest.mark.parametrize(
    ("change", "fails"),
    [
        (lambda weights, mask: weights.data[1].fill_(math.inf), True),
        (lambda weights, mask: weights.data.fill_(60_000), False),
        (lambda weights, mask: mask.data[1].fill_(math.nan), True),
        (lambda weights, mask: setattr(weights, "grad", torch.full_like(weights, math.inf)), False),
    ],
    ids=["infinite weight", "large float16 weights", "NaN in a mask", "gradients that overflow"],
)
def test_only_the_weights_are_judged_and_one_that_was_built_with_infinities_may_keep_them(tmp_path, change, fails):
    weights, mask = torch.nn.Parameter(torch.ones(4).half()), torch.nn.Parameter(torch.tensor([-math.inf, 0]))
    me = next_attempt(tmp_path)
    outcome = pytest.raises(RankError, match="not finite after step 1") if fails else contextlib.nullcontext()
    with outcome, me.resumable(weights=weights, mask=mask, optimizer=torch.optim.SGD([weights, mask])) as loop:
        for _ in loop.steps(1):
            change(weights, mask)
    assert (me.latest_checkpoint() is None) == fails


def test_another_number_of_ranks_length_batch_size_and_code_are_said_in_one_line(tmp_path, project):
    code = "from rehearsed import at_a_rate\ndef train(*args): return at_a_rate(*args)\n"
    options = {"folder": tmp_path / "keys" / "nightly", "preload": None}
    project("nightly.py", code)
    assert "has changed" not in train("nightly:train", 0.1, 3, 20, 2, **options).logs
    project("nightly.py", f"{code}# edited\n")
    [line] = re.findall("This has changed.*", train("nightly:train", 0.1, 5, 24, 4, workers=2, **options).logs)
    assert re.fullmatch(
        "This has changed since the save at step 3: the batch size was 2 and is 4; the dataset's length was 20 and is "
        r"24; the number of ranks was 1 and is 2; the checksum of the code in nightly.py was '\w+' and is '\w+'.",
        line,
    )


def test_a_batchs_digest_does_not_depend_on_its_layout_and_sees_a_change_in_any_sample():
    images = torch.rand(4, 3, 32, 32)
    assert digest_of(images) == digest_of(images.contiguous(memory_format=torch.channels_last))
    assert all(digest_of(images) != digest_of(images.index_fill(0, torch.tensor(row), 0)) for row in range(4))
