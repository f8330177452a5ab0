"""Keeps two counts right through a resume: that of the progress bar, and that of an `enumerate` in the code.

Code accumulates gradients, flushes the last group and leaves an epoch by the count of an `enumerate`, in many
spellings. A count that began at 0 again would make each of them train something else.
"""

import ctypes
import gc
import inspect
import time
import types
from collections.abc import Collection, Iterator
from typing import Any

from ..channel import Channel
from .position import Cursor, Position

REPORT_SECONDS = 0.2


class ProgressReporter:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.has_begun = False  # A step or an epoch has, in this attempt.
        self.epochs = 0  # the number of epochs that the code has asked for
        self._total: int | None = None
        self._due = 0.0

    def expect(self, cursor: Cursor, left: int | None, in_all: int | None) -> None:
        """Sets the total, when an iterator begins that has `left` of `in_all` steps to go.

        Each later epoch is taken to be alike.
        """
        later_epochs = self.epochs - cursor.position.epoch - 1 if cursor.in_epoch else 0
        self._total = None if left is None or in_all is None else cursor.position.step + left + in_all * later_epochs

    def report(self, cursor: Cursor, *, at_once: bool = False) -> None:
        if (now := time.monotonic()) >= self._due or at_once:
            self._due = now + REPORT_SECONDS
            if cursor.position.step:
                self._channel.report(cursor.position.step, self._total, {})
            elif self.has_begun:  # in epochs that have no steps
                self._channel.report(cursor.position.epoch, self.epochs, {})


def restore_enumerates(at: Position, below: types.FrameType, *, code_knows_the_step: bool) -> None:
    """Sets the counts for a resume within an iterator of steps.

    Code that knows the restored step may count from there itself.
    """
    if at.sites and at.taken:  # The first layout did not save where an iterator began.
        explicit_starts = {at.step, at.step + 1} - {1} if code_knows_the_step else set()
        advance_enumerates(at.step - at.first_step, below, unless_at=explicit_starts)


def advance_enumerates(skipped: int, below: types.FrameType, *, unless_at: Collection[int] = ()) -> None:
    """Advances each `enumerate` that is waiting for a generator's next item. That generator calls it, before the item.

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
