"""A later call under a key goes on with the code's own settings, and each fit with its own checkpoints."""

import collections
import math
import time

import pytest
import torch
from in_process import next_attempt
from local import train
from torch import nn
from wrong import SCHEDULES, towards

from prefect_gpusafe import GPUSafeError, RankError, StorageError
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.checkpoints.retention import surplus
from prefect_gpusafe.loop.variables.kinds.containers import MOST_ENTRIES


def test_a_finished_training_is_given_again_only_to_the_same_call(call):
    weight, _ = call(towards, goal=1)
    assert call(towards, goal=1) == (weight, [])
    with pytest.raises(StorageError, match=r"differs in argument goal.*another checkpoint_key.*more steps.*warm start"):
        call(towards, goal=5)
    assert call(towards, goal=5, steps=60)[0] == pytest.approx(5)


def test_a_new_rate_wins_over_the_restore(call):
    weight, _ = call(towards, goal=1, steps=3)
    assert call(towards, goal=5, lr=0.0, steps=6) == (weight, [0, 0, 0])
    assert call(towards, goal=5, lr=0.25, steps=7)[1] == [0.25]


each_way_to_keep_them = pytest.mark.parametrize("given", [("optimizer", "scheduler"), ("optimizer",), ()], ids=str)


@each_way_to_keep_them
@pytest.mark.parametrize("lr", [0.5, 0.1])
@pytest.mark.parametrize("schedule", sorted(SCHEDULES.keys() - {"of 20 steps"}))
def test_a_longer_schedule_goes_on_at_the_rates_that_a_new_run_would_have(call, tmp_path, schedule, lr, given):
    call(towards, goal=1, schedule=schedule, given=given)
    _, rates = call(towards, goal=1, schedule=schedule, steps=30, lr=lr, given=given)
    _, afresh = towards(1, lr, 30, schedule, next_attempt(tmp_path / "new"))
    assert rates == pytest.approx(afresh[20:])


@each_way_to_keep_them
def test_a_schedule_that_has_run_out_and_does_not_follow_the_steps_is_refused(call, given):
    call(towards, goal=1, schedule="of 20 steps", given=given)
    with pytest.raises(StorageError, match="would train at a rate of 0"):
        call(towards, goal=1, schedule="of 20 steps", steps=30, given=given)


@pytest.mark.slow
def test_a_second_phase_starts_afresh_once_the_first_has_trained_further(tmp_path):
    calls = [
        train("wrong:two_phases", kwargs={"first_steps": steps}, folder=tmp_path / "keys" / "a") for steps in (10, 20)
    ]
    assert [ran.result for ran in calls] == [20, 30]


@pytest.mark.parametrize("skips", [True, pytest.param(False, marks=pytest.mark.long)])
def test_each_fold_resumes_from_its_own_checkpoint_whether_or_not_the_code_skips_the_finished_ones(tmp_path, skips):
    assert train("wrong:folds", tmp_path, skips, retries=1, preload=None).result == [1, 2, 3]
    assert sorted(file.name for file in tmp_path.glob("step-2-*")) == ["step-2-3-3", "step-2-3-4"]


def test_an_edit_that_removes_the_iterator_is_an_error_unless_the_training_had_ended(tmp_path):
    def with_steps(me):
        with me.resumable(weight=torch.zeros(())) as loop:
            for _ in loop.steps(4):
                pass

    def without(me):
        with me.resumable(weight=torch.zeros(())):
            pass

    with pytest.raises(SystemExit):
        with_steps(next_attempt(tmp_path, interrupt=3))
    with pytest.raises(StorageError, match="without coming to"):
        without(next_attempt(tmp_path))
    with_steps(next_attempt(tmp_path))
    without(next_attempt(tmp_path))


@pytest.mark.parametrize("rows", [0, 1])
def test_a_training_without_a_batch_fails(tmp_path, rows):
    model = nn.Linear(1, 1)

    def fit():
        optimizer = torch.optim.SGD(model.parameters())
        with next_attempt(tmp_path / "training").resumable(model=model, optimizer=optimizer) as loop:
            for _ in loop.epochs(2):
                for x in loop.batches([torch.ones(1)] * rows):
                    model(x).backward()
                    optimizer.step()
        return loop.step

    if rows:
        assert fit() == 2
    else:
        with pytest.raises(GPUSafeError, match="has made no step"):
            fit()


def test_a_loader_that_is_longer_than_it_says_loses_no_batch(tmp_path):
    class Modest(list):
        def __len__(self):
            return 2

    with next_attempt(tmp_path).resumable(weight=torch.zeros(())) as loop:
        seen = []
        for batch in loop.batches(Modest(range(5))):
            seen.append(batch)
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda model, state: model[1].running_mean.fill_(math.nan), "model.1.running_mean"),
        (lambda model, state: state["exp_avg_sq"].fill_(math.nan), "the exp_avg_sq of optimizer"),
        (lambda model, state: model.bounds.data[1].fill_(math.inf), "model.bounds"),
        (lambda model, state: model[1].running_var.fill_(math.inf), None),
        (lambda model, state: None, None),
    ],
)
def test_buffers_and_the_optimizer_are_checked_and_built_in_infinities_may_stay(tmp_path, spoil, named):
    me, model = next_attempt(tmp_path), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.bounds = nn.Parameter(torch.tensor([-math.inf, 0, math.inf]))
    model.register_buffer("unset", torch.tensor(math.nan))
    optimizer = torch.optim.Adam(model.parameters())

    def fit():
        with me.resumable(model=model, optimizer=optimizer) as loop:
            for _ in loop.steps(1):
                model(torch.randn(4, 2)).sum().backward()
                optimizer.step()
                spoil(model, optimizer.state[model[0].weight])

    if named:
        with pytest.raises(RankError, match=f"first in {named}"):
            fit()
    else:
        fit()
    assert (me.latest_checkpoint() is None) == bool(named)


@each_way_to_keep_them
def test_the_parts_of_a_sequence_of_schedulers_are_not_taken_for_the_whole(call, tmp_path, given):
    def warms_up(lr, steps, me):
        weight, rates = nn.Parameter(torch.zeros(())), []
        optimizer = torch.optim.SGD([weight], lr=lr)
        warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 1, 3)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps - 3)
        scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, [warmup, decay], [3])
        parts = {name: {"optimizer": optimizer, "scheduler": scheduler}[name] for name in given}
        with me.resumable(weight=weight, **parts) as loop:
            loop.ignore("rates")
            for _ in loop.steps(steps):
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                scheduler.step()
        return rates

    call(warms_up, lr=0.5, steps=8)
    assert call(warms_up, lr=0.1, steps=12) == pytest.approx(warms_up(0.1, 12, next_attempt(tmp_path / "new"))[8:])


def test_retention_removes_the_passes_of_an_inner_fit_that_its_loop_has_been_saved_beyond(tmp_path):
    def program(dies_in=None):
        me, outer, trained = next_attempt(tmp_path), torch.zeros(()), []
        with me.resumable(outer=outer) as loop:
            loop.ignore("trained")
            for epoch in loop.epochs(8):
                with me.resumable(inner=(inner := torch.zeros(()))) as probe:
                    probe.ignore("trained")
                    for _ in probe.steps(2):
                        inner += epoch
                        trained.append(epoch)
                for _ in loop.steps(2):
                    if loop.step == dies_in:
                        raise KeyboardInterrupt
                    outer += inner
                    loop.save()
        return int(outer), sorted(set(trained))

    with pytest.raises(KeyboardInterrupt):
        program(dies_in=12)
    stored = scan(str(tmp_path)).stored
    assert len({saved.fit_id for saved in stored}) == 1 + 6
    for saved in surplus(stored, 1, None):
        saved.delete()
    assert len({saved.fit_id for saved in scan(str(tmp_path)).stored}) == 1 + 2, (
        "that of this epoch, and the one before"
    )
    assert program() == (4 * sum(range(8)), [6, 7])


@pytest.mark.parametrize("is_made_in_the_block", [False, True])
@pytest.mark.parametrize("base", [list, collections.deque, set, dict])
def test_a_new_setting_in_a_container_that_the_training_fills_wins_over_the_restore(call, base, is_made_in_the_block):
    class Buffer(base):
        def __init__(self, scale):
            super().__init__()
            self.scale, self.added = scale, 0

        def put(self, step):
            item, self.added = (step, self.scale), self.added + 1
            self.update([(item, None)]) if base is dict else self.add(item) if base is set else self.append(item)

    def fill(scale, steps, me):
        buffer = None if is_made_in_the_block else Buffer(scale)
        with me.resumable(weight=torch.zeros(())) as loop:
            buffer = Buffer(scale) if buffer is None else buffer
            for step in loop.steps(steps):
                buffer.put(step)
        return sorted(buffer), buffer.added

    call(fill, scale=0.5, steps=2)
    assert call(fill, scale=0.25, steps=3) == ([(1, 0.5), (2, 0.5), (3, 0.25)], 3)


@pytest.mark.parametrize("is_made_in_the_block", [False, True])
def test_a_new_setting_in_a_list_wins_where_the_training_changes_only_its_other_items(call, is_made_in_the_block):
    def anneal(fixed, steps, me):
        weights = None if is_made_in_the_block else [fixed, 8.0]
        with me.resumable(weight=torch.zeros(())) as loop:
            weights = weights or [fixed, 8.0]
            for _ in loop.steps(steps):
                weights[1] /= 2
        return weights

    call(anneal, fixed=0.5, steps=2)
    assert call(anneal, fixed=0.25, steps=3) == [0.25, 1.0]


def test_a_list_that_begins_with_a_reading_of_the_clock_keeps_its_length(call):
    def timed(steps, me):
        with me.resumable(weight=torch.zeros(())) as loop:
            times = [time.time()]
            for _ in loop.steps(steps):
                times.append(time.time())
        return len(times)

    assert [call(timed, steps=steps) for steps in (2, 3)] == [3, 4]


def test_a_new_setting_wins_in_a_long_configuration_that_the_training_writes_to(call):
    def configured(scale, steps, me):
        config = {f"option {number}": number for number in range(1000)} | {"scale": scale, "total": 0}
        with me.resumable(weight=torch.zeros(())) as loop:
            for _ in loop.steps(steps):
                config["total"] += config["scale"]
        return config["total"]

    call(configured, scale=1, steps=2)
    assert call(configured, scale=10, steps=3) == 12


def test_a_dict_that_grows_past_the_limit_of_single_entries_is_kept(call):
    def counted(steps, me):
        seen = {}
        with me.resumable(weight=torch.zeros(())) as loop:
            for step in loop.steps(steps):
                seen |= {f"{step} {number}": step for number in range(MOST_ENTRIES // 2 + 1)}
        return sorted(set(seen.values()))

    assert [call(counted, steps=steps) for steps in (1, 2, 3)] == [[1], [1, 2], [1, 2, 3]]
