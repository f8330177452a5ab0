"""The loop's decisions in a plain Python call, where every save goes straight to a folder."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from in_process import next_attempt
from torch import nn
from tqdm import tqdm

from prefect_gpusafe import StorageError
from prefect_gpusafe.loop.data.batches import Batches, Split
from prefect_gpusafe.protocol.messages import ActAt
from prefect_gpusafe.snapshots.schedule import CPU_COST_SHARE, Schedule, slowdown


@pytest.fixture
def rank(tmp_path):
    """Makes the one rank of a first attempt, or of the attempt after that of another rank."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def make(after=None, **options):
        return next_attempt(after._context.folder if after else next(folders), **options)

    return make


class Trace:
    """A state that shows all that was done to it, with a random number each time."""

    def __init__(self):
        self.done = []

    def add(self, what):
        self.done.append((what, torch.rand(1).item()))

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(7).tolist())


def in_phases(loop, trace):
    trace.add("set up")
    for step in loop.steps(3):
        trace.add(step)
    trace.add("between")
    for step in loop.steps(2):
        trace.add(step)
    trace.add("after")


def with_two_datasets(loop, trace):
    for epoch in loop.epochs(2):
        trace.add(epoch)
        for size in (5, 3):
            for batch in loop.batches(range(size), 2):
                trace.add(batch.tolist())
            trace.add("after batches")
        loop.save()


def with_breaks(loop, trace):
    for epoch in loop.epochs(9):
        for index, batch in enumerate(loop.batches(Stream(), 2)):
            trace.add(batch.tolist())
            if loop.step % 3 == 0 or index == 9:
                break
        if epoch == 2:
            break


def with_its_own_loader(loop, trace):
    for epoch in itertools.chain(loop.epochs(3), loop.epochs(2)):
        trace.add(epoch)


def with_counters(loop, trace):
    for number, _ in enumerate(loop.epochs(2), 1):
        for index, _ in enumerate(tqdm(loop.batches(range(5), 2), disable=True)):
            trace.add((number, index))
        for index, (_, step) in enumerate(zip(itertools.repeat(0), loop.steps(3)), start=loop.step):
            trace.add((index, step))


def run(program, me):
    torch.manual_seed(0)
    trace = Trace()
    with me.resumable(trace=trace) as loop:
        program(loop, trace)
    return trace.done, loop.step, torch.rand(1).item()


@pytest.mark.parametrize("program", [in_phases, with_two_datasets, with_breaks, with_its_own_loader, with_counters])
def test_interrupted_between_any_two_steps_or_after_the_end_it_ends_the_same(rank, program):
    calm = run(program, first := rank())
    assert run(program, rank(first)) == calm
    assert first._channel._polls >= 5
    for poll in range(1, first._channel._polls + 1):
        with pytest.raises(SystemExit):
            run(program, interrupted := rank(interrupt=poll))
        assert run(program, rank(interrupted)) == calm


def test_a_counter_that_the_code_starts_at_the_restored_step_is_left_alone(rank):
    def program(loop, trace):
        for number, _ in enumerate(loop.steps(5), start=loop.step + 1):
            trace.add(number)

    for poll in range(2, 5):
        with pytest.raises(SystemExit):
            run(program, interrupted := rank(interrupt=poll))
        assert run(program, rank(interrupted)) == run(program, rank())


CLEARINGS = {
    "to None": lambda optimizer, weights: optimizer.zero_grad(),
    "in place": lambda optimizer, weights: optimizer.zero_grad(set_to_none=False),
    "through data": lambda optimizer, weights: weights.grad is None or weights.grad.data.zero_(),
}


def descend(me, clear, leaks_into):
    """Each step clears the gradients first, but for those in `leaks_into`."""
    weights = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weights], lr=0.1)
    with me.resumable(weights=weights, optimizer=optimizer) as loop:
        for step in loop.steps(5):
            if step not in leaks_into:
                clear(optimizer, weights)
            weights.square().sum().backward()
            nn.utils.clip_grad_norm_([weights], 1)
            optimizer.step()
    return weights.tolist()


@pytest.mark.parametrize("clear", CLEARINGS.values(), ids=CLEARINGS)
@pytest.mark.parametrize(("leaks_into", "after_step"), [((), 1), ((), 3), ((2, 4), 3)])
def test_used_gradients_that_are_cleared_or_were_kept_before_resume_exactly(rank, clear, leaks_into, after_step):
    with pytest.raises(SystemExit):
        descend(interrupted := rank(interrupt=after_step + 1), clear, leaks_into)
    assert descend(rank(interrupted), clear, leaks_into) == descend(rank(), clear, leaks_into)


@pytest.mark.parametrize("clear", ["to None", "in place"])
def test_a_resume_that_lacks_used_gradients_which_the_code_then_keeps_is_an_error(rank, clear):
    with pytest.raises(SystemExit):
        descend(interrupted := rank(interrupt=4), CLEARINGS[clear], leaks_into=[4])
    with pytest.raises(StorageError, match=r"may use gradients that were left.*Call optimizer.zero_grad\(\)"):
        descend(rank(interrupted), CLEARINGS[clear], leaks_into=[4])


def test_after_a_request_to_finish_the_code_behind_runs_and_a_later_call_goes_on_exactly(rank):
    calm = run(with_two_datasets, rank())
    done, step, _ = run(with_two_datasets, stopped := rank(finish=2))
    assert (step, done[-1][0]) == (1, "after batches")
    assert run(with_two_datasets, rank(stopped, call="b")) == calm


def test_a_break_ends_this_call_for_good_but_another_call_goes_on(rank):
    def until(limit):
        def program(loop, trace):
            for step in loop.steps(9):
                if step == limit:
                    break

        return program

    assert run(until(4), first := rank())[1] == 4
    assert run(until(4), rank(first))[1] == 4
    assert run(until(6), rank(first, call="b"))[1] == 6


def test_code_that_leaves_on_should_stop_before_its_step_has_that_step_redone(rank):
    weights = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weights], lr=1)

    def train(me):
        with me.resumable(weights=weights, optimizer=optimizer) as loop:
            for _ in loop.steps(4):
                if me.should_stop():
                    break
                weights.grad = torch.ones(())
                optimizer.step()
                loop.save()

    interrupted = rank()
    interrupted._channel._actions = [ActAt("interrupt", poll=99, call=3)]
    with pytest.raises(SystemExit):
        train(interrupted)
    train(rank(interrupted))
    assert weights == -4


def test_a_change_after_a_save_is_saved_too(rank):
    me, trace = rank(), Trace()
    with pytest.raises(KeyError), me.resumable(trace=trace) as loop:  # noqa: PT012
        for step in loop.steps(2):
            if step == 2:
                raise KeyError
            loop.save({"loss": 1})
            trace.add("late")
    assert me.latest_checkpoint().metrics == {"loss": 1}
    assert me.latest_checkpoint().state_dict("trace") == {"done": trace.done}


def net(width=3, name="0", dtype=torch.float32):
    return nn.ModuleDict({name: nn.Linear(2, width, dtype=dtype)})


@pytest.mark.parametrize(
    ("model", "optimizer", "difference"),
    [
        (net(4), torch.optim.Adam, r"model.0.weight was saved with shape \(3, 2\), but has \(4, 2\) now"),
        (net(name="1"), torch.optim.Adam, "model.1.weight is not in the checkpoint"),
        (net(dtype=torch.float64), torch.optim.Adam, "model.0.weight was saved as torch.float32"),
        (net(), torch.optim.SGD, "optimizer was saved as Adam, but is SGD now"),
        (net(), lambda all: torch.optim.Adam(list(all)[:1]), r"parameter groups of sizes \[2\], but has \[1\]"),
    ],
)
def test_a_state_that_does_not_fit_is_named_and_left_alone(rank, model, optimizer, difference):
    saved = net()
    with (first := rank()).resumable(model=saved, optimizer=torch.optim.Adam(saved.parameters())):
        pass
    before = next(model.parameters()).clone()
    with pytest.raises(StorageError, match=difference):
        rank(first).resumable(model=model, optimizer=optimizer(model.parameters())).__enter__()
    assert torch.equal(next(model.parameters()), before)


def test_wrappers_tied_weights_and_odd_tensors_come_back(rank):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        model.add_module("module", nn.Linear(1, 1))  # This name belongs to no wrapper.
        model[2].weight = model[0].weight
        odd = {"empty": torch.zeros(0, 2), "half": torch.rand(3, 2).bfloat16().T, "flag": torch.rand(()) < 2}
        return model, odd

    (model, odd), (other, other_odd) = make(), make()
    with (first := rank()).resumable(model=torch.compile(nn.DataParallel(model).eval(), backend="eager"), **odd):
        pass
    last = first.latest_checkpoint()
    assert list(last.state_dict("model")) == list(model.state_dict())
    with rank(first).resumable(model=other, **other_odd):
        torch.testing.assert_close((other.state_dict(), other_odd), (model.state_dict(), odd), rtol=0, atol=0)
    assert not other[1].training
    with pytest.raises(KeyError, match="Did you mean 'model'"):
        last.state_dict("modle")


def test_wrong_use_is_explained(rank):
    with pytest.raises(TypeError, match=r"resumable\(best=...\) is a float"):
        rank().resumable(best=0.5).__enter__()
    with rank().resumable() as loop, pytest.raises(TypeError, match="takes no sampler"):
        loop.batches([1], 1, sampler=[0])


@given(st.integers(0, 40), st.integers(4, 9), st.integers(1, 4), st.integers(1, 4), st.integers(0, 5), st.booleans())
def test_any_two_numbers_of_ranks_take_each_sample_once_in_equally_many_steps(count, size, before, after, cut, drop):
    taken, start = [], 0
    for ranks, limit in ((before, cut), (after, None)):
        bounds = list(Split(size, 0, ranks, drop).bounds(count, start))
        assert len(bounds) == Split(size, 0, ranks, drop).count(count, start)
        for begin, start in bounds[:limit]:
            parts = [Split(size, rank, ranks, drop).local_part(list(range(begin, start))) for rank in range(ranks)]
            assert all(parts)
            taken += itertools.chain(*parts) if start - begin >= ranks else range(begin, start)
    assert sorted(taken) == list(range(count - count % size if drop else count))


def test_a_resume_does_not_load_the_batches_that_it_skips():
    class Noted(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    loaded = []
    batches = [batch.tolist() for batch, _ in Batches(Noted(range(10)), 4, False, 0, 1, {}).load(0, 8)]
    assert batches == [loaded] == [[8, 9]]


def test_ranks_split_one_stream_between_them():
    parts = [[batch.tolist() for batch, _ in Batches(Stream(), 3, True, rank, 2, {}).load(0, 0)] for rank in range(2)]
    assert list(map(len, parts)) == [2, 2]
    assert sorted(sample for part in parts for batch in part for sample in batch) == list(range(7))


def measured(*costs, **more):
    return Schedule(costs=costs, **more).interval


def test_the_interval_follows_the_cost_and_shortens_after_failures():
    assert measured(0.001, 0.001, 0.001) == 0.5
    assert measured(0.095, 0.095, 0.095) == pytest.approx(10)
    assert measured(0.2, 0.2, 0.2, seconds_between_failures=40) == pytest.approx(4)
    assert measured(0.2, 0.2, 0.2, seconds_between_failures=0.1) == pytest.approx(2)
    assert measured(0.095, 5, 0.095) == pytest.approx(10)
    assert measured(0.12, 0.12, 0.12, cost_share=CPU_COST_SHARE) == pytest.approx(5)


def test_short_steps_leave_the_snapshots_less_since_their_boundaries_cost_more():
    intervals = [measured(0.02, 0.02, 0.02, step_seconds=seconds) for seconds in (10, 0.5, 0.01, 0)]
    assert intervals[0] < intervals[1] < intervals[2] == intervals[3] < 2 * intervals[0]


def test_the_interval_grows_again_while_nothing_more_fails():
    failing = Schedule(seconds_between_failures=40, costs=(0.2,) * 3)
    intervals = [failing.without_a_failure_for(seconds).interval for seconds in (10, 160, 36_000)]
    assert intervals == pytest.approx([4, 8, measured(0.2, 0.2, 0.2)])


def test_ranks_that_have_synchronized_take_a_snapshot_a_step_early_but_not_just_after_a_save():
    schedule = Schedule(costs=(0.019,) * 3)
    assert [schedule.is_nearly_due(since, step_seconds=0.6) for since in (1.2, 1.8)] == [False, True]
    assert not schedule.is_nearly_due(0.01, step_seconds=5)


def test_a_snapshot_comes_before_its_interval_is_over_only_after_failures():
    calm, failing = Schedule(costs=(0.019,) * 3), Schedule(costs=(0.2,) * 3, seconds_between_failures=10)
    assert (calm.interval, failing.interval) == pytest.approx((2, 2))
    assert [calm.is_due(since, step_seconds=0.6) for since in (1.2, 1.8, 2.4)] == [False, False, True]
    assert [failing.is_due(since, step_seconds=0.6) for since in (1.2, 1.8, 2.4)] == [False, True, True]


@pytest.mark.parametrize("between_failures", [float("inf"), 10])
def test_the_ranks_synchronize_at_the_first_boundary_at_which_a_snapshot_is_due(between_failures):
    for milliseconds in range(1, 60):
        schedule = Schedule(between_failures, costs=(milliseconds / 1000,) * 3, steps=100)
        steps = schedule.with_next_sync_in(schedule.seconds_until_due(0, 0.61), 1, 0.61).steps
        assert steps == next(step for step in range(1, 100) if schedule.is_due(step * 0.61, 0.61))


def test_one_slow_first_measurement_sets_no_long_interval():
    assert (measured(3), measured(3, 0.0095), measured(3, 0.0095, 0.0095)) == pytest.approx((3, 0.5, 1))


def test_the_interval_follows_a_slowdown_of_the_steps_but_not_their_noise():
    assert slowdown([0.70, 0.69, 0.72], alone=[0.6, 0.61, 0.6]) == pytest.approx(0.09)
    assert slowdown([0.70, 0.55, 0.72], alone=[0.6, 0.71, 0.56]) == 0
    assert measured(0.001, 0.001, 0.001, slowdown=0.095) == pytest.approx(10)
