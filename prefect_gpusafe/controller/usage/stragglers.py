"""Finds the ranks that the others keep waiting for.

All ranks take equally long for a step, so a rank's own work is the part of the step in which it does not wait. That is
compared in short windows, and a rank must be behind in nearly all of them, which noise does not bring about.
"""

import statistics
from collections import deque

from ...protocol.messages import Heartbeat

WINDOW_SECONDS, WINDOW_PASSES = 1, 4
WINDOWS = 60
# With fewer windows than the first number, a rank is named only when the attempt ends.
SURE_WINDOWS, LEAST_WINDOWS = 20, 5
BEHIND, SLOW = 1.08, 1.15  # times the others' work: in one window, and in the median one
MOSTLY = 0.85  # A slow rank is behind in this share of the windows.
LEAST_LOSS = 0.08  # The other ranks must lose at least this share of a step.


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
            if sum(one > BEHIND for one in ratios) >= MOSTLY * count and (ratio := statistics.median(ratios)) > SLOW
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
