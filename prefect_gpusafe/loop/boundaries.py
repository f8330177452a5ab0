"""Acts at a loop's boundaries: where the code asks an iterator for an item, or leaves the block."""

from collections.abc import Callable
from dataclasses import replace

from ..proofs.watching import Watcher
from ..rank.fit import Decision, Fit, FitState, StopReason
from .checkpointer import Checkpointer
from .data.interference import Interference
from .last_save import LastSave
from .position import Cursor, Position
from .progress import ProgressReporter
from .safety import Safety
from .state import State
from .variables.route import Route


class Boundaries:
    """Carries out the fit's decision at each boundary. All ranks call each method together."""

    def __init__(
        self,
        state: State,
        fit: Fit,
        cursor: Cursor,
        route: Route,
        safety: Safety,
        watcher: Watcher,
        checkpointer: Checkpointer,
        last_save: LastSave,
        progress: ProgressReporter,
    ) -> None:
        self._state, self._fit, self._context, self._channel = state, fit, fit.context, fit.context.channel
        self._cursor, self._route, self._safety, self._watcher = cursor, route, safety, watcher
        self._checkpointer, self._last_save, self._progress = checkpointer, last_save, progress
        self._stop_calls = self._channel.calls  # the calls of should_stop() up to the last boundary
        self._most_stop_calls = 0  # the most such calls between two boundaries

    def cross(
        self,
        *,
        is_last: bool,
        is_first: bool = False,
        may_act: bool = True,
        can_resize: bool = True,
        interference: Interference | None = None,
    ) -> None:
        if self._fit.has_stopped:
            return
        position, safety = self._cursor.position, self._safety
        if not can_resize and self._context.assignment.job.options.most_elastic_workers:
            position = replace(position, resize="lossy")
        self._end_step()
        self._most_stop_calls = max(self._most_stop_calls, self._channel.calls - self._stop_calls)
        self._stop_calls = self._channel.calls
        self._progress.report(self._cursor)
        safety.note_boundary(is_first=is_first, is_last=is_last)

        def is_safe() -> bool:
            return safety.is_safe(interference, self._checkpointer.reduce_with_report, is_to_finish=self._is_to_finish)

        self._set_position_of_last_save(position, is_safe)
        if is_last or not may_act:
            return
        if not self._progress.has_begun:
            self._checkpointer.begin()
        is_due = self._progress.has_begun and self._checkpointer.is_due()
        with self._route.reusing_one_walk():
            decision = self._fit.decide(
                snapshot_is_due=is_due,
                can_resize=lambda _: can_resize and safety.outlasts_a_resize(),
                is_safe=is_safe,
            )
            if decision is Decision.SNAPSHOT:
                self._checkpointer.synchronize(position)
                return
        match decision:
            case Decision.SNAPSHOT_NOW:
                self._checkpointer.snapshot_now(position)
            case Decision.SAVE:
                self._last_save.save_if_changed(position, is_timed=True)
            case Decision.STOP:
                self._last_save.save_if_changed(position)
                self._fit.stop()
            case _ if self._is_to_finish and safety.is_unsafe_to_the_end:
                self._stop_where_it_is()

    @property
    def _is_to_finish(self) -> bool:
        return self._fit.state is FitState.STOPPING and self._fit.stop_reason is StopReason.FINISH

    def begin_work(self) -> None:
        self._progress.has_begun = True
        self._last_save.forget()
        self._safety.note_work()
        self._route.keeper.step = self._cursor.position.step
        self._channel.step = self._cursor.position.step or None

    def _end_step(self) -> None:
        self._route.note_updates(self._state.gradients.updates)
        self._state.gradients.note_boundary()
        self._watcher.end_step(gradients_are_pending=self._state.gradients.are_pending)

    def _set_position_of_last_save(self, position: Position, is_safe: Callable[[], bool]) -> None:
        """Gives the last `loop.save()` this boundary as its position, or saves again if the state has changed since."""
        if not self._last_save.lacks_a_position:
            return
        if not is_safe():
            self._fit.keep_soon()
            self._last_save.forget()
        elif self._last_save.save_if_changed(position) and self._context.rank == 0:
            self._channel.say_once(
                "The state or the random state changed after loop.save(), so it is saved again. Call loop.save() "
                "last in a step or an epoch."
            )

    def handle_should_stop(self, *, left_early: bool) -> None:
        """Checks whether the code has stopped by itself, where a step or an epoch has not simply run to its end.

        After `should_stop()`, the step is whole only if it asked once, after its optimizer's step, and then left.
        """
        if self._cursor.is_replaying or self._fit.has_stopped:
            return
        channel, cursor, gradients = self._channel, self._cursor, self._state.gradients
        if left_early:
            self._fit.exit_if_ended_by_sigterm()
        if not self._context.peers.all(channel.told_to_stop and channel.calls > self._stop_calls):
            return
        has_worked = gradients.any_stepped if gradients.are_watched else self._fit.stop_reason is StopReason.FINISH
        asked_once = max(channel.calls - self._stop_calls, self._most_stop_calls) == 1
        within_epoch = cursor.steps is not None and len(cursor.steps.numbers) > 1
        gradients.note_boundary()
        is_whole = left_early and asked_once and has_worked and not within_epoch and not gradients.are_pending
        if self._context.peers.all(is_whole):
            cursor.leave_epochs()
            self._route.leave()
            self._last_save.save_if_changed(cursor.position)
            self._fit.stop()
        else:
            self._stop_where_it_is()

    def _stop_where_it_is(self) -> None:
        """Stops at a boundary that is not safe.

        The result has the weights as they are, and a later call goes on from the last safe boundary.
        """
        self._checkpointer.store_newest()
        if self._fit.stop_reason is StopReason.FINISH:
            self._last_save.save(self._cursor.position.step, None, None)
        self._fit.stop()

    def leave(self) -> None:
        """Crosses the last boundary, which is the end of the block, and saves there."""
        cursor = self._cursor
        left_early = cursor.was_left or cursor.epochs is not None
        self.handle_should_stop(left_early=left_early)
        if self._fit.has_stopped:
            self._checkpointer.wait()
            return
        cursor.leave_epochs()
        if left_early:
            self._watcher.note_left()
        self._end_step()
        self._watcher.end()
        self._route.leave()
        is_lost = self._context.peers.any(left_early and self._route.has_lost_its_place)
        if must_be_redone := is_lost or self._context.peers.any(not self._route.can_be_passed_over):
            self._checkpointer.store_newest()
        ended_by = self._context.assignment.job.call_id
        end = replace(cursor.position, ended_by=ended_by, must_be_redone=must_be_redone, was_left=left_early)
        if is_lost:
            self._last_save.save(end.step, None, None)  # A later call does the last steps again, as a retry does.
        else:
            self._last_save.save_if_changed(end)
        if left_early and self._context.peers.any(self._channel.preempted):
            raise SystemExit("Interrupted, after a last checkpoint.")
