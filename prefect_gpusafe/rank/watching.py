"""Watches a fit's steps, for the loop and the frameworks alike: it marks them, and keeps NaN out of what is saved."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import RankError
from ..protocol.messages import Marked, NotFinite
from ..protocol.step_marks import StepMark
from . import gpu_work
from .fit import Fit
from .marking import StepMarker
from .random_state import reseed_from_present_state
from .rehearsing import rehearser_of
from .weights import FiniteCheck, Trained

MARKED_STEPS = 4  # This many steps are marked after each snapshot, save and resume. A retry would do those again first.


class Watcher:
    """Sees each step of a fit.

    It is made before the fit's state is restored. All ranks call each method at the same step.
    """

    def __init__(self, fit: Fit, trained: Trained) -> None:
        attempt = fit.saver.assignment.attempt
        self._fit, self._saver, self._nan, self._trained = fit, fit.saver, attempt.nan, trained
        self._finite = FiniteCheck(trained) if attempt.nan.checks else None
        self._marker = StepMarker(trained, fit.fit_id, fit.saver.readbacks)
        self._rehearser = rehearser_of(attempt.rehearsal, fit.saver) if attempt.rehearsal else None
        self._to_mark = 0
        self._step = 0  # the step that is under way, or the last one
        self._is_in_step = False
        self._last_update = 0  # the last step after which no gradients were pending

    @property
    def is_rehearsal(self) -> bool:
        return self._rehearser is not None

    @property
    def skips_any(self) -> bool:
        return bool(self._nan.skipped)

    @property
    def rehearsed_epoch_steps(self) -> int:
        """The steps after which a rehearsal ends each of its first passes, or 0."""
        plan = self._saver.assignment.attempt.rehearsal
        return max(2, plan.steps // 5) if plan else 0

    def compare_also(self, variables: Callable[[], Mapping[str, Any]]) -> None:
        """A rehearsal then compares these values, by their names."""
        self._marker.variables = variables

    def begin(self, step: int, *, was_restored: bool) -> None:
        self._step = self._last_update = step
        if was_restored:
            self.require_finite(was_restored=True)
        self.note_kept()
        if self._rehearser and self._rehearser.begin_fit(self._fit.fit_id, self._trained.state):
            self._mark(0)

    def skips(self, step: int) -> bool:
        """Returns whether the step's batch is passed over.

        Later steps then get new random numbers, which may be data.
        """
        if (self._fit.fit_id, step) not in self._nan.skipped:
            return False
        reseed_from_present_state()
        self._step = self._last_update = step
        return True

    def begin_step(self, step: int, batch: Any) -> None:
        self._saver.channel.profiler.note_step("fit")
        self._step, self._is_in_step = step, True
        if self._to_mark or self._rehearser:
            self._marker.begin_step(batch)

    def cancel_step(self) -> None:
        """A loop without steps gives its epochs as steps. This one has turned out to have steps of its own."""
        self._step, self._is_in_step = 0, False
        self._marker.cancel_step()

    def note_metrics(self, metrics: Mapping[Any, Any]) -> None:
        if self._marker.is_open:
            self._marker.note_metrics(metrics)

    def end_step(self, *, gradients_are_pending: bool = False) -> None:
        """Checks and marks the step that is under way, if there is one."""
        if not self._is_in_step:
            return
        step, self._is_in_step = self._step, False
        if self._is_replay:
            self.require_finite()
            if (self._fit.fit_id, step) == self._nan.replay_until and not self._nan.skipped and self._saver.rank == 0:
                self._saver.channel.warn_once(
                    f"The weights have stayed finite through step {step} this time, so the training goes on: the "
                    "fault did not repeat, and may lie in the hardware."
                )
        if not gradients_are_pending:
            self._last_update = step
        if self._marker.is_open:
            self._to_mark = max(0, self._to_mark - 1)
            self._mark(step)
            if self._rehearser:
                self._rehearser.after_step((self._fit.fit_id, step), self._fit)

    def note_kept(self) -> None:
        """Notes that a resume could go on from here, so that the next steps are marked."""
        self._to_mark = MARKED_STEPS if self._saver.channel.connected else 0
        if self._rehearser:
            self._rehearser.note_kept(self._fit.fit_id)

    def end(self) -> None:
        """The fit has made its last step. In a rehearsal, the process may end here."""
        self._saver.channel.profiler.finish()
        if self._rehearser:
            self._rehearser.end_fit(self._fit.fit_id)

    def start_finite_check(self) -> Callable[[], str | None]:
        """Starts to check this rank's weights as they are now.

        The returned function waits for the GPU, and names a weight that is not finite.
        """
        return self._finite.start() if self._finite else lambda: None

    def require_finite(self, *, was_restored: bool = False) -> None:
        """Raises on all ranks if a weight of any is not finite. It waits for the GPUs."""
        if not self._finite:
            return
        local = self._finite.start()()
        gpu_work.raise_if_aborted()
        if name := self._saver.peers.reduce(local, lambda a, b: a or b):
            step = self._step
            steps = range(min(self._last_update + 1, step), step + 1) if self._is_replay else None
            self._saver.channel.send(NotFinite(self._saver.rank, self._fit.fit_id, step, name, steps, was_restored))
            raise RankError(
                f"The weights are not finite after step {step}, first in {name}. They were not saved. With "
                'on_nan="ignore", a task goes on all the same.',
                retryable=False,
            )

    @property
    def _is_replay(self) -> bool:
        """Whether each step is checked, to find the one that does it."""
        until = self._nan.replay_until
        return until is not None and until[0] == self._fit.fit_id and self._step <= until[1]

    def _mark(self, step: int) -> None:
        def send(mark: StepMark) -> None:
            self._saver.channel.send(Marked(self._saver.rank, mark))

        self._marker.end_step(step, send, with_state=self.is_rehearsal)
        if self.is_rehearsal:
            gpu_work.finish()
            self._saver.readbacks.deliver_finished()
