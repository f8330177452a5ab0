"""Keeps the values that `future.metrics()` gives, in bounded memory."""

import threading
from dataclasses import dataclass, field

from ..controller import events
from ..messages import Event, Reports, Resumed
from ..metrics import Value, values_of
from .artifacts.state import METRICS

POINTS = 10_000  # for each name


@dataclass
class _Values:
    rank: int
    points: list[tuple[int, Value]] = field(default_factory=list)
    count: int = 0


class MetricLog:
    """A sink. If several ranks report a metric, it keeps the values of the lowest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, _Values] = {}
        self._of_last_attempt: set[str] = set()  # the names that this attempt has not reported yet
        self._resumed: int | None = None

    def __call__(self, event: Event) -> None:
        with self._lock:
            match event:
                case events.Launching():
                    self._of_last_attempt, self._resumed = set(self._values), None
                case Resumed(_, step):
                    self._resumed = step
                case Reports(rank, items):
                    for at, _, metrics in items:
                        for name, value in values_of(metrics).items():
                            self._add(rank, name, at, value)

    def read(self) -> dict[str, list[tuple[int, Value]]]:
        with self._lock:
            return {name: list(values.points) for name, values in self._values.items()}

    def _add(self, rank: int, name: str, step: int | None, value: Value) -> None:
        values = self._values.get(name)
        if rank < values.rank if values else len(self._values) < METRICS:
            values = self._values[name] = _Values(rank)
        if not values or values.rank != rank:
            return
        if name in self._of_last_attempt and step is not None:
            self._of_last_attempt.remove(name)
            self._forget_from(step, values.points)
        values.count += 1
        values.points.append((values.count if step is None else step, value))
        if len(values.points) > POINTS:
            del values.points[1 : POINTS // 2 : 2]

    def _forget_from(self, step: int, points: list[tuple[int, Value]]) -> None:
        """A retry does these steps again. Where the steps start anew, the values before are another fit's."""
        if points and self._resumed is not None and step < points[-1][0] <= self._resumed:
            return
        later = None
        while points and points[-1][0] >= step and (later is None or points[-1][0] <= later):
            later = points.pop()[0]
