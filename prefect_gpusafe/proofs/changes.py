"""Finds what has changed between a save and the resume from it, and whether a person has changed it."""

import contextlib
import functools
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.metrics import Value, format_value
from ..rank.context import RankContext
from ..rank.importing import is_users_file
from ..rank.known_checkpoints import Origin
from ..state.settings import Settings

MOST_NAMED, MOST_FILES = 12, 256
BATCH_SIZE, DATASET_LENGTH, RANKS = "the batch size", "the dataset's length", "the number of ranks"
_CODE = "the checksum of the code in "


@dataclass
class Circumstances:
    """The circumstances of a fit, under names that read well in a sentence.

    They are saved with its state, as a dict.
    """

    facts: dict[str, Value]  # such as the number of ranks
    arguments: dict[str, Value]  # the call's arguments that a checkpoint records
    digests: dict[str, str]  # the digests of its other arguments
    settings: dict[str, Any] = field(default_factory=dict)  # They are as the code has made them.

    @classmethod
    def now(cls, context: RankContext, code: Iterable[Path | None], settings: Settings) -> "Circumstances":
        facts: dict[str, Value] = {RANKS: context.world_size}
        for name, file in (_users_modules(len(sys.modules)) | {file.name: file for file in code if file}).items():
            with contextlib.suppress(OSError):
                facts[f"{_CODE}{name}"] = _checksum(file, file.stat().st_mtime_ns)
        arguments = context.saver.parameters
        digests = {key: digest for key, digest in context.assignment.job.call.items() if key.startswith("argument ")}
        digests = {key: digest for key, digest in digests.items() if key.removeprefix("argument ") not in arguments}
        return cls(facts, arguments, digests, settings.values)

    def go_on_from(
        self, saved: "Circumstances", step: int, context: RankContext, settings: Settings, origin: Origin
    ) -> "Changes":
        """Within one task run and with the same code, a setting can differ only by chance, so the saved one stays."""
        facts, arguments = changed(saved.facts, self.facts), changed(saved.arguments, self.arguments)
        digests = changed(saved.digests, self.digests)
        is_edited = bool(arguments or digests or origin == "another call" or any(_CODE in name for name in facts))
        win = is_edited or RANKS in facts or origin != "this run"
        new_settings = settings.go_on_from(saved.settings, win=win, is_edited=is_edited)
        phrases = _describe({f"the argument {name}": pair for name, pair in arguments.items()})
        phrases += [f"the {name} has another value" for name in digests] + _describe(new_settings)
        changes = Changes(context, step, origin, is_edited or bool(new_settings), settings.highest_rate, phrases)
        changes.is_resized = RANKS in facts
        changes.note(facts)
        return changes


@dataclass
class Changes:
    context: RankContext
    step: int = 0
    origin: Origin | None = None  # None where nothing was resumed
    is_deliberate: bool = False  # The training is meant to go on otherwise than it would have.
    highest_rate: float = 0  # that the code has made an optimizer with
    phrases: list[str] | None = None  # None once they have been said
    is_resized: bool = False
    other_optimizers: list[Any] = field(default_factory=list)  # those under a scheduler that is only a variable

    def note(self, facts: Mapping[str, tuple[Any, Any]]) -> None:
        """Adds the old and the new value of each. A later run may well have other data, and a retry must not."""
        if self.phrases is not None:
            self.phrases[:0] = _describe(facts)
            self.is_deliberate |= self.origin == "the same call" and bool(facts.keys() - {RANKS})

    def note_schedules(self, schedules: Settings) -> None:
        """Adds the optimizers of the schedulers that a loop keeps as variables."""
        self.highest_rate, self.other_optimizers = max(self.highest_rate, schedules.highest_rate), schedules.optimizers

    def say(self) -> None:
        phrases, self.phrases = self.phrases or [], None
        if len(phrases) > MOST_NAMED:
            phrases[MOST_NAMED:] = [f"and {len(phrases) - MOST_NAMED} more"]
        if phrases and self.context.rank == 0:
            self.context.channel.say_once(f"This has changed since the save at step {self.step}: {'; '.join(phrases)}.")


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each key that both have, with different values."""
    return {name: (old[name], new[name]) for name in new if name in old and repr(old[name]) != repr(new[name])}


def facts_of(loader: Any) -> dict[str, int]:
    """Returns the dataset's length and the batch size of a DataLoader. That size counts for one rank."""
    dataset, size = getattr(loader, "dataset", None), getattr(loader, "batch_size", None)
    size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    facts = {"the batch size of a rank": size} if isinstance(size, int) else {}
    with contextlib.suppress(TypeError, NotImplementedError):
        facts[DATASET_LENGTH] = len(dataset)  # type: ignore[arg-type]
    return facts


@functools.lru_cache(maxsize=1)
def _users_modules(imported: int) -> dict[str, Path]:
    """Returns their files by the names of those. It looks again when the number of imported modules has changed."""
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    paths = [Path(file) for file in files if isinstance(file, str) and file.endswith(".py") and is_users_file(file)]
    names = Counter(path.name for path in paths)
    return {path.name: path for path in paths[:MOST_FILES] if names[path.name] == 1}


@functools.cache
def _checksum(file: Path, modified: int) -> str:
    return f"{zlib.crc32(file.read_bytes()):08x}"


def _describe(pairs: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{name} was {_shown(old)} and is {_shown(new)}" for name, (old, new) in pairs.items()]


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, str | tuple) else format_value(value)
