"""Finds the settings that a loop's block makes above its first iterator, where a resume has restored the old ones."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...common import torch_private
from .holders import assigned, copy_of, frozen, is_scheduler, name_of, plain_values, set_value, watch_assignments
from .overriding import FOUND, SET, STEPS, Settings


class SetUp:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._other_groups: dict[str, dict[str, Any]] = {}  # those of the optimizers that are only variables
        self._found: dict[str, dict[str, Any]] = {}  # by owner, as the set-up begins
        self._set_anew: dict[str, Any] = {}  # what the set-up of a resume has set for the restored step

    @property
    def has_changed_any(self) -> bool:
        return any(name.endswith(SET) for name in self._settings.values)

    def begin(self, schedulers: Mapping[str, Any]) -> None:
        """Gives each setting that the set-up changes the value that it had there before, and not the restored one.

        So `lr *= 0.9` or a scheduler's step comes out as it did, unless the code has changed. `schedulers`
        are those among the variables. Their optimizers are watched too.
        """
        settings = self._settings
        for name, scheduler in schedulers.items():
            if is_scheduler(scheduler):
                self._watch_groups(name, scheduler.optimizer)
        for owner, holder in self._holders().items():
            for key, value in settings.as_made[owner].items():
                if settings.win and name_of(key, owner) + SET in settings.saved:
                    set_value(holder, key, settings.saved.get(name_of(key, owner) + FOUND, value))
            self._found[owner] = watch_assignments(holder)

    def end(self, variables: Mapping[str, Any]) -> Settings:
        """Counts what the set-up has set as made by the code. Returns the settings of the schedulers among variables.

        Where it has advanced a scheduler by the restored step, its rates follow from the resume and are no settings.
        """
        settings, holders = self._settings, self._holders()
        given = {id(part) for part in settings.parts.values()}
        schedulers = {
            name: value for name, value in variables.items() if is_scheduler(value) and id(value) not in given
        }
        steps = sum(int(getattr(scheduler, "last_epoch", 0)) for scheduler in schedulers.values())
        steps += sum(
            holders[owner].get("last_epoch", 0) - was.get("last_epoch", 0) for owner, was in self._found.items()
        )
        is_as_before = settings.saved.get(STEPS, steps) == steps
        is_heeded = (is_as_before or settings.is_edited) if settings.win else not settings.saved
        settings.values |= {STEPS: steps} if is_heeded else {}
        is_scheduled = bool(schedulers) or settings.has_schedulers
        for owner, holder in holders.items():
            keys = assigned(holder, self._found[owner]) if is_heeded else set()
            for key, _ in plain_values(holder):
                if key in keys:
                    self._note_set(owner, key, copy_of(holder)[key], is_as_before, is_scheduled)
                else:
                    self._note_left_alone(owner, key)
        schedules = self._of_schedules(schedulers if is_as_before else {})
        settings.is_set_up, self._found, self._other_groups = True, {}, {}
        return schedules

    def apply(self) -> None:
        """Applies what the set-up has set for the restored step, after the restore that undoes the replay."""
        for owner, holder in self._holders().items():
            for key in [key for key in holder if name_of(key, owner) in self._set_anew]:
                set_value(holder, key, self._set_anew[name_of(key, owner)])

    def _holders(self) -> dict[str, dict[str, Any]]:
        return self._settings.optimizing_holders() | self._other_groups

    def _watch_groups(self, scheduler: str, optimizer: Any) -> None:
        settings, watched = self._settings, {id(holder) for holder in self._holders().values()}
        for index, group in enumerate(optimizer.param_groups):
            if id(group) not in watched:
                owner = f"group {index} under {scheduler}"
                self._other_groups[owner], settings.as_made[owner] = group, copy_of(group)
                settings.values |= {name_of(key, owner): value for key, value in plain_values(group)} | settings.values

    def _note_set(self, owner: str, key: str, value: Any, is_as_before: bool, is_scheduled: bool) -> None:
        """A value counts as one that the code has started with, unless it may be meant for the restored step."""
        settings, name = self._settings, name_of(key, owner)
        if type(value) is bool and settings.as_made[owner].get(key) is value:
            return  # It has only switched back what the training had switched, as with an optimizer's `train()`.
        before, settings.values[name + SET] = settings.saved.get(name + SET), frozen(value)
        if settings.win and before is None:
            self._set_anew[name], settings.values[name + FOUND] = value, frozen(self._found[owner].get(key))
            return
        settings.as_made[owner][key] = value
        is_new = before != frozen(value) and settings.saved.get(name) == settings.values.get(name)
        if settings.win and (not is_as_before or (is_new and not is_scheduled)):
            self._set_anew[name] = value

    def _note_left_alone(self, owner: str, key: str) -> None:
        """What the set-up sets only at the start still counts on a resume, until the code makes another value."""
        settings, name = self._settings, name_of(key, owner)
        if name + SET not in settings.saved or key not in settings.as_made[owner]:
            return
        if settings.saved.get(name) == settings.values.get(name):
            settings.as_made[owner][key] = settings.saved[name + SET]
        else:
            settings.values.pop(name + SET)
            settings.values.pop(name + FOUND, None)

    def _of_schedules(self, variables: Mapping[str, Any]) -> Settings:
        """Takes each of these schedulers that alone sets its optimizer's rate, with that optimizer."""
        settings = self._settings
        found = {id(value): value for value in (*settings.parts.values(), *variables.values()) if is_scheduler(value)}
        inner = {id(part) for scheduler in found.values() for part in torch_private.inner_schedulers(scheduler)}
        counts = Counter(id(scheduler.optimizer) for key, scheduler in found.items() if key not in inner)
        parts: dict[str, Any] = {}
        for name, value in variables.items():
            if id(value) not in inner and counts[id(value.optimizer)] == 1 and hasattr(value, "last_epoch"):
                parts |= {f"the optimizer under {name}": value.optimizer, f"the variable {name}": value}
        schedules = Settings(parts, {id(holder): settings.as_made[owner] for owner, holder in self._holders().items()})
        schedules.saved, schedules.win = settings.saved, settings.win
        settings.values |= schedules.values | settings.values
        return schedules
