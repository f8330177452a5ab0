"""Decides what follows an attempt. Nothing else does. Pure.

Prefect keeps the count of retries, their delays and the user's retry condition. So to retry is to hand it the error.
"""

from dataclasses import dataclass, replace

from ..errors import GPUSafeError, RankError
from ..timeouts import Timeouts
from .events import AttemptResult
from .outcome import Outcome


@dataclass(frozen=True)
class History:
    """What the policy remembers of a task run's earlier attempts."""

    preemptions: int = 0
    avoid: frozenset[str] = frozenset()  # the ids of the hosts that a new placement tries last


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
    """No attempt could end otherwise."""

    error: Exception


@dataclass(frozen=True)
class Decision:
    action: Finish | Restart | Retry | GiveUp
    history: History
    result: AttemptResult
    cause: str = ""
    move: bool = False  # the reservation is given back, so that the next attempt is placed anew


@dataclass(frozen=True)
class Policy:
    max_preemptions: int
    timeouts: Timeouts

    def decide(self, outcome: Outcome, history: History, *, other_hosts: bool) -> Decision:
        """`other_hosts` says whether the cluster has more than one node."""
        error, preemption = outcome.error, outcome.preemption
        if error and not may_retry(error):
            return Decision(GiveUp(error), history, "failed", str(error))
        history = replace(history, avoid=history.avoid | outcome.suspects)
        move = bool(outcome.suspects) and (other_hosts or bool(preemption and preemption.draining))
        if preemption and preemption.to_save:
            return Decision(Restart(), history, "preempted", str(preemption.error), move)
        if preemption:  # however the ranks ended, they were interrupted
            history = replace(history, preemptions=history.preemptions + 1)
            action = self._after_preemption(preemption.error, history)
            return Decision(action, history, "preempted", str(preemption.error), move)
        if error:
            return Decision(Retry(error), history, "failed", str(error), move)
        return Decision(Finish(), history, "succeeded")

    def holds_reservation_over(self, retry_delay: float) -> bool:
        return retry_delay <= self.timeouts.hold_reservation

    def _after_preemption(self, notice: RankError, history: History) -> Restart | Retry:
        if history.preemptions <= self.max_preemptions:
            return Restart()
        message = f"{notice} The attempt was interrupted, and max_preemptions={self.max_preemptions} is used up."
        return Retry(RankError(message, rank=notice.rank))


def may_retry(error: object) -> bool:
    """Also for an error that came before the first attempt, or after the last."""
    return error.retryable if isinstance(error, GPUSafeError) else True
