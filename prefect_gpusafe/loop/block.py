"""One run of a `with resumable(...)` block: it restores the state, holds the loop's components, and ends the fit."""

import contextlib
import functools
import linecache
import types
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..checkpoints import resume_plan
from ..checkpoints.format import is_key_folder
from ..errors import StorageError
from ..proofs.changes import Changes, Circumstances
from ..proofs.watching import Watcher
from ..rank.fit import Fit
from ..rank.fit_ids import FitKey
from ..state.gradients import around_optimizer_steps
from .boundaries import Boundaries
from .checkpointer import Checkpointer
from .data.checking import DataCheck
from .data.uneven import UnevenStep
from .last_save import LastSave
from .position import Cursor, Position
from .progress import ProgressReporter
from .restoring import Restorer
from .resuming import Resume, Visit
from .safety import Safety
from .state import State
from .variables.keeper import Keeper
from .variables.route import Route
from .variables.weight_changes import WeightReader
from .winding_down import WindDown


class Block:
    def __init__(self, state: State, fit: Fit, frame: types.FrameType, stack: contextlib.ExitStack) -> None:
        """`frame` is that of the function that holds the `with` block, and `stack` closes at the block's end."""
        self.state, self.fit, self.context = state, fit, fit.context
        self.uneven_step: UnevenStep | None = None  # the step under way, if some ranks have no batch for it
        self.is_undoing = False  # The step under way is to have no effect.
        self.changes = Changes(self.context)  # They are said at the first iterator, whose data may have changed too.

        restorer = self._open_checkpoint(frame, stack)
        measured = restorer.pace if restorer else {}
        self.watcher = Watcher(fit, state.trained(), is_built_finite=measured.get("is_built_finite", False))
        if restorer:
            with self.context.channel.busy("start"):
                restorer.begin()
        self.cursor = self._new_cursor(frame, restorer.position if restorer else None)

        is_resume = bool(restorer and restorer.variables)
        keeper = Keeper(frame, state.given, self._end_set_up, self.context.redact, is_resume=is_resume)
        self.keeper = stack.enter_context(contextlib.closing(keeper))
        route = Route(keeper, state.phases, WeightReader(state.trained()))
        self.route = stack.enter_context(contextlib.closing(route))
        self.checkpointer = Checkpointer(state, fit, self.watcher, measured)
        self.last_save = LastSave(state, fit, self.checkpointer)
        self.wind_down = WindDown(keeper, stack)
        self.resume = Resume(restorer, state, self.cursor, self.route, self.last_save, fit)
        stack.callback(self.resume.close)
        self.data_check = DataCheck(state, self.context, self.changes)
        self.progress = ProgressReporter(self.context.channel)
        safety = Safety(self.route, state, self.checkpointer.pace, self.context, self.wind_down.is_within_a_loop)
        self.boundaries = Boundaries(
            state, fit, self.cursor, self.route, safety, self.watcher, self.checkpointer, self.last_save, self.progress
        )

        self._watch_the_code(stack)
        is_from_storage = restorer is not None and not restorer.is_from_memory
        self.watcher.begin(self.cursor.position.step, self.changes, is_from_storage=is_from_storage)
        self.watcher.compare_also(functools.partial(self.route.leaves, only_carried=False))
        state.set_up.begin(keeper.first_schedulers)
        self.resume.begin_replay()

    def open(
        self, line: int, arguments: tuple[Any, ...], is_used_up: Callable[[Position], bool], *, of_epochs: bool
    ) -> Visit:
        """Registers an iterator when the code asks it for its first item, and returns what a resume knows of it."""
        self.boundaries.handle_should_stop(left_early=self.cursor.was_left)
        self.route.is_judging = not self.fit.has_stopped
        visit = self.resume.open(line, arguments, is_used_up, self.wind_down, of_epochs=of_epochs)
        if not (visit.is_passed_over or self.fit.has_stopped or self.progress.has_begun):
            self.context.channel.training_has_begun()
        return visit

    def save(self, metrics: Mapping[str, Any] | None) -> None:
        if self.uneven_step:
            self.uneven_step.note_save(metrics)
        elif not (self.cursor.is_replaying or self.fit.has_stopped or self.is_undoing):
            self.route.note_updates(self.state.gradients.updates)
            self.last_save.save(self.cursor.position.step, None, metrics)

    def leave(self) -> None:
        """Ends the fit, with a last save unless the block was only replayed. It is not called after an error."""
        self.progress.report(self.cursor, at_once=True)
        if self.cursor.is_replaying:
            self.resume.leave(is_stopped=self.fit.has_stopped)
            self.changes.say()
            self.watcher.end()
        else:
            self.data_check.require_training(is_stopped=self.fit.has_stopped)
            self.boundaries.leave()
        self.fit.end(self.cursor.position.step or self.cursor.position.epoch)

    def _watch_the_code(self, stack: contextlib.ExitStack) -> None:
        """Until the block ends, the loop hears of gradients, files, optimizers' steps, inner fits and reports."""
        state, context, checkpointer = self.state, self.context, self.checkpointer
        stack.enter_context(state.gradients.watching_backward())
        stack.enter_context(state.files.watching(self.resume.repeats_earlier_lines, self._is_past_set_up))
        before = [lambda _: checkpointer.wait_for_copies(), self.watcher.before_update] if state.optimizers else []
        stack.enter_context(around_optimizer_steps(before, [state.gradients.note_step, self.watcher.after_update]))
        stack.enter_context(context.fit_ids.around(self.fit.fit_id, self._fit_key, checkpointer.store_newest))
        stack.callback(setattr, context, "on_report", context.on_report)
        context.on_report = self.watcher.note_metrics

    def _fit_key(self) -> FitKey | None:
        return self.cursor.fit_key(is_outlasted=self.route.is_outlasted)

    def _end_set_up(self, schedulers: Mapping[str, Any]) -> None:
        self.state.phases.schedules = schedules = self.state.set_up.end(schedulers)
        self.changes.note_schedules(schedules)
        if self.state.set_up.has_changed_any:  # A save within the set-up does not say so.
            self.last_save.forget()

    def _is_past_set_up(self) -> bool:
        return self.cursor.has_begun or self.wind_down.is_within_a_loop()

    def _open_checkpoint(self, frame: types.FrameType, stack: contextlib.ExitStack) -> Restorer | None:
        context, fit_id = self.context, self.fit.fit_id
        now = Circumstances.now(context, [context.code, Path(frame.f_code.co_filename)], self.state.settings)
        self.state.circumstances = now
        if offer := context.known.offers.get(fit_id):
            restorer = stack.enter_context(contextlib.closing(Restorer(self.state, context)))
            with context.channel.busy("start"):
                restorer.open(offer, fit_id)
                step, origin = restorer.position.step, context.known.origin(offer)
                self.changes = now.go_on_from(restorer.circumstances, step, context, self.state.settings, origin)
            return restorer
        is_first = fit_id == 1 and self.context.assignment.attempt.number == 1 and is_key_folder(context.folder)
        if (other := context.known.unopened(0)) and ((is_chosen := other == context.known.chosen) or is_first):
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
        call = sorted(part for part in self.context.assignment.job.call.items() if part[0] != resume_plan.ORIGIN_KEY)
        program = zlib.crc32(repr((source, call)).encode()) if source else None
        if not (target and target.ended_by):
            return Cursor(program, target)
        # A later call goes on after a `break`, unless it is taking up a call that was stopped in a later fit, or the
        # loop around this one has gone on from its result.
        takes_up = target.program == program and resume_plan.has_unfinished_fit(self.context.known.offers)
        stays_ended = target.ended_by == self.context.assignment.job.call_id or takes_up
        return Cursor(program, target, stays_ended=stays_ended or (target.was_left and self.fit.is_inner))
