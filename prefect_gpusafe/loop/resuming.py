"""Opens a loop's iterators, and on a resume brings the code back to its position, with its state and its variables."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import StorageError
from ..rank.fit import Fit
from ..rank.interpreter import call_after_each_pass, flow_of, offset_of
from .data.sources import SourceAt
from .last_save import LastSave
from .position import Cursor, Opened, Position, Relation
from .restoring import Restorer
from .state import State
from .variables.legs import Leg, Stored
from .variables.rebuilding import Terms
from .variables.replay import Replay
from .variables.route import Route
from .variables.scopes import call_chain, running_frames
from .winding_down import Spinning, WindDown


@dataclass(frozen=True)
class Visit:
    """An iterator from which the code asks its first item."""

    opened: Opened
    relation: Relation
    leg: Leg
    saved: Stored | None  # its leg on the saved route
    is_passed_over: bool
    is_within_a_pass: bool = False  # of the loop's epochs, or of a loop of the code's own


class Resume:
    """Opens iterators, and during a replay passes over those before the saved position."""

    def __init__(
        self, restorer: Restorer | None, state: State, cursor: Cursor, route: Route, last_save: LastSave, fit: Fit
    ) -> None:
        self._restorer, self._state, self._cursor, self._route = restorer, state, cursor, route
        self._last_save, self._context, self._fit_id = last_save, fit.context, fit.fit_id
        self._replay: Replay | None = None  # Checkpoints before layout 3 have no route.
        self._passed_over: Counter[Any] = Counter()
        self._was_told_the_step = False
        self._after_reading: tuple[Callable[[bool], None], Restorer] | None = None
        self._is_past_the_end = False  # A later call has passed over the last iterator of the call before it.
        self._has_ended_last_pass = False  # And its own loop around that iterator has ended that pass.
        self._tracing = contextlib.ExitStack()

    def close(self) -> None:
        self._tracing.close()

    def begin_replay(self) -> None:
        """Prepares the replay, just before the code runs from the top of the block."""
        restorer, cursor = self._restorer, self._cursor
        if not restorer:
            self._state.variables = self._route
        elif restorer.variables:
            is_same_call = cursor.is_same_program and not restorer.is_resized
            is_same_call &= cursor.stays_ended or not restorer.position.ended_by
            terms = Terms(is_same_call, restorer.is_new_rank, self._route.keeper.clocks, self._asks_about_resume)
            self._replay = Replay(restorer.variables, self._route, terms)
        else:
            self._state.data.layout_2.restore_random_state()

    def repeats_earlier_lines(self) -> bool:
        """Returns whether the running lines have run before the save. The set-up of edited code has not."""
        return self._cursor.is_replaying and (self._cursor.is_same_program or self._cursor.has_begun)

    def step_seen_by_code(self) -> int:
        """Returns the step that the code had when it last was where the replay is now.

        Before its first iterator, it is told the restored step. The condition of a loop there is not, since that has
        let the code in before.
        """
        target, keeper = self._cursor.target, self._route.keeper
        assert target
        goes_on = target.ended_by and not self._cursor.stays_ended
        frames = running_frames(keeper.holder)
        if not self._cursor.has_begun and (goes_on or not any(map(self._may_repeat, frames))):
            self._was_told_the_step = True
            return target.step
        if self._replay:
            return self._replay.step
        return target.step if target.ended_by or not target.sites else target.first_step

    def open(
        self,
        line: int,
        arguments: tuple[Any, ...],
        is_used_up: Callable[[Position], bool],
        wind_down: WindDown,
        *,
        of_epochs: bool,
    ) -> Visit:
        self._tracing.close()
        cursor, replay, target = self._cursor, self._replay, self._cursor.target
        is_first = not cursor.has_begun
        opened = entered = cursor.open(line, of_epochs=of_epochs)
        if saved := replay and replay.find(entered, by_site=cursor.is_same_program):
            opened = cursor.skip_to(entered, Opened.from_stored(saved["opened"]))
        opened, relation = cursor.relate(opened)
        leg = self._route.begin(entered, opened, arguments, of_epochs=of_epochs)
        if not target:
            return Visit(opened, relation, leg, None, False)
        assert self._restorer
        if not self._passed_over:
            self._restorer.refuse_variables_that_differ_by_rank(self._route.keeper.ignored)
        # The last checkpoint includes the code after the last iterator, so it is restored only where the code goes on.
        # A `while` has to say again whether it does, unless it has done so by the restored step.
        is_asked_again = bool(replay) and not self._was_told_the_step and wind_down.is_within_a_while()
        is_finished = is_asked_again or (target.was_left and Replay.is_cut_short_in_each_pass(saved or None))
        has_ended = target.ended_by and relation is Relation.AT and (is_finished or is_used_up(target))
        is_passed_over = relation is Relation.BEFORE or bool(has_ended)
        leg.asked = saved["asked"] if saved and is_passed_over else 0
        if replay and is_first and self._state.settings.is_edited and (is_passed_over or relation is Relation.AROUND):
            self._restore_final_state()  # The waypoints' settings follow from what the set-up's have made of it.
        if replay:
            replay.begin(leg, saved or None, is_passed_over=is_passed_over and not leg.asked)
        if is_passed_over and not leg.asked:
            self._pass_over(leg, saved or None, target)
        is_within_a_pass = cursor.in_epoch or wind_down.is_within_a_loop()
        return Visit(opened, relation, leg, saved or None, is_passed_over, is_within_a_pass)

    def items_asked_for(self, visit: Visit, source_at: SourceAt) -> Iterator[Any]:
        """Yields again what the code took by `next` from an iterator that is passed over, as for a look at a batch."""
        if visit.leg.asked:
            data, at = self._state.data, Position(iterator=visit.opened.numbers, sites=visit.opened.sites)
            saved_pass = data.last_pass
            for item, _ in itertools.islice(source_at(at).load(0, lambda _: None), visit.leg.asked):
                data.last_pass = saved_pass
                yield item

    def enter_epoch(self, visit: Visit) -> None:
        """Restores the variables of the start of the epoch in which the saved position lies."""
        if self._replay:
            self._replay.enter_epoch(visit.leg, visit.saved)
        if not (visit.saved and visit.saved["epoch"]):
            self._route.advance_counts(self._cursor.position.epoch)

    def arrive(self, visit: Visit | None, *, after_reading: bool = False) -> None:
        """Ends the replay, if there is one. Without a visit, the code is at the end of its block.

        With `after_reading`, the variables wait for `caught_up`.
        """
        restorer, replay, target = self._restorer, self._replay, self._cursor.target
        self._route.keeper.step = self._cursor.position.step
        self._restorer, self._replay, self._cursor.target = None, None, None
        if not (restorer and target):
            return
        leg, saved = (visit.leg, visit.saved) if visit else (None, None)
        if visit and visit.relation is not Relation.AFTER and not (replay and replay.is_exact_at(saved)):
            self._advance_counts(visit, target)
        goes_on = bool(visit) and self._is_past_the_end
        with self._context.channel.busy("start"):
            restorer.arrive(undoes_replay=not goes_on)
            if replay and visit and visit.relation is Relation.AT and visit.is_within_a_pass:
                replay.reopen_pass(saved)
            self._state.files.note_arrival()
            self._state.variables = self._route
            if not (replay and leg and after_reading):
                if replay:
                    replay.arrive(leg, saved, is_past_the_end=goes_on)
                    self._state.phases.schedules.apply_to_schedules()
                if not goes_on:
                    self._last_save.note_restored(restorer.fingerprint_on_arrival(), target)
                restorer.close()
                return
        self._after_reading = replay.arrive_after_reading(leg, saved), restorer

    @property
    def is_reading(self) -> bool:
        """Whether the variables wait for a loader to be read up to its place."""
        return self._after_reading is not None

    def caught_up(self, reads_ahead: bool) -> None:
        waiting, self._after_reading = self._after_reading, None
        if waiting:
            with contextlib.closing(waiting[1]):
                waiting[0](reads_ahead)
                self._state.phases.schedules.apply_to_schedules()

    def leave(self, *, is_stopped: bool) -> None:
        """Ends a replay that reached the end of the block, and raises if that skipped the rest of the training."""
        self._tracing.close()
        cursor, target = self._cursor, self._cursor.target
        assert target
        if cursor.resumes_same_program and not is_stopped:
            self._replay = None
        self.arrive(None)
        # The restored step may have told the code that all is done.
        has_decided = self._was_told_the_step and not cursor.has_begun
        if not (cursor.has_begun or has_decided):
            self._context.known.note_only_read(self._fit_id)
        if target.iterator and not (target.ended_by or is_stopped or has_decided):
            where = f"the iterator in line {target.sites[-1][0]}" if target.sites else "its iterator"
            raise StorageError(
                f"The loop resumed at step {target.step}, but the code left the `with` block without coming to "
                f"{where}. So the rest of the training was skipped. The way there must not depend on the state that "
                "resumable() was given, since that is restored first. After an edit that has removed an iterator, "
                "start afresh.",
                retryable=cursor.resumes_same_program,
            )

    def _pass_over(self, leg: Leg, saved: Stored | None, target: Position) -> None:
        """Skips an iterator that had ended before the save.

        It raises Spinning if the code comes here more often than the position has iterators before it.
        """
        self._passed_over[call_chain(leg.site)] += 1
        if self._passed_over[call_chain(leg.site)] > sum(target.iterator) + 1:
            raise Spinning
        if is_last := bool(target.ended_by) and leg.opened.numbers == target.iterator[:1]:
            self._restore_final_state()  # The rest of the block may evaluate or export it.
        if self._replay:
            self._replay.pass_over(leg, saved, target)
        else:
            self._state.data.layout_2.restore_random_state()
            self._route.end(leg, is_now=True)
        if is_last and not self._cursor.stays_ended:
            self._go_past_the_end(leg)

    def _go_past_the_end(self, leg: Leg) -> None:
        """Lets a later call keep what its code does on the way to a new iterator, such as setting that epoch's rate.

        The last checkpoint includes the rest of the pass that the code is in. So it is restored where that pass ends.
        """
        self._is_past_the_end, keeper = True, self._route.keeper
        for frame in running_frames(keeper.holder):
            after = keeper.entry if frame is keeper.holder else -1
            end_pass = functools.partial(self._end_pass, leg if frame is keeper.holder else None)
            self._tracing.callback(call_after_each_pass(frame, after, end_pass))

    def _end_pass(self, leg: Leg | None, is_outermost: bool) -> None:
        """`leg` is the last one, where the loop lies in the function with the `with` block."""
        self._restore_final_state()
        if self._replay:
            if leg and is_outermost and not self._has_ended_last_pass:
                self._has_ended_last_pass = True
                self._replay.end_last_pass(leg)
            self._replay.restore_old_tensors()

    def _restore_final_state(self) -> None:
        assert self._restorer
        with self._context.channel.busy("start"):
            self._restorer.undo_replay()

    def _advance_counts(self, visit: Visit, at: Position) -> None:
        """Advances each `enumerate` around this iterator to the position, where the saved variables lack its count.

        A count that already starts at the restored step is left alone.
        """
        if visit.leg is self._route.epochs:
            self._route.advance_counts(at.epoch if visit.relation is Relation.AT else 0)
        elif at.sites and at.taken:  # The first layout did not save where an iterator began.
            own_starts = {at.step, at.step + 1} - {1} if self._was_told_the_step else set()
            self._route.advance_counts(at.step - at.first_step, unless_at=own_starts)

    def _asks_about_resume(self) -> bool:
        return self._was_told_the_step or self._route.keeper.globals.uses_attribute(
            "attempt", "getpid", "latest_checkpoint"
        )

    def _may_repeat(self, frame: Any) -> bool:
        keeper = self._route.keeper
        return flow_of(frame.f_code).may_repeat(offset_of(frame), keeper.entry if frame is keeper.holder else -1)
