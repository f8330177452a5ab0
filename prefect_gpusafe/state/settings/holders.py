"""Reads and writes the dicts that hold settings: an optimizer's groups, and the attributes of other objects."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ...common import torch_private

MOST_ITEMS = 64


def is_scheduler(value: Any) -> bool:
    return issubclass(type(value), LRScheduler) and hasattr(getattr(value, "optimizer", None), "param_groups")


def unwrapped(part: Any) -> Any:
    """Returns the scheduler within Accelerate's wrapper."""
    return part.scheduler if type(part).__module__.startswith("accelerate.") and hasattr(part, "scheduler") else part


def attributes_of(name: str, part: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    yield name, getattr(part, "__dict__", {})
    for index, inner in enumerate(torch_private.inner_schedulers(part) if isinstance(part, LRScheduler) else ()):
        yield from attributes_of(f"{name}'s part {index}", inner)


def name_of(key: str, owner: str) -> str:
    return f"the {key} of {owner}"


def copy_of(holder: Mapping[str, Any]) -> dict[str, Any]:
    """Copies a setting, since a rate may be a tensor that a restore changes in place."""
    return {
        key: float(value) if key == "lr" and isinstance(value, torch.Tensor) else value for key, value in holder.items()
    }


def plain_values(holder: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A scheduler's `_last_lr` only repeats its optimizer's rates."""
    pairs = ((key, frozen(value)) for key, value in copy_of(holder).items() if key != "_last_lr")
    return [(key, value) for key, value in pairs if value is not None]


def frozen(value: Any) -> Any:
    """Returns a number, or a short sequence of them as a tuple. Anything else gives None."""
    if isinstance(value, list | tuple | Counter) and 0 < len(value) <= MOST_ITEMS:
        items = tuple(map(frozen, value))
        return None if None in items else items
    if isinstance(value, float):
        return float(value)
    return value if type(value) in (int, bool) else None


def set_value(holder: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(holder.get(key), torch.Tensor) and isinstance(value, int | float):
        holder[key].fill_(value)  # A captured graph reads this very tensor.
    else:
        holder[key] = value


def with_new_base(rate: float, old: float, new: float) -> float:
    """Returns the rate for a schedule whose base has changed. It keeps its decay so far."""
    return new if rate == old or not old else rate * (new / old)


def watch_assignments(holder: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy for `assigned`. Each place gets a float of its own, so that assigning an equal one shows too."""
    holder |= {key: value * 1.0 for key, value in holder.items() if type(value) is float}
    return copy_of(holder)


def assigned(holder: Mapping[str, Any], before: Mapping[str, Any]) -> set[str]:
    """Returns the keys of the settings that the code has set since `watch_assignments`."""
    return {
        key
        for key, value in plain_values(holder)
        if (holder[key] is not before.get(key) if type(holder[key]) is float else value != frozen(before.get(key)))
    }
