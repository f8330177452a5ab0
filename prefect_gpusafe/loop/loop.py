"""The loop that users hold, and its iterators."""

import contextlib
import functools
import linecache
import math
import operator
import sys
import types
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from ..checkpoints import resume_plan
from ..checkpoints.format import is_key_folder
from ..errors import GPUSafeError, StorageError
from ..proofs.changes import Changes, Circumstances
from ..proofs.watching import Watcher
from ..rank.fit import Fit
from ..rank.interpreter import variables_in
from ..rank.saving import Saver
from ..state.adapters.loaders import TorchdataAdapter
from ..state.settings import Settings
from .boundaries import Boundaries
from .checkpointer import Checkpointer
from .data.checking import DataCheck
from .data.sources import Source, SourceAt, batches_of_dataset, batches_of_loader, numbered_steps
from .data.stand_in import LoopLoader
from .data.uneven import NO_BATCH, LeftByAnother, Uneven, UnevenStep, uneven_step
from .last_save import LastSave
from .position import Cursor, Position, Relation
from .progress import ProgressReporter
from .restoring import Restorer
from .resuming import Resume, Visit
from .safety import Safety
from .state import State
from .variables.keeper import Keeper
from .variables.route import Route
from .variables.scopes import holder_of_with
from .winding_down import Spinning, WindDown

T = TypeVar("T")

SHORTENED_EPOCHS = 2


@contextlib.contextmanager
def resumable(parts: Mapping[str, Any], saver: Saver) -> Iterator["Loop"]:
    state = State(parts)
    fit = Fit(saver, state.trained().checksums, takes_snapshots=saver.assignment.memory is not None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fit.listening())
        loop = Loop(state, fit, holder_of_with(sys._getframe(1)), stack)
        try:
            yield loop
        except Spinning:
            if saver.rank == 0:
                saver.channel.warn_once(
                    "The loop has nothing more to yield, but the code keeps making iterators. So the rest of the "
                    "`with` block is skipped. Leave that loop when loop.stopped is true."
                )
        loop._leave()


class Loop:
    """Get it from `current_rank().resumable(...)`. All ranks must use it in the same way."""

    def __init__(self, state: State, fit: Fit, frame: types.FrameType, stack: contextlib.ExitStack) -> None:
        """`frame` is that of the function that holds the `with` block."""
        self._state, self._fit, self._assignment = state, fit, fit.saver.assignment
        self._saver, self._channel = fit.saver, fit.saver.channel
        self._watcher = Watcher(fit, state.trained())
        self._changes = Changes(self._saver)  # They are said at the first iterator, whose data may have changed too.
        state.schedules = Settings.of_schedules(
            variables_in(frame), [adapter.part for adapter in state.adapters.values()]
        )
        restorer = self._restore(frame, stack)
        state.settings.values |= state.schedules.values | state.settings.values
        self._cursor = self._new_cursor(frame, restorer.position if restorer else None)
        self._keeper = stack.enter_context(
            contextlib.closing(
                Keeper(frame, state.given, self._saver.redact, is_resume=bool(restorer and restorer.variables))
            )
        )
        self._route = stack.enter_context(contextlib.closing(Route(self._keeper)))
        self._checkpointer = Checkpointer(state, fit, self._watcher, restorer.pace if restorer else {})
        self._last_save = LastSave(state, fit, self._checkpointer)
        self._wind_down = WindDown(self._keeper, stack)
        safety = Safety(self._route, state, self._checkpointer.pace, self._saver, self._wind_down.is_within_a_loop)
        self._resume = Resume(restorer, state, self._cursor, self._route, self._last_save, fit)
        self._data_check = DataCheck(state, self._saver, self._changes)
        self._uneven_step: UnevenStep | None = None
        self._is_undoing = False  # The step under way is to have no effect.
        self._progress = ProgressReporter(self._channel)
        self._boundaries = Boundaries(
            state,
            fit,
            self._cursor,
            self._route,
            safety,
            self._watcher,
            self._checkpointer,
            self._last_save,
            self._progress,
        )
        stack.enter_context(state.gradients.watching())
        stack.enter_context(state.files.watching(self._resume.repeats_earlier_lines, self._is_past_set_up))
        stack.enter_context(self._checkpointer.guarding_optimizers())
        stack.enter_context(self._saver.fit_ids.around(fit.fit_id, self._cursor.place, self._checkpointer.store_newest))
        stack.callback(setattr, self._saver, "on_report", self._saver.on_report)
        self._saver.on_report = self._watcher.note_metrics
        self._watcher.begin(self._cursor.position.step, self._changes, was_restored=restorer is not None)
        self._watcher.compare_also(functools.partial(self._route.leaves, only_carried=False))
        self._resume.set_out()

    @property
    def step(self) -> int:
        """The step under way, from 1. Before the first, the restored step, or 0."""
        return self._resume.step_seen_by_code() if self._cursor.target else self._cursor.position.step

    @property
    def stopped(self) -> bool:
        """Whether `future.stop()` or the time budget has ended the loop. It then trains nothing more."""
        return self._fit.has_stopped

    def steps(self, count: int) -> Iterator[int]:
        """Yields 1 to `count`, starting after the restored step."""
        source = numbered_steps(count := operator.index(count))
        return self._steps(self._line, lambda *_: source, (None, count))

    @overload
    def batches(self, dataset: Iterable[T], /, *, uneven: Uneven = None) -> LoopLoader[T]: ...

    @overload
    def batches(
        self, dataset: Any, batch_size: int, *, shuffle: bool = True, seed: int = 0, **loader_options: Any
    ) -> LoopLoader[Any]: ...

    def batches(self, dataset: Any, batch_size: int | None = None, **options: Any) -> LoopLoader[Any]:
        """Stands in for a loader. Each of its batches is one step, and a resume goes on within the epoch.

        Without `batch_size`, it takes a DataLoader, or any other iterable of this rank's own batches. With it, it
        takes a dataset, and gives this rank's part of each batch: `batch_size` then counts over all ranks.

        Where the ranks' loaders have unequal lengths, `uneven="drop"` ends all with the first, and "keep" lets each go
        to its own end.
        """
        arguments = (dataset, batch_size, *options, *options.values())
        if batch_size is None:
            source = batches_of_loader(dataset, options, self._state, self._saver)
            loader, length = dataset, functools.partial(len, dataset)
        else:
            most_ranks = self._assignment.job.options.most_elastic_workers
            source, batches = batches_of_dataset(dataset, batch_size, options, most_ranks, self._state, self._saver)
            loader, length = (
                types.SimpleNamespace(dataset=dataset, batch_size=batch_size),
                functools.partial(len, batches),
            )
        return LoopLoader(loader, length, functools.partial(self._steps, self._line, source, arguments))

    def epochs(self, count: int) -> Iterator[int]:
        """Yields 0 to `count` - 1, starting at the restored epoch."""
        return self._epochs(self._line, operator.index(count))

    def save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """A checkpoint of the state as it is now. All ranks call it.

        It does nothing after a stop, since the code has then trained on only a part of its epoch.
        """
        if self._uneven_step:
            self._uneven_step.note_save(metrics)
        elif not (self._cursor.target or self.stopped or self._is_undoing):
            self._last_save.save(self._cursor.position.step, None, metrics)

    def ignore(self, *names: str) -> None:
        """Says that these variables do not matter to the training, so that they are neither kept nor judged.

        Example:
            loop.ignore("previews", "self.cache")
        """
        for name in names:
            if not (isinstance(name, str) and all(map(str.isidentifier, name.strip().split(".")))):
                what = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
                raise TypeError(f'loop.ignore() takes names, such as "previews" or "self.cache", and not {what}.')
            self._keeper.ignored.add(name.strip())

    # The iterators

    @property
    def _line(self) -> int:
        return self._keeper.holder.f_lineno

    def _steps(self, line: int, source_at: SourceAt, arguments: tuple[Any, ...]) -> Generator[Any]:
        """`arguments` begin with the loader or the dataset, or with None for plain steps."""
        cursor = self._cursor
        visit = self._open(line, arguments, lambda at: source_at(at).count(at.taken) == 0, of_epochs=False)
        if visit.is_passed_over:
            yield from self._resume.items_asked_for(visit, source_at)
            return
        cursor.begin_steps(visit.opened, visit.relation)
        self._state.data.code_sets_epoch = self._keeper.globals.uses_attribute("set_epoch")
        source = source_at(cursor.position)
        updates = self._state.gradients.updates
        try:
            rest = None if self.stopped else (yield from self._train(visit, source))
            if self.stopped:
                self._wind_down.refuse_to_spin()
                if self._state.gradients.updates == updates and (rest is not None or visit.leg.source is not None):
                    yield from self._validate(source, rest)
                self._wind_down.end_loops(in_epoch=cursor.in_epoch)
        except (GeneratorExit, LeftByAnother) as leaving:
            self._watcher.note_left()
            self._route.note_closed(visit.leg)
            if isinstance(leaving, GeneratorExit):
                raise
            return
        cursor.steps = None
        self._route.end(visit.leg, is_now=True)

    def _train(self, visit: Visit, source: Source) -> Generator[Any, None, Iterator[Any] | None]:
        """Yields the steps of one iterator. Returns what is left of them after a stop."""
        cursor, start, of_steps = self._cursor, self._cursor.position.taken, visit.leg.source is None
        self._resume.arrive(visit, after_reading=bool(start) and not of_steps)
        visit.leg.first_step = cursor.position.first_step
        if not cursor.position.step:
            self._watcher.cancel_step()
        self._data_check.begin_pass(cursor, source)
        left, items = source.count(start), None
        self._progress.expect(cursor, left, source.count(0))
        adapters = self._state.adapters.values()
        drawn_first = [
            adapter
            for adapter in adapters
            if isinstance(adapter, TorchdataAdapter) and id(adapter.iterator) in visit.leg.drawn_first
        ]
        held: list[Any] = []  # their states as the last step had them
        while True:
            # The code after an epoch's iterator may need a step to have run, so a stop never leaves one empty.
            waits_for_a_step = items is None and (cursor.in_epoch or self._resume.is_reading or bool(drawn_first))
            with TorchdataAdapter.holding(drawn_first, held):
                can_resize = source.can_resize or not cursor.position.taken
                self._boundaries.cross(
                    may_act=not waits_for_a_step, is_last=left == 0, is_first=items is None, can_resize=can_resize
                )
            if self.stopped or self._rehearsal_ends_pass(visit):
                self._resume.caught_up(False)
                return items
            with contextlib.nullcontext() if of_steps else self._channel.stopwatch.timing("data"):
                items = source.load(start, self._resume.caught_up) if items is None else items
                item = next(items, None)
            self._resume.caught_up(True)
            if item is None:
                self._end_pass(source, is_empty=not (of_steps or cursor.position.taken))
                return None
            cursor.take_step(item[1])
            self._boundaries.begin_work()
            left = left - 1 if left else None  # A loader may be longer than it says.
            self._data_check.note_batch(cursor.position, item[0], source.fetch)
            is_skipped = self._watcher.skips(cursor.position.step)
            if not is_skipped:
                self._watcher.begin_step(cursor.position.step, None if of_steps else item[0], source.fetch)
            held = [adapter.copy_of_state() for adapter in drawn_first]
            if is_skipped or source.is_uneven:
                yield from self._unusual_step(item[0], is_skipped=is_skipped, is_uneven=source.is_uneven)
            else:
                yield item[0]
            if cursor.steps is not visit.opened and not self.stopped:
                raise GPUSafeError(
                    "loop.steps() and loop.batches() cannot be used within a step, and an iterator cannot go on once "
                    "a later one has begun. Use a DataLoader there, or another `with me.resumable(...)`."
                )

    def _unusual_step(self, item: Any, *, is_skipped: bool, is_uneven: bool) -> Iterator[Any]:
        """Handles a step that is passed over for its NaN, or that some ranks have no batch for."""
        with contextlib.ExitStack() as stack:
            if is_uneven:
                self._uneven_step = stack.enter_context(uneven_step(self._saver.peers, self.save))
                stack.callback(setattr, self, "_uneven_step", None)
            if is_skipped and (undoing := self._watcher.undoing(self.step)):
                stack.enter_context(undoing)
                stack.enter_context(self._wind_down.without_updates())
                stack.callback(setattr, self, "_is_undoing", False)
                self._is_undoing = True
            if item is not NO_BATCH and is_skipped and not self._is_undoing:
                self._route.advance_counts(1)
            elif item is not NO_BATCH:
                yield item

    def _end_pass(self, source: Source, *, is_empty: bool) -> None:
        if is_empty:
            self._data_check.note_empty_pass(may_spin=self._wind_down.is_within_a_while())
        elif not source.can_resize and self._assignment.job.options.most_elastic_workers:
            self._fit.keep_soon()  # A gang that has to shrink within the next epoch goes back to its start.

    def _validate(self, source: Source, rest: Iterator[Any] | None) -> Iterator[Any]:
        """After a stop, yields all of a pass that trains nothing. One that tries to ends there, without its update."""
        gradients = self._state.gradients
        updates = gradients.updates
        if not (updates or (gradients.are_watched and self._cursor.position.step)):
            return  # This training uses no gradients, so nothing would tell it from a validation.
        with self._wind_down.without_updates():
            for item, _ in source.load(0, lambda _: None) if rest is None else rest:
                self._channel.report(None, None, {})  # This is no stall.
                yield from () if item is NO_BATCH else (item,)
                if gradients.updates > updates:
                    return

    def _rehearsal_ends_pass(self, visit: Visit) -> bool:
        """A rehearsal shortens the first epochs, since most faults show only after the end of one."""
        position, most = self._cursor.position, self._watcher.rehearsed_epoch_steps
        if not most or position.step - position.first_step < most:
            return False
        shortened = math.inf if self._state.data.reads_a_shard else SHORTENED_EPOCHS  # It resumes only between passes.
        if self._cursor.in_epoch:
            is_early = position.epoch < min(shortened, self._progress.epochs - 1)
        else:
            is_early = visit.opened.sites[-1][1] <= shortened and self._wind_down.is_within_a_loop()
        return is_early and not self._saver.peers.any(self._state.gradients.are_pending)

    def _epochs(self, line: int, count: int) -> Generator[int]:
        cursor = self._cursor
        visit = self._open(line, (None, count), lambda at: len(at.iterator) == 1 and at.epoch >= count, of_epochs=True)
        if self.stopped:
            self._wind_down.refuse_to_spin()
            self._wind_down.end_loops(in_epoch=False)
        if visit.is_passed_over or self.stopped:
            return
        iterator, relation = visit.opened, visit.relation
        epoch = 0 if relation is Relation.AFTER else cursor.position.epoch
        self._progress.epochs = count
        while True:
            if relation is Relation.AROUND and epoch < count:
                self._resume.enter_epoch(visit)
                self._route.begin_epoch(visit.leg, is_looked_at=True)
            else:
                self._resume.arrive(visit)
                cursor.before_epoch(iterator, epoch)
                self._route.end(self._route.steps)
                if epoch < count:  # Epochs without steps need no waypoint, and may be short.
                    self._route.begin_epoch(
                        visit.leg, is_looked_at=bool(cursor.position.step) or not epoch & (epoch - 1)
                    )
                self._boundaries.cross(is_last=epoch >= count)
                if epoch >= count or self.stopped:
                    break
                self._boundaries.begin_work()
                if not cursor.position.step:
                    self._watcher.begin_step(epoch + 1, None)
            cursor.enter_epoch(iterator)
            try:
                yield epoch
            except GeneratorExit:  # Only a shortcut: with a name on the iterator, this never comes.
                if cursor.epochs is iterator and not cursor.target:
                    cursor.leave_epochs()
                    self._route.note_closed(visit.leg)
                raise
            if cursor.epochs is not iterator:
                raise GPUSafeError("loop.epochs() cannot be used within an epoch.")
            if cursor.target and cursor.resumes_same_program:
                return  # The code had left this epoch by `break`, and the position lies after it.
            if not cursor.target:
                self._changes.say()
            self._boundaries.handle_should_stop(left_early=cursor.was_left)
            if self.stopped:
                break
            epoch, relation = epoch + 1, Relation.AT
        cursor.epochs = None
        cursor.leave_epochs()
        self._route.end(visit.leg, is_now=True)
        if self.stopped:
            self._wind_down.end_loops(in_epoch=False)

    def _open(
        self, line: int, arguments: tuple[Any, ...], is_used_up: Callable[[Position], bool], *, of_epochs: bool
    ) -> Visit:
        self._boundaries.handle_should_stop(left_early=self._cursor.was_left)
        self._route.is_judging = not self.stopped
        if not self._cursor.has_begun:
            self._state.settings.note_set_up()
        visit = self._resume.open(line, arguments, is_used_up, self._wind_down, of_epochs=of_epochs)
        if not (visit.is_passed_over or self.stopped or self._progress.has_begun):
            self._channel.training_has_begun()
        return visit

    def _is_past_set_up(self) -> bool:
        return self._cursor.has_begun or self._wind_down.is_within_a_loop()

    def _leave(self) -> None:
        self._progress.report(self._cursor, at_once=True)
        if self._cursor.target:
            self._resume.leave(is_stopped=self.stopped)
            self._changes.say()
            self._watcher.end()
        else:
            self._data_check.require_training(is_stopped=self.stopped)
            self._boundaries.leave()
        self._fit.end(self._cursor.position.step or self._cursor.position.epoch)

    # The start

    def _restore(self, frame: types.FrameType, stack: contextlib.ExitStack) -> Restorer | None:
        saver, fit_id = self._saver, self._fit.fit_id
        now = Circumstances.now(saver, [saver.code, Path(frame.f_code.co_filename)], self._state.settings)
        self._state.circumstances = now
        if offer := saver.known.offers.get(fit_id):
            restorer = stack.enter_context(contextlib.closing(Restorer(self._state, saver)))
            with self._channel.busy("start"):
                restorer.open(offer, fit_id)
                step, origin = restorer.position.step, saver.known.origin(offer)
                self._changes = now.go_on_from(
                    restorer.circumstances, step, saver, self._state.settings, origin, self._state.schedules
                )
                restorer.begin()
            return restorer
        is_first = fit_id == 1 and self._assignment.attempt.number == 1 and is_key_folder(saver.folder)
        if (other := saver.known.unopened(0)) and ((is_chosen := other == saver.known.chosen) or is_first):
            source, remedy = (
                ("that resume_from names", "choose another")
                if is_chosen
                else ("under this checkpoint_key", "use another key")
            )
            raise StorageError(
                f"The checkpoint of step {other.step} {source} was not saved by resumable(), so the loop cannot resume "
                "from it. Nothing was overwritten. Load me.latest_checkpoint() before the loop to start from its "
                f"weights, or {remedy}."
            )
        return None

    def _new_cursor(self, frame: types.FrameType, target: Position | None) -> Cursor:
        source = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
        # Without the source, nothing shows that the code is the same.
        call = sorted(part for part in self._assignment.job.call.items() if part[0] != resume_plan.ORIGIN_KEY)
        program = zlib.crc32(repr((source, call)).encode()) if source else None
        if not (target and target.ended_by):
            return Cursor(program, target)
        # A later call goes on after a `break`, unless it is taking up a call that was stopped in a later fit.
        takes_up = target.program == program and resume_plan.has_unfinished_fit(self._saver.known.offers)
        return Cursor(program, target, stays_ended=target.ended_by == self._assignment.job.call_id or takes_up)
