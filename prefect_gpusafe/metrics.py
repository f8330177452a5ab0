"""Turns what a rank reports into built-in values, before the training loop can change it."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

Value = float | int | str
Report = tuple[int | None, int | None, dict[str, Value]]  # step, total, metrics


def snapshot(metrics: Mapping[Any, Any] | None) -> dict[str, Value]:
    try:
        items = () if metrics is None else metrics.items()
    except AttributeError:
        kind = type(metrics).__name__
        raise TypeError(f"Metrics must be a mapping such as {{'loss': loss}}, not a {kind}.") from None
    return {str(name): value if type(value) is float else _plain(value) for name, value in items}


def _plain(value: Any) -> Value:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return f"{value}"


def format_value(value: Value | None) -> str:
    if isinstance(value, float):
        return f"{value:.6g}".replace("nan", "NaN")
    return "-" if value is None else str(value)


def format_metrics(metrics: Mapping[str, Value]) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in metrics.items())
