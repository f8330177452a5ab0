"""On real ranks, each refusal stands beside the nearest program that must succeed."""

import math
import signal

import pytest
from local import preempted_and_smaller, rehearse, train
from sim import Machine, needs_sim

from prefect_gpusafe import DeviceError, RankError, StorageError
from prefect_gpusafe.controller import events
from prefect_gpusafe.controller.requests import Requests
from prefect_gpusafe.protocol.messages import Reports, Saved

long = pytest.mark.long
FORKED = {"preload": None, "retries": 1}


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=long)])
def test_files_in_another_order_fail_without_a_retry(how):
    ran = train("wrong:counts_samples", "listed", how, retries=3)
    assert isinstance(ran.error, StorageError)
    assert "other samples" in str(ran.error)
    assert len(ran.of_kind(events.Launching)) == 2


@long
def test_told_to_continue_they_see_some_samples_twice():
    assert train("wrong:counts_samples", "listed", on_difference="continue", retries=1).result != [1] * 8


@pytest.mark.parametrize("kind", ["augmented", pytest.param("sorted", marks=long)])
def test_the_same_samples_go_on_whatever_their_augmentation(kind):
    assert train("wrong:counts_samples", kind, retries=1).result == [1] * 8


@pytest.mark.parametrize(
    ("rows", "is_stream", "cause"),
    [
        ((90, 10), False, "at least 40 of the others' would be left out"),
        pytest.param((90, 10), True, "would be left out", marks=long),
        pytest.param((40, 0), False, "would be left out", marks=long),
        pytest.param((2, 0), False, "has made no step", marks=long),
        pytest.param((0, 0), True, "has made no step", marks=long),
    ],
)
def test_a_training_on_unequal_or_empty_data_fails(rows, is_stream, cause):
    ran = train("wrong:trains_on", rows, is_stream, workers=2, **FORKED)
    assert cause in str(ran.error)
    assert not ran.errors


@pytest.mark.parametrize(
    ("rows", "options", "steps"),
    [((41, 40), {}, 20), pytest.param((90, 10), {"uneven": "drop"}, 5, marks=long)],
)
def test_one_batch_more_or_a_surplus_that_the_code_gives_up_is_no_fault(rows, options, steps):
    assert train("wrong:trains_on", rows, kwargs=options, workers=2, **FORKED).result == steps


def test_scoring_keeps_every_row_of_unequal_shards_through_a_kill():
    ran = train("wrong:scores", (21, 4), kwargs={"kill_at": 7}, workers=2, **FORKED)
    assert (ran.result, len(ran.errors)) == ([list(range(21)), list(range(4))], 1)


@long
def test_scoring_unequal_shards_with_collectives_fails_and_does_not_hang():
    assert "the steps use collectives" in str(train("wrong:scores", (21, 8), True, workers=2).error)
    assert train("wrong:scores", (8, 8), True, workers=2).result == [list(range(8))] * 2


def test_a_mistyped_metric_deletes_nothing_and_fails():
    ran = train("wrong:best_at_step_two", keep_best=("val/loss", "min"))
    assert "'val/loss'" in str(ran.error)
    assert "val_loss" in str(ran.error)
    assert [stored.step for stored in ran.kept] == [5, 4, 3, 2, 1]
    assert [stored.step for stored in train("wrong:best_at_step_two", keep_best=("val_loss", "min")).kept] == [5, 2]


def test_a_file_that_only_another_rank_wrote_is_kept_or_fails_the_save():
    assert "Rank 1 wrote 'optimizer-1'" in str(train("wrong:each_rank_writes", "optimizer-{rank}", workers=2).error)


@long
@pytest.mark.parametrize(("name", "sharded", "files"), [("model", False, 1), ("optimizer-{rank}", True, 2)])
def test_ranks_may_write_the_same_name_or_save_in_shards(name, sharded, files):
    ran = train("wrong:each_rank_writes", name, sharded, workers=2)
    assert (ran.result, len(ran.kept[0].files())) == (None, files)


def test_a_hand_made_loop_fails_if_its_loss_has_ended_as_nan_and_not_if_it_has_recovered():
    error = train("wrong:reports_losses", 1.0, math.nan).error
    assert isinstance(error, RankError)
    assert "train/loss=nan" in str(error)
    assert train("wrong:reports_losses", math.nan, 1.0).result is None


@long
def test_skip_does_not_jump_over_the_step_that_leaves_the_loop():
    assert train("wrong:nan_at_step", 4, 4, on_nan="skip", **FORKED).result == (4, -3)
    assert train("wrong:nan_at_step", 3, 4, on_nan="skip", **FORKED).result == (4, -3)


@long
def test_a_stop_that_meets_nan_does_not_succeed_with_an_earlier_model():
    def stop_at_the_bad_step(event, controller):
        if isinstance(event, Reports) and any(step == 4 for step, *_ in event.items):
            requests.finish.set()

    requests = Requests()
    ran = train("wrong:nan_at_step", 4, None, True, sink=stop_at_the_bad_step, requests=requests, **FORKED)
    assert str(ran.error).startswith("Step 4 has made weight NaN")


def test_a_hang_before_the_first_report_is_a_stall_and_work_is_not():
    assert "No progress" in str(train("wrong:before_its_first_report", False, 100, stall_timeout_seconds=2).error)
    assert train("wrong:before_its_first_report", True, 10, stall_timeout_seconds=5).result is None


@pytest.mark.parametrize("is_stuck", [False, pytest.param(True, marks=long)])
def test_an_exit_handler_may_go_on_while_it_makes_progress(tmp_path, shorten, is_stuck):
    shorten(exit_handlers=4)
    ran = train("wrong:uploads_at_exit", tmp_path / "uploaded", 60 if is_stuck else 8, is_stuck)
    assert (ran.result, (tmp_path / "uploaded").exists(), "were killed" in ran.warnings) == (
        None,
        not is_stuck,
        is_stuck,
    )


@long
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_rehearsal_counts_updates_so_that_accumulation_hides_nothing(is_sorted):
    rehearsal, _ = rehearse("wrong:order_follows_a_set", 8, is_sorted)
    assert rehearsal.same == is_sorted, rehearsal
    assert rehearsal.restarts == 3 or not is_sorted


@pytest.mark.parametrize("on_difference", ["fail", pytest.param("continue", marks=long)])
def test_a_gang_that_shrinks_within_an_epoch_of_its_own_split_goes_back_to_that_epochs_start(on_difference):
    ran = train("wrong:on_its_own_split", on_difference=on_difference, preload=None, **preempted_and_smaller(2, 1))
    assert [(event.before, event.after) for event in ran.of_kind(events.Resized)] == [(2, 1)]
    assert ran.result == [[1] * 12] * 2 or on_difference == "continue"
    assert (6 in ran.resumed.values()) == (on_difference == "fail")


@needs_sim
def test_auto_does_not_take_a_broken_driver_for_a_machine_without_gpus(tmp_path):
    with Machine(tmp_path, 1).environment() as machine:
        machine.set("all.nvml_init_error=18")
        error = train("wrong:ignores_its_checkpoint", gpus_per_worker="auto").error
        assert train("wrong:ignores_its_checkpoint", gpus_per_worker=0).result
    assert isinstance(error, DeviceError)
    assert "version mismatch" in str(error)


@long
def test_a_long_run_keeps_only_its_newest_timed_saves(tmp_path):
    ran = train("loops:count", tmp_path, 300, save_every_seconds=0.2)
    assert len(ran.of_kind(Saved)) > 12
    assert [stored.first.is_timed for stored in ran.kept] == [False] + [True] * 8
