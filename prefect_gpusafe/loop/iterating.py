"""The loop's control flow: what each of its iterators does when the code asks it for an item.

A resume passes over an iterator that had ended before its position. Any other is a state machine:

    steps:   ARRIVING ----> AT_BOUNDARY -> LOADING -> IN_BODY -> AT_BOUNDARY -> ...
    epochs:  REENTERING or  AT_BOUNDARY ------------> IN_BODY -> AT_BOUNDARY -> ...

It goes to ENDED when it has no item left, and to WINDING_DOWN after a stop. The code may also leave it by `break` or
`return`, which raises GeneratorExit in IN_BODY.
"""

import contextlib
import enum
import math
from collections.abc import Generator, Iterator
from typing import Any

from ..errors import GPUSafeError
from ..state.adapters.loaders import TorchdataAdapter
from .block import Block
from .data.sources import Source, SourceAt
from .data.uneven import NO_BATCH, LeftByAnother, uneven_step
from .position import Relation
from .resuming import Visit

SHORTENED_EPOCHS = 2


class Phase(enum.Enum):
    ARRIVING = enum.auto()  # The first item is asked for. The replay of a resume ends here.
    REENTERING = enum.auto()  # The position of a resume lies within this epoch, so the replay goes on there.
    AT_BOUNDARY = enum.auto()  # The ranks may take a snapshot, save or stop.
    LOADING = enum.auto()  # The next item is read. After a resume, the loader first catches up with its place.
    IN_BODY = enum.auto()  # The code has the item.
    WINDING_DOWN = enum.auto()  # The fit has stopped. Only a validation still gets items, and the code's loops end.
    ENDED = enum.auto()


def steps(block: Block, line: int, source_at: SourceAt, arguments: tuple[Any, ...]) -> Generator[Any]:
    """`arguments` begin with the loader or the dataset, or with None for plain steps."""
    visit = block.open(line, arguments, lambda at: source_at(at).count(at.taken) == 0, of_epochs=False)
    if visit.is_passed_over:
        yield from block.resume.items_asked_for(visit, source_at)
        return
    block.cursor.begin_steps(visit.opened, visit.relation)
    block.state.data.code_sets_epoch = block.keeper.globals.uses_attribute("set_epoch")
    iterator = _Steps(block, visit, source_at(block.cursor.position))
    try:
        yield from iterator.run()
    except (GeneratorExit, LeftByAnother) as leaving:
        block.watcher.note_left()
        visit.leg.has_more = iterator.has_more
        block.route.note_closed(visit.leg)
        if isinstance(leaving, GeneratorExit):
            raise
    else:
        block.cursor.steps = None
        visit.leg.used_up_at = block.cursor.position.to_json() if arguments[0] is None else None
        block.route.note_used_up(visit.leg)


class _Steps:
    """The method of each phase returns the next phase."""

    def __init__(self, block: Block, visit: Visit, source: Source) -> None:
        self._block, self._cursor, self._visit, self._source = block, block.cursor, visit, source
        self._has_data = visit.leg.source is not None  # It is not `loop.steps()`.
        self._start = block.cursor.position.taken
        self._updates_before = block.state.gradients.updates
        self._items: Iterator[tuple[Any, int]] | None = None  # None until the first is loaded
        self._item: Any = None
        self._left: int | None = None  # the number of items, where that is known
        # A `zip` draws from these loaders just before each boundary, so a save gets their states as of the last step.
        self._drawn_first: list[TorchdataAdapter] = []
        self._loader_states: list[Any] = []

    @property
    def has_more(self) -> bool:
        return self._left != 0

    def run(self) -> Iterator[Any]:
        phase = Phase.WINDING_DOWN if self._block.fit.has_stopped else Phase.ARRIVING
        while phase is not Phase.ENDED:
            match phase:
                case Phase.AT_BOUNDARY:
                    phase = self._cross_boundary()
                case Phase.LOADING:
                    phase = self._load()
                case Phase.IN_BODY:
                    phase = yield from self._step()
                case Phase.ARRIVING:
                    phase = self._arrive()
                case Phase.WINDING_DOWN:
                    phase = yield from self._wind_down()

    def _arrive(self) -> Phase:
        block, cursor, source = self._block, self._cursor, self._source
        block.resume.arrive(self._visit, after_reading=bool(self._start) and self._has_data)
        self._visit.leg.first_step = cursor.position.first_step
        if not cursor.position.step:
            block.watcher.cancel_step()
        block.data_check.begin_pass(cursor, source)
        self._left = source.count(self._start)
        block.progress.expect(cursor, self._left, source.count(0))
        self._drawn_first = [
            adapter
            for adapter in block.state.adapters.values()
            if isinstance(adapter, TorchdataAdapter) and id(adapter.iterator) in self._visit.leg.drawn_first
        ]
        return Phase.AT_BOUNDARY

    def _cross_boundary(self) -> Phase:
        block, cursor, is_first = self._block, self._cursor, self._items is None
        # The code after an epoch's iterator may need a step to have run, so a stop never leaves one empty.
        waits_for_a_step = is_first and (cursor.in_epoch or block.resume.is_reading or bool(self._drawn_first))
        with TorchdataAdapter.holding(self._drawn_first, self._loader_states):
            block.boundaries.cross(
                may_act=not waits_for_a_step,
                is_last=self._left == 0,
                is_first=is_first,
                can_resize=self._source.can_resize or not cursor.position.taken,
                interference=self._source.interference,
            )
        if not (block.fit.has_stopped or self._rehearsal_ends_pass()):
            return Phase.LOADING
        block.resume.caught_up(False)
        return Phase.WINDING_DOWN if block.fit.has_stopped else Phase.ENDED

    def _load(self) -> Phase:
        block, source = self._block, self._source
        with block.context.channel.stopwatch.timing("data") if self._has_data else contextlib.nullcontext():
            if self._items is None:
                self._items = source.load(self._start, block.resume.caught_up)
            loaded = next(self._items, None)
        block.resume.caught_up(True)
        if loaded:
            self._item, taken = loaded
            self._cursor.take_step(taken)
            self._left = self._left - 1 if self._left else None  # A loader may be longer than it says.
            return Phase.IN_BODY
        if self._has_data and not self._cursor.position.taken:
            block.data_check.note_empty_pass(may_spin=block.wind_down.is_within_a_while())
        elif not source.can_resize and block.context.assignment.job.options.most_elastic_workers:
            block.fit.keep_soon()  # A gang that has to shrink within the next epoch goes back to its start.
        return Phase.ENDED

    def _step(self) -> Generator[Any, None, Phase]:
        block, source, position = self._block, self._source, self._cursor.position
        block.boundaries.begin_work()
        block.data_check.note_batch(position, self._item, source.fetch)
        is_skipped = block.watcher.skips(position.step)
        if not is_skipped:
            batch = self._item if self._has_data else None
            block.watcher.begin_step(position.step, batch, source.fetch)
        self._loader_states = [adapter.copy_of_state() for adapter in self._drawn_first]
        if is_skipped or source.is_uneven:
            yield from self._unusual_step(is_skipped=is_skipped)
        else:
            yield self._item
        if self._cursor.steps is not self._visit.opened and not block.fit.has_stopped:
            raise GPUSafeError(
                "loop.steps() and loop.batches() cannot be used within a step, and an iterator cannot go on once "
                "a later one has begun. Use a DataLoader there, or another `with me.resumable(...)`."
            )
        return Phase.AT_BOUNDARY

    def _unusual_step(self, *, is_skipped: bool) -> Iterator[Any]:
        """Handles a step that is passed over for its NaN, or that some ranks have no batch for."""
        block = self._block
        with contextlib.ExitStack() as stack:
            if self._source.is_uneven:
                block.uneven_step = stack.enter_context(uneven_step(block.context.peers, block.save))
                stack.callback(setattr, block, "uneven_step", None)
            if is_skipped and (undoing := block.watcher.undoing(self._cursor.position.step)):
                stack.enter_context(undoing)
                stack.enter_context(block.wind_down.without_updates())
                stack.callback(setattr, block, "is_undoing", False)
                block.is_undoing = True
            if self._item is NO_BATCH:
                return
            if is_skipped and not block.is_undoing:
                block.route.advance_counts(1)
            else:
                yield self._item

    def _wind_down(self) -> Generator[Any, None, Phase]:
        block = self._block
        block.wind_down.refuse_to_spin()
        has_trained = block.state.gradients.updates != self._updates_before
        if not has_trained and (self._items is not None or self._has_data):
            yield from self._validate()
        block.wind_down.end_loops(in_epoch=self._cursor.in_epoch)
        return Phase.ENDED

    def _validate(self) -> Iterator[Any]:
        """Yields all of a pass that trains nothing. One that tries to ends there, without its update."""
        block, gradients = self._block, self._block.state.gradients
        if not (self._updates_before or (gradients.are_watched and self._cursor.position.step)):
            return  # This training uses no gradients, so nothing would tell it from a validation.
        with block.wind_down.without_updates():
            for item, _ in self._source.load(0, lambda _: None) if self._items is None else self._items:
                block.context.channel.report(None, None, {})  # This is no stall.
                yield from () if item is NO_BATCH else (item,)
                if gradients.updates > self._updates_before:
                    return

    def _rehearsal_ends_pass(self) -> bool:
        """A rehearsal shortens the first epochs, since most faults show only after the end of one."""
        block, position, most = self._block, self._cursor.position, self._block.watcher.rehearsed_epoch_steps
        if not most or position.step - position.first_step < most:
            return False
        shortened = math.inf if block.state.data.reads_a_shard else SHORTENED_EPOCHS  # It resumes only between passes.
        if self._cursor.in_epoch:
            is_early = position.epoch < min(shortened, block.progress.epochs - 1)
        else:
            is_early = self._visit.opened.sites[-1][1] <= shortened and block.wind_down.is_within_a_loop()
        return is_early and not block.context.peers.any(block.state.gradients.are_pending)


def epochs(block: Block, line: int, count: int) -> Generator[int]:
    visit = block.open(line, (None, count), lambda at: len(at.iterator) == 1 and at.epoch >= count, of_epochs=True)
    if block.fit.has_stopped:
        block.wind_down.refuse_to_spin()
        block.wind_down.end_loops(in_epoch=False)
    elif not visit.is_passed_over:
        block.progress.epochs = count
        yield from _Epochs(block, visit, count).run()


class _Epochs:
    """The method of each phase returns the next phase."""

    def __init__(self, block: Block, visit: Visit, count: int) -> None:
        self._block, self._cursor, self._visit, self._count = block, block.cursor, visit, count
        self._epoch = 0 if visit.relation is Relation.AFTER else block.cursor.position.epoch

    def run(self) -> Iterator[int]:
        is_reentered = self._visit.relation is Relation.AROUND and self._epoch < self._count
        phase = Phase.REENTERING if is_reentered else Phase.AT_BOUNDARY
        while phase is not Phase.ENDED:
            match phase:
                case Phase.REENTERING:
                    phase = self._reenter()
                case Phase.AT_BOUNDARY:
                    phase = self._cross_boundary()
                case Phase.IN_BODY:
                    phase = yield from self._run_epoch()
                case Phase.WINDING_DOWN:
                    phase = self._end()
                    self._block.wind_down.end_loops(in_epoch=False)

    def _reenter(self) -> Phase:
        self._block.resume.enter_epoch(self._visit)
        self._block.route.begin_epoch(self._visit.leg, is_walked=True)
        return Phase.IN_BODY

    def _cross_boundary(self) -> Phase:
        block, cursor, epoch, is_last = self._block, self._cursor, self._epoch, self._epoch >= self._count
        if is_last and cursor.target and cursor.target.ended_by:
            return self._end()  # No epoch is left, and the last checkpoint includes the code after this iterator.
        block.resume.arrive(self._visit)
        cursor.before_epoch(self._visit.opened, epoch)
        block.route.end(block.route.steps)
        if not is_last:  # Epochs without steps need no waypoint and may be short, so only epochs 0, 1, 2, 4... get one.
            block.route.begin_epoch(self._visit.leg, is_walked=bool(cursor.position.step) or epoch.bit_count() < 2)
        block.boundaries.cross(is_last=is_last)
        if block.fit.has_stopped:
            return Phase.WINDING_DOWN
        if is_last:
            self._visit.leg.used_up_at = cursor.position.to_json()
            return self._end()
        block.boundaries.begin_work()
        if not cursor.position.step:
            block.watcher.begin_step(epoch + 1, None)
        return Phase.IN_BODY

    def _run_epoch(self) -> Generator[int, None, Phase]:
        block, cursor, opened = self._block, self._cursor, self._visit.opened
        cursor.enter_epoch(opened)
        try:
            yield self._epoch
        except GeneratorExit:  # This is only a shortcut. It never comes while a variable holds the iterator.
            if cursor.epochs is opened and not cursor.is_replaying:
                self._leave()
            raise
        if cursor.epochs is not opened:
            raise GPUSafeError("loop.epochs() cannot be used within an epoch.")
        if cursor.is_replaying and cursor.resumes_same_program:
            return Phase.ENDED  # The code had left this epoch by `break`, and the position lies after it.
        if not cursor.is_replaying:
            block.changes.say()
        block.boundaries.handle_should_stop(left_early=cursor.was_left)
        self._epoch += 1
        if block.fit.has_stopped:
            return Phase.WINDING_DOWN
        if self._epoch >= self._count and not cursor.is_replaying and block.route.was_cut_off:
            self._leave()  # A later call goes on within this epoch.
            return Phase.ENDED
        return Phase.AT_BOUNDARY

    def _leave(self) -> None:
        self._cursor.leave_epochs()
        self._block.route.note_closed(self._visit.leg)

    def _end(self) -> Phase:
        self._cursor.epochs = None
        self._cursor.leave_epochs()
        self._block.route.end(self._visit.leg, is_now=True)
        return Phase.ENDED
