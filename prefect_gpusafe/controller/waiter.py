"""Waiting that can be stopped from another thread, has a deadline, and says what it waits for."""

import math
import time
from collections.abc import Callable

from ..common.timeouts import TIMEOUTS, polling
from ..errors import PlacementError

SLICE_SECONDS = 0.2


class Stopped(BaseException):
    """Ends a task that its flow no longer wants. As an Exception, it would use up the task's retries."""


class Waiter:
    def __init__(
        self, stopped: Callable[[], bool], announce: Callable[[str], None], timeout: float | None = None
    ) -> None:
        self._stopped, self._announce, self._timeout = stopped, announce, timeout
        self._began = time.monotonic()
        self._quiet_seconds = TIMEOUTS.announce_wait
        self._next_announcement: dict[str, float] = {}
        self.on_check: list[Callable[[], None]] = []  # what else must go on, or may end the wait
        self.reason = ""  # what is waited for. The timeout is checked only while there is one.

    def limited_to(self, timeout: float | None) -> "Waiter":
        return Waiter(self._stopped, self._announce, timeout)

    def saying(self, reason: str) -> "Waiter":
        """Returns a waiter for a wait that begins now, and has a deadline of its own."""
        waiter = self.limited_to(None)
        waiter.on_check = self.on_check
        waiter.reason, waiter._quiet_seconds = reason, TIMEOUTS.announce_node_wait
        return waiter

    def check(self) -> None:
        if self._stopped():
            raise Stopped
        for call in self.on_check:
            call()
        if not self.reason:
            return
        waited = time.monotonic() - self._began
        if self._timeout is not None and waited > self._timeout:
            raise PlacementError(
                f"Gave up after placement_timeout_seconds={self._timeout:g}, waiting for {self.reason}. "
                "Free or add resources, ask for less, or wait longer.",
                retryable=True,
            )
        if waited > self._next_announcement.get(self.reason, self._quiet_seconds):
            self._next_announcement[self.reason] = waited + TIMEOUTS.repeat_wait
            self._announce(self.reason)

    def sleep(self, seconds: float) -> None:
        for _ in polling(seconds, interval=SLICE_SECONDS):
            self.check()

    def until(self, happens_within: Callable[[float], object], seconds: float = math.inf) -> bool:
        """Returns whether something happens in time.

        `happens_within` waits for it, for at most the seconds that it is given.
        """
        for left in polling(seconds):
            if happens_within(SLICE_SECONDS if left else 0):
                return True
            self.check()
        return False
