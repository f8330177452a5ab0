"""Decides what follows an attempt: to finish, to restart, to retry or to give up. Pure.

Prefect keeps the count of retries, their delays and the user's retry condition. So to retry is to hand it the error.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from ..checkpoints import Checkpoint
from ..common.timeouts import Timeouts
from ..errors import GPUSafeError, RankError, plural
from ..protocol.messages import NotFinite
from ..protocol.step_digests import NanPlan
from .events import AttemptResult
from .monitor import Interruption, Outcome, Reason

OnNan = Literal["fail", "skip", "ignore"]

MOST_SKIPS = 5
MOST_RECHECKS = 3  # This many rechecks may fail to show the fault again.

FAILED_RESUMES = 2  # A checkpoint is passed over after this many failures in a row.


@dataclass(frozen=True)
class NanHistory:
    plan: NanPlan = field(default_factory=NanPlan)
    skips: int = 0
    open_rechecks: int = 0  # They have not found the step that does it.
    passed_over: frozenset[str] = frozenset()


@dataclass(frozen=True)
class NanVerdict:
    """What follows weights that are not finite.

    With an error the task ends. Otherwise the ranks start again, and that uses no retry.
    """

    history: NanHistory
    cause: str
    error: RankError | None = None
    pass_over: Checkpoint | None = None


def judge(found: NotFinite, on_nan: OnNan, history: NanHistory, newest: Checkpoint | None) -> NanVerdict:
    """`newest` is what the fit would resume from."""
    if found.was_restored and newest:
        return _of_a_restore(found, history, newest)
    last_good = (
        f"The last good checkpoint is of step {newest.step}: {newest.uri}." if newest else "None was saved before."
    )
    going_back = f"from step {newest.step}" if newest else "from its start"
    if found.steps is None:
        what = f"The weights were not finite by step {found.step}, first in {found.tensor}."
        if history.open_rechecks >= MOST_RECHECKS:
            hint = f"That has happened {MOST_RECHECKS} times before, and never again in a recheck. Check the hardware."
            return _giving_up(history, f"{what} {hint} {last_good}")
        plan = replace(history.plan, recheck_until=(found.fit_id, found.step))
        cause = f"{what} The training is repeated {going_back}, and each step is checked."
        return NanVerdict(replace(history, plan=plan, open_rechecks=history.open_rechecks + 1), cause)

    what = f"Step {found.step} has made {found.tensor} NaN or infinite, and a recheck has shown that again."
    keys = {(found.fit_id, step) for step in found.steps}
    if on_nan == "fail":
        return _giving_up(history, f'{what} {last_good} With on_nan="skip", the task passes over such a batch.')
    if history.skips >= MOST_SKIPS or keys <= history.plan.skipped:
        count = f"{history.skips} {plural('time', history.skips)}"
        return _giving_up(history, f"{what} The task has passed over a batch {count}, so it gives up. {last_good}")
    first, last = found.steps[0], found.steps[-1]
    batches = f"the batch of step {last}" if first == last else f"the batches of steps {first} to {last}"
    undone = history.plan.undone | ({(found.fit_id, last)} if found.has_left else set())
    plan = replace(history.plan, skipped=history.plan.skipped | keys, undone=undone)
    history = replace(history, plan=plan, skips=history.skips + 1, open_rechecks=max(0, history.open_rechecks - 1))
    return NanVerdict(history, f"{what} The training goes on {going_back}, and passes over {batches}.")


def _of_a_restore(found: NotFinite, history: NanHistory, restored: Checkpoint) -> NanVerdict:
    """Judges a checkpoint whose weights are not finite.

    An older release has saved it, or a task under on_nan="ignore".
    """
    what = f"In the checkpoint of step {restored.step}, {found.tensor} is not finite."
    if restored.uri in history.passed_over:
        return _giving_up(history, f"{what} No older one is finite. Start afresh, or use another checkpoint_key.")
    return NanVerdict(replace(history, passed_over=history.passed_over | {restored.uri}), what, pass_over=restored)


def _giving_up(history: NanHistory, text: str) -> NanVerdict:
    return NanVerdict(history, text, RankError(text, retryable=False))


@dataclass(frozen=True)
class History:
    """What the policy remembers of a task run's earlier attempts. A place is a host, or one of its GPUs."""

    preemptions: int = 0  # since the training last advanced
    avoid: frozenset[str] = frozenset()  # the hosts that were lost or preempted, which a new placement tries last
    failed_once: frozenset[str] = frozenset()  # the places of the culprits so far
    faulty: frozenset[str] = frozenset()  # the places that have had a culprit twice
    losses: int = 0  # the losses of capacity or of the connection that used no retry, since then too
    failed_resumes: tuple[str, ...] = ()  # the URI of one checkpoint, for each attempt in a row that failed on it
    nan: NanHistory = field(default_factory=NanHistory)


@dataclass(frozen=True)
class Finish:
    """The task run has its result."""


@dataclass(frozen=True)
class Restart:
    """Another attempt follows at once, and uses no retry."""


@dataclass(frozen=True)
class Retry:
    """Another attempt follows if the task has a retry left."""

    error: Exception


@dataclass(frozen=True)
class GiveUp:
    """The task fails without a retry, since no attempt could end otherwise."""

    error: Exception


@dataclass(frozen=True)
class Decision:
    action: Finish | Restart | Retry | GiveUp
    history: History
    result: AttemptResult
    cause: str = ""
    move: bool = False  # the reservation is given back, so that the next attempt is placed anew
    why_move: str = ""
    pass_over: Checkpoint | None = None


@dataclass(frozen=True)
class Policy:
    max_preemptions: int
    timeouts: Timeouts
    spare_workers: int = 0  # An elastic gang can do without this many.
    on_nan: OnNan = "fail"

    def decide(
        self, outcome: Outcome, history: History, *, other_hosts: bool, room_elsewhere: bool = False
    ) -> Decision:
        """`other_hosts` says whether the cluster has more than one node.

        `room_elsewhere` says whether the gang could be placed now without what `faulty_after` gives.
        """
        error, interruption = outcome.error, outcome.interruption
        if outcome.succeeded:
            return Decision(Finish(), history, "succeeded")
        if outcome.advanced:
            history = replace(history, preemptions=0, losses=0)
        if outcome.not_finite:
            nan = judge(outcome.not_finite, self.on_nan, history.nan, outcome.newest)
            action = GiveUp(nan.error) if nan.error else Restart()
            return Decision(action, replace(history, nan=nan.history), "failed", nan.cause, pass_over=nan.pass_over)
        if outcome.measures_noise and not interruption:
            return Decision(Restart(), history, "failed", str(error))
        if error and not may_retry(error):
            return Decision(GiveUp(error), history, "failed", str(error))
        history = replace(history, avoid=history.avoid | outcome.suspects)
        move = bool(outcome.suspects) and (other_hosts or bool(interruption and interruption.reason is Reason.DRAINING))
        if interruption:  # however the ranks ended, they were interrupted
            return self._after_interruption(interruption, replace(history, failed_resumes=()), move)
        assert error
        if (outcome.disconnected or outcome.lost_capacity) and history.losses < self.max_losses:
            return Decision(Restart(), replace(history, losses=history.losses + 1), "failed", str(error), move=True)
        return self._after_failure(outcome, Decision(Retry(error), history, "failed", str(error), move), room_elsewhere)

    @property
    def max_losses(self) -> int:
        return self.max_preemptions + self.spare_workers

    @staticmethod
    def faulty_after(outcome: Outcome, history: History) -> frozenset[str]:
        """Returns the places that this outcome shows to be faulty."""
        culprit = outcome.culprit
        if not culprit:
            return frozenset()
        return culprit.places if culprit.certain else culprit.places & history.failed_once

    def holds_reservation_over(self, retry_delay: float) -> bool:
        return retry_delay <= self.timeouts.hold_reservation

    def _after_interruption(self, interruption: Interruption, history: History, move: bool) -> Decision:
        notice = interruption.error
        cause = f"{notice}\n\n{interruption.failed_save}".strip()
        if interruption.reason is Reason.GROWING:  # a host that has room again is back
            return Decision(Restart(), replace(history, avoid=frozenset()), "resized", cause, move=True)
        if interruption.is_preemption:
            history = replace(history, preemptions=history.preemptions + 1)
        if not interruption.is_preemption or history.preemptions <= self.max_preemptions:
            return Decision(Restart(), history, "preempted", cause, move)
        message = f"{notice} The attempt was interrupted, and max_preemptions={self.max_preemptions} is used up."
        error = RankError(f"{message}\n\n{interruption.failed_save}".strip(), rank=notice.rank)
        return Decision(Retry(error), history, "preempted", cause, move)

    def _after_failure(self, outcome: Outcome, retry: Decision, room_elsewhere: bool) -> Decision:
        """Changes one thing for the retry: the place, or else the checkpoint."""
        history, culprit, checkpoint = retry.history, outcome.culprit, outcome.failed_resume
        faulty = self.faulty_after(outcome, history)
        if culprit:
            history = replace(history, failed_once=history.failed_once | culprit.places, faulty=history.faulty | faulty)
        if culprit and faulty and room_elsewhere:
            what = "CUDA did not start on" if culprit.certain else "A rank has crashed or stalled again on"
            why = f"{what} {culprit.name}"
            return replace(retry, history=replace(history, failed_resumes=()), move=True, why_move=why)
        in_a_row = (
            (*(uri for uri in history.failed_resumes if uri == checkpoint.uri), checkpoint.uri) if checkpoint else ()
        )
        if len(in_a_row) >= FAILED_RESUMES:
            return replace(retry, history=replace(history, failed_resumes=()), pass_over=checkpoint)
        return replace(retry, history=replace(history, failed_resumes=in_a_row))


def may_finish_after(error: Exception, *, has_checkpoint: bool) -> bool:
    """Returns whether a retry that is to stop at once may turn this failure into a success.

    It would train nothing. So it could not show that an exception has passed, and without a checkpoint it has no
    result.
    """
    return has_checkpoint and not (isinstance(error, RankError) and error.remote_type)


def may_retry(error: object) -> bool:
    """Returns whether Prefect may retry after an error, also one from before the first attempt or after the last."""
    return error.retryable if isinstance(error, GPUSafeError) else True
