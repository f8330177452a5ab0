"""Follows an attempt's events, and decides when it is over and how. It has no effects, and is told the time."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import messages
from ..errors import GPUSafeError, RankError
from ..messages import Command, Event
from ..timeouts import TIMEOUTS
from .blame import RankStatus, blame_failure, blame_stall, first_cause

SLOW_PHASE = 10  # start-up and checkpoints get this many stall timeouts


@dataclass(frozen=True)
class Outcome:
    error: GPUSafeError | None = None
    preempted: frozenset[str] = frozenset()  # the nodes on which the notice arrived first
    stacks: tuple[tuple[int, str], ...] = ()

    @property
    def draining(self) -> bool:
        """Whether the notice came from Ray, and not to a rank."""
        return bool(self.preempted) and getattr(self.error, "rank", None) is None


class AttemptMonitor:
    def __init__(
        self,
        nodes: Sequence[str],
        stall_seconds: float | None,
        grace_seconds: float,
        now: float,
        *,
        output_counts: bool,
    ) -> None:
        """`nodes` names the node of each rank. With `output_counts`, a line is as good as a report."""
        self._output_counts = output_counts
        self._ranks = [RankStatus(rank, node) for rank, node in enumerate(nodes)]
        self._stall_seconds, self._grace_seconds = stall_seconds, grace_seconds
        self._progress_at = now
        self._heartbeat_at = [now] * len(nodes)
        self._began: set[int] = set()
        self._busy: set[int] = set()
        self._reported = False
        self._returned_at: float | None = None
        self._refusal: GPUSafeError | None = None
        self._lost: messages.NodeLost | None = None
        self._stalled_for: float | None = None
        self._notice: tuple[float, str, RankError] | None = None  # of a preemption: when, where and what
        self._calls: dict[int, int] = {}
        self._agreed = False
        self._over = False

    def record(self, event: Event, now: float) -> list[Command]:
        """Returns what every node must be told in consequence."""
        noticed = self._notice
        match event:
            case messages.Heartbeat(rank, collectives):
                self._heartbeat_at[rank] = now
                if collectives not in (None, self._ranks[rank].collectives):
                    self._note(rank, collectives=collectives)
                    self._progress_at = now
            case messages.Reports():
                self._reported, self._progress_at = True, now
            case messages.Output() if self._output_counts:
                self._reported, self._progress_at = True, now
            case messages.IoActivity() | messages.Saved():
                self._progress_at = now
            case messages.Began(rank):
                self._began.add(rank)
                self._progress_at = now
            case messages.Busy(rank, busy):
                self._busy = self._busy | {rank} if busy else self._busy - {rank}
                self._progress_at = now
            case messages.Returned(rank):
                self._note(rank, returned=True)
                self._progress_at = now
                if all(status.returned for status in self._ranks):
                    self._returned_at = now
            case messages.Raised(rank):
                self._note(rank, raised=event, failed_at=now)
            case messages.Exited(rank, code):
                if code == -signal.SIGTERM:  # the user's code had put SIGTERM back to its default
                    self.record(messages.Terminated(rank), now)
                self._note(rank, exited=event, failed_at=self._ranks[rank].failed_at or now)
            case messages.Terminated(rank) if not self._ranks[rank].returned:
                status = self._ranks[rank]
                self._preempt(now, status.node, RankError(f"{status.name} received SIGTERM.", rank=rank))
            case messages.Draining(node):
                self._preempt(now, node, RankError(f"Ray is draining {node}."))
            case messages.StopAck(rank, calls):
                self._calls[rank] = calls
            case messages.Stack(rank, text):
                self._note(rank, stack=text)
            case messages.CheckFailed(error):
                self._refusal = self._refusal or error
            case messages.NodeLost():
                self._lost = self._lost or event
        if self._notice and not noticed:
            return [messages.Preempt()]
        if self._notice and not self._agreed and all(f.rank in self._calls or f.exited for f in self._ranks):
            self._agreed = True
            return [messages.StopAt(max(self._calls.values(), default=0) + 1)]
        return []

    def over(self, now: float) -> bool:
        self._over = self._is_over(now)
        return self._over

    @property
    def wants_stacks(self) -> bool:
        return not (self._returned_at or self._refusal or self._lost or self._notice or first_cause(self._ranks))

    def outcome(self) -> Outcome:
        ranks = self._ranks
        stacks = tuple((status.rank, status.stack) for status in ranks if status.stack)
        if self._notice and not (self._refusal and not self._refusal.retryable):
            return Outcome(self._notice[2], frozenset([self._notice[1]]))
        if self._refusal:
            return Outcome(self._refusal)
        if self._lost and not first_cause(ranks):
            return Outcome(RankError(f"Lost {self._lost.node}: {self._lost.reason}"), stacks=stacks)
        if self._stalled_for is not None and not first_cause(ranks):
            return Outcome(blame_stall(ranks, self._stalled_for), stacks=stacks)
        if any(status.failed for status in ranks):
            return Outcome(blame_failure(ranks), stacks=stacks)
        assert self._returned_at, "an attempt succeeds only when every rank says so"
        return Outcome()

    def _note(self, rank: int, **facts: Any) -> None:
        self._ranks[rank] = replace(self._ranks[rank], **facts)

    def _preempt(self, now: float, node: str, error: RankError) -> None:
        if not (self._notice or self._over or self._returned_at or first_cause(self._ranks)):
            self._notice = now, node, error

    def _is_over(self, now: float) -> bool:
        ranks = self._ranks
        if self._refusal or self._lost or all(status.exited for status in ranks):
            return True
        if self._notice:
            return now > self._notice[0] + self._grace_seconds
        if self._returned_at:
            return now > self._returned_at + TIMEOUTS.exit_handlers
        if first_cause(ranks):
            return True
        if failures := [status.failed_at or now for status in ranks if status.failed]:
            return now > min(failures) + TIMEOUTS.collateral
        if (limit := self._stall_limit()) is None or now < self._progress_at + limit:
            return False
        self._stalled_for = now - self._progress_at
        for status in ranks:
            self._note(
                status.rank,
                silent=not status.exited and now > self._heartbeat_at[status.rank] + TIMEOUTS.missed_heartbeat,
            )
        return True

    def _stall_limit(self) -> float | None:
        if self._stall_seconds is None:
            return None
        if len(self._began) < len(self._ranks):
            return max(self._stall_seconds * SLOW_PHASE, TIMEOUTS.least_start)
        if self._busy:
            return self._stall_seconds * SLOW_PHASE
        # Until the first report, silence is taken for preparation, unless one rank is waiting for another.
        waiting = len({status.collectives for status in self._ranks}) > 1
        return self._stall_seconds if self._reported or waiting else None
