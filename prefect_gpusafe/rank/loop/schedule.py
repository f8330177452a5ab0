"""When a loop takes its next snapshot. Pure: ranks that are given the same measurements decide the same."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

# Of the training time, while nothing has failed. With the ranks' meetings, a GPU then loses under 1%. A CPU does all
# the work itself, and would lose too much work at that share.
GPU_COST_SHARE, CPU_COST_SHARE = 0.007, 0.024
SHORTEST_SECONDS = 0.5
GROWTH = 4  # of the steps between two meetings, since a few steps are a poor measure
TRUSTED = 3  # measurements, before which a slow one must not set a long interval
REMEMBERED = 5


@dataclass(frozen=True)
class Schedule:
    """The ranks meet after a number of steps that they fixed at their last meeting, since their clocks disagree."""

    seconds_between_failures: float = math.inf
    costs: tuple[float, ...] = ()  # of the last few snapshots
    slowdown: float = 0  # in seconds, by which a step beside a copy is longer than any other
    steps: int = 1  # until the next meeting
    cost_share: float = GPU_COST_SHARE

    @property
    def interval(self) -> float:
        """In seconds. After failures it is Young's optimum, if that is shorter."""
        if len(self.costs) < TRUSTED:
            return max(SHORTEST_SECONDS, min(self.costs, default=0))
        cost = max(statistics.median_low(self.costs), self.slowdown)
        optimum = math.sqrt(2 * cost * self.seconds_between_failures) if cost else 0
        return max(SHORTEST_SECONDS, min(cost / self.cost_share, max(optimum, 10 * cost)))

    def with_cost(self, seconds: float) -> "Schedule":
        return replace(self, costs=(*self.costs, seconds)[-REMEMBERED:])

    def is_due(self, since_snapshot: float, step_seconds: float) -> bool:
        """The cost's share is an upper bound. After failures the interval is an optimum, so the nearest step counts."""
        has_failed = self.seconds_between_failures < math.inf
        return since_snapshot + (step_seconds / 2 if has_failed else 0) >= self.interval

    def meeting_in(self, seconds: float, steps_made: int, step_seconds: float) -> "Schedule":
        steps = round(seconds / max(step_seconds, 1e-6))
        return replace(self, steps=max(1, min(steps, GROWTH * max(steps_made, self.steps))))


def slowdown(beside_a_copy: Sequence[float], alone: Sequence[float]) -> float:
    """A copy may slow the collectives. Steps vary, so that counts only as far as each of the last few was longer."""
    if min(len(beside_a_copy), 1 + len(alone)) < TRUSTED:
        return 0
    return max(0, min(beside_a_copy) - statistics.median(alone))
