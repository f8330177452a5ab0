"""Follows a task run's events, and says how it went, what it cost, and what wasted its GPUs."""

import math
import statistics
import threading
from collections import Counter
from dataclasses import dataclass, field

from ...common.timeouts import TIMEOUTS
from ...errors import plural
from ...protocol import messages
from ...protocol.messages import Event, Notice
from .. import events
from .ledger import PARTS, Ledger
from .load import LEAST_WINDOWS, Load, Stragglers

IDLE_PERCENT = 10
DATA_SHARE, SAVING_SHARE = 0.3, 0.2  # From these shares of the time on, they are worth a warning.

PART_NAMES = {
    "start": "start",
    "training": "training",
    "data": "waiting for data",
    "saving": "saving",
    "redone": "work that was redone",
    "recovery": "recovery",
}
NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class Usage:
    """What a task run has used. Get it from `future.usage()`.

    Attributes:
        gpu_seconds: The reserved time, split into "start", "training", "data", "saving", "redone" and "recovery".
        utilization: Each rank's mean utilization of its GPU while it ran, in percent.
        slow_ranks: Those that the others kept waiting for.
    """

    __module__ = "prefect_gpusafe"  # a flow may return it, and stored results hold this name

    gpu_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    utilization: dict[int, float] = field(default_factory=dict)
    slow_ranks: list[int] = field(default_factory=list)


class UsageMonitor:
    def __init__(self, *, resumes_by_itself: bool = False) -> None:
        self.lock = threading.RLock()  # Other threads read under it.
        self.ledger, self.load = Ledger(resumes_by_itself=resumes_by_itself), Load()
        self.slow: dict[int, events.SlowRank] = {}
        self.warnings: dict[str, str] = {}  # by topic
        self.results: list[events.AttemptResult] = []
        self._stragglers, self._ranks = Stragglers(0), 0
        self._began: float | None = None
        self._window: tuple[float, dict[str, float]] | None = None  # its start, and the ledger then
        self._busiest: dict[int, float] = {}  # each rank's highest utilization within it

    def record(self, event: Event, now: float) -> list[Event]:
        """Returns what it has newly found."""
        with self.lock:
            self.ledger.record(event, now)
            self._began = now if self._began is None else self._began
            match event:
                case events.Placed(ranks):
                    self.load.set_ranks(ranks)
                    self._ranks = len(ranks)
                case events.Launching():
                    self._stragglers, self._window = Stragglers(self._ranks), None
                case messages.NodeLoad() if self.ledger.running:
                    self.load.add(now - self._began, event)
                    for rank, load in self.load.ranks.items():
                        if rank < self._ranks and load.last.utilization is not None:
                            self._busiest[rank] = max(self._busiest.get(rank, 0), load.last.utilization)
                case messages.Heartbeat() if self.ledger.running:
                    found = self._name(self._stragglers.slow()) if self._stragglers.record(event) else []
                    return found + self._look_for_waste(now)
                case messages.Reports():
                    return self._look_for_nan(event)
                case events.AttemptEnded(result):
                    self.results.append(result)
                    return self._name(self._stragglers.slow(LEAST_WINDOWS))
            return []

    def finish(self) -> None:
        with self.lock:
            self.ledger.finish()

    def usage(self) -> Usage:
        with self.lock:
            seconds = {part: self.ledger.on_gpu * seconds for part, seconds in self.ledger.seconds.items()}
            means = {rank: load.utilization.overall() for rank, load in sorted(self.load.ranks.items())}
            return Usage(seconds, {rank: mean for rank, mean in means.items() if mean is not None}, sorted(self.slow))

    def _name(self, ratios: dict[int, float]) -> list[Event]:
        new = {
            rank: events.SlowRank(rank, round(100 * (ratio - 1)), self._cause(rank))
            for rank, ratio in ratios.items()
            if rank not in self.slow
        }
        self.slow |= new
        return list(new.values())

    def _cause(self, rank: int) -> str:
        causes, shares = [], self._stragglers.data_shares
        if load := self.load.ranks.get(rank):
            if load.throttled_by:
                causes.append(f"its GPU is throttled ({', '.join(load.throttled_by)})")
            if load.last.processes > 1:
                causes.append("another process uses its GPU")
        if shares[rank] > statistics.median_low(shares) + 0.05:
            causes.append(f"it waits for data {shares[rank]:.0%} of the time")
        return ", and ".join(causes)

    def _look_for_waste(self, now: float) -> list[Event]:
        if self._window and now < self._window[0] + TIMEOUTS.waste_window:
            return []
        window, busiest = self._window, self._busiest
        self._window, self._busiest = (now, dict(self.ledger.seconds)), {}
        if not window:
            return []
        spent = {part: self.ledger.seconds[part] - seconds for part, seconds in window[1].items()}
        data, saving = (spent[part] / (sum(spent.values()) or 1) for part in ("data", "saving"))
        found, span = [], f"the last {now - window[0]:.0f} s"
        if data > DATA_SHARE:
            remedy = "Raise num_workers in loop.batches(), or keep the data on a faster disk."
            found += self._warn("The ranks are starved of data", f"they waited for {data:.0%} of {span}. {remedy}")
        elif idle := [str(rank) for rank, percent in sorted(busiest.items()) if percent < IDLE_PERCENT]:
            which = f"rank {', '.join(idle[:8])}{' and more' if idle[8:] else ''}"
            remedy = "Check that the model and the batches are on me.device, and that data loading keeps up."
            found += self._warn("GPUs are idle", f"that of {which} stayed under {IDLE_PERCENT}% for {span}. {remedy}")
        if saving > SAVING_SHARE:
            remedy = "Save less often, or use me.resumable(), which writes to the storage in the background."
            found += self._warn("Saving takes a large share", f"{saving:.0%} of {span}. {remedy}")
        return found

    def _look_for_nan(self, reports: messages.Reports) -> list[Event]:
        for step, _, metrics in reports.items:
            for name, value in metrics.items():
                if isinstance(value, float) and math.isnan(value) and "loss" in name.lower():
                    where = f"rank {reports.rank} reported it as {name!r}" + (
                        "" if step is None else f" at step {step}"
                    )
                    remedy = "Lower the learning rate, clip the gradients, or check the data."
                    return self._warn("The loss is NaN", f"{where}. {remedy}")
        return []

    def _warn(self, topic: str, details: str) -> list[Event]:
        if topic in self.warnings:
            return []
        self.warnings[topic] = f"{topic}: {details}"
        return [Notice(0, self.warnings[topic])]


def duration(seconds: float, unit: str) -> str:
    amount, name = (seconds / 3600, "hours") if seconds >= 7200 else (seconds / 60, "minutes")
    amount, name = (amount, name) if seconds >= 120 else (seconds, "seconds")
    return f"{amount:,.1f} {unit} {name}"


def unit_of(monitor: UsageMonitor) -> str:
    return "GPU" if monitor.ledger.on_gpu else "rank"


def summary(monitor: UsageMonitor) -> list[str]:
    """Nothing, if no time was reserved."""
    with monitor.lock:
        seconds = monitor.ledger.seconds
        if not (total := sum(seconds.values())):
            return []
        cost = (
            f"It reserved {duration(total, unit_of(monitor))}, and kept {seconds['training'] / total:.0%} as training."
        )
        return [_outcome(monitor), cost, _slowness(monitor, total)]


def _outcome(monitor: UsageMonitor) -> str:
    under_way = monitor.ledger.running or not monitor.results
    *earlier, last = [*monitor.results, "is running"] if under_way else monitor.results
    verb = last if last in ("succeeded", "failed", "is running") else f"was {last}"
    counts = ", ".join(f"{count} {result}" for result, count in Counter(earlier).items())
    before = f", after {counts} {plural('attempt', len(earlier))}" if earlier else ""
    nan = " Its loss was NaN at times." if "The loss is NaN" in monitor.warnings else ""
    return f"Attempt {len(earlier) + 1} {verb}{before}.{nan}"


def _slowness(monitor: UsageMonitor, total: float) -> str:
    seconds, means = monitor.ledger.seconds, monitor.usage().utilization.values()
    reasons = [
        f"rank {slow.rank} was {slow.percent}% slower than the others" + (slow.cause and f", as {slow.cause}")
        for slow in list(monitor.slow.values())[:4]
    ]
    reasons += [
        f"{'start-up' if part == 'start' else PART_NAMES[part]} took {seconds[part] / total:.0%}"
        for part in sorted(seconds, key=seconds.__getitem__, reverse=True)
        if part != "training" and seconds[part] > NOTABLE_SHARE * total
    ]
    if means and (mean := sum(means) / len(means)) < 50:
        reasons.append(f"the GPUs were only {mean:.0f}% busy")
    return f"What slowed it: {'; '.join(reasons)}." if reasons else "Nothing slowed it much."
