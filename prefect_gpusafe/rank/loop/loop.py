"""The loop that users hold. It acts only at boundaries: where the code asks an iterator for an item, or leaves."""

import contextlib
import linecache
import operator
import sys
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, overload

from ...checkpoints import resume_plan
from ...checkpoints.format import Part, is_key_folder
from ...errors import GPUSafeError, StorageError
from ..changes import Changes, Circumstances
from ..fit import Decision, Fit, StopReason
from ..saving import Saver
from ..watching import Watcher
from .adapters.base import UnkeptAdapter
from .checkpointer import Checkpointer
from .counting import ProgressReporter, advance_enumerates, restore_enumerates
from .data.feeding import Feeding
from .data.sources import SourceAt, batches_of_dataset, batches_of_loader, numbered_steps
from .position import Cursor, Opened, Position, Relation
from .restoring import Restorer
from .state import Fingerprint, State

T = TypeVar("T")

# Code that goes on making iterators that yield nothing is taken to spin after this many, or after a few that are slow.
SPIN_ITERATORS, SLOW_SPIN_ITERATORS, SPIN_SECONDS = 1000, 10, 10


class _Spinning(BaseException):
    """Takes code that would never leave the `with` block to its end."""


@dataclass(frozen=True)
class _LastSave:
    """What the storage holds, for as long as no step has begun since."""

    fingerprint: Fingerprint
    part: Part | None = None  # None for the checkpoint that was restored
    metrics: Mapping[str, Any] | None = None
    is_placed: bool = True  # A boundary has said where a resume from it goes on.


@contextlib.contextmanager
def resumable(parts: Mapping[str, Any], saver: Saver, frame: FrameType) -> Iterator["Loop"]:
    """`frame` is that of the function that holds the `with` block."""
    state, fit = State(parts), Fit(saver, takes_snapshots=saver.assignment.memory is not None)
    for adapter in state.adapters.values():
        if isinstance(adapter, UnkeptAdapter) and saver.rank == 0:
            saver.channel.warn_once(f"This training cannot resume after a failure: {adapter.problem}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(fit.listening())
        loop = Loop(state, fit, frame, stack)
        with contextlib.suppress(_Spinning):
            yield loop
        loop._leave()


class Loop:
    """Get it from `current_rank().resumable(...)`. All ranks must use it in the same way."""

    def __init__(self, state: State, fit: Fit, frame: FrameType, stack: contextlib.ExitStack) -> None:
        self._state, self._fit, self._assignment, self._frame = state, fit, fit.saver.assignment, frame
        self._saver, self._channel = fit.saver, fit.saver.channel
        stack.callback(delattr, self, "_frame")  # The frame holds the loop, and a cycle would keep the model alive.
        self._watcher = Watcher(fit, state.trained())
        self._changes = Changes(self._saver)  # They are said at the first iterator, whose data may have changed too.
        self._restorer = self._restore(stack)
        self._cursor = self._new_cursor()
        pace = self._restorer.pace if self._restorer else {}
        self._checkpointer = Checkpointer(state, fit, self._watcher, pace)
        self._progress = ProgressReporter(self._channel)
        self._last_save: _LastSave | None = None
        self._stop_calls = self._channel.calls  # the calls of should_stop() up to the last boundary
        self._most_stop_calls = 0  # the most such calls between two boundaries
        self._empty_iterators = 0  # the empty iterators that the code has made since a stop, or in the replay
        self._empty_since: float | None = None
        self._feeding = Feeding(state, self._saver, frame)
        stack.enter_context(self._feeding.watching())
        stack.enter_context(state.gradients.watching(self._channel.warn_once))
        stack.enter_context(self._checkpointer.guarding_optimizers())
        stack.enter_context(self._saver.known.around(fit.fit_id, self._cursor.place, self._checkpointer.store_newest))
        stack.callback(setattr, self._saver, "on_report", self._saver.on_report)
        self._saver.on_report = self._watcher.note_metrics
        self._watcher.begin(self._cursor.position.step, was_restored=self._restorer is not None)
        self._note_lead_in()

    @property
    def step(self) -> int:
        """The step under way, from 1. Before the first, the restored step, or 0."""
        target = self._cursor.target
        if (target or self.stopped) and _is_while_statement(sys._getframe(1)):
            # `while loop.step < n` must end after a stop, and must let a replay reach the pass that was under way.
            if self.stopped:
                return sys.maxsize
            if target and target.sites and not target.ended_by:
                return target.first_step
        return self._cursor.step

    @property
    def stopped(self) -> bool:
        """Whether `future.stop()` or the time budget has ended the loop. Its iterators then yield nothing more."""
        return self._fit.has_stopped

    def steps(self, count: int) -> Iterator[int]:
        """Yields 1 to `count`, starting after the restored step."""
        source = numbered_steps(operator.index(count))
        return self._steps(self._frame.f_lineno, lambda *_: source, of_steps=True)

    @overload
    def batches(self, dataset: Iterable[T], /) -> Iterator[T]: ...

    @overload
    def batches(
        self, dataset: Any, batch_size: int, *, shuffle: bool = True, seed: int = 0, **loader_options: Any
    ) -> Iterator[Any]: ...

    def batches(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Iterator[Any]:
        """Yields the batches of one epoch, each of which is one step. A resume goes on within the epoch.

        Without `batch_size`, it takes a DataLoader, or any other iterable of this rank's own batches. With it, it
        takes a dataset, and gives this rank's part of each batch: `batch_size` then counts over all ranks.
        """
        if batch_size is None:
            source = batches_of_loader(dataset, options, self._state, self._saver)
        else:
            most_ranks = self._assignment.job.options.most_elastic_workers
            source = batches_of_dataset(
                dataset, batch_size, options, most_ranks, self._state, self._saver, self._feeding
            )
        return self._steps(self._frame.f_lineno, source, of_steps=False)

    def epochs(self, count: int) -> Iterator[int]:
        """Yields 0 to `count` - 1, starting at the restored epoch."""
        return self._epochs(self._frame.f_lineno, operator.index(count))

    def save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """A checkpoint of the state as it is now. All ranks call it.

        It does nothing after a stop, since the code has then seen only a part of its epoch.
        """
        if not (self._restorer or self.stopped):
            self._save(None, metrics)

    # The iterators

    def _steps(self, line: int, source_at: SourceAt, *, of_steps: bool) -> Generator[Any]:
        cursor, feeding, data = self._cursor, self._feeding, self._state.data
        if not (opened := self._open(line, lambda at: source_at(at).count(at.taken) == 0, of_epochs=False)):
            return
        iterator, relation = opened
        feeding.begin(of_steps=of_steps)
        feeding.note_request()
        if relation is Relation.AT:
            was_told = iterator.numbers == (1,) or not cursor.knows_the_way
            restore_enumerates(cursor.position, self._frame, code_knows_the_step=was_told)
        self._arrive()
        cursor.begin_steps(iterator, relation)
        if not cursor.position.step:
            self._watcher.cancel_step()
        source, start = source_at(cursor.position), cursor.position.taken
        self._changes.warn(data.note_facts(cursor.position, source.facts, is_same_code=cursor.knows_the_way))
        left, items = source.count(start), None
        self._progress.expect(cursor, left, source.count(0))
        while True:
            # The code after an epoch's iterator may need a step to have run, so a stop never leaves one empty.
            may_act = left != 0 and not (items is None and cursor.in_epoch)
            self._boundary(may_act=may_act, can_resize=source.can_resize or not cursor.position.taken)
            feeding.end_request()
            if self.stopped:
                break
            with contextlib.nullcontext() if of_steps else self._channel.stopwatch.timing("data"):
                items = source.load(start) if items is None else items
                item = next(items, None)
            if item is None:
                break
            cursor.take_step(item[1])
            self._begin_work()
            left = left and left - 1
            if self._watcher.skips(cursor.position.step):
                advance_enumerates(1, self._frame)
                continue
            self._watcher.begin_step(cursor.position.step, None if of_steps else item[0])
            yield item[0]
            if cursor.steps is not iterator and not self.stopped:
                raise GPUSafeError(
                    "loop.steps() and loop.batches() cannot be used within a step, and an iterator cannot go on once "
                    "a later one has begun. Use a DataLoader there, or another `with me.resumable(...)`."
                )
            feeding.note_request()
        cursor.steps = None
        self._note_lead_in()

    def _epochs(self, line: int, count: int) -> Generator[int]:
        cursor = self._cursor
        if not (
            opened := self._open(
                line, lambda target: len(target.iterator) == 1 and target.epoch >= count, of_epochs=True
            )
        ):
            return
        iterator, relation = opened
        epoch = 0 if relation is Relation.AFTER else cursor.position.epoch
        self._progress.epochs = count
        if epoch:
            advance_enumerates(epoch, self._frame)
        while True:
            if relation is not Relation.AROUND or epoch >= count:
                self._arrive()
                cursor.before_epoch(iterator, epoch)
                self._boundary(may_act=epoch < count)
                if epoch >= count or self.stopped:
                    break
                self._begin_work()
                if not cursor.position.step:
                    self._watcher.begin_step(epoch + 1, None)
            cursor.enter_epoch(iterator)
            self._note_lead_in()
            try:
                yield epoch
            except GeneratorExit:  # Only a shortcut: with a name on the iterator, this never comes.
                if cursor.epochs is iterator and not self._restorer:
                    cursor.leave_epochs()
                raise
            if cursor.epochs is not iterator:
                raise GPUSafeError("loop.epochs() cannot be used within an epoch.")
            if self._restorer and cursor.knows_the_way:
                return  # The code had left this epoch by `break`, and the position lies after it.
            if not self._restorer:
                self._changes.warn()
            self._handle_should_stop(left_early=cursor.was_left)
            if self.stopped:
                break
            epoch, relation = epoch + 1, Relation.AT
        cursor.epochs = None
        cursor.leave_epochs()
        self._note_lead_in()

    def _open(
        self, line: int, is_used_up: Callable[[Position], bool], *, of_epochs: bool
    ) -> tuple[Opened, Relation] | None:
        """Opens an iterator.

        Returns None for one that yields nothing, since the loop has stopped or resumes at a later one.
        """
        self._handle_should_stop(left_early=self._cursor.was_left)
        iterator, relation = self._cursor.open(line, of_epochs=of_epochs)
        target = self._cursor.target
        # The state of a loop that has ended is that after the rest of its block, which must not count twice.
        has_ended = target and target.ended_by and relation is Relation.AT and is_used_up(target)
        if self.stopped or relation is Relation.BEFORE or has_ended:
            self._refuse_to_spin()
            self._note_lead_in()
            return None
        if not self._progress.has_begun:
            self._channel.training_has_begun()
        return iterator, relation

    # The boundaries

    def _boundary(self, *, may_act: bool, can_resize: bool = True) -> None:
        if self.stopped:
            return
        position = self._cursor.position
        self._end_step()
        self._most_stop_calls = max(self._most_stop_calls, self._channel.calls - self._stop_calls)
        self._stop_calls = self._channel.calls
        self._progress.report(self._cursor)
        self._place_last_save(position)
        if not may_act:
            return
        if not self._progress.has_begun:
            self._checkpointer.begin()
        is_due = self._progress.has_begun and self._checkpointer.is_due()
        match self._fit.decide(snapshot_is_due=is_due, can_resize=lambda _: can_resize, is_safe=self._is_safe):
            case Decision.SNAPSHOT_NOW:
                self._checkpointer.snapshot_now(position)
            case Decision.SNAPSHOT:
                self._checkpointer.synchronize(position)
            case Decision.SAVE:
                self._save_if_changed(position)
            case Decision.STOP:
                self._save_if_changed(position)
                self._fit.stop()

    def _begin_work(self) -> None:
        self._progress.has_begun, self._last_save = True, None
        self._channel.step = self._cursor.position.step or None

    def _end_step(self) -> None:
        self._state.gradients.note_boundary()
        self._watcher.end_step(gradients_are_pending=self._state.gradients.are_pending)

    def _note_lead_in(self) -> None:
        self._state.data.note_lead_in(in_replay=self._restorer is not None)

    def _is_safe(self) -> bool:
        gradients = self._state.gradients
        return not (gradients.are_watched and self._saver.peers.any(gradients.are_pending))

    def _place_last_save(self, position: Position) -> None:
        """A resume from `loop.save()` goes on here, if the state is still the same. Otherwise it is saved again."""
        if not self._last_save or self._last_save.is_placed:
            return
        if not self._is_safe():
            self._fit.keep_soon()
            self._last_save = None
        elif self._save_if_changed(position) and self._saver.rank == 0:
            self._channel.warn_once(
                "The state or the random state changed after loop.save(), so it is saved again. Call loop.save() "
                "last in a step or an epoch."
            )

    def _save_if_changed(self, position: Position) -> bool:
        """Makes this boundary one that the storage can resume from. Returns whether that took a new checkpoint."""
        last, metrics = self._last_save, None
        if last:
            with self._channel.stopwatch.timing("saving"):
                now = self._state.fingerprint(self._state.settled_capture())
            local = now == last.fingerprint, now.has_same_weights(last.fingerprint)
            unchanged, same_weights = self._saver.peers.reduce(local, lambda a, b: (a[0] and b[0], a[1] and b[1]))
            if unchanged:
                if last.part:
                    self._checkpointer.place(last.part, position)
                self._last_save = replace(last, is_placed=True)
                self._fit.note_saved()
                return False
            metrics = last.metrics if same_weights else None
        self._save(position, metrics)
        self._fit.note_saved()
        return True

    def _save(self, position: Position | None, metrics: Mapping[str, Any] | None) -> None:
        captured = self._state.settled_capture()
        with self._channel.stopwatch.timing("saving"):
            fingerprint = self._state.fingerprint(captured)
        part = self._checkpointer.save(captured, position, self._cursor.position.step, metrics)
        self._last_save = _LastSave(fingerprint, part, metrics, is_placed=position is not None)

    def _handle_should_stop(self, *, left_early: bool) -> None:
        """Checks whether the code has stopped by itself, where a step or an epoch has not simply run to its end.

        After `should_stop()`, the step is whole only if it asked once, after its optimizer's step, and then left.
        """
        if self._restorer or self.stopped:
            return
        channel, cursor, gradients = self._channel, self._cursor, self._state.gradients
        if left_early:
            self._fit.exit_if_ended_by_sigterm()
        if not self._saver.peers.all(channel.told_to_stop and channel.calls > self._stop_calls):
            return
        finishes = self._fit.stop_reason is StopReason.FINISH
        has_worked = gradients.any_stepped if gradients.are_watched else finishes
        asked_once = max(channel.calls - self._stop_calls, self._most_stop_calls) == 1
        within_epoch = cursor.steps is not None and len(cursor.steps.numbers) > 1
        gradients.note_boundary()
        if self._saver.peers.all(left_early and asked_once and has_worked and not within_epoch) and self._is_safe():
            cursor.leave_epochs()
            self._save_if_changed(cursor.position)
        else:
            self._checkpointer.store_newest()
            if finishes:  # The result has the weights as they are, and a later call goes on from the snapshot.
                self._save(None, None)
        self._fit.stop()

    def _leave(self) -> None:
        cursor = self._cursor
        self._progress.report(cursor, at_once=True)
        if self._restorer:
            self._leave_in_replay()
            self._changes.warn()
            self._watcher.end()
            return
        left_early = cursor.was_left or cursor.epochs is not None
        self._handle_should_stop(left_early=left_early)
        if self.stopped:
            self._checkpointer.wait()
            return
        cursor.leave_epochs()
        self._end_step()
        self._watcher.end()
        self._save_if_changed(replace(cursor.position, ended_by=self._assignment.job.call_id))
        if left_early and self._saver.peers.any(self._channel.preempted):
            raise SystemExit("Interrupted, after a last checkpoint.")

    def _refuse_to_spin(self) -> None:
        self._empty_iterators += 1
        self._empty_since = self._empty_since or time.monotonic()
        passed = sum(self._cursor.target.iterator) if self._cursor.target else 0
        spins = self._empty_iterators > SPIN_ITERATORS + passed
        if self.stopped and self._empty_iterators > SLOW_SPIN_ITERATORS and not spins:
            spins = self._saver.peers.any(time.monotonic() > self._empty_since + SPIN_SECONDS)
        if spins:
            if self._saver.rank == 0:
                self._channel.warn_once(
                    "The loop has nothing more to yield, but the code keeps making iterators. So the rest of the "
                    "`with` block is skipped. Leave that loop when loop.stopped is true."
                )
            raise _Spinning

    # Resuming

    def _restore(self, stack: contextlib.ExitStack) -> Restorer | None:
        saver, fit_id = self._saver, self._fit.fit_id
        now = Circumstances.now(saver, [saver.code, Path(self._frame.f_code.co_filename)], self._state.settings())
        self._state.circumstances = now
        if offer := saver.known.offers.get(fit_id):
            restorer = stack.enter_context(contextlib.closing(Restorer(self._state, saver)))
            with self._channel.busy("start"):
                restorer.begin(offer, fit_id)
            self._changes = now.go_on_from(restorer.circumstances, restorer.position.step, saver)
            return restorer
        is_first = fit_id == 1 and self._assignment.attempt.number == 1 and is_key_folder(saver.folder)
        if (other := saver.known.unopened(0)) and ((is_chosen := other == saver.known.chosen) or is_first):
            origin, remedy = (
                ("that resume_from names", "choose another")
                if is_chosen
                else ("under this checkpoint_key", "use another key")
            )
            raise StorageError(
                f"The checkpoint of step {other.step} {origin} was not saved by resumable(), so the loop cannot resume "
                "from it. Nothing was overwritten. Load me.latest_checkpoint() before the loop to start from its "
                f"weights, or {remedy}."
            )
        return None

    def _new_cursor(self) -> Cursor:
        source = linecache.getlines(self._frame.f_code.co_filename, self._frame.f_globals)
        # Without the source, nothing shows that the code is the same.
        call = sorted(part for part in self._assignment.job.call.items() if part[0] != resume_plan.ORIGIN_KEY)
        program = zlib.crc32(repr((source, call)).encode()) if source else None
        target = self._restorer.position if self._restorer else None
        if not (target and target.ended_by):
            return Cursor(program, target)
        # A later call goes on after a `break`, unless it is taking up a call that was stopped in a later fit.
        takes_up = target.program == program and self._saver.known.has_unfinished_fit
        return Cursor(program, target, stays_ended=target.ended_by == self._assignment.job.call_id or takes_up)

    def _arrive(self) -> None:
        restorer, self._restorer, self._cursor.target = self._restorer, None, None
        if restorer:
            with self._channel.busy("start"):
                self._last_save = _LastSave(restorer.arrive())
            self._empty_iterators, self._empty_since = 0, None

    def _leave_in_replay(self) -> None:
        is_lost = self._cursor.knows_the_way and not self.stopped
        self._arrive()
        where = f"the iterator in line {self._cursor.position.sites[-1][0]}" if self._cursor.position.sites else ""
        text = f"The loop resumed at step {self.step}, but the code left the `with` block without coming to {where}."
        if is_lost and self._cursor.has_begun:
            raise StorageError(
                f"{text} So the rest of the training was skipped. The way there must not depend on local variables "
                "or on state that the training changes.",
                retryable=True,
            )
        if is_lost and self._saver.rank == 0:
            self._channel.warn_once(text)


def _is_while_statement(frame: FrameType) -> bool:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals).split()[:1] == ["while"]
