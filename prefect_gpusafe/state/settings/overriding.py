"""Compares the settings of the given objects with those of a save, and applies the new ones after a restore."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ...errors import StorageError
from .holders import attributes_of, copy_of, frozen, name_of, plain_values, set_value, unwrapped, with_new_base

_NEVER_TRAINED = ("initial_lr", "weight_decay", "eps")  # An older checkpoint shows these only in its restored groups.
# What the set-up notes has names that end in these.
SET, FOUND, STEPS = " as the set-up leaves it", " as the set-up finds it", "the schedulers' steps in the set-up"


class Settings:
    def __init__(self, parts: Mapping[str, Any], groups_as_made: Mapping[int, dict[str, Any]] | None = None) -> None:
        """The parts have not been restored yet, except for the groups whose ids are in `groups_as_made`."""
        self.parts = {name: unwrapped(part) for name, part in parts.items()}
        self._optimizers = [name for name, part in self.parts.items() if hasattr(part, "param_groups")]
        self._schedulers = {name: self._schedulers_of(self.parts[name]) for name in self._optimizers}
        optimizing = self.names_of_optimizing_parts
        self.as_made = {  # Of any other part only the numbers are held, so that a restore can free its tensors.
            owner: {
                key: value
                for key, value in copy_of((groups_as_made or {}).get(id(holder), holder)).items()
                if name in optimizing or frozen(value) is not None
            }
            for name in self.parts
            for owner, holder in self._holders(name)
        }
        self.values = {
            name_of(key, owner): value for owner, made in self.as_made.items() for key, value in plain_values(made)
        }
        self.values |= {name_of("trained parameters", name): _flags(part) for name, part in self._modules()}
        self.saved: Mapping[str, Any] = {}
        self.win = self.is_edited = self.is_set_up = False

    @property
    def names_of_optimizing_parts(self) -> set[str]:
        """The names of the optimizers and their schedulers, which must be restored together."""
        return {*self._optimizers, *(name for names in self._schedulers.values() for name in names)}

    @property
    def highest_rate(self) -> float:
        groups = (self.as_made.get(owner, {}) for name in self._optimizers for owner, _ in self._holders(name))
        rates = (group.get("initial_lr", group.get("lr")) for group in groups)
        return max((rate for rate in rates if isinstance(rate, int | float)), default=0)

    def go_on_from(self, saved: Mapping[str, Any], *, win: bool, is_edited: bool) -> dict[str, tuple[Any, Any]]:
        """Returns the old and the new value of each setting of an optimizer or a scheduler that is to win."""
        self.saved, self.win, self.is_edited = saved, win, is_edited
        self.values |= {name: value for name, value in saved.items() if name.endswith((SET, FOUND, STEPS)) or not win}
        found: dict[str, tuple[Any, Any]] = {}
        for owner in self.optimizing_holders():
            for key, pair in self._changed(owner).items():
                if not key.startswith("_") and pair not in found.values():  # A scheduler repeats its optimizer's rate.
                    found[name_of(key, owner)] = pair
        return found

    def apply(self, restored: Collection[str] | None = None) -> None:
        """Applies the code's new settings after a restore of these parts."""
        for name in (name for name in self.parts if self.win and (restored is None or name in restored)):
            if name in self._optimizers:
                self._apply_to_optimizer(name)
            elif name not in self.names_of_optimizing_parts:
                self._set_untrained(name)
        for name, module in self._modules() if self.win else ():
            key = name_of("trained parameters", name)
            for parameter, old, new in zip(
                module.parameters(), self.saved.get(key, ""), self.values[key], strict=False
            ):
                if old != new:
                    parameter.requires_grad = new == "1"

    @property
    def optimizers(self) -> list[Any]:
        return [self.parts[name] for name in self._optimizers]

    @property
    def has_schedulers(self) -> bool:
        return any(self._schedulers.values())

    def apply_to_schedules(self) -> None:
        """Applies the code's new settings to schedulers that are only variables, once those have been restored."""
        for name in self._optimizers if self.win else ():
            groups, schedulers = dict(self._holders(name)), self._schedulers[name]
            if self._can_fast_forward(schedulers, groups):
                # One that has not stepped may have been replaced by another.
                has_stepped = self.parts[schedulers[0]].last_epoch != self.as_made[schedulers[0]]["last_epoch"]
                if has_stepped and self._has_a_new_schedule(name):
                    self._fast_forward(schedulers[0], groups)
                _follow_new_functions(self.parts[schedulers[0]])

    def _apply_to_optimizer(self, name: str) -> None:
        """Applies new settings to an optimizer. A new rate replaces the schedule's base, so the decay so far counts."""
        groups, schedulers = dict(self._holders(name)), self._schedulers[name]
        changes = {owner: self._changed(owner, restored=group) for owner, group in groups.items()}
        for owner, group in groups.items():  # A scheduler that the block makes takes its base from there.
            is_added = "initial_lr" in group and name_of("initial_lr", owner) not in self.values
            if (
                is_added
                and (rate := name_of("lr", owner)) in self.values
                and group["initial_lr"] == self.saved.get(rate)
            ):
                set_value(group, "initial_lr", self.values[rate])
        if self._has_a_new_schedule(name) and self._can_fast_forward(schedulers, groups):
            self._fast_forward(schedulers[0], groups)
            return
        for owner, group in groups.items():
            old, new = changes[owner].pop("lr", (None, None))
            old, new = changes[owner].get("initial_lr", (old, new))
            if new is not None:
                set_value(group, "lr", with_new_base(float(group["lr"]), old or 0, new))
            for key, (_, value) in changes[owner].items():
                set_value(group, key, value)
        for scheduler in schedulers:
            self._set_untrained(scheduler)
            _follow_new_functions(self.parts[scheduler])

    def _has_a_new_schedule(self, name: str) -> bool:
        of_groups = (key for owner, group in self._holders(name) for key in self._changed(owner, restored=group))
        of_schedulers = (owner for scheduler in self._schedulers[name] for owner, _ in self._holders(scheduler))
        return any(key.endswith("lr") for key in of_groups) or any(map(self._changed, of_schedulers))

    def _can_fast_forward(self, schedulers: list[str], groups: Mapping[str, Any]) -> bool:
        is_alone = len(schedulers) == 1 and not isinstance(self.parts[schedulers[0]], ReduceLROnPlateau)
        return is_alone and groups.keys() <= self.as_made.keys()

    def _fast_forward(self, name: str, groups: Mapping[str, Any]) -> None:
        """Takes the schedule that the code has made to the restored step."""
        scheduler, holders = self.parts[name], dict(self._holders(name))
        counter = next(holder for holder in holders.values() if "last_epoch" in holder)
        steps = int(counter["last_epoch"])
        for owner, holder in (holders | dict(groups)).items():
            for key, value in self.as_made[owner].items():
                if owner in holders or key.endswith(("lr", "momentum", "betas")) or key in self._changed(owner):
                    set_value(holder, key, value)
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
                if frozen(holder.get(key)) == old:
                    set_value(holder, key, self.as_made[owner][key] if isinstance(new, tuple) else new)

    def _changed(self, owner: str, restored: Mapping[str, Any] | None = None) -> dict[str, tuple[Any, Any]]:
        found = {}
        for key, new in plain_values(self.as_made.get(owner, {})) if self.win else ():
            unknown = frozen(restored.get(key, new)) if restored and key in _NEVER_TRAINED else new
            name = name_of(key, owner)
            old = self.saved.get(name + SET, self.saved.get(name, unknown))
            if repr(old) != repr(new) and (self.is_set_up or name + SET not in self.saved):
                found[key] = old, new
        return found

    def optimizing_holders(self, *, with_added: bool = False) -> dict[str, dict[str, Any]]:
        """Returns the optimizers' groups and the schedulers' attributes, by default without groups that were added."""
        holders = (pair for name in sorted(self.names_of_optimizing_parts) for pair in self._holders(name))
        return {owner: holder for owner, holder in holders if with_added or owner in self.as_made}

    def _holders(self, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the dicts that hold a part's settings, each with its owner's name."""
        part = self.parts[name]
        if name in self._optimizers:
            is_one = name in getattr(self, "as_made", {}) or len(part.param_groups) == 1
            for index, group in enumerate(part.param_groups):
                yield name if is_one and not index else f"{name}'s group {index}", group
        elif not isinstance(part, nn.Module):
            yield from attributes_of(name, part)

    def _modules(self) -> list[tuple[str, nn.Module]]:
        return [(name, part) for name, part in self.parts.items() if isinstance(part, nn.Module)]

    def _schedulers_of(self, optimizer: Any) -> list[str]:
        schedulers = {name: part for name, part in self.parts.items() if isinstance(part, LRScheduler)}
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
                set_value(group, "lr", base * function(scheduler.last_epoch))


def _flags(module: nn.Module) -> str:
    return "".join("01"[parameter.requires_grad] for parameter in module.parameters())
