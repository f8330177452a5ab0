"""Nothing that a stop has cut short passes for whole, and a resume finds its position or says that it did not."""

import itertools
import sys

import pytest
import torch
from in_process import ask, next_attempt
from local import train
from tqdm import tqdm

from prefect_gpusafe import GPUSafeError, StorageError
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.checkpoints.retention import surplus


def test_a_fit_after_a_stopped_one_saves_nothing_so_the_next_night_loses_no_training(tmp_path):
    def two_fits(me):
        with me.resumable(w=(w := torch.zeros(()))) as loop:
            for _ in loop.steps(30):
                w += 1
        with me.resumable(w=w) as second:
            for _ in second.steps(10):
                w += 100
        return w.item(), loop.stopped, second.stopped

    assert two_fits(next_attempt(tmp_path, finish=5)) == (4, True, True)
    assert [stored.fit_id for stored in scan(str(tmp_path)).stored] == [1]
    assert two_fits(next_attempt(tmp_path, call="b")) == (1030, False, False)


def test_a_validation_that_a_stop_has_emptied_gives_no_checkpoint_its_loss(tmp_path):
    me, loss = next_attempt(tmp_path), torch.zeros(())
    with me.resumable(loss=loss) as loop:
        for epoch in loop.epochs(9):
            for _ in loop.batches(range(8), 2):
                if epoch == 2:
                    ask(me, "finish")
            loss.zero_()
            for _ in loop.batches(range(4), 2, shuffle=False):
                loss += [3, 1, 5][epoch] / 2
            loop.save(metrics={"loss": loss})
    stored = scan(str(tmp_path)).stored
    assert [saved.metrics for saved in stored] == [{}, {"loss": 1}, {"loss": 3}]
    assert surplus(stored, None, ("loss", "min")) == stored[2:]


def on_the_step(loop, one_pass):
    while loop.step < 10_000:
        one_pass()


def on_several_lines(loop, one_pass):
    done = 0
    while (
        done < 10_000  # The counter is the code's own.
        and loop is not None
    ):
        done += one_pass()


def until_a_break(loop, one_pass):
    while True:
        if one_pass() < 0:
            raise ValueError
        if loop.step >= 10_000:
            break


def over_a_count(loop, one_pass):
    for _ in itertools.count():
        for _ in tqdm(range(10_000), disable=True):
            one_pass()


@pytest.mark.parametrize("outer", [on_the_step, on_several_lines, until_a_break, over_a_count])
def test_the_codes_own_loop_ends_after_a_stop_and_a_return_within_the_block_gives_its_value(tmp_path, outer):
    def program():
        def one_pass():
            passes.append([step for step in loop.steps(4)])  # noqa: C416
            return 1 / len(passes[-1])

        with next_attempt(tmp_path, finish=6).resumable() as loop:
            outer(loop, one_pass)
            return loop.step, loop.stopped

    passes, traced = [], sys.gettrace()
    assert program() == (5, True)
    assert (passes, sys.gettrace()) == ([[1, 2, 3, 4], [1]], traced)


def test_a_loop_that_has_no_way_out_is_left_with_a_warning(tmp_path):
    def spin():
        with next_attempt(tmp_path, finish=6).resumable() as loop:
            while True:
                for _ in loop.steps(4):
                    pass
        return loop.step

    with pytest.warns(UserWarning, match="Leave that loop when loop.stopped is true"):
        assert spin() == 5


@pytest.mark.parametrize("poll", range(2, 13))
def test_after_a_stop_a_validation_sees_all_its_data_and_nothing_more_is_trained(tmp_path, poll):
    weight, validated = torch.zeros(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=1)

    def train(batches):
        steps = 0
        for _ in batches:
            optimizer.zero_grad(), weight.sum().backward(), optimizer.step()
            steps += 1
        return 1 / steps

    with (me := next_attempt(tmp_path, finish=poll)).resumable(weight=weight, optimizer=optimizer) as loop:
        for _ in loop.epochs(9):
            train(loop.batches(range(3)))
            validated.append([batch for batch in loop.batches(range(4))])  # noqa: C416
            train(loop.batches(range(2)))
    assert loop.stopped
    assert validated == [[0, 1, 2, 3]] * len(validated)
    assert weight == me.latest_checkpoint().state_dict("weight")


@pytest.mark.filterwarnings("ignore:A resume goes back")
def test_a_stop_does_not_wait_for_the_end_of_an_epoch_that_has_no_safe_boundary(tmp_path):
    def program(me):
        with me.resumable(count=(count := torch.zeros(()))) as loop:
            for _ in loop.epochs(2):
                for _ in itertools.islice(loop.steps(99), 50):
                    count += 1
                loop.save()
        return count

    assert 50 < program(next_attempt(tmp_path, finish=60)) < 65
    assert program(next_attempt(tmp_path, call="b")) == 100


def test_an_epoch_whose_own_loader_left_on_should_stop_does_not_count_as_done(tmp_path):
    def program(me):
        with me.resumable(seen=(seen := torch.zeros(3))) as loop:
            for epoch in loop.epochs(3):
                for _ in range(4):
                    seen[epoch] += 1
                    if me.should_stop():
                        break
                loop.save()
        return seen.tolist()

    me = next_attempt(tmp_path, finish=6)
    assert program(me) == me.latest_checkpoint().state_dict("seen").tolist() == [4, 2, 0]
    assert program(next_attempt(tmp_path, call="b")) == [4, 4, 4]


def test_a_save_counts_for_a_resume_only_from_the_next_boundary_and_the_one_before_it_is_kept_until_then(tmp_path):
    def program(me, die):
        with me.resumable(count=(count := torch.zeros(()))) as loop:
            for step in loop.steps(9):
                count += 1
                loop.save()
                if step == 4 and die:
                    raise KeyError
                if count == 4:
                    break
        return loop.step

    with pytest.raises(KeyError):
        program(next_attempt(tmp_path), die=True)
    stored = scan(str(tmp_path)).stored
    assert [(saved.step, saved.resumable) for saved in stored[:2]] == [(4, False), (3, True)]
    assert surplus(stored, 1, None) == stored[2:]
    assert program(next_attempt(tmp_path), die=False) == 4


def test_a_phase_that_the_state_turns_off_does_not_shift_the_later_ones(tmp_path):
    def program(me):
        with me.resumable(done=(done := torch.zeros(2))) as loop:
            if not done[0]:
                for _ in loop.steps(2):
                    done[0] += 1
            for _ in loop.steps(5):
                done[1] += 1
        return done.tolist()

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=5))
    assert program(next_attempt(tmp_path)) == [2, 5]


def test_a_replay_that_never_comes_to_its_position_is_an_error(tmp_path):
    def program(me):
        with me.resumable(done=(done := torch.zeros(()))) as loop:
            if not done:
                for _ in loop.steps(5):
                    done += 1
            for _ in loop.steps(5):
                pass

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=3))
    with pytest.raises(StorageError, match=r"without coming to the iterator in line \d+"):
        program(next_attempt(tmp_path))


def test_an_iterator_within_a_step_is_refused(tmp_path):
    def program():
        with next_attempt(tmp_path).resumable() as loop:
            for _ in loop.steps(2):
                list(loop.steps(2))

    with pytest.raises(GPUSafeError, match="cannot be used within a step"):
        program()


@pytest.mark.slow
def test_sigterm_to_the_loaders_workers_too_still_gets_a_last_save():
    protected, unprotected = (train("stops:sigterm_to_the_loaders_too", way) for way in (True, False))
    assert protected.result == 10
    assert unprotected.result < 10
