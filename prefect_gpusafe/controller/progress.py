"""How far an attempt's training has come, and when it last moved. It has no effects, and is told the time."""

import math

from .. import messages
from ..messages import Event

IO_BYTES_PER_SECOND = 50_000  # on average, which counts as a download


class Progress:
    def __init__(self, now: float, *, output_is_progress: bool) -> None:
        self._output_is_progress = output_is_progress
        self.reported = False
        self.moved_at = now
        self._io_bytes, self._io_at, self._excused_until = 0, now, now
        self._resumed: int | None = None
        self._advanced = False
        self._first: tuple[float, int] | None = None  # a time, and the step that was reported then
        self._last: tuple[float, int] | None = None
        self._total: int | None = None

    def record(self, event: Event, now: float) -> None:
        match event:
            case messages.Reports(_, items):
                self.reported = True
                self.moved(now)
                for step, total, _ in items:
                    self._advanced = self._advanced or step is None or step != self._resumed
                    self._total = total or self._total
                    if step is not None:
                        self._last = now, step
                self._first = self._first or self._last
            case messages.Output() if self._output_is_progress:
                self.reported = True
                self.moved(now)
            case messages.IoActivity(size):
                self._io_bytes, self._io_at = self._io_bytes + size, now
            case messages.Resumed(_, step):
                self._advanced = self._advanced and self._resumed is not None and step == self._resumed
                self._resumed = step
            case messages.Saved(marker):
                self._advanced = self._advanced or (self._resumed is not None and marker.part.step > self._resumed)
                self.moved(now)
            case messages.Began() | messages.Busy() | messages.Returned():
                self.moved(now)

    def moved(self, now: float) -> None:
        self.moved_at = self._excused_until = now
        self._io_bytes = 0

    def stalled(self, now: float, limit: float, longest_io: float) -> bool:
        """Reading and writing files puts a stall off, but after the first report for at most `longest_io`."""
        if now < self._excused_until + limit:
            return False
        if self._io_bytes < IO_BYTES_PER_SECOND * limit or (self.reported and now >= self.moved_at + longest_io):
            return True
        self._excused_until, self._io_bytes = self._io_at, 0
        return False

    @property
    def stuck_at(self) -> int | None:
        """The step of the checkpoint that the ranks have opened, unless they have got any further."""
        return None if self._advanced else self._resumed

    def seconds_left(self) -> float:
        """At the pace so far. NaN if the reports do not tell."""
        if not (self._first and self._last and self._total and self._last[1] > self._first[1]):
            return math.nan
        (began, first_step), (now, step) = self._first, self._last
        return (self._total - step) * (now - began) / (step - first_step)
