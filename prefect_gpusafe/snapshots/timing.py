"""Keeps a loop's clocks, and says from them when the ranks synchronize, take a snapshot or save."""

import math
import statistics
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..common.timeouts import TIMEOUTS
from ..rank import gpu_work
from .schedule import CPU_COST_SHARE, GPU_COST_SHARE, SHORTEST_SECONDS, Pace, Schedule, slowdown

RISK_FACTOR = 5  # Work at risk is worth a warning from this many intervals and steps on.
NEAR_STEPS = 8  # A snapshot that is due within this many steps is near.
IDLE_SYNC_SECONDS = 5  # Ranks that take no snapshots synchronize this often.


class SyncReport(NamedTuple):
    """What the ranks tell each other when they synchronize. The largest of each value counts."""

    step_seconds: float
    since_snapshot: float
    since_stored: float
    cost: float  # the seconds that the last snapshot cost, or 0 until that is known
    slowdown: float
    lacks_baseline: bool  # Too few steps have run without a copy beside them.
    is_storing: bool = False
    is_blocked: bool = False  # No snapshot could count now.
    has_missed: bool = False
    frozen_has_changed: bool = False
    is_not_finite: bool = False
    has_no_room: bool = False


class Timer:
    """Each rank has its own clocks. What it decides from an agreed report is the same on all."""

    def __init__(
        self, save_every: float, seconds_between_failures: float, measured: Mapping[str, Any], *, on_gpu: bool
    ) -> None:
        """`measured` holds the `measurements` of the attempt that this one goes on from."""
        share = GPU_COST_SHARE if on_gpu else CPU_COST_SHARE
        self._save_every = save_every
        self._schedule = Schedule(seconds_between_failures, measured.get("costs", ()), cost_share=share)
        self.pace = Pace(measured.get("steps", ()))
        self.takes_snapshots = True
        self._has_snapshot = bool(measured)
        self._steps = self._steps_since_snapshot = 0  # The first counts since the last synchronization.
        self._steps_at_risk = self._trained_seconds = 0.0
        self._overdue_at = math.inf
        self._synchronized_at = self._snapshot_at = self._stored_at = self._kept_at = time.monotonic()

    @property
    def measurements(self) -> dict[str, Any]:
        return {"costs": self._schedule.costs, "steps": tuple(self.pace.steps["alone"])}

    @property
    def planned_seconds(self) -> float:
        """The work that a failure is meant to lose at most."""
        return self._schedule.interval if self.takes_snapshots else self._save_every

    @property
    def is_sync_due(self) -> bool:
        return self._steps >= self._schedule.steps

    def begin(self) -> None:
        """Starts the clocks just before the first step, so that the set-up does not count as a step."""
        self._synchronized_at = self._snapshot_at = self._kept_at = time.monotonic()

    def note_step(self) -> None:
        self._steps += 1
        self._steps_since_snapshot += 1
        self._steps_at_risk += 1
        self.pace.note_step()

    def note_snapshot_begun(self) -> None:
        self._snapshot_at, self._steps_since_snapshot, self._has_snapshot = time.monotonic(), 0, True

    def note_snapshot_whole(self, taken_at: float) -> None:
        self._kept_at, self._steps_at_risk = max(self._kept_at, taken_at), min(0, self._steps_at_risk)

    def note_stored(self) -> None:
        self.pace.forget_step()
        self._stored_at = time.monotonic()

    def has_become_overdue(self) -> bool:
        """Returns True once, if the steps have become so much slower that the next synchronization is far too late."""
        if self.is_sync_due or time.monotonic() <= self._overdue_at:
            return False
        self._overdue_at = math.inf
        return True

    def take_seconds_at_risk(self) -> float | None:
        """Returns the work that a failure would lose, the first time that it is far more than planned."""
        if self._steps_at_risk < RISK_FACTOR:
            return None
        at_risk = time.monotonic() - self._kept_at
        if at_risk < max(TIMEOUTS.work_at_risk, RISK_FACTOR * self.planned_seconds):
            return None
        self._steps_at_risk = -math.inf
        return at_risk

    def report(self) -> SyncReport:
        now, steps = time.monotonic(), self.pace.steps
        on_gpu = statistics.median([seconds for durations in steps.values() for seconds in durations] or [0])
        return SyncReport(
            step_seconds=max((now - self._synchronized_at) / max(1, self._steps), on_gpu),
            since_snapshot=max(now - self._snapshot_at, self._steps_since_snapshot * on_gpu),
            since_stored=now - self._stored_at,
            cost=self.pace.cost(),
            slowdown=slowdown(steps["beside a copy"], steps["alone"]),
            lacks_baseline=len(steps["beside a copy"]) >= 2 > len(steps["alone"]) and gpu_work.can_time(),
        )

    def learn(self, agreed: SyncReport) -> None:
        self.pace.forget_cost()
        self._trained_seconds += agreed.step_seconds * self._steps
        self._schedule = replace(self._schedule, slowdown=agreed.slowdown, step_seconds=agreed.step_seconds)
        self._schedule = self._schedule.without_a_failure_for(self._trained_seconds)
        if agreed.cost and not agreed.has_missed:
            self._schedule = self._schedule.with_cost(agreed.cost)
        self._has_snapshot &= not agreed.has_missed

    def wants_save(self, agreed: SyncReport) -> bool:
        return agreed.since_stored >= self._save_every and not agreed.is_storing

    def wants_snapshot(self, agreed: SyncReport) -> bool:
        if agreed.is_blocked or not self.takes_snapshots:
            return False
        if not self._has_snapshot:
            return True
        if agreed.lacks_baseline and self._steps_since_snapshot < 2 and self._schedule.interval:
            return False  # A step or two without a copy show what one costs.
        return self._schedule.is_nearly_due(agreed.since_snapshot, agreed.step_seconds)

    def plan_next_sync(self, agreed: SyncReport) -> None:
        """`agreed` must count the snapshot or the save that this boundary has made."""
        until_save = self._save_every - agreed.since_stored
        if until_save <= 0 and agreed.is_storing:
            until_save = SHORTEST_SECONDS
        wait = min(until_save, self._seconds_until_snapshot(agreed.since_snapshot, agreed.step_seconds))
        self._schedule = self._schedule.with_next_sync_in(wait, self._steps, agreed.step_seconds)
        self._steps, self._synchronized_at = 0, time.monotonic()
        self._overdue_at = self._synchronized_at + 1.5 * max(wait, agreed.step_seconds) + SHORTEST_SECONDS / 2

    def _seconds_until_snapshot(self, since_snapshot: float, step_seconds: float) -> float:
        if not self.takes_snapshots:
            return IDLE_SYNC_SECONDS
        wait = self._schedule.seconds_until_due(since_snapshot, step_seconds)
        if not self._has_snapshot:
            return min(wait, SHORTEST_SECONDS / 5)
        # The ranks learn soon whether a new snapshot has counted, unless the next is near anyway.
        return 2 * step_seconds if not since_snapshot and wait > NEAR_STEPS * step_seconds else wait
