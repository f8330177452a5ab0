"""Ordinary code resumes exactly with its variables, or is refused in its first attempt."""

import contextlib
import gc
import importlib
import itertools
import sys
import threading
import weakref

import pytest
import torch
from in_process import ask, next_attempt
from local import rehearse, train, with_room_to_grow
from torch.utils.data import DataLoader

from prefect_gpusafe import GPUSafeError, StorageError
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.common.redaction import Redactor
from prefect_gpusafe.loop.result_files import ResultFiles
from prefect_gpusafe.loop.variables.keeper import Keeper
from prefect_gpusafe.rank import interpreter

KEPT_IN_EACH_STEP = [
    "early_stopping",
    "values_on_the_stack",
    "plain_epochs_that_write_files",
    "appends_rows_and_saves_before_an_iterator",
    "phases_at_one_line",
    "updates_by_hand_with_a_hidden_state",
    "another_optimizer_and_loader_from_the_second_epoch",
    "derives_from_the_state_before_its_first_iterator",
    "a_teacher_from_the_first_phase",
    "a_class_with_a_context_manager",
    "an_exit_stack",
    "makes_functions_and_hooks_on_the_way",
    "trains_on_its_own_predictions",
    "wraps_its_loader_once",
    "looks_at_a_batch_first",
    "draws_from_its_own_generators",
    "kinds_of_data",
    "aliases_stay_aliases",
    "persistent_workers",
    "the_loader_and_the_training_change_each_other",
    "sets_its_own_epochs",
    "things_of_its_process",
    "returns_from_within",
    "has_an_else",
]
KEPT_LESS_OFTEN = [
    "nothing_is_given",
    "takes_a_part_of_each_epoch",
    "sums_in_a_builtin",
    "has_a_file_and_a_second_loader_in_each_plain_epoch",
    "begins_a_pass_when_one_has_ended",
    "keeps_a_graph_over_several_steps",
]

pytestmark = pytest.mark.filterwarnings("ignore:A resume goes back")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """A rank has one thread. A loader that a traceback has kept alive waits this long for each of its workers."""
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Killed(BaseException):
    pass


class Ticks(threading.local):
    """Asks for a save after each step, and kills the attempt in one of them. No resume restores its count."""

    def __init__(self, me, kill_in):
        self.me, self.kill_in, self.count = me, kill_in, 0

    def __call__(self):
        self.count += 1
        if self.count == self.kill_in:
            raise Killed
        ask(self.me, "save")


def attempt(name, folder, kill_in=None):
    """Returns the result, or None after a kill, and the number of steps that it made."""
    sys.modules.pop("ordinary", None)
    tick = Ticks(me := next_attempt(folder), kill_in)
    with contextlib.suppress(Killed):
        return getattr(importlib.import_module("ordinary"), name)(me, tick), tick.count
    return None, tick.count


@pytest.mark.parametrize("name", KEPT_IN_EACH_STEP + KEPT_LESS_OFTEN)
def test_a_training_that_is_killed_again_and_again_ends_the_same(tmp_path, name):
    calm, steps = attempt(name, tmp_path / "calm")
    kill_in = 2 if name in KEPT_IN_EACH_STEP else 5
    results = (attempt(name, tmp_path / "rough", kill_in)[0] for _ in range(2 * steps))
    assert next(filter(None, results)) == calm


@pytest.mark.parametrize("name", KEPT_IN_EACH_STEP + KEPT_LESS_OFTEN)
def test_a_retry_after_the_loop_has_the_variables_that_it_ended_with(tmp_path, name):
    assert attempt(name, tmp_path)[0] == attempt(name, tmp_path)[0]


@pytest.mark.parametrize("name", ["early_stopping", "values_on_the_stack", "draws_from_its_own_generators"])
def test_without_its_variables_it_would_end_otherwise(tmp_path, monkeypatch, name):
    calm, steps = attempt(name, tmp_path / "calm")
    attempt(name, tmp_path / "rough", kill_in=steps - 1)
    monkeypatch.setattr("prefect_gpusafe.loop.variables.rebuilding.Rebuilder.restore", lambda *_: None)
    with contextlib.suppress(IndexError, StorageError, ZeroDivisionError):
        assert attempt(name, tmp_path / "rough")[0] != calm


@pytest.mark.parametrize("name", ["takes_a_part_of_each_epoch", "sums_in_a_builtin"])
def test_a_resume_from_an_unsafe_boundary_would_end_otherwise(tmp_path, monkeypatch, name):
    calm, _ = attempt(name, tmp_path / "calm")
    monkeypatch.setattr("prefect_gpusafe.loop.safety.Safety.is_safe", lambda *_, **__: True)
    attempt(name, tmp_path / "rough", kill_in=2)
    assert attempt(name, tmp_path / "rough")[0] != calm


def test_without_a_watch_on_its_files_a_resume_would_spoil_them(tmp_path, monkeypatch):
    name = "appends_rows_and_saves_before_an_iterator"
    calm, _ = attempt(name, tmp_path / "calm")
    monkeypatch.setattr(ResultFiles, "watching", lambda *_: contextlib.nullcontext())
    attempt(name, tmp_path / "rough", kill_in=5)
    texts, saved = attempt(name, tmp_path / "rough")[0]
    assert (texts != calm[0], saved != calm[1]) == (True, True)


def cycle(loader):
    while True:
        yield from loader


@pytest.mark.parametrize("endless", [iter, cycle, itertools.cycle])
@pytest.mark.parametrize("in_epochs", [False, True])
def test_a_half_read_loader_is_refused_early_with_its_name_unless_it_is_ignored(tmp_path, endless, in_epochs):
    def program(folder, *ignored):
        batches = endless(DataLoader(range(99)))
        with next_attempt(folder).resumable() as loop:
            loop.ignore(*ignored)
            for _ in loop.epochs(3) if in_epochs else range(3):
                for _ in loop.steps(4):
                    steps.append(next(batches))

    steps = []
    with pytest.raises(GPUSafeError, match=r"`batches` is a half-read iterator.*loop\.batches\(\).*loop\.ignore"):
        program(tmp_path / "refused")
    assert len(steps) <= 4
    program(tmp_path / "ignored", "batches")


def test_an_ignored_variable_is_not_restored(tmp_path):
    def program(me):
        holder = torch.nn.Module()
        holder.kept, holder.cache, previews = [], [], []
        with me.resumable() as loop:
            loop.ignore(" previews", "holder.cache")
            for step in loop.steps(4):
                holder.kept.append(step), holder.cache.append(step), previews.append(step)
        return holder.kept, holder.cache, previews

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=3))
    assert program(next_attempt(tmp_path)) == ([1, 2, 3, 4], [3, 4], [3, 4])


@pytest.mark.parametrize("is_secret", [True, False])
def test_a_secret_in_a_variable_does_not_reach_the_checkpoint(tmp_path, is_secret):
    def one_pass(steps, header):
        return [len(header) for _ in steps]

    def program(me, token):
        me._context.redact = Redactor([token] * is_secret)
        with me.resumable() as loop:
            for _ in loop.epochs(2):
                lengths = one_pass(loop.steps(3), f"Bearer {token}")
        return lengths

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=6), "first-token")
    assert any(b"first-token" in file.read_bytes() for file in tmp_path.rglob("*.pt")) != is_secret
    assert program(next_attempt(tmp_path), "the-next-token")[-1] == (21 if is_secret else 18)


def test_ignore_takes_only_names(tmp_path):
    with next_attempt(tmp_path).resumable() as loop, pytest.raises(TypeError, match=r"takes names.*not a list"):
        loop.ignore([1])


@pytest.mark.parametrize("head", ["epochs", "range", "while"])
def test_a_later_call_has_the_old_variables_and_its_own_settings(tmp_path, head):
    def program(me, passes, scale):
        done, history = 0, []
        with me.resumable() as loop:
            step_size, data = 10 * scale, [scale] * 2
            for _ in loop.epochs(passes) if head == "epochs" else range(passes if head == "range" else 1):
                while head == "while" and done < 2 * passes:
                    for x in loop.batches(data):
                        done += 1
                        history.append(x + step_size)
                for x in loop.batches(data) if head != "while" else ():
                    done += 1
                    history.append(x + step_size)
        return done, history

    assert program(next_attempt(tmp_path), 2, 1) == (4, [11] * 4)
    assert program(next_attempt(tmp_path, call="b"), 3, 2) == (6, [11] * 4 + [22] * 2)


def test_the_same_call_on_a_later_night_does_not_run_past_the_end_of_its_while(tmp_path):
    def program(me):
        done = 0
        with me.resumable() as loop:
            while done < 6:
                for _ in loop.steps(4):
                    if (done := done + 1) == 6:
                        break
        return done

    assert program(next_attempt(tmp_path)) == program(next_attempt(tmp_path, call="b")) == 6


def test_the_step_is_never_a_false_number(tmp_path):
    def program(me, seen):
        with me.resumable() as loop:
            loop.ignore("seen")
            restored = loop.step
            while seen.append(loop.step) or loop.step < 6:
                for _ in loop.steps(4):
                    pass
        return restored, loop.step

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=8), [])
    assert program(next_attempt(tmp_path), seen := []) == (7, 8)
    assert seen == [0, 8]


def test_a_backward_pass_through_a_graph_from_before_the_resume_is_an_error(tmp_path):
    def program(me):
        weight = torch.ones(1, requires_grad=True)
        state = torch.ones(1)
        with me.resumable(weight=weight) as loop:
            for _ in loop.steps(4):
                state = state + weight
                state.backward(retain_graph=True)

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=3))
    with pytest.raises(StorageError, match="goes through `state`, whose graph is from before the resume"):
        program(next_attempt(tmp_path))


def test_a_resume_that_finds_a_variable_built_otherwise_says_so(tmp_path):
    def program(me, make):
        holder = {"counts": make()}
        with me.resumable() as loop:
            for step in loop.steps(4):
                holder["counts"].append(step)

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=3), list)
    with pytest.raises(StorageError, match=r"has not built `holder\['counts'\]` as before"):
        program(next_attempt(tmp_path), dict)


def test_a_resume_reads_back_what_it_has_restored(tmp_path, monkeypatch):
    def program(me):
        with me.resumable() as loop:
            return [index for index, _ in enumerate(loop.steps(4))]

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=3))
    monkeypatch.setattr(interpreter, "set_count", lambda *_: None)
    with pytest.raises(StorageError, match="cannot restore the variables"):
        program(next_attempt(tmp_path))


def test_a_later_call_has_a_large_tensor_that_only_the_steps_read(tmp_path):
    def program(me, steps):
        state, firsts = None, []
        with me.resumable() as loop:
            for _ in loop.steps(steps):
                state = torch.ones(1 << 16) if state is None else state + 1
                firsts.append(state[0].item())
        return firsts

    program(next_attempt(tmp_path), 2)
    assert program(next_attempt(tmp_path, call="b"), 4) == [1, 2, 3, 4]


def test_data_that_has_not_changed_is_not_saved_and_a_write_through_data_is(tmp_path):
    def program(me):
        data, average = torch.zeros(1 << 20), torch.zeros(1 << 16)
        with me.resumable() as loop:
            for step in loop.steps(4):
                average.data += step + data[0]
        return average[0].item()

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path, interrupt=3))
    assert scan(str(tmp_path)).stored[0].size < 1 << 19
    assert program(next_attempt(tmp_path)) == 10


def test_the_loop_keeps_no_activation_alive(tmp_path):
    weight, alive = torch.ones(1, requires_grad=True), []
    gc.disable()
    try:
        with (me := next_attempt(tmp_path)).resumable(weight=weight) as loop:
            for _ in loop.epochs(2):
                for _ in loop.steps(3):
                    activation = torch.ones(1 << 16) * weight
                    activation.sum().backward()
                    alive.append(weakref.ref(activation.untyped_storage()))
                    assert sum(reference() is not None for reference in alive) == 1
                    ask(me, "save")
    finally:
        gc.enable()
    assert activation.shape == (1 << 16,)


def test_a_boundary_that_takes_no_snapshot_does_not_look_at_the_variables(tmp_path, monkeypatch):
    looks, look = Ticks(None, None), Keeper.walk

    def counted(*args, **options):
        looks.count += 1
        return look(*args, **options)

    monkeypatch.setattr(Keeper, "walk", counted)
    with next_attempt(tmp_path).resumable() as loop:
        for _ in loop.steps(2000):
            pass
    assert 0 < looks.count < 50


def test_a_save_that_comes_last_in_its_step_or_epoch_is_written_once(tmp_path):
    total = 0
    with next_attempt(tmp_path).resumable() as loop:
        for _ in loop.epochs(2):
            for index, _ in enumerate(loop.batches(range(3))):
                total += index
                if index == 1:
                    loop.save()
            loop.save()
    assert [(saved.step, saved.resumable) for saved in scan(str(tmp_path)).stored] == [
        (step, True) for step in (6, 5, 3, 2)
    ]


def test_a_python_that_keeps_its_frames_otherwise_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(interpreter, "read_variable", lambda *_: None)
    with pytest.raises(GPUSafeError, match="cannot keep variables on Python"):
        interpreter.require_support.__wrapped__()


@pytest.mark.slow
def test_another_number_of_ranks_resumes_only_where_no_variable_differs_by_rank(tmp_path):
    for folder, fail_at in (("within", 4), ("between", 3)):
        train("ordinary:meters_by_rank", fail_at, workers=2, folder=tmp_path / "keys" / folder)
    refused = train("ordinary:meters_by_rank", None, workers=3, folder=tmp_path / "keys" / "within")
    assert "`total` differs from rank to rank" in str(refused.error)
    resumed = train("ordinary:meters_by_rank", None, workers=3, folder=tmp_path / "keys" / "between")
    assert resumed.result == ([66] * 3, 2)


@pytest.mark.slow
def test_what_an_earlier_epoch_has_left_must_not_differ_by_rank_either(tmp_path):
    def resized(is_reduced):
        target, folder = "ordinary:sums_by_rank_between_passes", tmp_path / "keys" / str(is_reduced)
        train(target, 5, is_reduced, workers=2, folder=folder)
        return train(target, None, is_reduced, folder=folder)

    assert "`total` differs from rank to rank" in str(resized(False).error)
    assert resized(True).result == 36


@pytest.mark.slow
def test_a_save_can_be_resumed_from_once_any_rank_is_in_the_next_step():
    assert train("ordinary:fails_after_a_save_while_rank_0_lags", workers=2, retries=1).result == 4


@pytest.mark.slow
def test_a_variable_that_only_the_code_after_the_loop_reads_may_differ_by_rank(tmp_path):
    train("ordinary:returns_its_own_last_sample", 2, workers=2, folder=tmp_path / "keys" / "key")
    assert train("ordinary:returns_its_own_last_sample", 4, folder=tmp_path / "keys" / "key").result == 4


@pytest.mark.long
def test_an_elastic_gang_keeps_only_the_boundaries_that_another_size_can_go_on_from(tmp_path):
    folder = tmp_path / "keys" / "elastic"
    train("ordinary:meters_by_rank", 4, folder=folder, **with_room_to_grow(2, 3) | {"sink": None})
    assert train("ordinary:meters_by_rank", None, workers=3, folder=folder).result == ([66] * 3, 2)


@pytest.mark.long
def test_a_rehearsal_crosses_the_ends_of_two_epochs_and_compares_the_variables():
    [difference] = rehearse("rehearsed:counts_epochs_out_of_sight", preload=[])[0].differences
    assert difference.startswith("Step 9, 2 steps after the restart from a kill: the state of the variable `epochs`")
