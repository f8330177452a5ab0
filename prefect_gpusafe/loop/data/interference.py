"""Notices when a pass can no longer be taken up.

A resume repeats the loader's work without the steps between: it lets the sampler draw again, starts new workers, and
loads again what had been loaded ahead. So the steps must leave alone what that work reads.
"""

import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from ...common import torch_private
from ...rank.importing import is_users_file
from ..state import State
from . import parts
from .reader import Reader
from .record import PassRecord

LOOKING_SHARE = 0.002  # Of the time. A sampler is looked at in steps 1, 2, 4 and so on, and as often as this allows.


class Interference:
    """Watches the tensors that one rank's pass reads. A resume has them only as they were at the save."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.is_too_early = False  # Only a later boundary can be judged.
        # Each gives the name of what has changed, and comes with the reason why that matters.
        self._since_start: list[tuple[Callable[[], str | None], str]] = []
        self._problem: str | None = None

    def watch_tensors(self, objects: Mapping[str, Any]) -> None:
        if variables := self._state.variables:
            self._since_start.append((variables.watch_tensors(objects), "a resume would need it as the pass found it"))

    def problem(self) -> str | None:
        """Says why the pass cannot be taken up from this boundary, or from any later one."""
        for changed, reason in self._since_start:
            if not self._problem and (name := changed()):
                self._problem = f"`{name}` has changed, and {reason}"
        return self._problem


class LoaderInterference(Interference):
    """Also watches what a loader of the user's draws from, and what it has loaded ahead."""

    def __init__(self, reader: Reader, state: State) -> None:
        super().__init__(state)
        self._reader = reader
        self._samplers = {id(loader): torch_private.requests_of(loader) for loader in reader.indexed}
        self._generators = [part for part in reader.parts if isinstance(part, parts.GENERATORS)]
        self._generator_states = list(map(parts.state_of, self._generators))
        self._lazy_samplers = [
            sampler for sampler in self._samplers.values() if any(map(_is_lazy, parts.parts_of(sampler)))
        ]
        self._in_this_step: list[Callable[[], str | None]] = []
        self._steps, self._next_look = 0, 0.0
        self._has_loaded_ahead = False

    def problem(self) -> str | None:
        self._judge_step()
        return super().problem()

    def begin(self) -> None:
        """Starts to watch, when the loader has been read up to its place and the variables are restored."""
        self._take_moved_generators()
        for loader in self._reader.indexed:
            self.watch_tensors(_loading_parts(loader) | {"sampler": self._samplers[id(loader)]})

    def note_batch(self, record: PassRecord, *, sampler_ends: bool) -> None:
        """What a sampler draws as it ends is not used."""
        reader, variables = self._reader, self._state.variables
        self._steps, self.is_too_early = self._steps + 1, False
        shares_a_generator = self._take_moved_generators().intersection(record.shared_generators) and not sampler_ends
        ahead = [] if self._has_loaded_ahead else reader.loaded_ahead(record.taken)
        is_due = self._lazy_samplers and (self._steps.bit_count() == 1 or time.monotonic() > self._next_look)
        if self._problem or not variables or not (shares_a_generator or ahead or is_due):
            return
        if reader.reads_on_a_thread:  # Its changes cannot be told from those of the steps.
            return
        if shares_a_generator:
            self._problem = "the loader and the steps draw from one random generator, and need one each"
        for loader in ahead:  # The first loads may open files and the like, so a later one shows what loading changes.
            self._has_loaded_ahead, self.is_too_early = True, reader.can_skip
            changed = variables.watch_everything(_loading_parts(loader))
            self._since_start.append((changed, "the loader, which has no workers, loads its batches ahead"))
        if is_due:
            began = time.monotonic()
            self._in_this_step = [variables.watch_everything({"sampler": sampler}) for sampler in self._lazy_samplers]
            self._next_look = began + 2 * (time.monotonic() - began) / LOOKING_SHARE

    def note_step(self, record: PassRecord) -> None:
        record.shared_generators = tuple({*record.shared_generators, *self._take_moved_generators()})
        self._judge_step()

    def _judge_step(self) -> None:
        """A sampler may change itself as it draws, so only a change within a step counts."""
        watched, self._in_this_step = self._in_this_step, []
        for changed in watched:
            if not self._problem and (name := changed()):
                self._problem = f"a step has changed `{name}`, and the sampler draws throughout a pass"

    def _take_moved_generators(self) -> set[int]:
        """Returns the indices of those that have been drawn from since the last call."""
        before, self._generator_states = self._generator_states, list(map(parts.state_of, self._generators))
        return {index for index, state in enumerate(before) if state != self._generator_states[index]}


def _loading_parts(loader: DataLoader[Any]) -> dict[str, Any]:
    return {"dataset": loader.dataset, "collate_fn": loader.collate_fn}


def _is_lazy(part: Any) -> bool:
    """Returns whether it runs the user's code for each request, and not only when a pass begins."""
    iterate = getattr(type(part), "__iter__", None)
    is_users = inspect.isfunction(iterate) and is_users_file(iterate.__code__.co_filename)
    return is_users and (inspect.isgeneratorfunction(iterate) or hasattr(part, "__next__"))
