"""Watches a fit's steps, for the loop and the frameworks alike: it digests them, and keeps NaN out of what is saved."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from ..errors import RankError, StorageError
from ..protocol.messages import NotFinite, StepAgrees, StepDigested
from ..protocol.step_digests import DIGESTED_STEPS, StepDigest
from ..rank import gpu_work, with_ray
from ..rank.fit import Fit
from ..state.random_state import reseed_from_present_state
from .changes import Changes
from .digests import StepDigester
from .redoing import Redoing
from .rehearsing import rehearser_of
from .samples import Fetch
from .weights import FiniteCheck, Trained

NO_RATE = 1e-9  # Below this share of the rate that the code has set, a schedule has run out.


class Watcher:
    """Sees each step of a fit.

    It is made before the fit's state is restored. All ranks call each method at the same step.
    """

    def __init__(self, fit: Fit, trained: Trained, *, is_built_finite: bool = False) -> None:
        attempt = fit.context.assignment.attempt
        self._fit, self._context, self._nan, self._trained = fit, fit.context, attempt.nan, trained
        self._finite = FiniteCheck(trained, is_built_finite=is_built_finite) if attempt.nan.checks else None
        self._digester = StepDigester(trained, fit.fit_id, fit.context.readbacks)
        self._rehearser = rehearser_of(attempt.rehearsal, fit.context) if attempt.rehearsal else None
        self._to_digest = 0
        self._step = 0  # the step that is under way, or the last one
        self._is_in_step = False
        self._last_update = 0  # the last step after which no gradients were pending
        self._has_left = False  # The code has left its loop in this step.
        self._fetch: Fetch | None = None  # that of this step's batch
        self._changes, self._redoing = Changes(fit.context), Redoing(fit.context)
        self._may_have_run_out = False  # The schedule may have, and no update has shown otherwise yet.

    @property
    def is_rehearsal(self) -> bool:
        return self._rehearser is not None

    @property
    def expects_all_finite(self) -> bool:
        return self._finite is not None and not self._finite.allows_any

    @property
    def skips_any(self) -> bool:
        return bool(self._nan.skipped)

    @property
    def rehearsed_epoch_steps(self) -> int:
        """The steps after which a rehearsal ends each of its first passes, or 0."""
        plan = self._context.assignment.attempt.rehearsal
        return max(2, plan.steps // 5) if plan else 0

    def compare_also(self, variables: Callable[[], Mapping[str, Any]]) -> None:
        """Adds these values, by their names, to what a rehearsal compares."""
        self._digester.variables = variables

    def begin(self, step: int, changes: Changes, *, is_from_storage: bool) -> None:
        """A checkpoint may have been saved without the check for NaN, which this task's snapshots have passed."""
        self._step = self._last_update = step
        self._changes, self._may_have_run_out = changes, changes.is_deliberate
        if is_from_storage:
            self.require_finite(was_restored=True)
        self.note_kept()
        if self._rehearser and self._rehearser.begin_fit(self._fit.fit_id, self._trained.state):
            self._digest(0)

    def skips(self, step: int) -> bool:
        """Returns whether the step's batch is passed over.

        Later steps then get new random numbers, which may be data.
        """
        if (self._fit.fit_id, step) not in self._nan.skipped:
            return False
        reseed_from_present_state()
        self._step = self._last_update = step
        self._context.channel.defers_finish &= self._is_recheck_ahead
        return True

    def undoing(self, step: int) -> contextlib.AbstractContextManager[None] | None:
        """Returns what takes a skipped step back, if its code must run because that leaves the loop."""
        return self._trained.left_unchanged() if (self._fit.fit_id, step) in self._nan.undone else None

    def note_left(self) -> None:
        self._has_left = True

    def begin_step(self, step: int, batch: Any, fetch: Fetch | None = None) -> None:
        self._context.channel.profiler.note_step("fit")
        if fetch and self._fetch and self._is_in_step and step == self._step:
            fetch = dataclasses.replace(fetch, earlier=(*self._fetch.earlier, self._fetch))
        self._step, self._is_in_step, self._has_left, self._fetch = step, True, False, fetch
        self._context.known.has_trained = True
        self._may_have_run_out = self._may_have_run_out and self._has_no_rate()
        if self._to_digest or self._rehearser:
            self._digester.begin_step(batch)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._digests_at(optimizer):
            self._digester.before_update()

    def after_update(self, optimizer: Optimizer) -> None:
        if self._digests_at(optimizer):
            self._digester.after_update()

    def _digests_at(self, optimizer: Optimizer) -> bool:
        """A step is digested at its optimizer's step, except in a rehearsal, which must name the step that differs."""
        given = (other.param_groups is optimizer.param_groups for other in self._trained.optimizers.values())
        return self._digester.is_open and not self._rehearser and any(given) and not gpu_work.is_capturing()

    def cancel_step(self) -> None:
        """Stops counting an epoch as a step, once it has turned out to have steps of its own."""
        self._step, self._is_in_step = 0, False
        self._digester.cancel_step()

    def note_metrics(self, metrics: Mapping[Any, Any]) -> None:
        if self._digester.is_open:
            self._digester.note_metrics(metrics)

    def end_step(self, *, gradients_are_pending: bool = False) -> None:
        """Checks and digests the step that is under way, if there is one."""
        if not self._is_in_step:
            return
        step, self._is_in_step = self._step, False
        if self._is_recheck:
            self.require_finite()
            if (
                (self._fit.fit_id, step) == self._nan.recheck_until
                and not self._nan.skipped
                and self._context.rank == 0
            ):
                self._context.channel.warn_once(
                    f"The weights have stayed finite through step {step} this time, so the training goes on: the "
                    "fault did not repeat, and may lie in the hardware."
                )
        self._context.channel.defers_finish &= self._is_recheck_ahead
        if not gradients_are_pending:
            self._last_update = step
            self._require_a_rate()
        if self._digester.is_open:
            self._to_digest = max(0, self._to_digest - 1)
            self._digest(step, is_update=not gradients_are_pending)
            if self._rehearser:
                self._rehearser.after_step((self._fit.fit_id, step), self._fit, is_update=not gradients_are_pending)

    def note_kept(self) -> None:
        """Notes that a resume could go on from here, so that the next steps are digested."""
        self._to_digest = DIGESTED_STEPS if self._context.channel.connected else 0
        if self._rehearser:
            self._rehearser.note_kept(self._fit.fit_id)

    def end(self) -> None:
        """The fit has made its last step. In a rehearsal, the process may end here."""
        self._context.channel.profiler.finish()
        if self._nan.recheck_until and self._nan.recheck_until[0] == self._fit.fit_id:
            self._context.channel.defers_finish = False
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
        if name := self._context.peers.reduce(local, lambda a, b: a or b):
            step = self._step
            steps = range(min(self._last_update + 1, step), step + 1) if self._is_recheck else None
            found = NotFinite(self._context.rank, self._fit.fit_id, step, name, steps, was_restored, self._has_left)
            self._context.channel.send(found)
            raise RankError(
                f"The weights are not finite after step {step}, first in {name}. They were not saved. With "
                'on_nan="ignore", a task goes on all the same.',
                retryable=False,
            )

    @property
    def _is_recheck(self) -> bool:
        """Whether each step is checked, to find the one that does it."""
        until = self._nan.recheck_until
        return until is not None and until[0] == self._fit.fit_id and self._step <= until[1]

    @property
    def _is_recheck_ahead(self) -> bool:
        until = self._nan.recheck_until
        return until is not None and (until[0] != self._fit.fit_id or self._step < until[1])

    def _has_no_rate(self) -> bool:
        optimizers = [*self._trained.optimizers.values(), *self._changes.other_optimizers]
        rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        least = NO_RATE * self._changes.highest_rate
        return bool(rates) and all(rate is not None and float(rate) < least for rate in rates)

    def _require_a_rate(self) -> None:
        """Raises if a call asks for more steps, but its schedule has ended at a rate of 0."""
        had_none, self._may_have_run_out = self._may_have_run_out, False
        if had_none and self._has_no_rate():
            self._context.channel.refuse(
                StorageError(
                    f"The schedule has run out, so step {self._step} and those after it would train at a rate of 0. "
                    "Give resumable() the scheduler and let its length follow the number of steps, or pass the "
                    "checkpoint as an argument for a warm start."
                )
            )

    def _digest(self, step: int, *, is_update: bool = True) -> None:
        """Sends a step's digest.

        It waits for the GPU only in a rehearsal, and for the steps that a resume does again.
        """
        fetch, self._fetch, digests = self._fetch, None, list[StepDigest]()
        may_repeat = not (self._changes.is_deliberate or with_ray.passes)
        is_redone = may_repeat and self._redoing.has_first_run((self._fit.fit_id, step))
        facts = {"request": fetch and fetch.digest, "seed": fetch and fetch.seed}

        def send(digest: StepDigest) -> None:
            digests.append(digest := digest._replace(is_update=is_update, **facts))  # type: ignore[arg-type]
            self._context.channel.send(StepDigested(self._context.rank, digest))

        self._digester.end_step(step, send, with_state=self.is_rehearsal)
        if self.is_rehearsal or is_redone:
            self._context.readbacks.deliver_all()
        if is_redone and self._redoing.judge(digests[0], fetch):
            self._context.channel.send(StepAgrees(self._context.rank, digests[0].key))
