"""Combines the ranks' values of a metric that was reported with `reduce`. Pure."""

import math
from collections.abc import Callable, Iterator, Sequence

from ..common.metrics import Reduction, Report, Share, Value, values_of
from ..protocol.messages import Event, Notice, Reports
from . import events

PENDING_VALUES = 200_000

_COMBINE: dict[Reduction, Callable[[Sequence[float]], float]] = {
    "mean": lambda values: sum(values) / len(values),
    "sum": sum,
    "min": min,
    "max": max,
}


class Reducer:
    """A value counts once every rank has given its share. A sum over fewer would look right, and be wrong."""

    def __init__(self) -> None:
        self._ranks = 1
        self._pending: dict[tuple[str, int | None, Reduction, int], dict[int, float]] = {}
        self._combined: set[str] = set()

    def apply(self, event: Event) -> Iterator[Event]:
        """Yields the events that the sinks get in the place of this one. Combined values come as rank 0's."""
        match event:
            case events.Reserved(ranks):
                self._ranks = ranks
            case events.Launching():
                self._pending, self._combined = {}, set()
            case events.AttemptEnded("succeeded") if never := {name for name, *_ in self._pending} - self._combined:
                remedy = "Every rank must report it at the same step, with the same reduce."
                yield Notice(0, f"A reduced metric has no value: {min(never)!r}. {remedy}")
            case Reports() if any(
                isinstance(value, Share) for *_, metrics in event.items for value in metrics.values()
            ):
                yield from self._split(event)
                return
        yield event

    def _split(self, reports: Reports) -> Iterator[Reports]:
        unreduced: list[Report] = []
        combined: list[Report] = []
        for step, total, metrics in reports.items:
            unreduced.append((step, total, values_of(metrics)))
            whole: dict[str, Value] = {}
            for name, share in metrics.items():
                if isinstance(share, Share) and (value := self._add(reports.rank, name, step, share)) is not None:
                    whole[name] = value
            if whole:
                combined.append((step, total, whole))
        if combined:
            yield Reports(0, combined, 0, time=reports.time)
        yield Reports(reports.rank, unreduced, reports.dropped, time=reports.time)

    def _add(self, rank: int, name: str, step: int | None, share: Share) -> float | None:
        key = name, step, share.reduction, share.number
        by_rank = self._pending.setdefault(key, {})
        by_rank[rank] = share.value
        if len(by_rank) < self._ranks:
            if len(self._pending) * self._ranks > PENDING_VALUES:
                self._pending = dict(list(self._pending.items())[len(self._pending) // 2 :])
            return None
        del self._pending[key]
        self._combined.add(name)
        values = [by_rank[rank] for rank in sorted(by_rank)]
        return math.nan if any(value != value for value in values) else _COMBINE[share.reduction](values)
