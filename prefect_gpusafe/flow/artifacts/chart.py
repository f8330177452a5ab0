"""Draws metrics as one SVG picture with a panel for each. Pure."""

import html
import itertools
import math
import re
from collections.abc import Mapping, Sequence

Points = Sequence[tuple[int, float]]

PANELS = 12
_WIDTH, _HEIGHT = 380, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 364, 34, 160


def chart(metrics: Mapping[str, Points]) -> str:
    panels = list(metrics.items())[:PANELS]
    width, height = _WIDTH * min(2, len(panels)), _HEIGHT * math.ceil(len(panels) / 2)
    drawn = "".join(
        f'<g transform="translate({index % 2 * _WIDTH},{index // 2 * _HEIGHT})">{_panel(name, points)}</g>'
        for index, (name, points) in enumerate(panels)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="11" fill="#475569">'
        f'<rect width="{width}" height="{height}" rx="8" fill="#f8fafc"/>{drawn}</svg>'
    )


def _panel(name: str, points: Points) -> str:
    steps = [step for step, _ in points]
    values = [value for _, value in points if math.isfinite(value)] or [0]
    first, last, low, high = min(steps), max(steps), min(values), max(values)

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * _fraction(step, first, last)

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * _fraction(value, low, high)

    title = html.escape(re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", name)[:44])
    parts = [f'<text x="{_LEFT}" y="22" font-size="13" font-weight="bold" fill="#0f172a">{title}</text>']
    for value in {low, low / 2 + high / 2, high}:
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{_RIGHT}" stroke="#dbe2ea"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.4g}</text>')
    parts.append(f'<text x="{_LEFT}" y="{_BOTTOM + 18}">step {first}</text>')
    parts.append(f'<text x="{_RIGHT}" y="{_BOTTOM + 18}" text-anchor="end">{last}</text>')
    for finite, run in itertools.groupby(points, key=lambda point: math.isfinite(point[1])):
        if finite:
            line = "L".join(f"{x(step):.1f} {y(value):.1f}" for step, value in run)
            parts.append(f'<path d="M{line}h0" fill="none" stroke="#2563eb" stroke-width="2" stroke-linecap="round"/>')
        else:  # NaN and infinity have no height, so they are red lines
            marks = "".join(f"M{x(step):.1f} {_TOP}V{_BOTTOM}" for step, _ in run)
            parts.append(f'<path d="{marks}" stroke="#dc2626" stroke-dasharray="3 3"/>')
    return "".join(parts)


def _fraction(value: float, low: float, high: float) -> float:
    span = high / 2 - low / 2  # halved, since the difference of two finite floats can overflow
    return (value / 2 - low / 2) / span if span else 0.5
