"""Imports torch once under a node's final mask, then starts, watches and ends that node's ranks.

It has one thread, since it forks. It speaks only when polled, so a slow listener never holds up a rank.
"""

import contextlib
import functools
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from .. import messages
from ..checkpoints.format import Part
from ..checkpoints.opening import download_folder
from ..checkpoints.snapshots import SLOTS, NodeMemory
from ..errors import PayloadError
from ..messages import Command, Event, Setup, Start
from ..redaction import Redactor
from ..scratch import SCRATCH_VARIABLE
from ..timeouts import TIMEOUTS
from ..wire import Wire
from . import checkpoint_service, processes, store
from .rank_process import RankProcess
from .untouched import cuda_is_untouched

ANSWER_SECONDS = 0.5
IO_BYTES_PER_SECOND = 50_000


class Forked(BaseException):
    """Carries a new child out of the launcher's loop, so that it can end like any Python program."""

    def __init__(self, work: Callable[[], NoReturn]) -> None:
        self.work = work


class Launcher:
    def __init__(self, agent: Wire, setup: Setup) -> None:
        self._agent, self._setup = agent, setup
        self._redact = Redactor(setup.secrets)
        self._events: list[Event] = []
        self._answer_by: float | None = None
        self._ranks: list[RankProcess] = []
        self._forks = False
        self._heard_at = time.monotonic()
        self._after_jobs: Event | Start | None = None  # what waits until the checkpoint service is idle
        self._target = setup.job.target
        self._io_bytes, self._io_check_due = 0, 0.0
        self._wires = [agent]
        self._memory: NodeMemory | None = None

        gc.disable()
        self._threads = threading.active_count()
        self._import(("torch.distributed", "numpy.random"))  # the service needs torch too
        ours, theirs = socket.socketpair()
        self._service = Wire(ours)
        self._jobs: deque[checkpoint_service.StorageJob] = deque()  # that it has not answered
        self._wires.append(self._service)
        self._service_pid = self._fork(functools.partial(checkpoint_service.serve, setup, Wire(theirs)))
        theirs.close()
        self._submit("check")

    def serve(self, commands: list[Command]) -> None:
        """Returns when the agent is gone, or the reaper, without which nothing would clean up after this process."""
        reaper = os.getppid()
        self._preload()
        child_signals = processes.signal_pipe(signal.SIGCHLD)
        with contextlib.suppress(EOFError, BrokenPipeError):
            while os.getppid() == reaper and not self._orphaned():
                for command in commands:
                    self._handle(command)
                self._answer()
                commands = self._listen(child_signals)
            print(
                f"No word from the flow for {TIMEOUTS.orphaned_ranks} s."
                if self._orphaned()
                else "The reaper was killed."
            )

    def _orphaned(self) -> bool:
        """Across a partition, the flow has long moved on, and Ray may take many minutes to give the node up."""
        return bool(self._ranks) and time.monotonic() > self._heard_at + TIMEOUTS.orphaned_ranks

    def _import(self, names: Iterable[str]) -> None:
        try:
            for name in names:
                importlib.import_module(name)
        except Exception as error:
            remedy = "Install it there"
            if name in self._setup.job.preload:
                remedy += ", or leave it out of preload"
            message = f"{name} cannot be imported on {self._setup.node}: {error!r}. {remedy}."
            self._emit(messages.CheckFailed(PayloadError(message)))

    def _preload(self) -> None:
        self._import(self._setup.job.preload)
        gc.freeze()  # or each rank's collector would copy all these pages
        gc.enable()
        self._forks = self._target.can_fork and threading.active_count() == self._threads and cuda_is_untouched()
        self._after_jobs = messages.Ready(safe_to_fork=self._forks or not self._target.can_fork)

    def _listen(self, child_signals: int) -> list[Command]:
        owners = {descriptor: rank for rank in self._ranks for descriptor in rank.descriptors}
        poller = select.poll()
        for descriptor in (*owners, child_signals, *(wire.socket.fileno() for wire in self._wires)):
            poller.register(descriptor, select.POLLIN)
        wait = max(0, self._answer_by - time.monotonic()) if self._answer_by else ANSWER_SECONDS
        ready = dict(poller.poll(wait * 1000))
        for descriptor, rank in owners.items():
            if descriptor in ready and descriptor in rank.descriptors:
                rank.read(descriptor)
        if child_signals in ready:
            os.read(child_signals, 1024)
            self._reap()
        if self._service.socket.fileno() in ready:
            for answer in self._service.receive():
                self._jobs.popleft()
                if answer:
                    self._emit(answer)
        return self._agent.receive() if self._agent.socket.fileno() in ready else []

    def _handle(self, command: Command) -> None:
        self._heard_at = time.monotonic()
        match command:
            case messages.Poll():
                self._answer_by = time.monotonic() + ANSWER_SECONDS
            case messages.OpenStore():
                listener = store.listen(command.host)
                self._fork(functools.partial(store.serve, listener))
                self._emit(messages.StoreOpen(listener.getsockname()[1]))
                listener.close()
            case messages.Verify():
                self._submit(command)
            case messages.Start():
                if self._target.has_folder:
                    self._submit("pull")
                self._after_jobs = command
            case messages.Ask() | messages.ActAt():
                for rank in self._ranks:
                    if command == messages.Ask("interrupt"):
                        rank.terminate()
                    rank.tell(command)
            case messages.KeepSnapshot(uri) if self._memory:
                self._keep_snapshot(self._memory, uri)
            case messages.End():
                self._end(command.stacks)

    def _start(self, start: Start) -> None:
        scratch = Path(self._setup.scratch)
        offered = {download_folder(checkpoint.uri) for checkpoint in start.attempt.offered.values()}
        shutil.rmtree(scratch / "staging", ignore_errors=True)
        for download in scratch.glob("downloads/*"):
            if download not in offered:
                shutil.rmtree(download)
        self._memory = self._memory or NodeMemory.create(len(start.ranks), scratch)
        for info in start.ranks:
            rank = RankProcess(self._setup, start, info, self._memory, self._emit)
            self._ranks.append(rank)
            rank.started(self._fork(functools.partial(rank.become, self._forks), rank))

    def _end(self, stacks: bool) -> None:
        self._reap()
        for rank in self._ranks:
            rank.drain()
            self._events += rank.take()
        if stacks:
            for rank in self._ranks:
                rank.ask_for_stack()
            time.sleep(TIMEOUTS.stack_dump)
        processes.kill_descendants(spare=self._service_pid)
        for rank in self._ranks:
            rank.killed()
            self._events += rank.take(final=True)
            if stack := rank.stack():
                self._emit(messages.Stack(rank.rank, stack))
            rank.close()
        if self._target.has_folder and self._ranks:
            self._submit("push")
        self._ranks = []
        self._after_jobs = messages.Ended()

    def _keep_snapshot(self, memory: NodeMemory, uri: str) -> None:
        if (slot := memory.find(uri)) is None:
            return
        for local_rank, header in enumerate(memory.headers(slot)):
            part = header.part
            self._submit(
                messages.StoreSnapshot(part.rank, part, memory.slots[slot], local_rank, memory.pin(slot, part))
            )

    def _whole_snapshots(self) -> tuple[Part, ...]:
        """With no rank left, and the service idle."""
        if not self._memory:
            return ()
        self._memory.unpin_all()
        return tuple(headers[0].part for headers in map(self._memory.headers, SLOTS) if headers)

    def _reap(self) -> None:
        for pid, status in processes.reap():
            for rank in self._ranks:
                if rank.pid == pid:
                    rank.exited(status)

    def _submit(self, job: checkpoint_service.StorageJob) -> None:
        self._jobs.append(job)
        self._service.send(job)

    def _emit(self, event: Event) -> None:
        match event:
            case messages.Staged() | messages.StoreSnapshot():
                self._submit(event)
                return
            case messages.CheckFailed():
                event.error.args = (self._redact(str(event.error)),)
            case messages.Saved(marker):
                part = replace(marker.part, metrics=self._redact.metrics(marker.part.metrics))
                event = messages.Saved(replace(marker, part=part))
        self._events.append(event)

    def _answer(self) -> None:
        if isinstance(due := self._after_jobs, Start):
            if "pull" not in self._jobs:  # the last attempt's snapshot may still be on its way to the storage
                self._after_jobs = None
                self._start(due)
        elif due and not self._jobs:
            self._after_jobs = None
            self._events.append(messages.Ended(self._whole_snapshots()) if isinstance(due, messages.Ended) else due)
        now = time.monotonic()
        if self._answer_by is None or not (self._events or now >= self._answer_by):
            return
        taken = [event for rank in self._ranks for event in rank.take()]
        if any(isinstance(event, messages.Reports) for event in taken):  # progress is plain without a search
            self._io_check_due = now + 1
        if self._ranks and now >= self._io_check_due:
            io_bytes = processes.io_bytes() - sum(rank.bytes_read for rank in self._ranks)
            if io_bytes - self._io_bytes > IO_BYTES_PER_SECOND:
                self._events.append(messages.IoActivity())
            self._io_bytes, self._io_check_due = io_bytes, now + 1
        self._agent.send(taken + self._events)
        self._events, self._answer_by = [], None

    def _fork(self, work: Callable[[], NoReturn], new_rank: RankProcess | None = None) -> int:
        if pid := os.fork():
            return pid
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        for wire in self._wires:
            wire.socket.close()
        for rank in self._ranks:
            rank.close(keep_stack=rank is new_rank)
        raise Forked(work)


def main(agent: Wire) -> None:
    processes.adopt_orphans()
    commands: list[Command] = []
    while not commands:
        commands = agent.receive()
    setup = commands.pop(0)
    assert isinstance(setup, Setup)
    TIMEOUTS.adopt(setup.timeouts)
    os.environ[SCRATCH_VARIABLE] = setup.scratch
    try:
        Launcher(agent, setup).serve(commands)
    except Forked as child:
        work = child.work
    else:  # the reaper does the same, unless it was killed
        processes.kill_descendants()
        shutil.rmtree(setup.scratch, ignore_errors=True)
        os._exit(0)
    work()


if __name__ == "__main__":
    main(Wire(socket.socket(fileno=int(sys.argv[1]))))
