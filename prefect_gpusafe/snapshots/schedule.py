"""Measures a loop's steps and what a snapshot costs them, and decides from that when to take the next one.

`Schedule` is pure, so ranks that are given the same measurements decide the same.
"""

import contextlib
import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..rank import gpu_work
from ..rank.gpu_work import PendingSpans, Span

# Of the training time, while nothing has failed. A CPU does all the work itself, and would lose too much work at a
# GPU's share.
GPU_COST_SHARE, CPU_COST_SHARE = 0.0095, 0.024
BOUNDARY_SECONDS = 0.0008  # A boundary without a snapshot costs about this much, where the host waits for each step.
SHORTEST_SECONDS = 0.5
GROWTH = 4  # The steps between two synchronizations grow by at most this factor, since a few steps are a poor measure.
TRUSTED = 3  # measurements, before which a slow one must not set a long interval
REMEMBERED = 15  # measurements, so that a few seconds of noise on the host do not lengthen the interval


@dataclass(frozen=True)
class Schedule:
    """The ranks synchronize after a number of steps that they fixed the last time, since their clocks disagree."""

    seconds_between_failures: float = math.inf
    costs: tuple[float, ...] = ()  # the seconds that each of the last few snapshots cost
    slowdown: float = 0  # in seconds, by which a step beside a copy is longer than any other
    steps: int = 1  # the steps until the next synchronization
    cost_share: float = GPU_COST_SHARE
    step_seconds: float = math.inf

    @property
    def interval(self) -> float:
        """The seconds between two snapshots. After failures it is Young's optimum, if that is shorter."""
        if len(self.costs) < TRUSTED:
            return max(SHORTEST_SECONDS, min(self.costs, default=0))
        cost = max(statistics.median_low(self.costs), self.slowdown)
        optimum = math.sqrt(2 * cost * self.seconds_between_failures) if cost else 0
        share = self.cost_share - min(BOUNDARY_SECONDS / max(self.step_seconds, 1e-6), GPU_COST_SHARE / 3)
        return max(SHORTEST_SECONDS, min(cost / share, max(optimum, 10 * cost)))

    def with_cost(self, seconds: float) -> "Schedule":
        return replace(self, costs=(*self.costs, seconds)[-REMEMBERED:])

    def without_a_failure_for(self, seconds: float) -> "Schedule":
        """One early failure must not make snapshots costly for the rest of a long attempt."""
        return replace(self, seconds_between_failures=max(self.seconds_between_failures, seconds))

    def is_due(self, since_snapshot: float, step_seconds: float) -> bool:
        return self.seconds_until_due(since_snapshot, step_seconds) <= step_seconds / 2

    def is_nearly_due(self, since_snapshot: float, step_seconds: float) -> bool:
        """To synchronize once more, a step later, costs half as much as a snapshot. None follows a save at once."""
        return self.is_due(since_snapshot + min(step_seconds, since_snapshot / 2), step_seconds)

    def seconds_until_due(self, since_snapshot: float, step_seconds: float) -> float:
        """The next snapshot is at the boundary nearest to this time.

        The cost's share is an upper bound, so the interval is rounded up. After failures it is an optimum.
        """
        has_failed = self.seconds_between_failures < math.inf
        return self.interval - since_snapshot + (0 if has_failed else step_seconds / 2)

    def with_next_sync_in(self, seconds: float, steps_made: int, step_seconds: float) -> "Schedule":
        steps = round(seconds / max(step_seconds, 1e-6))
        return replace(self, steps=max(1, min(steps, GROWTH * max(steps_made, self.steps))))


def slowdown(beside_a_copy: Sequence[float], alone: Sequence[float]) -> float:
    """Returns the seconds by which a copy slows a step. Steps vary, so the quickest one beside a copy counts."""
    if min(len(beside_a_copy), 1 + len(alone)) < TRUSTED:
        return 0
    return max(0, min(beside_a_copy) - statistics.median(alone))


class Pace:
    """Measures the steps. On a GPU it uses the GPU's clock, since the host may be far ahead."""

    def __init__(self, alone: tuple[float, ...] = ()) -> None:
        self.steps = {"alone": deque(alone, maxlen=REMEMBERED), "beside a copy": deque[float](maxlen=REMEMBERED)}
        self._spans = PendingSpans()
        self._step: Span | None = None
        self._beside_a_copy = False
        self._cost = self._finished_cost = self._checks = 0.0

    def note_step(self) -> None:
        """The first step is not measured, since it includes the warm-up."""
        if self._step:
            self._spans.add("beside a copy" if self._beside_a_copy else "alone", self._step)
        self._step, self._beside_a_copy = Span(on_gpu=True, after=self._step) if gpu_work.can_time() else None, False
        self._catch_up()

    @contextlib.contextmanager
    def pause(self, *, is_last: bool) -> Iterator[None]:
        """Times a wait for a snapshot, which comes at the boundary and again before the optimizer's step."""
        span = Span(on_gpu=gpu_work.can_time())
        yield
        self._spans.add("last pause" if is_last else "pause", span)
        self._beside_a_copy = True

    @contextlib.contextmanager
    def safety_check(self) -> Iterator[None]:
        """Times a safety check, which counts towards the cost of the next snapshot."""
        span = Span(on_gpu=gpu_work.can_time())
        yield
        self._spans.add("safety check", span)

    def cost(self) -> float:
        """Returns the seconds that the last snapshot cost, or 0 until that is known and after `forget_cost`."""
        self._catch_up()
        return self._finished_cost

    def forget_cost(self) -> None:
        self._finished_cost = 0

    def forget_step(self) -> None:
        self._step = None

    def _catch_up(self) -> None:
        for label, seconds in self._spans.take_finished():
            if label in self.steps:
                self.steps[label].append(seconds)
            elif label == "safety check":
                self._checks += seconds
            elif label == "pause":
                self._cost = seconds
            else:
                self._cost, self._checks, self._finished_cost = 0, 0, max(self._cost + self._checks + seconds, 1e-9)
