"""Lets the settings that the code has changed since a save win over the restore, which brings back the old ones.

A *setting* is a plain value in an optimizer's group, or in the attributes of a scheduler or another given object, as
the code has made it. Each has a name that reads well in a sentence. A module has one, for which of its parameters
train. A loop's block may go on making those of its optimizers and schedulers until its first iterator, in its *set-up*.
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
_SET, _FOUND, _STEPS = " as the set-up leaves it", " as the set-up finds it", "the schedulers' steps in the set-up"


class Settings:
    def __init__(self, parts: Mapping[str, Any], groups_as_made: Mapping[int, dict[str, Any]] | None = None) -> None:
        """The parts have not been restored yet, except for the groups whose ids are in `groups_as_made`."""
        self._parts = {name: _unwrapped(part) for name, part in parts.items()}
        self._optimizers = [name for name, part in self._parts.items() if hasattr(part, "param_groups")]
        self._schedulers = {name: self._schedulers_of(self._parts[name]) for name in self._optimizers}
        optimizing = self.names_of_optimizing_parts
        self._as_made = {  # Of any other part only the numbers are held, so that a restore can free its tensors.
            owner: {
                key: value
                for key, value in _copy((groups_as_made or {}).get(id(holder), holder)).items()
                if name in optimizing or _frozen(value) is not None
            }
            for name in self._parts
            for owner, holder in self._holders(name)
        }
        self.values = {_name(key, owner): value for owner, made in self._as_made.items() for key, value in _plain(made)}
        self.values |= {_name("trained parameters", name): _flags(part) for name, part in self._modules()}
        self._saved: Mapping[str, Any] = {}
        self._win = self._is_edited = self._is_set_up = False
        self._other_groups: dict[str, dict[str, Any]] = {}  # those of the optimizers that are only variables
        self._found: dict[str, dict[str, Any]] = {}  # by owner, as the set-up begins
        self._set_anew: dict[str, Any] = {}  # what the set-up of a resume has set for the restored step

    @property
    def names_of_optimizing_parts(self) -> set[str]:
        """The names of the optimizers and their schedulers, which must be restored together."""
        return {*self._optimizers, *(name for names in self._schedulers.values() for name in names)}

    @property
    def highest_rate(self) -> float:
        groups = (self._as_made.get(owner, {}) for name in self._optimizers for owner, _ in self._holders(name))
        rates = (group.get("initial_lr", group.get("lr")) for group in groups)
        return max((rate for rate in rates if isinstance(rate, int | float)), default=0)

    def go_on_from(self, saved: Mapping[str, Any], *, win: bool, is_edited: bool) -> dict[str, tuple[Any, Any]]:
        """Returns the old and the new value of each setting of an optimizer or a scheduler that is to win."""
        self._saved, self._win, self._is_edited = saved, win, is_edited
        self.values |= {
            name: value for name, value in saved.items() if name.endswith((_SET, _FOUND, _STEPS)) or not win
        }
        found: dict[str, tuple[Any, Any]] = {}
        for owner in self._optimizing_holders():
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

    @property
    def optimizers(self) -> list[Any]:
        return [self._parts[name] for name in self._optimizers]

    def apply_to_schedules(self) -> None:
        """Applies the code's new settings to schedulers that are only variables, once those have been restored."""
        for name in self._optimizers if self._win else ():
            groups, schedulers = dict(self._holders(name)), self._schedulers[name]
            if self._can_fast_forward(schedulers, groups):
                # One that has not stepped may have been replaced by another.
                has_stepped = self._parts[schedulers[0]].last_epoch != self._as_made[schedulers[0]]["last_epoch"]
                if has_stepped and self._has_a_new_schedule(name):
                    self._fast_forward(schedulers[0], groups)
                _follow_new_functions(self._parts[schedulers[0]])

    def begin_set_up(self, schedulers: Mapping[str, Any]) -> None:
        """Gives each setting that the set-up changes the value that it had there before, and not the restored one.

        So `lr *= 0.9` or a scheduler's step comes out as it did, unless the code has changed. `schedulers`
        are those among the variables. Their optimizers are watched too.
        """
        watched = {id(holder) for holder in self._optimizing_holders().values()}
        for name, scheduler in ((name, one) for name, one in schedulers.items() if _is_scheduler(one)):
            for index, group in enumerate(scheduler.optimizer.param_groups):
                if id(group) not in watched:
                    watched.add(id(group))
                    self._other_groups[owner := f"group {index} under {name}"], self._as_made[owner] = (
                        group,
                        _copy(group),
                    )
                    self.values |= {_name(key, owner): value for key, value in _plain(group)} | self.values
        for owner, holder in self._optimizing_holders().items():
            for key, value in self._as_made[owner].items():
                if self._win and _name(key, owner) + _SET in self._saved:
                    _set(holder, key, self._saved.get(_name(key, owner) + _FOUND, value))
            # With a float of its own in each place, an assignment shows even where it changes nothing.
            holder |= {key: value * 1.0 for key, value in holder.items() if type(value) is float}
            self._found[owner] = _copy(holder)

    def end_set_up(self, variables: Mapping[str, Any]) -> "Settings":
        """Counts what the set-up has set as made by the code. Returns the settings of the schedulers among variables.

        Where it has advanced a scheduler by the restored step, its rates follow from the resume and are no settings.
        """
        holders, given = self._optimizing_holders(), {id(part) for part in self._parts.values()}
        schedulers = {name: one for name, one in variables.items() if _is_scheduler(one) and id(one) not in given}
        steps = sum(int(getattr(scheduler, "last_epoch", 0)) for scheduler in schedulers.values())
        steps += sum(
            holders[owner].get("last_epoch", 0) - was.get("last_epoch", 0) for owner, was in self._found.items()
        )
        is_as_before = self._saved.get(_STEPS, steps) == steps
        is_heeded = (is_as_before or self._is_edited) if self._win else not self._saved
        self.values |= {_STEPS: steps} if is_heeded else {}
        is_scheduled = bool(schedulers) or any(self._schedulers.values())
        for owner, holder in holders.items():
            for key, value in _plain(holder):
                found = self._found[owner].get(key)
                is_set = holder[key] is not found if type(holder[key]) is float else value != _frozen(found)
                if is_set and is_heeded:
                    self._note_set(owner, key, _copy(holder)[key], is_as_before, is_scheduled)
                else:
                    self._note_left_alone(owner, key)
        schedules = self._of_schedules(schedulers if is_as_before else {})
        self._is_set_up, self._found, self._other_groups = True, {}, {}
        return schedules

    @property
    def has_set_up_changed_any(self) -> bool:
        return any(name.endswith(_SET) for name in self.values)

    def apply_set_up(self) -> None:
        """Applies what the set-up has set for the restored step, after the restore that undoes the replay."""
        for owner, holder in self._optimizing_holders().items():
            for key in [key for key in holder if _name(key, owner) in self._set_anew]:
                _set(holder, key, self._set_anew[_name(key, owner)])

    def _note_set(self, owner: str, key: str, value: Any, is_as_before: bool, is_scheduled: bool) -> None:
        """A value counts as one that the code has started with, unless it may be meant for the restored step."""
        name = _name(key, owner)
        before, self.values[name + _SET] = self._saved.get(name + _SET), _frozen(value)
        if self._win and before is None:
            self._set_anew[name], self.values[name + _FOUND] = value, _frozen(self._found[owner].get(key))
            return
        self._as_made[owner][key] = value
        is_new = before != _frozen(value) and self._saved.get(name) == self.values.get(name)
        if self._win and (not is_as_before or (is_new and not is_scheduled)):
            self._set_anew[name] = value

    def _note_left_alone(self, owner: str, key: str) -> None:
        """What the set-up sets only at the start still counts on a resume, until the code makes another value."""
        name = _name(key, owner)
        if name + _SET not in self._saved or key not in self._as_made[owner]:
            return
        if self._saved.get(name) == self.values.get(name):
            self._as_made[owner][key] = self._saved[name + _SET]
        else:
            self.values.pop(name + _SET)
            self.values.pop(name + _FOUND, None)

    def _of_schedules(self, variables: Mapping[str, Any]) -> "Settings":
        """Takes each of these schedulers that alone sets its optimizer's rate, with that optimizer."""
        found = {id(value): value for value in (*self._parts.values(), *variables.values()) if _is_scheduler(value)}
        inner = {id(part) for scheduler in found.values() for part in torch_private.inner_schedulers(scheduler)}
        counts = Counter(id(scheduler.optimizer) for key, scheduler in found.items() if key not in inner)
        parts: dict[str, Any] = {}
        for name, value in variables.items():
            if id(value) not in inner and counts[id(value.optimizer)] == 1 and hasattr(value, "last_epoch"):
                parts |= {f"the optimizer under {name}": value.optimizer, f"the variable {name}": value}
        as_made = {id(holder): self._as_made[owner] for owner, holder in self._optimizing_holders().items()}
        schedules = Settings(parts, as_made)
        schedules._saved, schedules._win = self._saved, self._win
        self.values |= schedules.values | self.values
        return schedules

    def _apply_to_optimizer(self, name: str) -> None:
        """Applies new settings to an optimizer. A new rate replaces the schedule's base, so the decay so far counts."""
        groups, schedulers = dict(self._holders(name)), self._schedulers[name]
        changes = {owner: self._changed(owner, restored=group) for owner, group in groups.items()}
        for owner, group in groups.items():  # A scheduler that the block makes takes its base from there.
            is_added = "initial_lr" in group and _name("initial_lr", owner) not in self.values
            if (
                is_added
                and (rate := _name("lr", owner)) in self.values
                and group["initial_lr"] == self._saved.get(rate)
            ):
                _set(group, "initial_lr", self.values[rate])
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
            name = _name(key, owner)
            old = self._saved.get(name + _SET, self._saved.get(name, unknown))
            if repr(old) != repr(new) and (self._is_set_up or name + _SET not in self._saved):
                found[key] = old, new
        return found

    def _optimizing_holders(self) -> dict[str, dict[str, Any]]:
        """Returns the optimizers' groups and the schedulers' attributes, without the groups that were added later."""
        holders = (pair for name in sorted(self.names_of_optimizing_parts) for pair in self._holders(name))
        return {owner: holder for owner, holder in holders if owner in self._as_made} | self._other_groups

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
    """A scheduler's `_last_lr` only repeats its optimizer's rates."""
    frozen = ((key, _frozen(value)) for key, value in _copy(holder).items() if key != "_last_lr")
    return [(key, value) for key, value in frozen if value is not None]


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
