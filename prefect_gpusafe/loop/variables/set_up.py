"""Tells a block's set-up, which is all that runs once before its first iterator, from the lines that follow it."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from ...rank.interpreter import flow_of
from .deriving import Derived, FromWeights
from .scopes import Site
from .walking import Path, Walk, name_of_path

Frames = Iterable[tuple[int, FrameType, int]]  # each with its depth and its offset


class SetUpLines:
    """It is made at the first iterator. `entry` is the offset of the `with` block."""

    def __init__(self, site: Site, frames: Frames, entry: int) -> None:
        self._site, self._entry = site, entry
        self._ends: list[tuple[CodeType, int]] = [(frame.f_code, offset) for _, frame, offset in frames]

    def values_of_this_process(self, values: Mapping[Path, Any], walk: Walk, frames: Frames) -> dict[Path, Any]:
        """Returns the whole numbers, flags, text and paths that the set-up assigns once, and not from the state.

        Such a value may describe this process, as the restored step does, so a resume need not overwrite it.
        """
        values = {
            path: value
            for path, value in values.items()
            if isinstance(value, int | str | PurePath) and is_set_once(self._site, path, self._entry)
        }
        if not values:
            return {}
        derived = Derived(walk)
        for depth, frame, _ in frames:
            derived.read(
                frame, depth, frame.f_code.co_firstlineno if depth else flow_of(frame.f_code).line(self._entry)
            )
        return {path: value for path, value in values.items() if name_of_path(path) not in derived}

    def results_since(self, walk: Walk, frames: Frames) -> FromWeights:
        """Returns what the lines after the set-up have computed from the weights. A loop's lines are no set-up."""
        results, ends = FromWeights(walk), iter(self._ends)
        for depth, frame, offset in frames:
            code, end = next(ends, (None, 0))
            flow, first_line = flow_of(frame.f_code), frame.f_code.co_firstlineno
            if code is frame.f_code:
                loop = flow.loop_around(end, -1 if depth else self._entry)
                first_line = min(filter(None, map(flow.line, loop)), default=flow.line(end) + 1)
            if code is not frame.f_code or loop or end != offset:
                ends = iter(())  # The functions below have been called since.
            results.read(frame, depth, first_line)
        return results


def is_set_once(site: Site, path: Path, entry: int) -> bool:
    """Returns whether the set-up has assigned this outside any loop."""
    flows = [(flow_of(call.code), call.offset, -1 if depth else entry) for depth, call in enumerate(site)]
    if path[0][:2] == ("frame", 0) and len(path) == 2 and flows:
        return str(path[1])[1:] not in flows[0][0].set_in_loop(*flows[0][1:])
    return not any(flow.loop_around(offset, after) for flow, offset, after in flows)
