"""What is asked of a running attempt, and the relay that turns it into commands for the ranks.

Requests come from the flow, from the task's clocks, and from room for an elastic gang to grow.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.timeouts import TIMEOUTS
from ..protocol.messages import Command
from . import events
from .monitor import AttemptMonitor

MARGIN = 1.5  # by which the gain must exceed the cost, since both are estimates


class Cancellation:
    """A cancellation or a timeout. The ranks get their grace, within the time that is left."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self.end_by = math.inf  # a time on the monotonic clock

    def request(self, seconds_left: float = math.inf) -> None:
        self.end_by = min(self.end_by, time.monotonic() + seconds_left)
        self.requested.set()


class SaveRequests:
    """Counted, so that a signal handler can make one without a lock, and every task run sees it."""

    count = 0


@dataclass
class Requests:
    cancellations: tuple[Cancellation, ...] = ()
    finish: threading.Event = field(default_factory=threading.Event)  # stop at the next step, and succeed
    # These come from a person who looks into the running ranks.
    commands: deque[Command] = field(default_factory=deque)

    def is_cancelled(self) -> bool:
        return any(cancellation.requested.is_set() for cancellation in self.cancellations)

    def seconds_left(self) -> float:
        return min((cancellation.end_by for cancellation in self.cancellations), default=math.inf) - time.monotonic()


def is_worth_it(size: int, room: int, restart_seconds: float, seconds_left: float) -> bool:
    return room > size and seconds_left * (1 - size / room) > MARGIN * restart_seconds


class Growth:
    """Decides, for the whole task run, when an elastic gang restarts with more ranks."""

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
        """Returns the size to grow to now, or None.

        Without an estimate, as much training is taken to lie ahead as lies behind.
        """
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


class RequestRelay:
    """Turns requests and clocks into commands for the ranks, for the whole task run."""

    def __init__(
        self,
        requests: Requests,
        budget_seconds: float | None,
        save_seconds: float | None,
        growth: Growth,
        emit: events.Sink,
    ) -> None:
        """A save is asked for `save_seconds` after the last one has ended, however long that took."""
        self._requests, self._growth, self._emit = requests, growth, emit
        self._budget_seconds, self._save_seconds = budget_seconds or math.inf, save_seconds or math.inf
        self._budget_ends: float | None = None
        self._began_at = self._save_asked_at = -math.inf
        self._saves_seen = SaveRequests.count
        self.finishing = self._cancelled = self._save_by_hand = False

    def begin_attempt(self, now: float) -> bool:
        """Returns whether the ranks of the new attempt are to finish at once."""
        self._budget_ends = self._budget_ends or now + self._budget_seconds
        self._began_at, self._save_asked_at, self._cancelled = now, -math.inf, False
        self._growth.begin_attempt()
        self._requests.commands.clear()
        self._begins_to_finish(now)
        return self.finishing

    def commands(self, monitor: AttemptMonitor, now: float) -> list[Command]:
        asked = self._requests.commands
        commands = [asked.popleft() for _ in range(len(asked))]
        if self._requests.is_cancelled() and not self._cancelled:
            self._cancelled = True
            self._emit(events.Asking("interrupt", "The task was cancelled or timed out"))
            commands += monitor.cancel(now, self._requests.seconds_left() - TIMEOUTS.store_when_stopped)
        if self._begins_to_finish(now):
            commands += monitor.request("finish", now)
        saved_at = max(self._began_at, monitor.saved_at)
        is_due = self._save_asked_at < saved_at <= now - self._save_seconds
        if (by_hand := self._saves_seen != SaveRequests.count) or is_due:
            self._saves_seen, self._save_asked_at, self._save_by_hand = SaveRequests.count, now, by_hand
            if by_hand:
                self._emit(events.Asking("save", "The flow received SIGUSR1"))
            commands += monitor.request("save", now, stop_to_save=by_hand)
        if monitor.can_restart and not self.finishing:
            budget = (self._budget_ends or math.inf) - now
            if size := self._growth.new_size(now, monitor.progress.seconds_left(), budget):
                commands += monitor.grow(size, now)
        while monitor.ignored:
            if (action := monitor.ignored.pop()) == "finish" or (action == "save" and self._save_by_hand):
                self._emit(events.NotListening())
        return commands

    def finish_is_due(self, now: float) -> bool:
        return self._requests.finish.is_set() or now >= (self._budget_ends or math.inf)

    def _begins_to_finish(self, now: float) -> bool:
        if self.finishing or not self.finish_is_due(now):
            return False
        self.finishing, spent = True, not self._requests.finish.is_set()
        reason = f"The time budget of {self._budget_seconds:g} s is used up" if spent else "stop() was called"
        self._emit(events.Asking("finish", reason))
        return True
