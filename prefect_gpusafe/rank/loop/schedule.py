"""When a loop takes its next snapshot. Pure: ranks that are given the same measurements decide the same."""

import math
from dataclasses import dataclass, replace

COST_SHARE = 0.024  # of the training time, while nothing has failed
SHORTEST_SECONDS = 1.0
GROWTH = 4  # of the steps between two meetings, since a few steps are a poor measure


@dataclass(frozen=True)
class Schedule:
    """The ranks meet after a number of steps that they fixed at their last meeting, since their clocks disagree."""

    seconds_between_failures: float = math.inf
    costs: tuple[float, ...] = ()  # of the last few snapshots
    steps: int = 1  # until the next meeting

    @property
    def interval(self) -> float:
        """In seconds. After failures it is Young's optimum, if that is shorter."""
        cost = sorted(self.costs)[(len(self.costs) - 1) // 2] if self.costs else 0
        optimum = math.sqrt(2 * cost * self.seconds_between_failures) if cost else 0
        return max(SHORTEST_SECONDS, min(cost / COST_SHARE, max(optimum, 10 * cost)))

    def with_cost(self, seconds: float) -> "Schedule":
        return replace(self, costs=(*self.costs[-4:], seconds))

    def is_due(self, since_snapshot: float, step_seconds: float) -> bool:
        """Whether this step is nearer to the end of the interval than the next would be."""
        return since_snapshot + step_seconds / 2 >= 0.9 * self.interval

    def meeting_in(self, seconds: float, steps_made: int, step_seconds: float) -> "Schedule":
        steps = round(seconds / max(step_seconds, 1e-6))
        return replace(self, steps=max(1, min(steps, GROWTH * max(steps_made, self.steps))))
