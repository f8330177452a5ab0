"""Adds up the time that a rank spends on what is not training."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from ..protocol.messages import Spent
from . import gpu_work
from .gpu_work import PendingSpans, Span

Activity = Literal["start", "data", "saving"]


class Stopwatch:
    """The training's thread runs it, and the channel's thread reads it."""

    def __init__(self) -> None:
        # The totals, the activity that the host's clock is timing, and when that began. They are replaced together.
        self._state: tuple[dict[str, float], Activity | None, float] = _totals(), None, 0
        self._called_at: float | None = None
        self._timing = False
        self._pending = PendingSpans()
        self._backward_passes = 0

    def target_is_called(self) -> None:
        self._called_at = time.monotonic()

    def training_has_begun(self, *, all_was_start: bool) -> None:
        """Ends the time that counts as the start. Only the first call counts."""
        called_at, self._called_at = self._called_at, None
        if called_at is not None and all_was_start:
            self._state = _totals(start=time.monotonic() - called_at), None, 0

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Times the block, unless it is within another.

        While the GPU still has work, only the time that it then idles counts.
        """
        if self._timing:
            yield
            return
        self._timing = True
        try:
            with self._on_gpu_clock(activity) if gpu_work.is_busy() else self._on_host_clock(activity):
                yield
        finally:
            self._timing = False

    def add(self, label: Activity | Literal["waiting", "backward"], span: Span) -> None:
        """Ends the span, which counts once the GPU has finished it. "backward" is a wait that ends a backward pass."""
        self._pending.add(label, span)
        self.catch_up()

    def catch_up(self) -> None:
        for label, seconds in self._pending.take_finished():
            totals, activity, began = self._state
            part = "waiting" if label == "backward" else label
            self._state = totals | {part: totals[part] + seconds}, activity, began
            self._backward_passes += label == "backward"

    def read(self) -> Spent:
        totals, activity, began = self._state
        if activity:
            totals = totals | {activity: totals[activity] + time.monotonic() - began}
        return Spent(**totals, backward_passes=self._backward_passes)

    @contextlib.contextmanager
    def _on_gpu_clock(self, activity: Activity) -> Iterator[None]:
        span = Span(on_gpu=True)
        yield
        self.add(activity, span)

    @contextlib.contextmanager
    def _on_host_clock(self, activity: Activity) -> Iterator[None]:
        self.catch_up()
        self._state = self._state[0], activity, (began := time.monotonic())
        try:
            yield
        finally:
            totals = self._state[0]
            self._state = totals | {activity: totals[activity] + time.monotonic() - began}, None, 0


def _totals(start: float = 0) -> dict[str, float]:
    return {"start": start, "data": 0, "saving": 0, "waiting": 0}
