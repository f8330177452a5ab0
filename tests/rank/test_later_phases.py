"""A later call's settings count where the code assigns them between two iterators, and old ones take effect once."""

import contextlib

import pytest
import torch
from in_process import ask, next_attempt
from torch import nn
from wrong import SCHEDULES

from prefect_gpusafe.state.settings import Phases

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def assigns(optimizer, lr, tuning):
    optimizer.param_groups[0].update(lr=tuning, weight_decay=tuning / 2)


def assigns_a_constant(optimizer, lr, tuning):
    optimizer.param_groups[0]["lr"] = 0.001


def scales(optimizer, lr, tuning):
    optimizer.param_groups[0]["lr"] *= tuning


def makes(schedule):
    def with_a_scheduler(optimizer, lr, tuning):
        assigns(optimizer, lr, tuning)
        return SCHEDULES[schedule](optimizer, 30)

    return with_a_scheduler


def two_phases(folder, between, *, lr=0.5, tuning=0.5, steps=4, in_epochs=False, preempted_in=None):
    """Returns the settings of each step of the second phase so far, or None after a preemption."""
    arguments = {"lr": lr, "tuning": tuning, "steps": steps}
    me = next_attempt(folder / "keys" / "nightly", call=repr(arguments), arguments=arguments)
    weight, seen = nn.Parameter(torch.zeros(())), []
    optimizer = torch.optim.SGD([weight], lr=lr)
    group = optimizer.param_groups[0]
    with contextlib.suppress(SystemExit):
        with me.resumable(weight=weight, optimizer=optimizer) as loop:
            for _ in loop.steps(2):
                group["lr"] /= 2
            scheduler = between(optimizer, lr, tuning)
            for _ in loop.epochs(steps // 2) if in_epochs else [0]:
                for _ in loop.steps(2 if in_epochs else steps):
                    seen += [group["lr"], group["weight_decay"]]
                    if scheduler:
                        scheduler.step()
                    if len(seen) // 2 == preempted_in:
                        ask(me, "interrupt")
        return seen
    return None


WAYS = {"assigns": assigns, "a constant": assigns_a_constant, "scales": scales}
WAYS |= {schedule: makes(schedule) for schedule in ("linear", "lambda", "steps")}
CHANGES = [{}, {"tuning": 0.125}, {"lr": 0.25}, {"lr": 0.25, "tuning": 0.125}]


@pytest.mark.parametrize("in_epochs", [False, True])
@pytest.mark.parametrize("has_finished", [False, True])
@pytest.mark.parametrize("changes", CHANGES, ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_a_later_call_goes_on_in_a_phase_with_the_settings_of_a_new_run(
    tmp_path, way, changes, has_finished, in_epochs
):
    def call(**arguments):
        return two_phases(tmp_path / "nights", WAYS[way], in_epochs=in_epochs, **arguments)

    assert call(preempted_in=1) is None
    assert (call(preempted_in=None if has_finished else 3) is not None) == has_finished
    assert call(steps=8, preempted_in=5, **changes) is None
    later, done = call(steps=8, **changes), 2 * (4 if has_finished else 3)
    afresh = two_phases(tmp_path / "new", WAYS[way], in_epochs=in_epochs, steps=8, **changes)
    assert later[done:] == pytest.approx(afresh[done:])


def test_without_the_comparison_a_phase_would_keep_its_old_rate(tmp_path, monkeypatch):
    monkeypatch.setattr(Phases, "compare", lambda *_: None)
    two_phases(tmp_path, assigns)
    assert two_phases(tmp_path, assigns, tuning=0.125, steps=5)[-2] == 0.5


@pytest.mark.parametrize("decays_at_first", [True, False])
def test_a_condition_that_the_restored_weights_turn_around_makes_no_new_setting(call, decays_at_first):
    def program(steps, me):
        weight = nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([weight], lr=1)
        with me.resumable(weight=weight, optimizer=optimizer) as loop:
            for _ in loop.steps(1):
                pass
            if (weight == 0) == decays_at_first:
                optimizer.param_groups[0]["lr"] /= 2
            for _ in loop.steps(steps):
                weight.data += 1
        return optimizer.param_groups[0]["lr"]

    assert call(program, steps=1) == call(program, steps=2) == (0.5 if decays_at_first else 1)


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("rewinds", [True, False])
def test_a_new_phase_begins_at_the_rate_that_the_lines_above_it_had_left(call, monkeypatch, is_given, rewinds):
    def program(tuning_steps, me):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(()))], lr=1)
        scheduler, rates = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        with me.resumable(optimizer=optimizer, **({"scheduler": scheduler} if is_given else {})) as loop:
            for _ in loop.steps(2):
                scheduler.step()
            scheduler.step()
            if tuning_steps:
                for _ in loop.steps(tuning_steps):
                    rates += [optimizer.param_groups[0]["lr"], scheduler.last_epoch]
        return rates

    if not rewinds:
        monkeypatch.setattr(Phases, "rewind", lambda *_: None)
    call(program, tuning_steps=0)
    assert (call(program, tuning_steps=1) == [0.125, 3]) is rewinds


def test_the_end_of_the_last_plain_epoch_sees_its_own_rate_again(call):
    def program(epochs, me):
        optimizer, rates = torch.optim.SGD([nn.Parameter(torch.zeros(()))], lr=1), []
        with me.resumable(optimizer=optimizer) as loop:
            for _ in range(epochs):
                for _ in loop.steps(1):
                    pass
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.param_groups[0]["lr"] /= 2
            last = rates[-1]
        return rates, last

    call(program, epochs=2)
    assert call(program, epochs=3) == ([1, 0.5, 0.25], 0.25)


def test_a_resume_that_has_seen_an_earlier_rate_loads_the_optimizer_once(tmp_path):
    def program(loads, **actions):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(()))], lr=1)
        optimizer.register_load_state_dict_post_hook(loads.append)
        with next_attempt(tmp_path, **actions).resumable(optimizer=optimizer) as loop:
            loop.ignore("loads")
            for _ in loop.epochs(1):
                for _ in loop.steps(9):
                    optimizer.param_groups[0]["lr"] /= 2

    with pytest.raises(SystemExit):
        program([], interrupt=5)
    program(loads := [])
    assert len(loads) == 1


def test_the_new_rate_of_a_group_that_a_phase_adds_wins(call):
    def program(body_rate, steps, me):
        model, rates = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), []
        optimizer = torch.optim.SGD(model[1].parameters(), lr=1.0)
        with me.resumable(model=model, optimizer=optimizer) as loop:
            for _ in loop.steps(1):
                pass
            optimizer.add_param_group({"params": model[0].parameters(), "lr": body_rate})
            for _ in loop.steps(steps):
                rates.append([group["lr"] for group in optimizer.param_groups])
                optimizer.param_groups[1]["lr"] /= 2
        return rates

    call(program, body_rate=0.5, steps=1)
    call(program, body_rate=0.5, steps=2)
    assert call(program, body_rate=4.0, steps=3) == [[1, 0.5], [1, 0.25], [1, 1]]


def test_a_new_rate_wins_where_a_variable_holds_the_optimizers_group(call):
    def program(lr, steps, me):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(()))], lr=lr)
        [group] = optimizer.param_groups
        with me.resumable(optimizer=optimizer) as loop:
            for _ in loop.steps(steps):
                group["lr"] /= 2
        return group["lr"]

    call(program, lr=1.0, steps=1)
    assert call(program, lr=8.0, steps=2) == 2


@pytest.mark.parametrize("in_epochs", [False, True])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "lambda", "steps"])
def test_the_new_rate_of_an_optimizer_that_a_phase_makes_wins(call, tmp_path, schedule, in_epochs):
    def program(tuning, steps, me):
        model, rates = nn.Linear(1, 1), []
        with me.resumable(model=model) as loop:
            for _ in loop.steps(1):
                pass
            optimizer = torch.optim.SGD(model.parameters(), lr=tuning)
            scheduler = SCHEDULES[schedule](optimizer, 30)
            for _ in loop.epochs(steps) if in_epochs else [0]:
                for _ in loop.steps(1 if in_epochs else steps):
                    rates.append(optimizer.param_groups[0]["lr"])
                    scheduler.step()
        return rates

    call(program, tuning=0.5, steps=4)
    call(program, tuning=0.125, steps=6)
    assert call(program, tuning=0.125, steps=8)[4:] == pytest.approx(
        program(0.125, 8, next_attempt(tmp_path / "new"))[4:]
    )


def test_a_flag_that_goes_with_the_weights_stays_as_the_checkpoint_has_it(call, tmp_path):
    def program(epochs, me):
        """As a schedule-free optimizer does, it moves the weights for an evaluation."""
        weight, scores = nn.Parameter(torch.zeros(())), []
        optimizer = torch.optim.SGD([{"params": [weight], "is_training": True}])

        def switch(*, is_training):
            if optimizer.param_groups[0]["is_training"] != is_training:
                optimizer.param_groups[0]["is_training"] = is_training
                weight.data += -100 if is_training else 100

        with me.resumable(weight=weight, optimizer=optimizer) as loop:
            for _ in range(epochs):
                switch(is_training=True)
                for _ in loop.steps(1):
                    weight.data += 1
                switch(is_training=False)
                scores.append(weight.item())
            last = scores[-1]
        return scores, last

    call(program, epochs=1)
    assert call(program, epochs=2) == ([101, 102], 102)
