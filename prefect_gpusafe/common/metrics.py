"""Turns what a rank reports into built-in values, before the training loop can change it."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

Value = float | int | str
Reduction = Literal["mean", "sum", "min", "max"]


class Share(NamedTuple):
    """One rank's part of a metric that the controller combines."""

    value: float
    reduction: Reduction
    number: int  # It counts this name's reports within the step, from 1.


Report = tuple[int | None, int | None, Mapping[str, Value | Share]]  # step, total, metrics


def snapshot(metrics: Mapping[Any, Any] | None) -> dict[str, Value]:
    try:
        items = () if metrics is None else metrics.items()
    except AttributeError:
        kind = type(metrics).__name__
        raise TypeError(f"Metrics must be a mapping such as {{'loss': loss}}, not a {kind}.") from None
    return {str(name): value if type(value) is float else _plain(value) for name, value in items}


class Shares:
    """Numbers a rank's shares, so that they find the other ranks' even if some reports are dropped."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int | None, int]] = {}

    def of(self, metrics: dict[str, Value], reduction: Reduction, step: int | None) -> dict[str, Share]:
        if reduction not in get_args(Reduction):
            raise ValueError(f"reduce={reduction!r} is not known. Write 'mean', 'sum', 'min' or 'max'.")
        shares = {}
        for name, value in metrics.items():
            if isinstance(value, str):
                raise TypeError(f"reduce={reduction!r} needs numbers, but {name!r} is none. Report it separately.")
            last_step, count = self._last.get(name, (step, 0))
            number = count + 1 if step == last_step else 1
            self._last[name], shares[name] = (step, number), Share(value, reduction, number)
        return shares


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


def values_of(metrics: Mapping[str, Value | Share]) -> dict[str, Value]:
    return {name: value for name, value in metrics.items() if not isinstance(value, Share)}


def format_value(value: Value | None) -> str:
    if isinstance(value, float):
        return f"{value:.6g}".replace("nan", "NaN")
    return "-" if value is None else str(value)


def format_metrics(metrics: Mapping[str, Value]) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in metrics.items())
