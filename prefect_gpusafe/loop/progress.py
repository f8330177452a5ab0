"""Reports a loop's progress, with a total that counts the epochs still to come."""

import time

from ..rank.channel import Channel
from .position import Cursor

REPORT_SECONDS = 0.2


class ProgressReporter:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.has_begun = False  # A step or an epoch has, in this attempt.
        self.epochs = 0  # the number of epochs that the code has asked for
        self._total: int | None = None
        self._due = 0.0

    def expect(self, cursor: Cursor, left: int | None, in_all: int | None) -> None:
        """Sets the total, when an iterator begins that has `left` of `in_all` steps to go.

        Each later epoch is taken to be alike.
        """
        later_epochs = self.epochs - cursor.position.epoch - 1 if cursor.in_epoch else 0
        self._total = None if left is None or in_all is None else cursor.position.step + left + in_all * later_epochs

    def report(self, cursor: Cursor, *, at_once: bool = False) -> None:
        if (now := time.monotonic()) >= self._due or at_once:
            self._due = now + REPORT_SECONDS
            if cursor.position.step:
                self._channel.report(cursor.position.step, self._total, {})
            elif self.has_begun:  # in epochs that have no steps
                self._channel.report(cursor.position.epoch, self.epochs, {})
