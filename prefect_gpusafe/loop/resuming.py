"""Opens a loop's iterators, and on a resume brings the code back to its position, with its state and its variables."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import StorageError
from ..rank.fit import Fit
from ..rank.interpreter import flow_of, offset_of
from .data.sources import SourceAt
from .extending import Extension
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
        self._was_told_the_step = self._is_edited = False
        self._after_reading: tuple[Callable[[bool], None], Restorer] | None = None
        self._extension: Extension | None = None  # while the replay lasts

    def close(self) -> None:
        if self._extension:
            self._extension.stop_tracing()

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
            # Both decide where the state is restored again, which all ranks must do together.
            local = restorer.variables.get("last_update", 0), self._state.settings.is_edited
            self._route.last_update, self._is_edited = self._context.peers.reduce(
                local, lambda a, b: (max(a[0], b[0]), a[1] or b[1])
            )
        else:
            self._state.data.layout_2.restore_random_state()
        if restorer:
            self._extension = Extension(cursor, self._route, self._replay, self._restore_final_state)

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
        cursor, replay, extension, is_first = self._cursor, self._replay, self._extension, not self._cursor.has_begun
        entered = cursor.open(line, of_epochs=of_epochs)
        if not extension:
            leg = self._route.begin(entered, entered, arguments, of_epochs=of_epochs)
            return Visit(entered, Relation.AFTER, leg, None, False)
        extension.stop_tracing()
        is_within_a_pass = cursor.in_epoch or wind_down.is_within_a_loop()
        saved, opened, relation = self._find(entered, extension)
        if relation is Relation.BEFORE and not is_within_a_pass and extension.takes_up(saved, is_used_up):
            relation = Relation.AT
        leg, target = self._route.begin(entered, opened, arguments, of_epochs=of_epochs), cursor.target
        assert self._restorer
        assert target
        if not self._passed_over:
            self._restorer.refuse_variables_that_differ_by_rank(self._route.keeper.ignored)
        # The last checkpoint includes the code after the last iterator, so it is restored only where the code goes on.
        # A `while` has to say again whether it does, unless it has done so by the restored step.
        is_asked_again = bool(replay) and not self._was_told_the_step and wind_down.is_within_a_while()
        is_finished = is_asked_again or (target.was_left and extension.was_capped(saved))
        has_ended = target.ended_by and relation is Relation.AT and (is_finished or is_used_up(target))
        is_passed_over = relation is Relation.BEFORE or bool(has_ended)
        leg.asked = saved["asked"] if saved and is_passed_over else 0
        if is_first and self._is_edited and (is_passed_over or relation is Relation.AROUND):
            self._restore_final_state()  # The waypoints' settings follow from what the set-up's have made of it.
        if replay:
            replay.begin(leg, saved, is_passed_over=is_passed_over and not leg.asked)
        extension.is_past_the_end &= relation is Relation.AFTER or is_passed_over
        if is_passed_over and not leg.asked:
            self._pass_over(leg, saved, target, extension)
        return Visit(opened, relation, leg, saved, is_passed_over, is_within_a_pass)

    def _find(self, entered: Opened, extension: Extension) -> tuple[Stored | None, Opened, Relation]:
        """Returns an iterator's saved leg, the visit that it stands for, and its relation to the position."""
        cursor = self._cursor
        saved = self._replay.find(entered, by_site=cursor.is_same_program) if self._replay else None
        if saved and not cursor.is_same_program and not cursor.in_epoch and extension.is_one_more_pass(saved):
            return None, entered, Relation.AFTER
        return saved, *cursor.relate(cursor.skip_to(entered, Opened.from_stored(saved["opened"])) if saved else entered)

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
        goes_on = bool(visit and self._extension and self._extension.is_past_the_end)
        is_new_phase = goes_on and visit and call_chain(visit.leg.site) not in self._passed_over
        if is_new_phase and self._extension and self._context.peers.any(self._extension.changes_weights_twice):
            raise StorageError(
                "The lines after the checkpoint's last iterator had changed the weights, or buffers such as batch "
                "norm's, and this call changes them again on its way to a new one. That may count twice. Nothing was "
                "overwritten. Give the new phase a `with me.resumable(...)` block of its own, or pass the checkpoint "
                "as an argument for a warm start."
            )
        self._restorer, self._replay, self._extension, self._cursor.target = None, None, None, None
        if not (restorer and target):
            return
        leg, saved = (visit.leg, visit.saved) if visit else (None, None)
        if visit and visit.relation is not Relation.AFTER and not (replay and replay.is_exact_at(saved)):
            self._advance_counts(visit, target)
        reopened = replay.end_of(saved) if replay and visit and visit.relation is Relation.AT else None
        with self._context.channel.busy("start"):
            restorer.arrive(undoes_replay=not goes_on)
            if replay and reopened and visit and visit.is_within_a_pass:  # The rest of the pass will run again.
                replay.rewind_settings(reopened)
            self._state.files.note_arrival()
            self._state.variables = self._route
            if replay and leg and after_reading:
                self._after_reading = replay.arrive_after_reading(leg, saved), restorer
            else:
                if replay:
                    replay.arrive(leg, saved, is_past_the_end=goes_on)
                    self._state.phases.schedules.apply_to_schedules()
                if not goes_on:
                    self._last_save.note_restored(restorer.fingerprint_on_arrival(), target)
                restorer.close()
        if replay and reopened:
            replay.rewind_modes_and_random_state(reopened)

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
        self.close()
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

    def _pass_over(self, leg: Leg, saved: Stored | None, target: Position, extension: Extension) -> None:
        """Skips an iterator that had ended before the save.

        It raises Spinning if the code comes here more often than the position has iterators before it.
        """
        self._passed_over[call_chain(leg.site)] += 1
        if self._passed_over[call_chain(leg.site)] > sum(target.iterator) + 1:
            raise Spinning
        is_last = bool(target.ended_by) and leg.opened.numbers == target.iterator[:1]
        if has_ended := is_last or extension.was_last_to_train(saved):
            self._restore_final_state()  # The rest of the block may evaluate or export it.
        if self._replay:
            self._replay.pass_over(leg, saved, target)
        else:
            self._state.data.layout_2.restore_random_state()
            self._route.end(leg, is_now=True)
        if has_ended:
            extension.go_past(leg, is_last=is_last)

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
