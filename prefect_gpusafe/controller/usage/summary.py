"""Answers in a sentence each how a task run went, what it cost, and what slowed it."""

from collections import Counter

from ...errors import plural
from .monitor import UsageMonitor

PART_NAMES = {
    "start": "start",
    "training": "training",
    "data": "waiting for data",
    "saving": "saving",
    "redone": "work that was redone",
    "recovery": "recovery",
}
NOTABLE_SHARE = 0.1
USUAL_START_SECONDS = 60  # Every task takes a while to start, which is no fault of a short one.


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
    beyond_remedy = (
        ("training",) if monitor.ledger.wall_seconds("start") > USUAL_START_SECONDS else ("training", "start")
    )
    reasons += [
        f"{PART_NAMES[part]} took {seconds[part] / total:.0%}"
        for part in sorted(seconds, key=seconds.__getitem__, reverse=True)
        if part not in beyond_remedy and seconds[part] > NOTABLE_SHARE * total
    ]
    if means and (mean := sum(means) / len(means)) < 50:
        reasons.append(f"the GPUs were only {mean:.0f}% busy")
    return f"What slowed it: {'; '.join(reasons)}." if reasons else "Nothing slowed it much."
