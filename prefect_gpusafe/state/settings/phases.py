"""Finds the settings that a loop's block assigns above a later iterator, such as the rate for fine-tuning.

The route of a resume has the settings at each waypoint, and those that the code assigned from there to the next
iterator. A replay starts each such stretch from the waypoint's values, so `lr *= 0.1` comes out as it did. Where edited
code assigns another value than before, that is a new setting, and wins over the restore. A waypoint also
has the modules' modes, so that a later call does not train in the `eval()` with which the block had ended.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ..adapters.modules import ModuleAdapter
from .holders import assigned, copy_of, plain_values, set_value, watch_assignments, with_new_base
from .overriding import Settings

Values = dict[tuple[str, str], Any]  # by owner and key


class Phases:
    def __init__(self, settings: Settings, modules: Mapping[str, ModuleAdapter]) -> None:
        self._settings, self._modules = settings, modules
        self.schedules = Settings({})  # those of the schedulers that are only variables
        self._at_waypoint: dict[str, dict[str, Any]] = {}  # by owner
        self._scheduler_steps = 0  # as of that waypoint
        self._saved: Values = {}  # those of the checkpoint
        self._before_rewind: dict[str, dict[str, Any]] = {}  # by owner, while the holders have a waypoint's values
        self._modes_before_rewind: dict[str, bytes] = {}
        self._is_rewound = False  # The stretch that is running has begun with a waypoint's values.
        self._of_restore: dict[tuple[str, str], tuple[Any, Any]] = {}  # each saved value, and what took its place
        self._of_phase: dict[tuple[str, str], tuple[Any, Any]] = {}  # what a stretch had assigned, and assigns now

    def note_waypoint(self) -> Values:
        """Returns the values, and watches for assignments from here on."""
        holders = self._holders()
        self._at_waypoint = {owner: watch_assignments(holder) for owner, holder in holders.items()}
        self._scheduler_steps = self._count_scheduler_steps()
        return self._read()

    def assigned(self) -> Values:
        """Returns what the code has set since the waypoint. What a scheduler's step has set is no setting."""
        if not self._at_waypoint or self._count_scheduler_steps() != self._scheduler_steps:
            return {}
        keys = {owner: assigned(holder, self._at_waypoint.get(owner, {})) for owner, holder in self._holders().items()}
        return {(owner, key): value for (owner, key), value in self._read().items() if key in keys[owner]}

    def note_loaded(self) -> None:
        """Notes the checkpoint's own values, before any new setting is applied to them."""
        self._saved = self._saved or self._read()

    def rewind(self, waypoint: Values) -> None:
        """Gives the holders a waypoint's values, as far as the new settings would have left them alike."""
        holders = self._holders()
        self._before_rewind = self._before_rewind or {owner: copy_of(holder) for owner, holder in holders.items()}
        self._of_restore = self._of_restore or {
            key: (self._saved[key], value)
            for key, value in self._read().items()
            if key in self._saved and self._settings.is_edited
        }
        for (owner, key), value in self._read().items():
            if (owner, key) in waypoint:
                if (wanted := self._with_new_settings(owner, key, waypoint[owner, key])) != value:
                    set_value(holders[owner], key, wanted)
            elif key == "initial_lr" and (owner, "lr") in waypoint:
                del holders[owner][key]  # A phase's new scheduler would take it for its base.
        self._is_rewound = True

    def modes(self) -> dict[str, bytes]:
        return {name: bytes(map(bool, module.modes())) for name, module in self._modules.items()}

    def rewind_modes(self, modes: Mapping[str, bytes]) -> None:
        self._modes_before_rewind = self._modes_before_rewind or self.modes()
        for name in modes:
            self._modules[name].set_modes(modes[name])

    def compare(self, before: Values) -> None:
        """Finds the new settings among those that this stretch has assigned both then and now."""
        is_rewound, self._is_rewound = self._is_rewound, False
        for key, new in self.assigned().items() if is_rewound and self._settings.is_edited else ():
            if key in before and not _is_close(new, self._with_new_settings(*key, before[key])):
                self._of_phase[key] = before[key], new

    def undo_rewind(self) -> None:
        """Spares the state a second restore, where a replay has changed nothing else."""
        holders, before, self._before_rewind = self._holders(), self._before_rewind, {}
        for owner, was in before.items():
            for key in _rewound_keys(was):
                set_value(holders[owner], key, was[key])
        self.rewind_modes(self._modes_before_rewind)
        self._modes_before_rewind, self._is_rewound = {}, False

    def apply(self) -> None:
        """Applies the new settings, after the restore that undoes the replay."""
        holders = self._holders()
        for owner, key in self._of_phase.keys() & self._saved.keys():
            set_value(holders[owner], key, self._with_new_settings(owner, key, self._saved[owner, key]))

    def _with_new_settings(self, owner: str, key: str, value: Any) -> Any:
        old, new = self._of_phase.get((owner, key)) or self._of_restore.get((owner, key), (value, value))
        return with_new_base(value, old, new) if key == "lr" and old else new if value == old else value

    def _holders(self) -> dict[str, dict[str, Any]]:
        return self._settings.optimizing_holders(with_added=True)

    def _read(self) -> Values:
        copies = {owner: copy_of(holder) for owner, holder in self._holders().items()}
        return {(owner, key): copy[key] for owner, copy in copies.items() for key in _rewound_keys(copy)}

    def _count_scheduler_steps(self) -> int:
        holders = (*self._holders().values(), *self.schedules.optimizing_holders().values())
        return sum(holder.get("last_epoch", 0) for holder in holders)


def _rewound_keys(holder: Mapping[str, Any]) -> Iterator[str]:
    """Leaves out lists, which the code may change in place, and flags, which may say what form the weights are in."""
    return (key for key, _ in plain_values(holder) if not isinstance(holder[key], list | Counter | bool))


def _is_close(first: Any, second: Any) -> bool:
    return math.isclose(first, second) if isinstance(first, float) and isinstance(second, float) else first == second
