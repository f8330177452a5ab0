"""Whether this process's connection to Ray holds. What was made over one that has broken is gone for good."""

import threading
from collections.abc import Callable

from ..controller.waiter import Waiter


class Link:
    def __init__(self) -> None:
        self.generation = 0  # it goes up at each break
        self.wanted = threading.Event()  # someone waits for a new connection
        self.problem = ""  # why the last try at one failed
        self._up = threading.Event()
        self._up.set()  # a connection that the user has made is theirs to keep
        self._lock = threading.Lock()
        self._is_dead: Callable[[], bool] = lambda: False

    def opened(self, is_dead: Callable[[], bool] = lambda: False) -> None:
        """`is_dead` must answer at once."""
        self._is_dead, self.problem = is_dead, ""
        self.wanted.clear()
        self._up.set()

    def broke(self) -> None:
        with self._lock:
            if self._up.is_set():
                self._up.clear()
                self.generation += 1

    def holds(self, generation: int) -> bool:
        if self._is_dead():
            self.broke()
        return self._up.is_set() and generation == self.generation

    def require(self, generation: int) -> None:
        if not self.holds(generation):
            raise ConnectionError("The connection to Ray was lost.")

    def wait(self, waiter: Waiter) -> int:
        """Returns the generation of a connection that holds."""

        def is_up(seconds: float) -> bool:
            if self.holds(self.generation):
                return True
            self.wanted.set()
            waiter.reason = f"a new connection to Ray{self.problem and f' ({self.problem})'}"
            return self._up.wait(seconds)

        waiter.until(is_up)
        waiter.reason = ""
        return self.generation


LINK = Link()
