"""Keeps a stream of any length within bounds: a token bucket limits its rate, and a series limits its size."""

import functools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class Bucket:
    size: float
    rate: float
    used: float = 0
    time: float = 0

    def refill(self, now: float) -> None:
        self.used, self.time = max(0, self.used - (now - self.time) * self.rate), now

    def take(self, amount: float, now: float | None = None) -> bool:
        """Returns whether the amount fits. Given the time, the bucket is refilled first."""
        if now is not None:
            self.refill(now)
        if fits := self.used + amount <= self.size:
            self.used += amount
        return fits


class Point(NamedTuple):
    x: Any  # a step, or a time
    value: Any
    weight: int = 1  # the number of values that it stands for


# Makes one point of two neighbours. The weight of the result is ignored.
Merge = Callable[[Point, Point], Point]


def mean(older: Point, newer: Point) -> Point:
    return Point(older.x, (older.value * older.weight + newer.value * newer.weight) / (older.weight + newer.weight))


def highest(older: Point, newer: Point) -> Point:
    return Point(older.x, max(older.value, newer.value))


def lowest(older: Point, newer: Point) -> Point:
    return Point(older.x, min(older.value, newer.value))


def first(older: Point, newer: Point) -> Point:
    return older


def first_or_gap(older: Point, newer: Point) -> Point:
    """Prefers NaN and infinity, which a chart must show."""
    return newer if math.isfinite(older.value) and not math.isfinite(newer.value) else older


class Series:
    """A series of values that stays within a fixed number of points.

    When it is full, neighbouring points are merged, and each later point stands for twice as many values.
    """

    def __init__(self, limit: int, merge: Merge, *, exact: int = 0) -> None:
        """The newest `exact` points are never merged. They count towards the limit."""
        self._limit, self._merge, self._exact = limit, merge, exact
        self._merged: list[Point] = []
        self._newest: deque[Point] = deque()
        self._full_weight = 1

    @property
    def last(self) -> Point | None:
        return next((points[-1] for points in (self._newest, self._merged) if points), None)

    def points(self) -> list[tuple[Any, Any]]:
        return [(point.x, point.value) for point in (*self._merged, *self._newest)]

    def overall(self) -> Any:
        """Returns the value of all points merged into one, or None if there is no point."""
        points = [*self._merged, *self._newest]
        return functools.reduce(self._merge_two, points).value if points else None

    def add(self, x: Any, value: Any) -> None:
        self._newest.append(Point(x, value))
        if len(self._newest) <= self._exact:
            return
        point, merged = self._newest.popleft(), self._merged
        if merged and merged[-1].weight < self._full_weight:
            point = self._merge_two(merged.pop(), point)
        merged.append(point)
        if len(merged) > self._limit - self._exact:
            pairs = (merged[start : start + 2] for start in range(0, len(merged), 2))
            self._merged = [functools.reduce(self._merge_two, pair) for pair in pairs]
            self._full_weight *= 2

    def pop(self) -> Point:
        return (self._newest or self._merged).pop()

    def _merge_two(self, older: Point, newer: Point) -> Point:
        return self._merge(older, newer)._replace(weight=older.weight + newer.weight)
