"""The code between `with` and the first iterator sees the restored state, and a resume ends the same all the same."""

import contextlib
import os
import types

import pytest
import torch
from in_process import ask, next_attempt
from torch import nn
from torch.optim import lr_scheduler
from wrong import SCHEDULES

from prefect_gpusafe.loop.variables.deriving import Derived
from prefect_gpusafe.state.settings import SetUp

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def steps_first(group, scheduler, loop, lr):
    scheduler.step()


def steps_first_and_saves(group, scheduler, loop, lr):
    scheduler.step()
    loop.save()


def scales(group, scheduler, loop, lr):
    group["lr"] *= 0.9


def assigns_the_same(group, scheduler, loop, lr):
    group["lr"] = lr


def assigns_a_tenth(group, scheduler, loop, lr):
    group["lr"] = lr / 10


def halves_only_at_the_start(group, scheduler, loop, lr):
    if loop.step == 0:
        group["lr"] /= 2


def does_nothing(group, scheduler, loop, lr):
    pass


SET_UPS = [steps_first, steps_first_and_saves, scales, assigns_the_same, assigns_a_tenth, halves_only_at_the_start]
PLACES = ["given", "a variable", "made in the block", "a variable, as its optimizer is"]


def rates_of(folder, set_up, schedule, place, *, lr=0.5, steps=8, call="a", preempted_in=None):
    """Returns the rate of every step so far, or None after a preemption."""
    me = next_attempt(folder, call=call, arguments={"lr": lr, "steps": steps})
    weight, rates = nn.Parameter(torch.zeros(())), []
    optimizer = torch.optim.SGD([weight], lr=lr)
    scheduler = None if place == "made in the block" else SCHEDULES[schedule](optimizer, steps + 1)
    parts = {} if place == PLACES[-1] else {"optimizer": optimizer}
    parts |= {"scheduler": scheduler} if place == "given" else {}
    with contextlib.suppress(SystemExit):
        with me.resumable(weight=weight, **parts) as loop:
            scheduler = scheduler or SCHEDULES[schedule](optimizer, steps + 1)
            set_up(optimizer.param_groups[0], scheduler, loop, lr)
            if preempted_in == 0:
                ask(me, "interrupt")
            for step in loop.steps(steps):
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                scheduler.step()
                if step == preempted_in:
                    ask(me, "interrupt")
        return rates
    return None


def after_preemptions(folder, *program):
    for step in (0, 2, 5):
        assert rates_of(folder, *program, preempted_in=step) is None
    return rates_of(folder, *program)


def combinations(schedules, set_ups):
    """Each set-up and each place comes with each schedule in the long tests."""
    return [
        pytest.param(set_up, schedule, place, marks=[pytest.mark.long] if (a + b + c) % len(schedules) else [])
        for a, set_up in enumerate(set_ups)
        for b, schedule in enumerate(schedules)
        for c, place in enumerate(PLACES)
        # This set-up makes another schedule on a resume, which then counts as the code's new one.
        if (set_up, place) != (halves_only_at_the_start, "made in the block")
    ]


@pytest.mark.parametrize(
    ("set_up", "schedule", "place"), combinations(["linear", "cosine", "lambda", "steps"], [*SET_UPS, does_nothing])
)
def test_a_set_up_that_changes_the_rate_does_so_once(tmp_path, set_up, schedule, place):
    program = set_up, schedule, place
    assert after_preemptions(tmp_path / "rough", *program) == rates_of(tmp_path / "calm", *program)


def test_a_set_up_that_found_the_restored_rate_would_scale_it_again(tmp_path, monkeypatch):
    begin = SetUp.begin

    def with_the_restored_rate(set_up, schedulers):
        with monkeypatch.context() as patch:
            patch.setattr(set_up._settings, "win", False)
            begin(set_up, schedulers)

    monkeypatch.setattr(SetUp, "begin", with_the_restored_rate)
    program = scales, "linear", "given"
    assert after_preemptions(tmp_path / "rough", *program) != rates_of(tmp_path / "calm", *program)


@pytest.mark.parametrize(
    ("set_up", "schedule", "place"),
    combinations(["linear", "cosine", "lambda", "one cycle", "steps"], [*SET_UPS[:-1], does_nothing]),
)
def test_a_later_call_goes_on_at_the_rates_that_a_new_run_would_have(tmp_path, set_up, schedule, place):
    program, nightly = (set_up, schedule, place), tmp_path / "keys" / "nightly"
    rates_of(nightly, *program)
    for done, steps, lr in [(8, 12, 0.5), (12, 14, 0.05), (14, 17, 0.5)]:
        later = rates_of(nightly, *program, lr=lr, steps=steps, call=str(steps))
        assert later[done:] == pytest.approx(rates_of(tmp_path / str(steps), *program, lr=lr, steps=steps)[done:])


def test_a_rate_that_a_later_call_scales_for_the_first_time_is_scaled_once(tmp_path):
    def fine_tunes(group, scheduler, loop, lr):
        if loop.step:
            group["lr"] /= 10

    program, nightly = (fine_tunes, "steps", "given"), tmp_path / "keys" / "nightly"
    rates_of(nightly, *program, steps=3)
    assert rates_of(nightly, *program, steps=7, call="b", preempted_in=4) is None
    assert rates_of(nightly, *program, steps=7, call="b") == [0.5] * 3 + [0.025] * 3 + [0.0125]


@pytest.mark.parametrize("is_given", [True, False])
def test_a_set_up_may_compute_the_rate_from_the_restored_step(tmp_path, is_given):
    def program(folder, **actions):
        weight, rates = nn.Parameter(torch.zeros(())), []
        optimizer = torch.optim.SGD([weight], lr=0.5)
        parts = {"optimizer": optimizer} if is_given else {}
        with next_attempt(folder, **actions).resumable(**parts) as loop:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + loop.step)
            for step in loop.steps(6):
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        return rates

    with pytest.raises(SystemExit):
        program(tmp_path / "rough", interrupt=3)
    assert program(tmp_path / "rough") == program(tmp_path / "calm")


@pytest.mark.parametrize("way", ["last_epoch", "steps"])
def test_a_set_up_may_take_its_scheduler_to_the_restored_step_by_itself(tmp_path, way):
    def program(folder, **actions):
        weight, rates = nn.Parameter(torch.zeros(())), []
        optimizer = torch.optim.SGD([weight], lr=0.5)
        with next_attempt(folder, **actions).resumable(optimizer=optimizer) as loop:
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5, loop.step - 1 if way == "last_epoch" else -1)
            for _ in range(loop.step if way == "steps" else 0):
                scheduler.step()
            for _ in loop.steps(6):
                rates.append(optimizer.param_groups[0]["lr"])
                scheduler.step()
        return rates

    for _ in range(2):
        with pytest.raises(SystemExit):
            program(tmp_path / "rough", interrupt=3)
    assert program(tmp_path / "rough") == program(tmp_path / "calm")


class Describes:
    def __init__(self):
        self.weight, self.prefix = torch.zeros(()), "run"

    def score(self):
        return int(self.weight)

    def train(self, loop):
        began_at = f"{self.weight}"
        for _ in loop.steps(4):
            self.weight += 1
        return began_at

    def fit(self, me):
        own, notes = types.SimpleNamespace(), {}
        with me.resumable(weight=self.weight) as loop:
            label, first_score = f"from {int(self.weight)}", self.score()
            own.step = loop.step
            own.token = self.prefix + os.urandom(8).hex()
            self.is_untrained = first_score == 0
            notes["score"] = str(first_score)
            notes["token"] = own.token
            if self.weight > 0:  # noqa: SIM108
                mode = "warm"
            else:
                mode = "cold"
            os.environ["THIS_PROCESS"] = own.token
            began_at = self.train(loop)
        assert own.token == notes["token"] == os.environ["THIS_PROCESS"]
        return own.step, (label, first_score, self.is_untrained, notes["score"], mode, began_at)


@pytest.mark.parametrize("follows_the_source", [True, False])
def test_text_and_flags_from_the_state_are_restored_and_those_of_the_process_are_not(
    tmp_path, monkeypatch, follows_the_source
):
    monkeypatch.setenv("THIS_PROCESS", "")
    if not follows_the_source:
        monkeypatch.setattr(Derived, "read", lambda *_: None)
    _, calm = Describes().fit(next_attempt(tmp_path / "calm"))
    with pytest.raises(SystemExit):
        Describes().fit(next_attempt(tmp_path / "rough", interrupt=3))
    step, rough = Describes().fit(next_attempt(tmp_path / "rough"))
    assert step == 2
    assert [ours == theirs for ours, theirs in zip(rough, calm, strict=True)] == [follows_the_source] * len(calm)
