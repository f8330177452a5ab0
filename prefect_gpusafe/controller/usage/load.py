"""The load of each rank's GPUs and of each host over time, and the ranks that the others keep waiting for.

All ranks take equally long for a step, so a rank's own work is the part of the step in which it does not wait. That is
compared in short windows, and a rank must be behind in nearly all of them, which noise does not bring about.

The memory that this takes does not grow with the time.
"""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...common.bounded import Series, highest, lowest, mean
from ...devices.gpu import POWER_CAP, Reading
from ...protocol.messages import Heartbeat, NodeLoad
from ..events import PlacedRank

POINTS = 100
THROTTLED_SHARE, THROTTLED_SAMPLES = 0.1, 2  # A reason must be given this often, and at least this many times.
CAPPED_CLOCK = 0.9  # A power cap counts as throttling below this share of the other GPUs' clock.

WINDOW_SECONDS, WINDOW_PASSES = 1, 4
WINDOWS = 60
# With fewer windows than the first number, a rank is named only when the attempt ends.
SURE_WINDOWS, LEAST_WINDOWS = 20, 5
BEHIND, SLOW = 1.08, 1.15  # times the others' work: in one window, and in the median one
MOSTLY = 0.85  # A slow rank is behind in this share of the windows.
LEAST_LOSS = 0.08  # The other ranks must lose at least this share of a step.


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

    def set_ranks(self, ranks: Sequence[PlacedRank]) -> None:
        self._rank_of = {(placed.node, uuid): placed.info.rank for placed in ranks for _, uuid in placed.info.gpus}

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


class Stragglers:
    """Compares the ranks' waiting within one attempt."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._opening: dict[int, Heartbeat] = {}
        self._closing: dict[int, Heartbeat] = {}
        self._ratios: deque[list[float]] = deque(maxlen=WINDOWS)
        self.data_shares = [0.0] * ranks  # the share of the last window in which each rank waited for data

    def record(self, heartbeat: Heartbeat) -> bool:
        """Takes a heartbeat, and returns whether it has ended a window."""
        if self._ranks < 2 or not heartbeat.spent.backward_passes:
            return False
        opening = self._opening.setdefault(heartbeat.rank, heartbeat)
        passes = heartbeat.spent.backward_passes - opening.spent.backward_passes
        if heartbeat.time >= opening.time + 0.9 * WINDOW_SECONDS and passes >= WINDOW_PASSES:
            self._closing[heartbeat.rank] = heartbeat
        if len(self._closing) < self._ranks:
            return False
        self._compare([(self._opening[rank], self._closing[rank]) for rank in range(self._ranks)])
        self._opening, self._closing = self._closing, {}
        return True

    def slow(self, least_windows: int = SURE_WINDOWS) -> dict[int, float]:
        """Returns, for each slow rank, how many times as long its work takes as the others'."""
        count = len(self._ratios)
        by_rank = enumerate(zip(*self._ratios, strict=True)) if count >= least_windows else ()
        return {
            rank: ratio
            for rank, ratios in by_rank
            if sum(ratio > BEHIND for ratio in ratios) >= MOSTLY * count and (ratio := statistics.median(ratios)) > SLOW
        }

    def _compare(self, windows: list[tuple[Heartbeat, Heartbeat]]) -> None:
        work = []
        for rank, (first, last) in enumerate(windows):
            seconds = last.time - first.time
            idle = last.spent.waiting - first.spent.waiting + last.spent.saving - first.spent.saving
            work.append(max(0.01, 1 - idle / seconds))
            self.data_shares[rank] = (last.spent.data - first.spent.data) / seconds
        usual = statistics.median_low(work)
        self._ratios.append([share / usual if share - usual > LEAST_LOSS else 1 for share in work])
