"""Ordinary trainings that each call under a key makes longer end bit for bit as one long call does."""

import copy
import math

import pytest
import torch
from in_process import next_attempt
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from prefect_gpusafe import StorageError
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.loop.extending import Extension
from prefect_gpusafe.loop.variables.keeper import Keeper
from prefect_gpusafe.loop.variables.route import Route
from prefect_gpusafe.state.settings import Phases

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


class Training:
    """Its dropout shows a wrong mode or a wrong random state."""

    def __init__(self):
        torch.manual_seed(0)
        self.points, self.history = torch.randn(24, 4), []
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.5)
        self.loader = DataLoader(TensorDataset(self.points), 4, shuffle=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def loss(self, points):
        return (self.model(points) - points.sum(1, keepdim=True)).square().mean()

    def step(self, points):
        self.optimizer.zero_grad()
        self.loss(points).backward()
        self.optimizer.step()

    def epoch(self, batches):
        self.model.train()
        for [points] in batches:
            self.step(points)

    @torch.no_grad()
    def evaluate(self, batches=None):
        self.model.eval()
        losses = 0
        for [points] in batches or self.loader:
            losses += self.loss(points).item()
        self.history.append((losses, self.optimizer.param_groups[0]["lr"]))
        return losses


def evaluates_after_its_steps(run, loop, length):
    run.model.train()
    for _ in loop.steps(3 * length):
        run.step(run.points)
    run.evaluate()


def evaluates_after_its_plain_epochs(run, loop, length):
    for _ in range(length):
        for [points] in loop.batches(run.loader):
            run.step(points)
    run.evaluate()


def counts_steps_across_epochs(run, loop, length):
    steps = 4 * length + 1
    for _ in range(math.ceil(steps / len(run.loader))):
        run.model.train()
        for [points] in loop.batches(run.loader):
            run.step(points)
            if loop.step >= steps:
                break
        run.evaluate()


def lowers_its_rate_on_a_plateau(run, loop, length):
    scheduler = lr_scheduler.ReduceLROnPlateau(run.optimizer, patience=0)
    for _ in range(length):
        run.epoch(tqdm(loop.batches(run.loader), disable=True))
        scheduler.step(run.evaluate())
    run.evaluate()


def scores_through_the_loop(run, loop, length):
    for _ in loop.epochs(length):
        run.epoch(loop.batches(run.loader))
    run.evaluate(loop.batches(run.loader))


def validates_and_scores_through_the_loop(run, loop, length):
    for _ in range(length):
        run.epoch(loop.batches(run.loader))
        run.evaluate(loop.batches(run.loader))
    run.evaluate(loop.batches(run.loader))


def keeps_a_reference_model(run, loop, length):
    reference = copy.deepcopy(run.model)
    for _ in loop.steps(length):
        run.step(run.points + reference(run.points).detach())


def asks_for_each_batch(run, loop, length):
    def forever():
        while True:
            yield from loop.batches(run.loader)

    batches = forever()
    for step in range(5 * length):
        run.step(*next(batches))
        if step % 4 == 0:
            loop.save()


def result_of(program, length, me):
    run = Training()
    with me.resumable(**run.state) as loop:
        program(run, loop, length)
    return [weight.tolist() for weight in run.model.parameters()], run.history, loop.step


def over_three_nights(call, program):
    return [call(lambda length, me: result_of(program, length, me), length=length) for length in (1, 2, 4)][-1]


WITHOUT_THE_REMEDY = {
    evaluates_after_its_steps: (Phases, "rewind_modes"),
    evaluates_after_its_plain_epochs: (Phases, "rewind_modes"),
    counts_steps_across_epochs: (Phases, "rewind_modes"),
    lowers_its_rate_on_a_plateau: (Phases, "rewind"),
    scores_through_the_loop: (Extension, "takes_up"),
    validates_and_scores_through_the_loop: (Extension, "is_one_more_pass"),
    asks_for_each_batch: (Route, "has_lost_its_place"),
    keeps_a_reference_model: (Keeper, "_note_copies"),
}


@pytest.mark.parametrize("program", WITHOUT_THE_REMEDY)
def test_three_calls_end_as_one_does(call, tmp_path, program):
    assert over_three_nights(call, program) == result_of(program, 4, next_attempt(tmp_path / "new"))


@pytest.mark.parametrize("program", WITHOUT_THE_REMEDY)
def test_each_of_them_would_go_wrong_without_its_remedy(call, tmp_path, monkeypatch, program):
    owner, name = WITHOUT_THE_REMEDY[program]
    monkeypatch.setattr(owner, name, None if isinstance(vars(owner)[name], property) else lambda *_: None)
    try:
        result = over_three_nights(call, program)
    except StorageError as error:
        result = error
    assert result != result_of(program, 4, next_attempt(tmp_path / "new"))


def test_more_plain_epochs_of_a_phase_that_the_training_has_left_are_refused(call):
    def two_phases(run, loop, length):
        for _ in range(length):
            run.epoch(loop.batches(run.loader))
        for _ in loop.steps(length):
            run.step(run.points)

    with pytest.raises(StorageError, match=r"more often than the checkpoint's did.*Keep the length of that phase"):
        over_three_nights(call, two_phases)


def test_a_call_that_asks_for_nothing_more_is_not_taken_for_a_training_by_its_test(call):
    def program(note, me):
        return result_of(scores_through_the_loop, 2, me)

    assert call(program, note="a") == call(program, note="a")
    with pytest.raises(StorageError, match="has trained nothing"):
        call(program, note="b")


@pytest.mark.parametrize("in_the_step", [True, False])
def test_what_the_route_notes_for_a_later_call_makes_no_save_repeat(tmp_path, in_the_step):
    run = Training()
    with next_attempt(tmp_path).resumable(**run.state) as loop:
        for _ in loop.epochs(2):
            for _ in loop.steps(1):
                run.step(run.points)
                if in_the_step:
                    loop.save()
            if not in_the_step:
                loop.save()
        run.step(run.points)
    assert [stored.step for stored in scan(str(tmp_path)).stored] == [2, 2, 1]
