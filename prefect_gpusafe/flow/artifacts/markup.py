"""Builds an artifact's Markdown, in which the user's text stays text, and its charts, which are SVG pictures.

Each picture has its own background, so that it reads in any theme. Nothing here has an effect.
"""

import base64
import html
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...common.metrics import Value, format_value

LONG_LINE, WRAP_AT = 200, 70  # characters

Points = Sequence[tuple[float, float]]

PANELS = 12
BLUE, RED, GREY = "#2563eb", "#dc2626", "#94a3b8"
COLORS = (BLUE, "#059669", "#d97706", "#7c3aed", "#0891b2", "#db2777", "#65a30d", "#78716c")
_WIDTH, _HEIGHT, _LEGEND = 380, 190, 26
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 364, 34, 160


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
    """The UIs do not wrap code, so a very long line is wrapped here."""
    lines = [textwrap.fill(line, WRAP_AT) if len(line) > LONG_LINE else line for line in content.split("\n")]
    return "\n".join([f"{_fence(content, 3)}text", *lines, _fence(content, 3)])


def table(header: Sequence[str], rows: Iterable[Sequence[Value | None]]) -> str:
    lines = [f"| {' | '.join(map(text, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|" + " :-- |" * len(header), *lines]) if lines else ""


@dataclass(frozen=True)
class Line:
    points: Points
    color: str = BLUE
    width: float = 2


def image(description: str, svg: str) -> str:
    """Returns the picture as Markdown."""
    return f"![{description}](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def chart(metrics: Mapping[str, Points]) -> str:
    return panels({name: [Line(points)] for name, points in metrics.items()}, lambda step: f"step {step:.0f}")


def panels(
    lines: Mapping[str, Sequence[Line]],
    label: Callable[[float], str],
    legend: Mapping[str, str] | None = None,
    *,
    from_zero: bool = False,
) -> str:
    """`label` names a place on the horizontal axis. The `legend` gives the color of each name."""
    shown = list(lines.items())[:PANELS]
    width, height = _WIDTH * min(2, len(shown)), _HEIGHT * math.ceil(len(shown) / 2)
    drawn = "".join(
        f'<g transform="translate({index % 2 * _WIDTH},{index // 2 * _HEIGHT})">{_panel(*panel, label, from_zero)}</g>'
        for index, panel in enumerate(shown)
    )
    return _picture(width, height + _LEGEND * bool(legend), drawn + _legend(legend or {}, _LEFT, height + 12))


def bar(shares: Mapping[str, tuple[float, str]]) -> str:
    """One bar of parts that add up to 1, each with its color."""
    left, width, parts = 16.0, 2 * _WIDTH - 32, []
    for share, color in shares.values():
        parts.append(f'<rect x="{left:.1f}" y="14" width="{share * width:.1f}" height="28" fill="{color}"/>')
        left += share * width
    legend = {f"{name} {share:.0%}": color for name, (share, color) in shares.items()}
    return _picture(2 * _WIDTH, 76, "".join(parts) + _legend(legend, 16, 63))


def _picture(width: int, height: int, content: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="11" fill="#475569">'
        f'<rect width="{width}" height="{height}" rx="8" fill="#f8fafc"/>{content}</svg>'
    )


def _legend(colors: Mapping[str, str], left: float, baseline: int) -> str:
    parts = []
    for name, color in colors.items():
        parts.append(f'<rect x="{left}" y="{baseline - 9}" width="10" height="10" rx="2" fill="{color}"/>')
        parts.append(f'<text x="{left + 14}" y="{baseline}">{html.escape(name)}</text>')
        left += 28 + 6 * len(name)
    return "".join(parts)


def _panel(name: str, lines: Sequence[Line], label: Callable[[float], str], from_zero: bool) -> str:
    places = [place for line in lines for place, _ in line.points]
    values = [value for line in lines for _, value in line.points if math.isfinite(value)] or [0]
    first, last, low, high = min(places), max(places), 0 if from_zero else min(values), max(values)
    high = high or float(from_zero)

    def x(place: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * _fraction(place, first, last)

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * _fraction(value, low, high)

    title = html.escape(re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", name)[:44])
    parts = [f'<text x="{_LEFT}" y="22" font-size="13" font-weight="bold" fill="#0f172a">{title}</text>']
    for value in {low, low / 2 + high / 2, high}:
        number = f"{value:.3g}" if from_zero and value < 999 else f"{value:.4g}"
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{_RIGHT}" stroke="#dbe2ea"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4:.1f}" text-anchor="end">{number}</text>')
    parts.append(f'<text x="{_LEFT}" y="{_BOTTOM + 18}">{label(first)}</text>')
    parts.append(f'<text x="{_RIGHT}" y="{_BOTTOM + 18}" text-anchor="end">{label(last)}</text>')
    for line in lines:
        style = f'fill="none" stroke="{line.color}" stroke-width="{line.width}" stroke-linecap="round"'
        for finite, run in itertools.groupby(line.points, key=lambda point: math.isfinite(point[1])):
            if finite:
                path = "L".join(f"{x(place):.1f} {y(value):.1f}" for place, value in run)
                parts.append(f'<path d="M{path}h0" {style}/>')
            else:  # NaN and infinity have no height, so they are red lines
                marks = "".join(f"M{x(place):.1f} {_TOP}V{_BOTTOM}" for place, _ in run)
                parts.append(f'<path d="{marks}" stroke="{RED}" stroke-dasharray="3 3"/>')
    return "".join(parts)


def _fraction(value: float, low: float, high: float) -> float:
    span = high / 2 - low / 2  # halved, since the difference of two finite floats can overflow
    return (value / 2 - low / 2) / span if span else 0.5
