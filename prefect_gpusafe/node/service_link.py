"""A launcher's hold on its checkpoint service: the jobs that are not answered yet, and whether they move."""

import contextlib
import functools
import itertools
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import psutil

from ..common.timeouts import TIMEOUTS
from ..errors import StorageError
from ..protocol.messages import CheckFailed, Commit, CommitSnapshot, Event, Notice, Setup
from ..protocol.wire import Wire
from . import checkpoint_service, processes
from .checkpoint_service import StorageJob

Fork = Callable[[Callable[[], NoReturn]], int]

REPEATS = 2  # A job that has outlived this many services is taken to be what kills them.


@dataclass
class _Unanswered:
    job: StorageJob
    since: float = field(default_factory=time.monotonic)
    repeats: int = 0


class ServiceLink:
    def __init__(self, setup: Setup, fork: Fork) -> None:
        self._setup, self._fork = setup, fork
        self._unanswered: dict[int, _Unanswered] = {}
        self._numbers = itertools.count()
        self._io_bytes, self._moved_at, self._look_at = 0, 0.0, 0.0
        self._has_warned_of_grace = False
        self.pid = 0

    @property
    def jobs(self) -> list[StorageJob]:
        return [one.job for one in self._unanswered.values()]

    def start(self) -> None:
        ours, theirs = socket.socketpair()
        self.wire = Wire(ours)
        self.pid = self._fork(functools.partial(checkpoint_service.serve, self._setup, Wire(theirs)))
        theirs.close()

    def submit(self, job: StorageJob) -> None:
        if not self._unanswered:
            self._moved_at = time.monotonic()
        self._unanswered[number := next(self._numbers)] = _Unanswered(job)
        self._send(number)

    def receive(self) -> list[Event]:
        """A service that has died is started again, and gets the jobs that it had not answered."""
        self._moved_at = time.monotonic()
        try:
            answers = self.wire.receive()
        except EOFError:
            return self._restart()
        for number, _ in answers:
            del self._unanswered[number]
        return [answer for _, answer in answers if answer]

    def check(self) -> list[Event]:
        """A slow transfer is borne for as long as it reads or writes its files."""
        if not self._unanswered or (now := time.monotonic()) < self._look_at:
            return []
        self._look_at = now + 1
        with contextlib.suppress(psutil.NoSuchProcess):
            if (io_bytes := processes.io_bytes([psutil.Process(self.pid)])) != self._io_bytes:
                self._io_bytes, self._moved_at = io_bytes, now
        if now <= self._moved_at + TIMEOUTS.storage_stall:
            return self._compare_with_grace(now)
        os.kill(self.pid, signal.SIGKILL)
        failure = self._give_up(
            list(self._unanswered),
            f"no byte has moved to or from {self._setup.job.checkpoint_folder} for {TIMEOUTS.storage_stall:g} s, so "
            "that transfer was given up. Check the storage, and the network to it.",
        )
        self.wire.socket.close()
        self.start()
        return [failure]

    def _restart(self) -> list[Event]:
        events: list[Event] = [Notice(0, f"The checkpoint service died, and was started again: on {self._setup.node}.")]
        if hopeless := [number for number, one in self._unanswered.items() if one.repeats == REPEATS]:
            remedy = "Check the node's memory, and whether something kills that process."
            events.append(
                self._give_up(hopeless, f"the checkpoint service has died {REPEATS + 1} times on one job. {remedy}")
            )
        self.wire.socket.close()
        self.start()
        for number, one in self._unanswered.items():
            one.repeats += 1
            self._send(number)
        return events

    def _compare_with_grace(self, now: float) -> list[Event]:
        """The first snapshot that is stored shows how long a last one would take."""
        grace = self._setup.job.options.grace_seconds
        snapshots = (one for one in self._unanswered.values() if isinstance(one.job, CommitSnapshot))
        if self._has_warned_of_grace or all(now < one.since + grace for one in snapshots):
            return []
        self._has_warned_of_grace = True
        return [
            Notice(
                0,
                f"A last save would not finish within the grace: {self._setup.node} takes more than grace_seconds="
                f"{grace:g} to store a snapshot. A node that is taken away would lose the work since the last "
                "checkpoint. Use a faster storage, a lower save_every_seconds or trainable(), or get a longer notice.",
            )
        ]

    def _send(self, number: int) -> None:
        one = self._unanswered[number]
        with contextlib.suppress(ConnectionError):  # The service has died, which `receive` finds.
            self.wire.send((number, one.job, one.repeats > 0))

    def _give_up(self, numbers: list[int], reason: str) -> CheckFailed:
        for number in numbers:
            if isinstance(job := self._unanswered.pop(number).job, Commit):
                checkpoint_service.remove_ticket(job)
        return CheckFailed(StorageError(f"On {self._setup.node}, {reason}", retryable=True))
