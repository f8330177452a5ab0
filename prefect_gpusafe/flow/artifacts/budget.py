"""Keeps the requests for the artifacts of all of a process's tasks within one budget."""

import functools
import threading
import time

import httpx
from prefect.client.base import ServerType, determine_server_type

from ...common.bounded import Bucket
from ..settings import Settings

# Prefect Cloud's smallest plan takes 400 requests a minute from a whole account.
CLOUD_PER_MINUTE, OTHER_PER_MINUTE = 150, 1500
BURST_SHARE = 0.25
DEFAULT_PAUSE, LONGEST_PAUSE = 5, 120  # in seconds, after a refusal


class Budget:
    """No minute has more than `per_minute` requests. Routine updates leave half of each burst to those that must go."""

    def __init__(self, per_minute: float) -> None:
        burst = max(2, per_minute * BURST_SHARE)
        self._bucket, self._lock = Bucket(burst, (per_minute - burst) / 60), threading.Lock()
        self._paused_until = 0.0

    def take(self, now: float, *, is_routine: bool) -> bool:
        with self._lock:
            self._bucket.refill(now)
            is_scarce = self._bucket.used + 1 > self._bucket.size / 2
            return now >= self._paused_until and not (is_routine and is_scarce) and self._bucket.take(1)

    def pause_after(self, refusal: httpx.Response) -> None:
        try:
            seconds = min(float(refusal.headers["Retry-After"]), LONGEST_PAUSE)
        except (KeyError, ValueError):
            seconds = DEFAULT_PAUSE
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)


def current_budget() -> Budget:
    default = CLOUD_PER_MINUTE if determine_server_type() is ServerType.CLOUD else OTHER_PER_MINUTE
    return _of_process(Settings().requests_per_minute or default)


_of_process = functools.cache(Budget)
