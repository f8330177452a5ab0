"""A launcher's hold on its checkpoint service: the jobs that are not answered yet, and whether they move."""

import functools
import shutil
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import psutil

from ..errors import StorageError
from ..messages import CheckFailed, Event, Setup, Staged
from ..timeouts import TIMEOUTS
from ..wire import Wire
from . import checkpoint_service, processes
from .checkpoint_service import StorageJob

Fork = Callable[[Callable[[], NoReturn]], int]


class ServiceLink:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.jobs: deque[StorageJob] = deque()
        self._io_bytes, self._moved_at, self._look_at = 0, 0.0, 0.0
        ours, self._theirs = socket.socketpair()
        self.wire = Wire(ours)
        self.pid = 0

    def start(self, fork: Fork) -> None:
        self.pid = fork(functools.partial(checkpoint_service.serve, self._setup, Wire(self._theirs)))
        self._theirs.close()

    def submit(self, job: StorageJob) -> None:
        if not self.jobs:
            self._moved_at = time.monotonic()
        self.jobs.append(job)
        self.wire.send(job)

    def receive(self) -> list[Event]:
        answers = self.wire.receive()
        for _ in answers:
            self.jobs.popleft()
        self._moved_at = time.monotonic()
        return [answer for answer in answers if answer]

    def hangs(self) -> bool:
        """A slow transfer is borne for as long as it reads or writes its files."""
        if self.jobs and (now := time.monotonic()) >= self._look_at:
            io_bytes, self._look_at = processes.io_bytes([psutil.Process(self.pid)]), now + 1
            if io_bytes != self._io_bytes:
                self._io_bytes, self._moved_at = io_bytes, now
            return now > self._moved_at + TIMEOUTS.storage_stall
        return False

    def abandon(self) -> CheckFailed:
        psutil.Process(self.pid).kill()
        self.wire.socket.close()
        for job in self.jobs:
            if isinstance(job, Staged):
                shutil.rmtree(job.files, ignore_errors=True)
        message = (
            f"On {self._setup.node}, no byte has moved to or from {self._setup.job.checkpoint_folder} for "
            f"{TIMEOUTS.storage_stall:g} s, so that transfer was given up. Check the storage, and the network to it."
        )
        return CheckFailed(StorageError(message, retryable=True))
