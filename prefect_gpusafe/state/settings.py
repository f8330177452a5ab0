"""Lets the settings that the code has changed since a save win over the restore, which brings back the old ones.

A *setting* is a plain value in an optimizer's group, or in the attributes of a scheduler or another given object, as
the code has made it. Each has a name that reads well in a sentence. A module has one, for which of its parameters
train.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..common import torch_private
from ..errors import StorageError

MOST_ITEMS = 64
_NEVER_TRAINED = ("initial_lr", "weight_decay", "eps")  # An older checkpoint shows these only in its restored groups.
_IN_THE_BLOCK = " as the block sets it"


class Settings:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        """The parts have not been restored yet."""
        self._parts = {name: _unwrapped(part) for name, part in parts.items()}
        self._optimizers = [name for name, part in self._parts.items() if hasattr(part, "param_groups")]
        self._schedulers = {name: self._schedulers_of(self._parts[name]) for name in self._optimizers}
        optimizing = self.names_of_optimizing_parts
        self._as_made = {  # Of any other part only the numbers are held, so that a restore can free its tensors.
            owner: {
                key: value for key, value in _copy(holder).items() if name in optimizing or _frozen(value) is not None
            }
            for name in self._parts
            for owner, holder in self._holders(name)
        }
        self.values = {_name(key, owner): value for owner, made in self._as_made.items() for key, value in _plain(made)}
        self.values |= {_name("trained parameters", name): _flags(part) for name, part in self._modules()}
        self._saved: Mapping[str, Any] = {}
        self._win = False
        self._before_set_up = dict(self.values)
        self._set_up: dict[str, Any] = {}  # what the block now sets otherwise than it did

    @property
    def names_of_optimizing_parts(self) -> set[str]:
        """The names of the optimizers and their schedulers, which must be restored together."""
        return {*self._optimizers, *(name for names in self._schedulers.values() for name in names)}

    @property
    def highest_rate(self) -> float:
        groups = (self._as_made.get(owner, {}) for name in self._optimizers for owner, _ in self._holders(name))
        rates = (group.get("initial_lr", group.get("lr")) for group in groups)
        return max((rate for rate in rates if isinstance(rate, int | float)), default=0)

    def go_on_from(self, saved: Mapping[str, Any], *, win: bool) -> dict[str, tuple[Any, Any]]:
        """Returns the old and the new value of each setting of an optimizer or a scheduler that is to win."""
        self._saved, self._win = saved, win
        self.values |= {name: value for name, value in saved.items() if name.endswith(_IN_THE_BLOCK) or not win}
        found: dict[str, tuple[Any, Any]] = {}
        for owner in (owner for name in sorted(self.names_of_optimizing_parts) for owner, _ in self._holders(name)):
            for key, pair in self._changed(owner).items():
                if not key.startswith("_") and pair not in found.values():  # A scheduler repeats its optimizer's rate.
                    found[_name(key, owner)] = pair
        return found

    def apply(self, restored: Collection[str] | None = None) -> None:
        """Applies the code's new settings after a restore of these parts."""
        for name in (name for name in self._parts if self._win and (restored is None or name in restored)):
            if name in self._optimizers:
                self._apply_to_optimizer(name)
            elif name not in self.names_of_optimizing_parts:
                self._set_untrained(name)
        for name, module in self._modules() if self._win else ():
            key = _name("trained parameters", name)
            for parameter, old, new in zip(
                module.parameters(), self._saved.get(key, ""), self.values[key], strict=False
            ):
                if old != new:
                    parameter.requires_grad = new == "1"
        self._before_set_up = self._of_groups()

    @classmethod
    def of_schedules(cls, variables: Mapping[str, Any], given: Collection[Any]) -> "Settings":
        """Takes each new scheduler among the variables that alone sets its optimizer's rate, with that optimizer."""
        given_ids = {id(_unwrapped(part)) for part in given}
        found = {id(value): value for value in (*map(_unwrapped, given), *variables.values()) if _is_scheduler(value)}
        inner = {id(part) for scheduler in found.values() for part in torch_private.inner_schedulers(scheduler)}
        counts = Counter(id(scheduler.optimizer) for key, scheduler in found.items() if key not in inner)
        parts: dict[str, Any] = {}
        for name, value in variables.items():
            is_alone = id(value) in found and id(value) not in inner | given_ids and counts[id(value.optimizer)] == 1
            if is_alone and getattr(value, "last_epoch", None) == 0:
                parts |= {f"the optimizer under {name}": value.optimizer, f"the variable {name}": value}
                given_ids.add(id(value))  # Another name may have it too.
        return cls(parts)

    @property
    def optimizers(self) -> list[Any]:
        return [self._parts[name] for name in self._optimizers]

    def apply_to_schedules(self) -> None:
        """Applies the code's new settings to schedulers that are only variables, once those have been restored."""
        for name in self._optimizers if self._win else ():
            groups, schedulers = dict(self._holders(name)), self._schedulers[name]
            if self._can_fast_forward(schedulers, groups):
                if self._has_a_new_schedule(name):
                    self._fast_forward(schedulers[0], groups)
                _follow_new_functions(self._parts[schedulers[0]])

    def note_set_up(self) -> None:
        """Notes what the block has set in an optimizer before its first iterator."""
        for name, value in self._of_groups().items():
            if value != self._before_set_up.get(name, value):
                if self._win and value != self._saved.get(name + _IN_THE_BLOCK):
                    self._set_up[name] = value
                if self._win or not self._saved:
                    self.values[name + _IN_THE_BLOCK] = value

    def apply_set_up(self) -> None:
        """Applies again what the set-up had set, after the restore that undoes the replay."""
        for owner, group in (pair for name in self._optimizers for pair in self._holders(name)):
            for key in [key for key in group if _name(key, owner) in self._set_up]:
                _set(group, key, self._set_up[_name(key, owner)])

    def _apply_to_optimizer(self, name: str) -> None:
        """Applies new settings to an optimizer. A new rate replaces the schedule's base, so the decay so far counts."""
        groups, schedulers = dict(self._holders(name)), self._schedulers[name]
        changes = {owner: self._changed(owner, restored=group) for owner, group in groups.items()}
        if self._has_a_new_schedule(name) and self._can_fast_forward(schedulers, groups):
            self._fast_forward(schedulers[0], groups)
            return
        for owner, group in groups.items():
            old, new = changes[owner].pop("lr", (None, None))
            old, new = changes[owner].get("initial_lr", (old, new))
            if new is not None:
                _set(group, "lr", new if not old or float(group["lr"]) == old else float(group["lr"]) * new / old)
            for key, (_, value) in changes[owner].items():
                _set(group, key, value)
        for scheduler in schedulers:
            self._set_untrained(scheduler)
            _follow_new_functions(self._parts[scheduler])

    def _has_a_new_schedule(self, name: str) -> bool:
        of_groups = (key for owner, group in self._holders(name) for key in self._changed(owner, restored=group))
        of_schedulers = (owner for scheduler in self._schedulers[name] for owner, _ in self._holders(scheduler))
        return any(key.endswith("lr") for key in of_groups) or any(map(self._changed, of_schedulers))

    def _can_fast_forward(self, schedulers: list[str], groups: Mapping[str, Any]) -> bool:
        is_alone = len(schedulers) == 1 and not isinstance(self._parts[schedulers[0]], ReduceLROnPlateau)
        return is_alone and groups.keys() <= self._as_made.keys()

    def _fast_forward(self, name: str, groups: Mapping[str, Any]) -> None:
        """Takes the schedule that the code has made to the restored step."""
        scheduler, holders = self._parts[name], dict(self._holders(name))
        counter = next(holder for holder in holders.values() if "last_epoch" in holder)
        steps = int(counter["last_epoch"])
        for owner, holder in (holders | dict(groups)).items():
            for key, value in self._as_made[owner].items():
                if owner in holders or key.endswith(("lr", "momentum", "betas")) or key in self._changed(owner):
                    _set(holder, key, value)
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about the optimizer's steps, which are past.
                for _ in range(steps - int(counter["last_epoch"])):
                    scheduler.step()
        except ValueError as error:
            raise StorageError(
                f"The code has changed {name}, whose new schedule does not reach the checkpoint: {error} Make it "
                "longer, or use another checkpoint_key."
            ) from error

    def _set_untrained(self, name: str) -> None:
        for owner, holder in self._holders(name):
            for key, (old, new) in self._changed(owner).items():
                if _frozen(holder.get(key)) == old:
                    _set(holder, key, self._as_made[owner][key] if isinstance(new, tuple) else new)

    def _changed(self, owner: str, restored: Mapping[str, Any] | None = None) -> dict[str, tuple[Any, Any]]:
        found = {}
        for key, new in _plain(self._as_made.get(owner, {})) if self._win else ():
            unknown = _frozen(restored.get(key, new)) if restored and key in _NEVER_TRAINED else new
            old = self._saved.get(_name(key, owner), unknown)
            if repr(old) != repr(new) and _name(key, owner) + _IN_THE_BLOCK not in self._saved:
                found[key] = old, new
        return found

    def _of_groups(self) -> dict[str, Any]:
        groups = (pair for name in self._optimizers for pair in self._holders(name))
        return {_name(key, owner): value for owner, group in groups for key, value in _plain(group)}

    def _holders(self, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the dicts that hold a part's settings, each with its owner's name."""
        part = self._parts[name]
        if name in self._optimizers:
            is_one = name in getattr(self, "_as_made", {}) or len(part.param_groups) == 1
            for index, group in enumerate(part.param_groups):
                yield name if is_one and not index else f"{name}'s group {index}", group
        elif not isinstance(part, nn.Module):
            yield from _attributes(name, part)

    def _modules(self) -> list[tuple[str, nn.Module]]:
        return [(name, part) for name, part in self._parts.items() if isinstance(part, nn.Module)]

    def _schedulers_of(self, optimizer: Any) -> list[str]:
        schedulers = {name: part for name, part in self._parts.items() if isinstance(part, LRScheduler)}
        return [
            name for name, scheduler in schedulers.items() if scheduler.optimizer.param_groups is optimizer.param_groups
        ]


def _follow_new_functions(scheduler: Any) -> None:
    """Recomputes a LambdaLR's rate, since its functions are not saved and may have been edited."""
    if isinstance(scheduler, LambdaLR):
        groups = scheduler.optimizer.param_groups
        for group, base, function, last in zip(
            groups, scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr(), strict=False
        ):
            if float(group["lr"]) == float(last):
                _set(group, "lr", base * function(scheduler.last_epoch))


def _is_scheduler(value: Any) -> bool:
    return issubclass(type(value), LRScheduler) and hasattr(getattr(value, "optimizer", None), "param_groups")


def _unwrapped(part: Any) -> Any:
    """Returns the scheduler within Accelerate's wrapper."""
    return part.scheduler if type(part).__module__.startswith("accelerate.") and hasattr(part, "scheduler") else part


def _attributes(name: str, part: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    yield name, getattr(part, "__dict__", {})
    for index, inner in enumerate(torch_private.inner_schedulers(part) if isinstance(part, LRScheduler) else ()):
        yield from _attributes(f"{name}'s part {index}", inner)


def _name(key: str, owner: str) -> str:
    return f"the {key} of {owner}"


def _flags(module: nn.Module) -> str:
    return "".join("01"[parameter.requires_grad] for parameter in module.parameters())


def _copy(holder: Mapping[str, Any]) -> dict[str, Any]:
    """Copies a setting, since a rate may be a tensor that a restore changes in place."""
    return {
        key: float(value) if key == "lr" and isinstance(value, torch.Tensor) else value for key, value in holder.items()
    }


def _plain(holder: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(key, frozen) for key, value in _copy(holder).items() if (frozen := _frozen(value)) is not None]


def _frozen(value: Any) -> Any:
    """Returns a number, or a short sequence of them as a tuple. Anything else gives None."""
    if isinstance(value, list | tuple | Counter) and 0 < len(value) <= MOST_ITEMS:
        items = tuple(map(_frozen, value))
        return None if None in items else items
    if isinstance(value, float):
        return float(value)
    return value if type(value) in (int, bool) else None


def _set(holder: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(holder.get(key), torch.Tensor) and isinstance(value, int | float):
        holder[key].fill_(value)  # A captured graph reads this very tensor.
    else:
        holder[key] = value
