"""The load of each rank's GPUs and of each host over time, in memory that does not grow with the time."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...common.bounded import Series, highest, lowest, mean
from ...devices.gpu import POWER_CAP, Reading
from ...protocol.messages import NodeLoad
from ..events import PlacedRank

POINTS = 100
THROTTLED_SHARE, THROTTLED_SAMPLES = 0.1, 2  # A reason must be given this often, and at least this many times.
CAPPED_CLOCK = 0.9  # A power cap counts as throttling below this share of the other GPUs' clock.


@dataclass
class RankLoad:
    utilization: Series = field(default_factory=lambda: Series(POINTS, mean))
    gigabytes: Series = field(default_factory=lambda: Series(POINTS, highest))
    watts: Series = field(default_factory=lambda: Series(POINTS, mean))
    celsius: Series = field(default_factory=lambda: Series(POINTS, highest))
    throttled: Series = field(default_factory=lambda: Series(POINTS, mean))  # in percent of the samples
    reasons: Counter[str] = field(default_factory=Counter)
    samples: int = 0
    last: Reading = field(default_factory=Reading)

    @property
    def throttled_by(self) -> list[str]:
        least = max(THROTTLED_SAMPLES, THROTTLED_SHARE * self.samples)
        return [reason for reason, count in self.reasons.items() if count >= least]

    def add(self, seconds: float, reading: Reading) -> None:
        gigabytes = None if reading.memory_bytes is None else reading.memory_bytes / 1e9
        curves = self.utilization, self.gigabytes, self.watts, self.celsius, self.throttled
        values = reading.utilization, gigabytes, reading.watts, reading.celsius, 100 * bool(reading.throttled)
        for curve, value in zip(curves, values, strict=True):
            if value is not None:
                curve.add(seconds, value)
        self.reasons.update(reading.throttled)
        self.samples += 1
        self.last = reading


class Load:
    def __init__(self) -> None:
        self.ranks: defaultdict[int, RankLoad] = defaultdict(RankLoad)
        self.hosts: defaultdict[str, Series] = defaultdict(lambda: Series(POINTS, lowest))  # available gigabytes
        self._rank_of: dict[tuple[str, str], int] = {}

    def place(self, ranks: Sequence[PlacedRank]) -> None:
        self._rank_of = {(one.node, uuid): one.info.rank for one in ranks for _, uuid in one.info.gpus}

    def add(self, seconds: float, sample: NodeLoad) -> None:
        self.hosts[sample.node].add(seconds, sample.available_bytes / 1e9)
        for uuid, reading in sample.gpus.items():
            if (rank := self._rank_of.get((sample.node, uuid))) is not None:
                self.ranks[rank].add(seconds, self._without_routine_cap(reading, rank))

    def _without_routine_cap(self, reading: Reading, rank: int) -> Reading:
        """A power cap throttles a GPU only if it holds its clock well below that of the gang's others."""
        if POWER_CAP not in reading.throttled:
            return reading
        clocks = [load.last.megahertz for other, load in self.ranks.items() if other != rank and load.last.megahertz]
        if clocks and reading.megahertz and reading.megahertz < CAPPED_CLOCK * statistics.median(clocks):
            return reading
        return replace(reading, throttled=tuple(reason for reason in reading.throttled if reason != POWER_CAP))
