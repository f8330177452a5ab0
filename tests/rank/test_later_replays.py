"""A later call under a key runs old lines again on its way, and ends as one long call does."""

import sys
import types

import pytest
import torch
from in_process import next_attempt
from local import train
from torch import nn
from tqdm import tqdm

from prefect_gpusafe.loop.extending import Extension
from prefect_gpusafe.loop.variables import route
from prefect_gpusafe.loop.variables.route import Route


def one_behind(batches):
    """It gives each item only once it has the next, as a prefetcher does."""
    held = []
    for batch in batches:
        yield from held
        held = [batch]
    yield from held


class Prefetcher:
    def __init__(self, batches):
        self.batches, self.held = iter(batches), None

    def __iter__(self):
        return self

    def __next__(self):
        batch = self.held or next(self.batches)
        self.held = next(self.batches, None)
        return batch


@pytest.mark.parametrize("waits_for_the_wrapper", [True, False])
@pytest.mark.parametrize("wrap", [one_behind, Prefetcher])
def test_a_later_call_has_the_last_step_that_a_prefetcher_gave(call, monkeypatch, wrap, waits_for_the_wrapper):
    def program(steps, me):
        seen = []
        with me.resumable(weight=torch.zeros(())) as loop:
            for step in wrap(loop.steps(steps)):
                seen += [step]
        return seen

    if not waits_for_the_wrapper:
        monkeypatch.setattr(Route, "_end_again", lambda *_: None)
    tracer = sys.gettrace()
    assert call(program, steps=1) == [1]
    assert call(program, steps=2) == ([1, 2] if waits_for_the_wrapper else [2])
    assert sys.gettrace() is tracer


def test_a_later_call_with_nothing_left_after_a_break_does_not_repeat_the_rest_of_the_block(call):
    def program(me):
        weight = torch.zeros(())
        with me.resumable(weight=weight) as loop:
            for _ in loop.epochs(1):
                for step in loop.steps(2):
                    weight += 1
                    if step == 2:
                        break
                if weight == 2:
                    break
            weight *= 10
        return weight.item()

    assert call(program) == call(program) == 20


def in_plain_epochs(epochs, me, fine_tuning_steps=0):
    """Returns the mode and the rate of each step, and the rate that each epoch has ended with."""
    model, steps, ended_with = nn.Linear(1, 1), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    group = optimizer.param_groups[0]

    def train(loop, count):
        model.train()
        for _ in loop.steps(count):
            steps.append((model.training, group["lr"]))

    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in range(epochs):
            for each in optimizer.param_groups:
                each["lr"] -= 0.125 * bool(epoch)
            train(loop, 1)
            model.eval()
            ended_with.append(group["lr"])
            group["lr"] /= 2
    with me.resumable(model=model, optimizer=optimizer) as loop:
        train(loop, 1)
        model.eval()
        if fine_tuning_steps:
            group["lr"] = 0.001
            train(loop, fine_tuning_steps)
    return steps, ended_with


@pytest.mark.parametrize("more", [{"epochs": 3}, {"epochs": 2, "fine_tuning_steps": 2}], ids=["epoch", "phase"])
@pytest.mark.parametrize("goes_past_the_end", [True, False])
def test_a_later_call_keeps_what_its_code_does_on_the_way_to_a_new_iterator(
    call, tmp_path, monkeypatch, more, goes_past_the_end
):
    if not goes_past_the_end:
        monkeypatch.setattr(Extension, "go_past", lambda *_, is_last: None)
    call(in_plain_epochs, epochs=2)
    in_one_call = in_plain_epochs(**more, me=next_attempt(tmp_path / "new"))
    assert (call(in_plain_epochs, **more) == in_one_call) is goes_past_the_end


@pytest.mark.slow
@pytest.mark.parametrize("target", ["plain_epochs", "scores_after_plain_epochs"])
def test_two_ranks_go_on_in_plain_epochs_as_one_call_does(tmp_path, target):
    def run(epochs, folder):
        return train(f"wrong:{target}", kwargs={"epochs": epochs}, workers=2, folder=folder).result

    run(2, tmp_path / "keys" / "nightly")
    assert run(4, tmp_path / "keys" / "nightly") == run(4, tmp_path / "new")


def test_an_inner_fit_that_had_stopped_early_does_so_again_when_another_call_redoes_its_step(tmp_path):
    def program(steps, folder, dies=False):
        me = next_attempt(folder, call=str(steps), arguments={"steps": steps})
        with me.resumable(outer=(outer := torch.zeros(()))) as loop:
            for _ in loop.steps(steps):
                with me.resumable(inner=(inner := torch.zeros(()))) as probe:
                    for _ in probe.steps(9):
                        inner += 1
                        if inner >= 2:
                            break
                if dies:
                    raise InterruptedError
                outer += inner
        return outer.item()

    with pytest.raises(InterruptedError):
        program(1, tmp_path / "keys" / "nightly", dies=True)
    assert program(2, tmp_path / "keys" / "nightly") == 4


def test_a_fit_in_a_prefetchers_last_step_is_not_taken_for_the_next_one(call, tmp_path):
    def program(epochs, me):
        def fit(start):
            with me.resumable(inner=(inner := torch.tensor(start))) as probe:
                for _ in probe.steps(1):
                    inner *= 2
            return inner.item()

        results = []
        with me.resumable(weight=torch.zeros(())) as loop:
            for epoch in range(epochs):
                results += [fit(100 + epoch)] if epoch else []
                for step in one_behind(loop.steps(1)):
                    results += [fit(step)]
        return results

    call(program, epochs=1)
    assert call(program, epochs=2) == [2, 202, 2]


def test_a_later_call_does_not_append_twice_after_a_break_that_the_loop_could_not_see(call):
    def program(steps, me):
        phases = []
        with me.resumable(weight=torch.zeros(())) as loop:
            warm_up = loop.steps(9)
            for _ in warm_up:
                break
            phases.append("warm-up")
            for _ in loop.steps(steps):
                pass
        return phases

    assert [call(program, steps=steps) for steps in (1, 2, 3)] == [["warm-up"]] * 3


@pytest.mark.long
def test_the_tracing_of_a_prefetchers_last_step_makes_torch_compile_nothing_more(tmp_path):
    def graphs_of(wrap):
        torch.compiler.reset()
        model, graphs = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), []

        def backend(graph, _):
            graphs.append(len(graph.graph.nodes))
            return graph

        compiled = torch.compile(model, backend=backend, fullgraph=True)
        with next_attempt(tmp_path / wrap.__name__).resumable(model=model) as loop:
            loop.ignore("graphs")
            for _ in loop.epochs(2):
                for batch in wrap(loop.batches([torch.ones(4, 2), torch.ones(4, 2), torch.ones(3, 2)])):
                    compiled(batch).sum().backward()
        return graphs

    assert graphs_of(one_behind) == graphs_of(iter) != []


@pytest.mark.parametrize("counts_them_as_a_step", [True, False])
def test_a_later_call_does_not_count_twice_after_a_break_that_the_loop_could_not_see(
    call, monkeypatch, counts_them_as_a_step
):
    def program(steps, me):
        phase, meter = 1, types.SimpleNamespace(phases=1)
        with me.resumable(weight=torch.zeros(())) as loop:
            warm_up = enumerate(loop.steps(9))
            for _ in warm_up:
                break
            phase, meter.phases, scale = phase + 1, meter.phases + 1, 1 / steps
            for _ in loop.steps(steps):
                seen = phase, meter.phases, scale
        return seen

    if not counts_them_as_a_step:
        monkeypatch.setattr(route, "start_after_a_late_end", lambda *arguments: arguments[3])
    results = [call(program, steps=steps) for steps in (1, 2, 4)]
    assert (results == [(2, 2, 1), (2, 2, 0.5), (2, 2, 0.25)]) is counts_them_as_a_step


def test_a_later_call_ends_a_plain_epoch_once_after_a_break_that_the_loop_could_not_see(call):
    def program(epochs, me):
        ended = 0
        with me.resumable(weight=torch.zeros(())) as loop:
            for _ in range(epochs):
                steps = enumerate(loop.steps(1))
                for _ in steps:
                    break
                ended += 1
            result = ended
        return result

    assert [call(program, epochs=epochs) for epochs in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("stops_early", [True, False])
def test_a_later_call_trains_a_fit_between_two_iterators_further_only_if_it_had_not_stopped_early(call, stops_early):
    def program(steps, me):
        with me.resumable(weight=torch.zeros(())) as loop:
            for _ in loop.steps(1):
                pass
            with me.resumable(inner=(inner := torch.zeros(()))) as probe:
                for _ in probe.steps(steps):
                    inner += 1
                    if stops_early and inner >= 2:
                        break
            for _ in loop.steps(steps):
                pass
        return probe.step

    assert [call(program, steps=steps) for steps in (3, 4)] == ([2, 2] if stops_early else [3, 4])


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("in_epochs", [True, False])
@pytest.mark.parametrize("sees_the_bar_end", [True, False])
def test_a_later_call_that_goes_on_after_a_break_ends_that_epoch_once(
    call, tmp_path, monkeypatch, in_epochs, sees_the_bar_end
):
    def program(most_steps, me):
        optimizer, rates, ended = torch.optim.SGD([nn.Parameter(torch.zeros(()))], lr=1), [], []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with me.resumable(optimizer=optimizer) as loop:
            for epoch in loop.epochs(9) if in_epochs else range(9):
                bar = tqdm(enumerate(loop.batches([0, 1, 2])), disable=True)
                for _ in bar:
                    optimizer.step()
                    rates.append(optimizer.param_groups[0]["lr"])
                    if loop.step >= most_steps:
                        break
                scheduler.step()
                ended.append(epoch)
                if loop.step >= most_steps:
                    break
        return rates, ended

    if not sees_the_bar_end:
        monkeypatch.setattr(Route, "_watch_wrapper", lambda *_: None)
        monkeypatch.setattr(Route, "has_lost_its_place", False)
    call(program, most_steps=4)
    in_one_call = program(8, next_attempt(tmp_path / "new"))
    assert (call(program, most_steps=8) == in_one_call) is sees_the_bar_end


@pytest.mark.parametrize("tells_the_two_apart", [True, False])
def test_a_break_that_shortens_every_epoch_is_not_taken_for_the_end_of_the_training(
    call, monkeypatch, tells_the_two_apart
):
    def program(epochs, me):
        seen = []
        with me.resumable(weight=torch.zeros(())) as loop:
            for _ in range(epochs):
                for batch in loop.batches([1, 2, 3, 4]):
                    seen.append(batch)
                    if batch == 2:
                        break
        return seen

    if not tells_the_two_apart:
        monkeypatch.setattr(Extension, "was_capped", lambda *_: False)
    assert ([call(program, epochs=epochs) for epochs in (1, 2, 4)][-1] == [1, 2] * 4) is tells_the_two_apart


def test_a_break_in_the_last_epoch_is_taken_up_when_the_epochs_follow_from_the_steps(call):
    def program(steps, me):
        seen = []
        with me.resumable(weight=torch.zeros(())) as loop:
            for _ in range(-(-steps // 4)):
                for batch in loop.batches([1, 2, 3, 4]):
                    seen.append(batch)
                    if loop.step >= steps:
                        break
        return seen

    assert [call(program, steps=steps) for steps in (2, 6, 10, 12, 14)][-1] == ([1, 2, 3, 4] * 4)[:14]
