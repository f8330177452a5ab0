"""What a task run's artifacts show: its events, and where its GPU time went. Pure."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...checkpoints.markers import StoredCheckpoint
from ...common.bounded import Series, first_or_gap
from ...common.metrics import Value, format_metrics, values_of
from ...controller import events
from ...controller.usage.load import RankLoad
from ...controller.usage.monitor import PART_NAMES, UsageMonitor, duration, summary, unit_of
from ...errors import plural
from ...protocol.messages import Event, Reports, Resumed, ResumeDiffers
from .markup import BLUE, COLORS, GREY, PANELS, RED, Line, bar, block, chart, image, panels, table, text

METRICS = 200
POINTS = 240  # The chart of one metric has at most this many.
ROWS = 50
DETAILED_ATTEMPTS = 10

RANK_ROWS, RANK_LINES = 16, 64
_PART_COLORS = dict(zip(PART_NAMES, (GREY, "#059669", "#d97706", BLUE, RED, "#7c3aed"), strict=True))
_PANELS = {
    "utilization": "GPU utilization, %",
    "gigabytes": "GPU memory, GB",
    "watts": "GPU power, W",
    "celsius": "GPU temperature, °C",
    "throttled": "Throttled, % of the time",
}
_WITHOUT_LOOP = (
    "Without `me.resumable()`, training includes building the model and waiting for data, and a script's own saves. "
    "Redone work is counted from the last checkpoint, and is unknown for a script that resumes from its own files."
)


@dataclass
class MetricSummary:
    """What the artifact shows of one metric, however many reports there are."""

    rank: int
    last: Value = math.nan
    count: int = 0
    low: float | None = None
    high: float | None = None
    not_finite: int = 0
    series: Series = field(default_factory=lambda: Series(POINTS, first_or_gap, exact=1))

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
        if self.series.last and x < self.series.last.x:  # The training has gone back, as after a retry.
            while self.series.last and x <= self.series.last.x:
                self.series.pop()
        self.series.add(x, value)


@dataclass
class AttemptRow:
    number: int
    began: float
    seconds: float | None = None
    offered: int | None = None
    resumed: int | None = None
    has_resume_args: bool = False
    redone: str = ""  # how the steps that it did again compare
    outcome: str = "running"
    cause: str = ""
    stacks: Sequence[tuple[int, str]] = ()


class ArtifactState:
    def __init__(self) -> None:
        self.placed: Sequence[events.PlacedRank] = ()
        self.attempts: list[AttemptRow] = []
        self.step: int | None = None
        self.total: int | None = None
        self._metrics: dict[str, MetricSummary] = {}
        self._dropped = 0
        self._too_many = False

    def record(self, event: Event) -> None:
        match event:
            case Reports():
                self._report(event)
            case events.AttemptStarted(number):
                self.attempts.append(AttemptRow(number, event.time))
            case events.Placed(ranks):
                self.placed = ranks
            case events.Launching(_, offered):
                self.attempts[-1].offered, self.step = offered.step if offered else None, None
                self.attempts[-1].has_resume_args = event.has_resume_args
            case Resumed(_, step):
                self.attempts[-1].resumed = self.step = step
            case events.ResumeAgrees(step):
                self.attempts[-1].redone = f"Step {step} was done again, and agrees with its first run."
            case ResumeDiffers():
                self.attempts[-1].redone = text(event.text)
            case events.AttemptEnded(result, cause, stacks):
                row = self.attempts[-1]
                row.outcome, row.cause, row.stacks, row.seconds = result, cause, stacks, event.time - row.began

    def render(self, kept: Sequence[StoredCheckpoint]) -> dict[str, tuple[float | str, str]]:
        """Returns the data and the description of each kind of artifact that has something to show."""
        if not self.attempts:
            return {}
        pages = {
            "devices": (self.devices(), "Where each rank runs"),
            "metrics": (self.metrics(), "What the ranks reported"),
            "checkpoints": (checkpoint_table(kept), "Whole checkpoints, newest first"),
            "attempts": (self.history(), "Each launch of the gang, and how it ended"),
        }
        return {"progress": self.progress(), **{kind: page for kind, page in pages.items() if page[0]}}

    def _report(self, reports: Reports) -> None:
        """If several ranks report a metric, the lowest rank's values are shown."""
        self._dropped += reports.dropped
        for step, total, metrics in reports.items:
            self.step, self.total = self.step if step is None else step, total or self.total
            for name, value in values_of(metrics).items():
                summary = self._metrics.get(name)
                if summary is None and len(self._metrics) >= METRICS:
                    self._too_many = True
                    continue
                if summary is None or reports.rank < summary.rank:
                    summary = self._metrics[name] = MetricSummary(reports.rank)
                if summary.rank == reports.rank:
                    summary.add(step, value)

    def progress(self) -> tuple[float, str]:
        attempt = self.attempts[-1]
        done = 100.0 * max(0, min(1, self.step / self.total)) if self.step and self.total else 0.0
        total = f" of {self.total}" if self.total else ""
        where = "" if self.step is None else f", step {self.step}{total}"
        percent = 100.0 if attempt.outcome == "succeeded" else round(done, 1)
        return percent, f"Attempt {attempt.number} {attempt.outcome}{where}"

    def devices(self) -> str:
        rows = []
        for rank in self.placed:
            gpus = [
                (f"cuda:{ordinal}", rank.node_gpus[ordinal].name, uuid, rank.mask) for ordinal, uuid in rank.info.gpus
            ]
            rows += [(rank.info.rank, rank.address, *device) for device in gpus or [("cpu", "-", "-", "-")]]
        return table(("Rank", "Node", "Device", "GPU", "UUID", "Mask"), rows)

    def metrics(self) -> str:
        rows = [(name, s.last, s.low, s.high, s.count, s.rank) for name, s in self._metrics.items()]
        parts = [table(("Metric", "Last", "Min", "Max", "Reports", "Rank"), rows)]
        if curves := {name: metric.series.points() for name, metric in self._metrics.items() if metric.series.last}:
            parts.insert(0, image("Metrics by step", chart(curves)))
        if odd := [f"{text(name)} ({s.not_finite})" for name, s in self._metrics.items() if s.not_finite]:
            parts.append(f"Reports of NaN or infinity, which are drawn as red lines: {', '.join(odd)}.")
        if len(curves) > PANELS:
            parts.append(f"The chart shows the first {PANELS} metrics.")
        if self._too_many:
            parts.append(f"Metrics after the first {METRICS} names were dropped.")
        if self._dropped:
            parts.append(f"{self._dropped:,} reports came too fast and were dropped, so Min and Max leave them out.")
        return "\n\n".join(parts) if rows else ""

    def history(self) -> str:
        rows = [
            (
                row.number,
                row.outcome,
                f"step {row.resumed}" if row.resumed is not None else "its own files" if row.has_resume_args else "-",
                "-" if row.seconds is None else f"{row.seconds:.1f}",
                row.cause.partition("\n")[0][:200] or "-",
            )
            for row in self.attempts[-1000:]
        ]
        parts = [table(("Attempt", "Outcome", "Resumed from", "Seconds", "Cause"), rows)]
        if unused := [
            row for row in self.attempts if row.outcome != "running" and row.offered is not None and row.resumed is None
        ]:
            numbers = ", ".join(str(row.number) for row in unused[-ROWS:])
            parts.append(f"A checkpoint was offered and never opened in {plural('attempt', len(unused))} {numbers}.")
        parts += [f"Attempt {row.number}: {row.redone}" for row in self.attempts[-ROWS:] if row.redone]
        for row in self.attempts[-DETAILED_ATTEMPTS:]:
            if "\n" in row.cause or row.stacks or len(row.cause) > 200:
                parts += [f"#### Attempt {row.number}", block(row.cause)]
                parts += [f"Stack of rank {rank}:\n\n{block(stack)}" for rank, stack in row.stacks]
        return "\n\n".join(parts)


def checkpoint_table(kept: Sequence[StoredCheckpoint]) -> str:
    rows = []
    for stored in kept[:ROWS]:
        metrics = format_metrics(stored.metrics) or "-"
        rows.append((stored.step, f"{stored.size / 1e6:,.2f}", metrics, stored.name))
    if not rows:
        return ""
    more = f"\n\n{len(kept) - ROWS} older checkpoints are not listed." if len(kept) > ROWS else ""
    folder = block(kept[0].uri.rpartition("/")[0])
    return f"{table(('Step', 'MB', 'Metrics', 'Folder'), rows)}{more}\n\nThey are in:\n\n{folder}"


def usage_page(monitor: UsageMonitor) -> str:
    with monitor.lock:
        if not (answers := summary(monitor)):
            return ""
        seconds, unit = monitor.ledger.seconds, unit_of(monitor)
        shares = {
            name: (seconds[part] / sum(seconds.values()), _PART_COLORS[part]) for part, name in PART_NAMES.items()
        }
        parts = [
            f"**{answers[0]}** {answers[1]} {answers[2]}",
            image("The parts of the reserved time", bar(shares)),
            *(f"- {_warning(warning)}" for warning in monitor.warnings.values()),
            _charts(monitor),
            table(("Part", "Time"), [(name, duration(seconds[part], unit)) for part, name in PART_NAMES.items()]),
            "" if monitor.ledger.has_loop else _WITHOUT_LOOP,
            _rank_table(monitor),
        ]
    return "\n\n".join(filter(None, parts))


def _warning(warning: str) -> str:
    topic, _, details = warning.partition(": ")
    return f"**{topic}:** {text(details)}"


def _notable_first(monitor: UsageMonitor) -> list[int]:
    loads = monitor.load.ranks
    return sorted(loads, key=lambda rank: (rank not in monitor.slow, -(loads[rank].throttled.overall() or 0), rank))


def _charts(monitor: UsageMonitor) -> str:
    """Draws the load over time. In a large gang, only the slow ranks have a color."""
    ranks, loads = _notable_first(monitor)[:RANK_LINES], monitor.load.ranks
    if len(ranks) <= len(COLORS):
        colors = dict(zip(sorted(ranks), COLORS, strict=False))
        legend = {f"rank {rank}": color for rank, color in colors.items()}
    else:
        colors = dict(zip(list(monitor.slow)[:4], (RED, *COLORS[2:]), strict=False))
        legend = {f"rank {rank} (slow)": color for rank, color in colors.items()} | {"each other rank": GREY}

    def line(curve: Series, color: str | None) -> Line:
        return Line(curve.points(), color or GREY, 2 if color else 0.7)

    lines = {
        title: [line(getattr(loads[rank], name), colors.get(rank)) for rank in reversed(ranks)]
        for name, title in _PANELS.items()
        if name != "throttled" or any(load.throttled_by for load in loads.values())
    }
    hosts = sorted(monitor.load.hosts.values(), key=lambda curve: curve.overall() or 0)[:RANK_LINES]
    lines["Free memory of each host, GB"] = [line(curve, "#0f172a") for curve in hosts]
    drawn = {title: kept for title, panel in lines.items() if (kept := [line for line in panel if line.points])}
    return image("Load over time", panels(drawn, _clock, legend, from_zero=True)) if drawn else ""


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _rank_table(monitor: UsageMonitor) -> str:
    def row(rank: int, load: RankLoad) -> list[int | str]:
        curves = load.utilization, load.gigabytes, load.watts, load.celsius
        values = zip((curve.overall() for curve in curves), (".0f", ".1f", ".0f", ".0f"), strict=True)
        notes = [f"{monitor.slow[rank].percent}% slower"] if rank in monitor.slow else []
        notes += [f"throttled by {', '.join(load.throttled_by)}"] if load.throttled_by else []
        return [
            rank,
            *("-" if value is None else format(value, form) for value, form in values),
            "; ".join(notes) or "-",
        ]

    ranks = _notable_first(monitor)
    header = "Rank", "Mean utilization, %", "Peak GB", "Mean W", "Peak °C", "Note"
    more = (
        f"\n\n{len(ranks) - RANK_ROWS} more ranks are not listed. Slow and throttled ones come first."
        if ranks[RANK_ROWS:]
        else ""
    )
    return table(header, [row(rank, monitor.load.ranks[rank]) for rank in ranks[:RANK_ROWS]]) + more
