"""Waiting that can be stopped from another thread, has a deadline, and says what it waits for."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from ..errors import PlacementError
from ..timeouts import TIMEOUTS

SLICE_SECONDS = 0.2


class Stopped(BaseException):
    """Ends a task that its flow no longer wants. As an Exception, it would use up the task's retries."""


class Waiter:
    def __init__(self, stopped: Callable[[], bool], log: Callable[[str], None], timeout: float | None = None) -> None:
        self._stopped, self.log, self._timeout = stopped, log, timeout
        self._began = time.monotonic()
        self._said: dict[str, float] = {}
        self.reason = ""

    def limited_to(self, timeout: float | None) -> "Waiter":
        return Waiter(self._stopped, self.log, timeout)

    def check(self) -> None:
        if self._stopped():
            raise Stopped
        if not self.reason:
            return
        waited = time.monotonic() - self._began
        if self._timeout is not None and waited > self._timeout:
            raise PlacementError(
                f"Gave up after placement_timeout_seconds={self._timeout:g}, waiting for {self.reason}. "
                "Free or add resources, ask for less, or wait longer.",
                retryable=True,
            )
        if waited > self._said.get(self.reason, TIMEOUTS.announce_wait - TIMEOUTS.repeat_wait) + TIMEOUTS.repeat_wait:
            self._said[self.reason] = waited
            self.log(f"Waiting for {self.reason}.")

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, SLICE_SECONDS))

    def ready(self, refs: Sequence[Any], seconds: float = math.inf) -> bool:
        """Whether Ray has all these objects within the time."""
        deadline = time.monotonic() + seconds
        while ray.wait(list(refs), num_returns=len(refs), timeout=SLICE_SECONDS)[1]:
            self.check()
            if time.monotonic() >= deadline:
                return False
        return True
