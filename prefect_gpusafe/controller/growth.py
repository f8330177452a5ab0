"""Decides when an elastic gang restarts with more ranks. It is told the time."""

import math
from collections.abc import Callable

from ..timeouts import TIMEOUTS

MARGIN = 1.5  # by which the gain must exceed the cost, since both are estimates


def is_worth_it(size: int, room: int, restart_seconds: float, seconds_left: float) -> bool:
    return room > size and seconds_left * (1 - size / room) > MARGIN * restart_seconds


class Growth:
    """It lasts for the task run."""

    def __init__(self, most: int, room: Callable[[], int]) -> None:
        """`room` gives the most ranks that the gang could have now. It is asked only when that could matter."""
        self._most, self._room = most, room
        self._size = 0
        self._restart_seconds = 0.0
        self._set_up_at: float | None = None
        self._training_since: float | None = None
        self._look_at = self._pause = 0.0
        self._stopped_to_grow = False

    def placed(self, size: int, now: float) -> None:
        """The gang has a new reservation, which it now sets up."""
        futile = self._stopped_to_grow and size <= self._size
        self._pause = max(TIMEOUTS.futile_growth, 2 * self._pause) if futile else 0
        self._size, self._set_up_at, self._stopped_to_grow = size, now, False
        self._look_at = now + self._pause

    def begin_attempt(self) -> None:
        self._training_since = None

    def new_size(self, now: float, estimated_seconds: float, budget_seconds: float) -> int | None:
        """Called while the ranks train. Without an estimate, as much time is taken to lie ahead as lies behind."""
        if self._set_up_at is not None:
            self._restart_seconds, self._set_up_at = now - self._set_up_at, None
        if self._training_since is None:
            self._training_since, self._look_at = now, max(self._look_at, now + TIMEOUTS.growth_check)
        left = min(now - self._training_since if math.isnan(estimated_seconds) else estimated_seconds, budget_seconds)
        if now < self._look_at or not is_worth_it(self._size, self._most, self._restart_seconds, left):
            return None
        self._look_at = now + TIMEOUTS.growth_check
        room = self._room()
        self._stopped_to_grow = is_worth_it(self._size, room, self._restart_seconds, left)
        return room if self._stopped_to_grow else None
