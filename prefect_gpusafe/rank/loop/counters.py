"""Sets the `enumerate` around a resumed iterator to the count that it would have in an undisturbed run.

Code accumulates gradients, flushes the last group and leaves an epoch by such a counter, in many spellings. A counter
that began at 0 again would make each of them train something else.
"""

import ctypes
import gc
import inspect
import types
from collections.abc import Collection, Iterator
from typing import Any

from .position import Position


def restore_enumerates(at: Position, below: types.FrameType, *, code_knows_the_step: bool) -> None:
    """For a resume within an iterator of steps. Code that knows the restored step may count from there itself."""
    if at.sites and at.taken:  # The first layout did not save where an iterator began.
        own_starts = {at.step, at.step + 1} - {1} if code_knows_the_step else set()
        advance_enumerates(at.step - at.first_step, below, unless_at=own_starts)


def advance_enumerates(skipped: int, below: types.FrameType, *, unless_at: Collection[int] = ()) -> None:
    """Called within a generator, before an item. It finds each `enumerate` that is waiting for that item.

    The generators that are running, up to the frame `below`, are that one and the progress bars around it.
    """
    waiting, frame = set(), inspect.currentframe()
    while frame and frame is not below:
        waiting.add(frame)
        frame = frame.f_back
    counters: list[Any] = [one for one in gc.get_objects() if type(one) is enumerate]
    for counter in counters:
        _, (source, count) = counter.__reduce__()
        if count not in unless_at and not waiting.isdisjoint(_frames_behind(source)):
            _set_count(counter, count, count + skipped)


def _frames_behind(iterator: Any) -> Iterator[types.FrameType | None]:
    if isinstance(iterator, types.GeneratorType):
        yield iterator.gi_frame
    elif type(iterator) in (zip, map, tuple, enumerate):
        for inner in gc.get_referents(iterator):
            yield from _frames_behind(inner)


def _set_count(counter: Any, old: int, new: int) -> None:
    """Python has no way to set it. In CPython it is the object's first field, and is read once the item has come."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value == old:
        field.value = new
