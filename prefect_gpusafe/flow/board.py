"""What a task run's artifacts show, as markdown in which the user's text stays text."""

import base64
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..checkpoints.stored import StoredCheckpoint
from ..devices.gpu import Gpu
from ..messages import RankInfo, Reports
from ..metrics import Value, format_metrics, format_value
from .chart import PANELS, chart
from .series import Series

METRICS = 200
ROWS = 50
DETAILED_ATTEMPTS = 10

Placed = tuple[RankInfo, str, Sequence[Gpu], str]  # a rank, its node's address, and that node's GPUs and mask


@dataclass
class AttemptRow:
    number: int
    began: float = field(default_factory=time.monotonic)
    seconds: float | None = None
    resumed: int | None = None
    outcome: str = "running"
    cause: str = ""
    stacks: Sequence[tuple[int, str]] = ()


class ArtifactState:
    def __init__(self) -> None:
        self.placed: list[Placed] = []
        self.attempts: list[AttemptRow] = []
        self.step: int | None = None
        self.total: int | None = None
        self._series: dict[str, Series] = {}
        self._dropped = 0
        self._too_many = False

    def report(self, reports: Reports) -> None:
        """If several ranks report a metric, the lowest rank's values are shown."""
        self._dropped += reports.dropped
        for step, total, metrics in reports.items:
            self.step, self.total = self.step if step is None else step, total or self.total
            for name, value in metrics.items():
                series = self._series.get(name)
                if series is None and len(self._series) >= METRICS:
                    self._too_many = True
                    continue
                if series is None or reports.rank < series.rank:
                    series = self._series[name] = Series(reports.rank)
                if series.rank == reports.rank:
                    series.add(step, value)

    def resume_at(self, step: int | None) -> None:
        self.attempts[-1].resumed = self.step = step

    def progress(self) -> tuple[float, str]:
        attempt = self.attempts[-1]
        done = 100.0 * max(0, min(1, self.step / self.total)) if self.step and self.total else 0.0
        total = f" of {self.total}" if self.total else ""
        where = "" if self.step is None else f", step {self.step}{total}"
        percent = 100.0 if attempt.outcome == "succeeded" else round(done, 1)
        return percent, f"Attempt {attempt.number} {attempt.outcome}{where}"

    def devices(self) -> str:
        rows = []
        for info, address, gpus, mask in self.placed:
            own = [(f"cuda:{ordinal}", gpus[ordinal].name, uuid, mask) for ordinal, uuid in info.gpus]
            rows += [(info.rank, address, *device) for device in own or [("cpu", "-", "-", "-")]]
        return table(("Rank", "Node", "Device", "GPU", "UUID", "Mask"), rows)

    def metrics(self) -> str:
        rows = [(name, s.last, s.low, s.high, s.count, s.rank) for name, s in self._series.items()]
        parts = [table(("Metric", "Last", "Min", "Max", "Reports", "Rank"), rows)]
        if curves := {name: series.points for name, series in self._series.items() if series.points}:
            parts.insert(
                0, f"![Metrics by step](data:image/svg+xml;base64,{base64.b64encode(chart(curves).encode()).decode()})"
            )
        if odd := [f"{text(name)} ({s.not_finite})" for name, s in self._series.items() if s.not_finite]:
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
                "-" if row.resumed is None else f"step {row.resumed}",
                "-" if row.seconds is None else f"{row.seconds:.1f}",
                row.cause.partition("\n")[0][:200] or "-",
            )
            for row in self.attempts[-1000:]
        ]
        parts = [table(("Attempt", "Outcome", "Resumed from", "Seconds", "Cause"), rows)]
        for row in self.attempts[-DETAILED_ATTEMPTS:]:
            if "\n" in row.cause or row.stacks or len(row.cause) > 200:
                parts += [f"#### Attempt {row.number}", block(row.cause)]
                parts += [f"Stack of rank {rank}:\n\n{block(stack)}" for rank, stack in row.stacks]
        return "\n\n".join(parts)


def checkpoint_table(kept: Sequence[StoredCheckpoint]) -> str:
    rows = []
    for stored in kept[:ROWS]:
        metrics = format_metrics(stored.metrics) or "-"
        rows.append((stored.step, f"{stored.size / 1e6:,.2f}", metrics, stored.uri.rpartition("/")[2]))
    if not rows:
        return ""
    more = f"\n\n{len(kept) - ROWS} older checkpoints are not listed." if len(kept) > ROWS else ""
    folder = block(kept[0].uri.rpartition("/")[0])
    return f"{table(('Step', 'MB', 'Metrics', 'Folder'), rows)}{more}\n\nThey are in:\n\n{folder}"


def text(value: Value | None) -> str:
    """Anything that could be read as markup goes in a code span, which both of Prefect's UIs show as it is."""
    plain = re.sub(r"[\x00-\x1f]", lambda control: repr(control[0])[1:-1], format_value(value))
    if not re.search(r"[\\`*\[\]<>|&~@$]|(?<![^\W_])_|_(?![^\W_])|://|www\.", plain):
        return plain
    # A pipe ends a cell even there. Renderers disagree about a backslash before an escaped one, so keep them apart.
    plain = plain.replace("\\|", "\\\u200b|").replace("|", "\\|")
    return f"{_fence(plain, 1)} {plain} {_fence(plain, 1)}"


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def block(content: str) -> str:
    return f"{_fence(content, 3)}text\n{content}\n{_fence(content, 3)}"


def table(header: Sequence[str], rows: Iterable[Sequence[Value | None]]) -> str:
    lines = [f"| {' | '.join(map(text, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|" + " :-- |" * len(header), *lines]) if lines else ""
