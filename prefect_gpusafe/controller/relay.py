"""Turns the flow's requests and the task's clocks into what the ranks are asked, while an attempt runs."""

import math

from ..messages import Command
from ..timeouts import TIMEOUTS
from . import events
from .growth import Growth
from .monitor import AttemptMonitor
from .requests import Requests, SaveRequests


class RequestRelay:
    """It lasts for the task run."""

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
        """Whether the ranks are to finish at once."""
        self._budget_ends = self._budget_ends or now + self._budget_seconds
        self._began_at, self._save_asked_at, self._cancelled = now, -math.inf, False
        self._growth.begin_attempt()
        self._requests.commands.clear()
        self._begins_to_finish(now)
        return self.finishing

    def commands(self, monitor: AttemptMonitor, now: float) -> list[Command]:
        asked = self._requests.commands
        commands = [asked.popleft() for _ in range(len(asked))]
        if self._requests.stopped() and not self._cancelled:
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
