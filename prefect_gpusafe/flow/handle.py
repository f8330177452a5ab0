"""What a task run shares with its future: the usage, the reported metrics, and the request to stop."""

import math
import threading
from dataclasses import dataclass, field
from typing import Self

from ..common.bounded import Series, first
from ..common.metrics import Value, values_of
from ..controller import events
from ..controller.usage.monitor import UsageMonitor
from ..protocol.messages import Event, Reports, Resumed
from .artifacts.state import METRICS
from .call import Call

POINTS = 10_000  # This many values are kept for each name.


@dataclass
class _Values:
    rank: int
    series: Series = field(default_factory=lambda: Series(POINTS, first, exact=POINTS // 2))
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
            return {name: values.series.points() for name, values in self._values.items()}

    def _add(self, rank: int, name: str, step: int | None, value: Value) -> None:
        values = self._values.get(name)
        if rank < values.rank if values else len(self._values) < METRICS:
            values = self._values[name] = _Values(rank)
        if not values or values.rank != rank:
            return
        if name in self._of_last_attempt and step is not None:
            self._of_last_attempt.remove(name)
            self._forget_from(step, values.series)
        values.count += 1
        values.series.add(values.count if step is None else step, value)

    def _forget_from(self, step: int, series: Series) -> None:
        """A retry does these steps again. Where the steps start anew, the earlier values belong to another fit."""
        if series.last and self._resumed is not None and step < series.last.x <= self._resumed:
            return
        later = math.inf
        while series.last and step <= series.last.x <= later:
            later = series.pop().x


@dataclass
class Handle:
    usage: UsageMonitor
    metrics: MetricLog = field(default_factory=MetricLog)
    finish: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def for_call(cls, call: Call) -> Self:
        return cls(UsageMonitor(resumes_by_itself=call.target.has_folder))
