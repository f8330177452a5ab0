"""Ordinary trainings that each call under a key makes longer end bit for bit as one long call does."""

import ast
import copy
import math

import pytest
import torch
from in_process import next_attempt
from local import train
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from prefect_gpusafe import StorageError
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.loop.extending import Extension
from prefect_gpusafe.loop.variables.breaks import Ends, what_break_ends
from prefect_gpusafe.loop.variables.keeper import Keeper
from prefect_gpusafe.loop.variables.rebuilding import Rebuilder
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


def cuts_its_last_epoch_short(run, loop, length):
    steps = 4 * length + 1
    for epoch in loop.epochs(math.ceil(steps / len(run.loader))):
        run.model.train()
        for index, [points] in enumerate(loop.batches(run.loader)):
            run.step(points)
            done = epoch * len(run.loader) + index + 1
            if done >= steps:
                break
        run.evaluate()


def caps_each_epoch(run, loop, length):
    for _ in range(length):
        for index, [points] in enumerate(loop.batches(run.loader)):
            run.step(points)
            if index == 2:
                break


def leaves_an_iterator_that_it_holds(run, loop, length):
    scheduler, steps = lr_scheduler.ExponentialLR(run.optimizer, 0.5), 4 * length + 1
    for _ in range(math.ceil(steps / len(run.loader))):
        batches = enumerate(loop.batches(run.loader))
        for _, [points] in batches:
            run.step(points)
            if loop.step >= steps:
                break
        scheduler.step()


def scores_its_first_phase(run, loop, length):
    for _ in loop.steps(2):
        run.step(run.points)
    score, scores = run.loss(run.points).item(), []
    scores.append((2 * score, run.loss(run.points[:1]).item()))
    for _ in loop.steps(length):
        run.step(run.points)
    run.history = [score, scores]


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
    cuts_its_last_epoch_short: (Route, "was_cut_off"),
    caps_each_epoch: (Extension, "was_capped"),
    leaves_an_iterator_that_it_holds: (Route, "has_lost_its_place"),
    scores_its_first_phase: (Rebuilder, "count_as_trained"),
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


@pytest.mark.parametrize("kind", ["steps", "epochs"])
@pytest.mark.parametrize("grows", [True, False])
def test_a_phase_that_the_training_has_left_cannot_grow(call, tmp_path, kind, grows):
    def two_phases(run, loop, length):
        for _ in getattr(loop, kind)(length if grows else 2):
            run.step(run.points)
        for _ in loop.steps(length):
            run.step(run.points)

    if grows:
        with pytest.raises(StorageError, match=r"for more than it had given.*Keep the length of that phase"):
            over_three_nights(call, two_phases)
    else:
        assert over_three_nights(call, two_phases) == result_of(two_phases, 4, next_attempt(tmp_path / "new"))


@pytest.mark.parametrize(
    ("condition", "ends"),
    [
        *((cap, Ends.PASS) for cap in ("index >= cap", "seen == 9", "done % 9 == 0", "loop.step >= 9 * (epoch + 1)")),
        *((cap, Ends.TRAINING) for cap in ("cap and done >= cap", "loop.step > 9", "epoch * 9 + index > cap")),
        *((other, None) for other in ("loss < 0.1", "should_stop()", "index > 9 or done > cap")),
    ],
)
def test_the_condition_of_a_break_says_what_it_ends(condition, ends):
    source = f"""
for epoch in range(9):
    seen = 0
    for index, batch in enumerate(batches):
        loss = step(batch)
        seen += 1
        done += 1
        if {condition}:
            break
"""
    assert what_break_ends(ast.parse(source), 9) is what_break_ends(ast.parse(source), 4) is ends


def test_new_settings_win_beside_the_scores_of_an_earlier_phase(call):
    class Trainer(Training):
        def weight_of_loss(self):
            return self.weight

        def tune(self, loop, steps, rate):
            self.before, weight = self.evaluate(), self.weight_of_loss()
            optimizer = torch.optim.SGD(self.model.parameters(), lr=rate)
            first_rate = optimizer.param_groups[0]["lr"]
            for _ in loop.steps(steps):
                self.step(self.points)
                seen = weight, first_rate, optimizer.param_groups[0]["lr"]
            return seen

    def program(steps, me):
        trainer = Trainer()
        trainer.weight = 1 / steps
        with me.resumable(**trainer.state) as loop:
            at_start = trainer.loss(trainer.points).item()
            for _ in loop.steps(1):
                trainer.step(trainer.points)
            return trainer.tune(loop, steps, 2 / steps), trainer.before, at_start

    first, later = call(program, steps=1), call(program, steps=4)
    assert later[:2] == ((0.25, 0.5, 0.5), first[1])
    assert later[2] != first[2]  # The set-up sees the weights that its own call begins with.


@pytest.mark.parametrize(("ending", "is_refused"), [("mul_", True), ("clamp_max_", False), ("mul", False)])
def test_a_new_phase_is_refused_where_the_old_end_would_change_the_weights_twice(call, tmp_path, ending, is_refused):
    def program(tunes, me):
        def shrinks(run, loop, _):
            for _ in loop.steps(2):
                run.step(run.points)
            getattr(run.model[0].weight.data, ending)(0.5)
            if tunes:
                for _ in loop.steps(2):
                    run.step(run.points)

        return result_of(shrinks, 0, me)

    call(program, tunes=False)
    if is_refused:
        with pytest.raises(StorageError, match="block of its own"):
            call(program, tunes=True)
    else:
        assert call(program, tunes=True) == program(True, next_attempt(tmp_path / "new"))


def nudges_one_weight(model):
    model[0].weight.data[37, 2] += 1


def nudges_a_small_layer_among_many(model):
    model[-2].bias.data[0] += 1


def updates_the_running_mean(model):
    model[1](torch.ones(2, 64))


@pytest.mark.parametrize("change", [nudges_one_weight, nudges_a_small_layer_among_many, updates_the_running_mean])
def test_no_change_is_too_small_to_be_refused_a_second_time(call, change):
    def program(phases, me):
        model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), *(nn.Linear(64, 64) for _ in range(40)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()

        with me.resumable(model=model, optimizer=optimizer) as loop:
            for _ in loop.steps(1):
                step()
            change(model)
            if phases > 1:
                for _ in loop.steps(1):
                    step()

    call(program, phases=1)
    with pytest.raises(StorageError, match="block of its own"):
        call(program, phases=2)


@pytest.mark.parametrize("shrinks", [False, True])
@pytest.mark.slow
def test_weights_that_fsdp_has_gathered_neither_count_as_a_change_nor_hide_one(tmp_path, shrinks):
    def run(phases, folder):
        kwargs = {"phases": phases, "shrinks": shrinks}
        return train("loops:evaluate_between_phases", kwargs=kwargs, workers=2, folder=tmp_path / folder)

    assert run(1, "key").result
    later = run(2, "key")
    if shrinks:
        assert "block of its own" in str(later.error)
    else:
        assert later.result == run(2, "new").result


@pytest.mark.slow
def test_buffers_that_ddp_has_sent_out_do_not_keep_a_new_phase_from_changing_weights(tmp_path):
    def run(phases, folder):
        return train("loops:tune_a_new_head", kwargs={"phases": phases}, workers=2, folder=tmp_path / folder).result

    assert run(1, "key") != run(2, "key") == run(2, "new")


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
