"""Sums up a metric's reports in bounded memory, however many there are."""

import math
from dataclasses import dataclass, field

from ...metrics import Value

POINTS = 240


@dataclass
class Series:
    rank: int
    last: Value = math.nan
    count: int = 0
    low: float | None = None
    high: float | None = None
    not_finite: int = 0
    points: list[tuple[int, float]] = field(default_factory=list)  # every `_stride`th one, and the newest
    _stride: int = 1
    _since: int = 0

    def add(self, step: int | None, value: Value) -> None:
        self.last = value
        self.count += 1
        if isinstance(value, str) or (isinstance(value, int) and abs(value) > 1e300):
            return
        if not math.isnan(value):
            self.low = value if self.low is None else min(self.low, value)
            self.high = value if self.high is None else max(self.high, value)
        self.not_finite += not math.isfinite(value)
        x = self.count if step is None else step
        if self.points and x < self.points[-1][0]:  # the training has gone back, as after a retry
            self.points, self._since = [point for point in self.points if point[0] < x], 0
        if self._since % self._stride and math.isfinite(self.points[-1][1]):  # a gap must stay visible
            self.points.pop()
        self._since += 1
        self.points.append((x, value))
        if len(self.points) > POINTS:
            pairs = zip(self.points[:-1:2], self.points[1::2], strict=True)
            self.points = [b if math.isfinite(a[1]) else a for a, b in pairs] + self.points[-1:]
            self._stride *= 2
            self._since = 1
