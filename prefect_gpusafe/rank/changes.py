"""Says what has changed between a save and the resume from it."""

import contextlib
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.metrics import Value, format_value
from .saving import Saver

MOST_NAMED = 12
BATCH_SIZE, DATASET_LENGTH = "the batch size", "the dataset's length"


@dataclass
class Circumstances:
    """The circumstances of a fit, under names that read well in a sentence.

    They are saved with its state, as a dict.
    """

    facts: dict[str, Value]  # such as the number of ranks
    arguments: dict[str, Value]  # the call's arguments that a checkpoint records
    digests: dict[str, str]  # the digests of its other arguments
    settings: dict[str, Any] = field(default_factory=dict)  # They are as the code made them. A restore overrides them.

    @classmethod
    def now(cls, saver: Saver, code: Iterable[Path | None], settings: Mapping[str, Any]) -> "Circumstances":
        facts: dict[str, Value] = {"the number of ranks": saver.world_size}
        for file in code:
            if file and file.is_file():
                facts[f"the checksum of the code in {file.name}"] = f"{zlib.crc32(file.read_bytes()):08x}"
        arguments = saver.redact.metrics(saver.parameters)
        digests = {key: one for key, one in saver.assignment.job.call.items() if key.startswith("argument ")}
        digests = {key: one for key, one in digests.items() if key.removeprefix("argument ") not in arguments}
        return cls(facts, arguments, digests, dict(settings))

    def go_on_from(self, saved: "Circumstances", step: int, saver: Saver) -> "Changes":
        """Takes over the settings that were saved at that step, and returns what has changed.

        An argument that has changed just as a setting has is taken to be that setting's source. It has no effect, so
        later checkpoints record its old value.
        """
        overridden: dict[str, tuple[Any, Any]] = {}
        for name, pair in changed(saved.settings, self.settings).items():
            if pair not in overridden.values():  # A scheduler repeats its optimizer's rate.
                overridden[name] = pair
        arguments = changed(saved.arguments, self.arguments)
        phrases = _describe(changed(saved.facts, self.facts))
        phrases += _describe({f"the argument {name}": pair for name, pair in arguments.items()})
        phrases += [f"the {name} has another value" for name in changed(saved.digests, self.digests)]
        phrases += [
            f"{name} was {_shown(old)} and is {_shown(new)} in the code, but the restore overrides that"
            for name, (old, new) in overridden.items()
        ]
        unused = {name: pair[0] for name, pair in arguments.items() if pair in overridden.values()}
        saver.parameters = saver.parameters | unused
        self.arguments, self.settings = self.arguments | unused, self.settings | saved.settings
        return Changes(saver, step, phrases)


@dataclass
class Changes:
    saver: Saver
    step: int = 0
    phrases: list[str] | None = None  # None where nothing was resumed, and once they have been said

    def warn(self, more: Mapping[str, tuple[Any, Any]] | None = None) -> None:
        """Warns of the changes, at the first call only.

        `more` has the old and the new value of what is known only by then.
        """
        if self.phrases is None:
            return
        phrases, self.phrases = _describe(more or {}) + self.phrases, None
        if len(phrases) > MOST_NAMED:
            phrases[MOST_NAMED:] = [f"and {len(phrases) - MOST_NAMED} more"]
        if phrases and self.saver.rank == 0:
            self.saver.channel.warn_once(f"This has changed since the save at step {self.step}: {'; '.join(phrases)}.")


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of what both have, and is not the same."""
    return {name: (old[name], new[name]) for name in new if name in old and repr(old[name]) != repr(new[name])}


def _describe(pairs: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{name} was {_shown(old)} and is {_shown(new)}" for name, (old, new) in pairs.items()]


def facts_of(loader: Any) -> dict[str, int]:
    """Returns the dataset's length and the batch size of a DataLoader. That size counts for one rank."""
    dataset, size = getattr(loader, "dataset", None), getattr(loader, "batch_size", None)
    size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    facts = {"the batch size of a rank": size} if isinstance(size, int) else {}
    with contextlib.suppress(TypeError, NotImplementedError):
        facts[DATASET_LENGTH] = len(dataset)  # type: ignore[arg-type]
    return facts


def settings_of(name: str, part: Any) -> dict[str, Any]:
    """Returns the numbers and flags with which the code has made an optimizer or a scheduler."""
    groups = getattr(part, "param_groups", None) or [vars(part)]
    return {
        f"the {key} of {name}" + (f"'s group {index}" if len(groups) > 1 else ""): value
        for index, group in enumerate(groups)
        for key, value in group.items()
        if not key.startswith("_") and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return type(value) in (int, float, bool)


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, str | tuple) else format_value(value)
