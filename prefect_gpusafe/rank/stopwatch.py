"""Adds up the time that a rank spends on what is not training."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from ..messages import Spent

Activity = Literal["start", "data", "saving"]


class Stopwatch:
    """The training's thread runs it, and the channel's thread reads it."""

    def __init__(self) -> None:
        self._state: tuple[dict[str, float], Activity | None, float] = {"start": 0, "data": 0, "saving": 0}, None, 0
        self._called_at: float | None = None
        self.waiting, self.backward_passes = 0.0, 0

    def target_is_called(self) -> None:
        self._called_at = time.monotonic()

    def training_has_begun(self, *, all_was_start: bool) -> None:
        """Only the first call counts."""
        called_at, self._called_at = self._called_at, None
        if called_at is not None and all_was_start:
            self._state = {"start": time.monotonic() - called_at, "data": 0, "saving": 0}, None, 0

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Within another, it does nothing."""
        totals, outer, _ = self._state
        if outer:
            yield
            return
        self._state = totals, activity, (began := time.monotonic())
        try:
            yield
        finally:
            self._state = totals | {activity: totals[activity] + time.monotonic() - began}, None, 0

    def read(self) -> Spent:
        totals, activity, began = self._state
        if activity:
            totals = totals | {activity: totals[activity] + time.monotonic() - began}
        return Spent(totals["start"], totals["data"], totals["saving"], self.waiting, self.backward_passes)
