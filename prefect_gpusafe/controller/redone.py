"""Compares the steps that an attempt does again with how they went before. Pure.

There is no second run here by which to measure the noise of a GPU's kernels. But a redone step begins from the very
state that the first one began from, so only rounding may differ, and that has had few steps in which to grow.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from ..protocol.messages import Event, Marked, NotFinite
from ..protocol.step_marks import StepKey, StepMark
from . import events

KEPT_MARKS, LEAST_KEPT_PER_RANK = 4096, 16
# For the first redone steps in turn: the share of a weight's change that may be noise.
CHANGE_NOISE = (0.02, 0.1, 0.5)


class RedoneSteps:
    """Keeps the marks of recent steps for the whole task run, and compares those of redone steps with them."""

    def __init__(self) -> None:
        self._ranks = 1
        self._marks: defaultdict[int, dict[StepKey, StepMark]] = defaultdict(dict)  # by rank, the oldest first
        # The marks of earlier attempts whose steps have not been done again yet.
        self._earlier: dict[int, dict[StepKey, StepMark]] = {}
        self._begin_attempt()

    def record(self, event: Event) -> Iterator[Event]:
        match event:
            case events.Reserved(ranks) if ranks != self._ranks:  # Another number of ranks trains something else.
                self._ranks, self._marks = ranks, defaultdict(dict)
            case events.Launching():
                self._begin_attempt()
            case NotFinite():  # A step may be skipped now, or the hardware was at fault.
                self._earlier, self._marks = {}, defaultdict(dict)
            case Marked(rank, mark):
                yield from self._compare(rank, mark)
                marks = self._marks[rank]
                marks.pop(mark.key, None)
                marks[mark.key] = mark
                if len(marks) > max(LEAST_KEPT_PER_RANK, KEPT_MARKS // self._ranks):
                    del marks[next(iter(marks))]

    def _begin_attempt(self) -> None:
        self._earlier = {rank: dict(marks) for rank, marks in self._marks.items()}
        self._count: defaultdict[int, int] = defaultdict(int)  # the number of each rank's marks in this attempt
        self._has_agreed = self._differs = False

    def _compare(self, rank: int, mark: StepMark) -> Iterator[Event]:
        age, self._count[rank] = self._count[rank], self._count[rank] + 1
        earlier = self._earlier.get(rank, {}).pop(mark.key, None)
        if not earlier or self._differs:
            return
        if parts := differing_parts(earlier, mark, age):
            self._differs = True
            yield events.ResumeDiffers(mark.step, rank, tuple(parts))
        elif not self._has_agreed and not any(mark.key in marks for marks in self._earlier.values()):
            self._has_agreed = True  # Every rank that had finished this step before has now done it again.
            yield events.ResumeAgrees(mark.step)


def differing_parts(earlier: StepMark, later: StepMark, age: int) -> list[str]:
    """`age` counts the steps between the resume and this one."""
    exact = {
        "the batch": earlier.batch == later.batch,
        "the learning rate": earlier.rates == later.rates,
        "the random state": earlier.random.torch == later.random.torch,
    }
    parts = [name for name, is_same in exact.items() if not is_same]
    if age < len(CHANGE_NOISE):
        pairs = zip(earlier.change, later.change, strict=False)
        shares = [abs(a - b) / max(abs(a), abs(b)) for a, b in pairs if a or b]
        if shares and statistics.median(shares) > CHANGE_NOISE[age]:
            parts.append("the change of the weights")
    # A reported loss may be a running mean, which begins anew. So it only illustrates a difference.
    old, new = earlier.metrics.get("loss"), later.metrics.get("loss")
    if parts and old is not None and new is not None and f"{old:.4g}" != f"{new:.4g}":
        parts.append(f"the loss ({new:.4g}, and before {old:.4g})")
    if parts and "the random state" not in parts and earlier.random != later.random:
        parts.append("the random state of Python or NumPy")
    return parts
