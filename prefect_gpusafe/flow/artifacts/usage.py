"""The page that shows where a task run's GPU time went. Pure."""

import datetime

from ...common.bounded import Series
from ...controller.usage.load import RankLoad
from ...controller.usage.monitor import UsageMonitor
from ...controller.usage.summary import PART_NAMES, duration, summary, unit_of
from .markup import BLUE, COLORS, GREY, RED, Line, bar, image, panels, table, text

ROWS, LINES = 16, 64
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
    ranks, loads = _notable_first(monitor)[:LINES], monitor.load.ranks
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
    hosts = sorted(monitor.load.hosts.values(), key=lambda curve: curve.overall() or 0)[:LINES]
    lines["Free memory of each host, GB"] = [line(curve, "#0f172a") for curve in hosts]
    drawn = {title: kept for title, panel in lines.items() if (kept := [one for one in panel if one.points])}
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
        f"\n\n{len(ranks) - ROWS} more ranks are not listed. Slow and throttled ones come first."
        if ranks[ROWS:]
        else ""
    )
    return table(header, [row(rank, monitor.load.ranks[rank]) for rank in ranks[:ROWS]]) + more
