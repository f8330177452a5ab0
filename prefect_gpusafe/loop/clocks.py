"""Tells what belongs to this process by its time."""

import os
import time
from typing import Any

from ..rank.adopting import CLOCK_TICK_SECONDS


class Clocks:
    """Recognizes the times that this process has read, and the files that it has made. They mean nothing in another."""

    def __init__(self) -> None:
        self._began = time.time(), time.monotonic()

    def has_shown(self, value: Any) -> bool:
        now = time.time(), time.monotonic()
        return type(value) is float and any(a <= value <= b for a, b in zip(self._began, now, strict=True))

    def has_made(self, path: str | os.PathLike[str]) -> bool:
        return os.path.exists(path) and os.stat(path).st_ctime >= self._began[0] - CLOCK_TICK_SECONDS
