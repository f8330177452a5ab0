"""Imports torch once under a node's final mask, then starts, watches and ends that node's ranks.

It has one thread, since it forks. It speaks only when polled, so a slow listener never holds up a rank.
"""

import atexit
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
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil

from ..checkpoints.format import RankSave
from ..checkpoints.opening import download_folder
from ..checkpoints.snapshots import RESCUED, SLOTS, NodeMemory
from ..common.host import SCRATCH_VARIABLE
from ..common.redaction import Redactor
from ..common.timeouts import TIMEOUTS, polling
from ..devices.cuda_state import cuda_is_untouched
from ..errors import PayloadError
from ..protocol import messages
from ..protocol.agreement import Agreements
from ..protocol.messages import Command, Event, Setup, Start
from ..protocol.wire import Wire
from . import processes, ranks
from .checkpoint_service import ServiceLink
from .output_keeper import KeeperLink
from .rank_process import RankProcess
from .ranks import Ranks
from .reaper import LAST_SAVE_SIGNAL

ANSWER_SECONDS = 0.5
SIGTERM_SPREAD_SECONDS = 0.3  # When a job is stopped, its processes get SIGTERM within this time of each other.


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
        self._ranks = Ranks(setup.node, self._emit)
        self._forks = self._terminated = False
        self._agent_is_gone = False
        self._heard_at = time.monotonic()
        self._after_jobs: Event | Start | None = None  # what waits until the checkpoint service is idle
        self._target = setup.job.target
        self._memory: NodeMemory | None = None
        self._with_position: dict[str, RankSave] = {}  # the saves that have got a position, by URI
        self._waits_for_snapshots = True
        self._whole_gang = False  # is on this node

        gc.disable()
        self._threads = psutil.Process().num_threads()
        self._import(("torch.distributed", "numpy.random"))  # the service needs torch too
        self._keeper = KeeperLink(setup, self._fork, self._emit)
        self._service = ServiceLink(setup, self._fork)
        self._service.start()
        self._service.submit("check")
        self._preload()
        self._signals = processes.signal_pipe(signal.SIGCHLD, signal.SIGTERM)

    def serve(self, commands: list[Command], reaper: int) -> None:
        """Returns when the agent is gone, or the reaper, without which nothing would clean up after this process."""
        with contextlib.suppress(EOFError, ConnectionError):
            while os.getppid() == reaper:
                if self._orphaned():
                    print(f"No word from the flow for {TIMEOUTS.orphaned_ranks} s.")
                    break
                for command in commands:
                    self._handle(command)
                self._answer()
                commands = self._listen()
        if os.getppid() == reaper:
            self._save_without_agent(reaper)
        else:
            print("The reaper was killed.")

    def _save_without_agent(self, reaper: int) -> None:
        """Stores the last snapshot once the flow or Ray is gone, since no retry would find this memory."""
        os.kill(reaper, LAST_SAVE_SIGNAL)
        self._agent_is_gone, self._answer_by, had_ranks = True, None, bool(self._ranks)
        if had_ranks and self._whole_gang:
            time.sleep(SIGTERM_SPREAD_SECONDS)
            self._listen(seconds=0)
            if self._terminated or any(rank.terminated for rank in self._ranks):
                self._interrupt_alone()
        self._end(stacks=False)
        self._finish_jobs()
        if had_ranks and self._memory:  # Which of the two snapshots the other nodes have is not known.
            whole = sorted(
                (part for part in self._whole_snapshots() if part.resumable), key=lambda part: part.age_order
            )
            for part in whole[-1:] if self._whole_gang else whole:
                self._keep_snapshot(self._memory, part.uri, is_late=True)
            self._finish_jobs()

    def _interrupt_alone(self) -> None:
        """Agrees on a last step in the controller's place."""
        agreements, self._events = Agreements(len(self._ranks)), []
        for command in agreements.ask("interrupt"):
            self._handle(command)
        for left in polling(self._setup.job.options.grace_seconds):
            if not (left and any(rank.pid for rank in self._ranks)):
                return
            self._listen()
            events, self._events = self._events, []
            for event in events:
                if isinstance(event, messages.Ack):
                    agreements.record(event)
            for act, acks in agreements.settle([rank.rank for rank in self._ranks if not rank.pid]):
                if not any(ack.listens for ack in acks):
                    return
                self._handle(act)

    def _finish_jobs(self) -> None:
        while self._service.jobs or self._keeper.is_storing:
            self._listen()

    def _orphaned(self) -> bool:
        """Returns whether the flow has been silent for too long. Ray may take many minutes to notice a partition."""
        return bool(self._ranks) and time.monotonic() > self._heard_at + TIMEOUTS.orphaned_ranks

    def _import(self, names: Iterable[str]) -> None:
        try:
            for name in names:
                importlib.import_module(name)
        except Exception as error:
            remedy = "Install it there"
            if name in (self._setup.job.options.preload or ()):
                remedy += ", or leave it out of preload"
            message = f"{name} cannot be imported on {self._setup.node}: {error!r}. {remedy}."
            self._emit(messages.CheckFailed(PayloadError(message)))

    def _preload(self) -> None:
        self._import(self._setup.job.options.preload or ())
        gc.freeze()  # Each rank's garbage collector would otherwise copy all these pages.
        gc.enable()
        # A child has none of its parent's threads, and would wait for them in its first parallel operation.
        self._forks = self._target.can_fork and cuda_is_untouched()
        self._forks = self._forks and processes.threads_at_fork(self._threads) <= self._threads
        self._after_jobs = messages.Ready(safe_to_fork=self._forks or not self._target.can_fork)

    def _listen(self, seconds: float = ANSWER_SECONDS) -> list[Command]:
        owners = {descriptor: rank for rank in self._ranks for descriptor in rank.descriptors}
        wires = filter(None, [self._service.wire, self._keeper.wire, None if self._agent_is_gone else self._agent])
        poller = select.poll()
        for descriptor in (*owners, self._signals, *(wire.socket.fileno() for wire in wires)):
            poller.register(descriptor, select.POLLIN)
        wait = max(0, self._answer_by - time.monotonic()) if self._answer_by else seconds
        ready = dict(poller.poll(wait * 1000))
        # Slurm and systemd send it to every process.
        if self._signals in ready and signal.SIGTERM in os.read(self._signals, 1024):
            self._terminated = True
            self._events += [messages.Terminated(rank.rank) for rank in self._ranks]
        for descriptor, rank in owners.items():
            if descriptor in ready and descriptor in rank.descriptors:
                rank.read(descriptor)
        if self._signals in ready:
            self._ranks.reap()
        if self._keeper.wire and self._keeper.wire.socket.fileno() in ready:
            self._keeper.receive()
        has_answered = self._service.wire.socket.fileno() in ready
        for event in self._service.receive() if has_answered else self._service.check():
            self._emit(event)
        return self._agent.receive() if self._agent.socket.fileno() in ready else []

    def _handle(self, command: Command) -> None:
        self._heard_at = time.monotonic()
        match command:
            case messages.Poll():
                self._answer_by = time.monotonic() + ANSWER_SECONDS
            case messages.OpenStore():
                listener = ranks.listen_for_rendezvous(command.host)
                self._fork(functools.partial(ranks.serve_rendezvous, listener))
                self._emit(messages.StoreOpen(listener.getsockname()[1]))
                listener.close()
            case messages.Verify():
                self._service.submit(command)
            case messages.Start():
                if self._target.has_folder:
                    self._service.submit("pull")
                self._after_jobs = command
            case messages.Ask() | messages.ActAt():
                self._ranks.tell(command)
            case messages.ShowStacks() | messages.Profile():
                self._ranks.inspect(command)
            case messages.KeepSnapshot(uri) if self._memory:
                self._keep_snapshot(self._memory, uri)
            case messages.Rescue() if self._memory:
                self._rescue(self._memory, command)
            case messages.End():
                self._waits_for_snapshots = command.waits_for_snapshots
                self._end(command.stacks)

    def _start(self, start: Start) -> None:
        scratch = Path(self._setup.scratch)
        offered = {download_folder(offer.checkpoint.uri) for offer in start.attempt.offered.values()}
        shutil.rmtree(scratch / "staging", ignore_errors=True)
        for download in scratch.glob("downloads/*"):
            if download not in offered:
                shutil.rmtree(download)
        self._memory = self._memory or NodeMemory.create(len(start.ranks), scratch)
        self._whole_gang, self._terminated = start.ranks[0].num_nodes == 1, False
        self._keeper.begin_attempt(start)
        for info in start.ranks:
            rank = RankProcess(self._setup, start, info, self._memory, self._emit)
            self._ranks.add(rank)
            rank.started(self._fork(functools.partial(rank.become, self._forks), rank))

    def _end(self, stacks: bool) -> None:
        had_ranks = bool(self._ranks)
        self._ranks.end(stacks=stacks, spare=(self._service.pid, self._keeper.pid))
        self._keeper.end_attempt()
        if self._target.has_folder and had_ranks:
            self._service.submit("push")
        if self._setup.works_in_a_copy and had_ranks and self._waits_for_snapshots:
            self._service.submit("keep working files")
        self._after_jobs = messages.Ended()

    def _keep_snapshot(self, memory: NodeMemory, uri: str, *, is_late: bool = False) -> None:
        if (slot := memory.find(uri)) is None:
            return
        for local_rank, header in enumerate(memory.headers(slot)):
            part, files = header.part, memory.files(slot, local_rank)
            self._service.submit(messages.CommitSnapshot(part.rank, part, memory.pin(slot), files, is_late))

    def _rescue(self, memory: NodeMemory, rescue: messages.Rescue) -> None:
        if (slot := memory.find(rescue.part.uri.removesuffix(RESCUED))) is None:
            return
        shares = [(header, memory.files(slot, local_rank)) for local_rank, header in enumerate(memory.headers(slot))]
        if rescue.with_replicas:
            shares += zip(memory.replicas(slot), memory.replica_files[slot], strict=False)
        for header, files in shares:
            part = replace(header.part, uri=rescue.part.uri, resumable=True, position=rescue.part.position)
            self._service.submit(messages.CommitSnapshot(part.rank, part, memory.pin(slot), files))

    def _whole_replicas(self) -> tuple[RankSave, ...]:
        return (
            tuple(headers[0].part for headers in map(self._memory.replicas, SLOTS) if headers) if self._memory else ()
        )

    def _whole_snapshots(self) -> tuple[RankSave, ...]:
        """Lists the snapshots that are whole, once no rank is left.

        A save's position is in no header, and may not have reached its marker yet.
        """
        if not self._memory:
            return ()
        self._memory.unpin_all(but=[job.ticket for job in self._service.jobs if isinstance(job, messages.Commit)])
        parts = [headers[0].part for headers in map(self._memory.headers, SLOTS) if headers]
        return tuple(self._with_position.get(part.uri, part) for part in parts)

    def _is_waiting_for_service(self) -> bool:
        if self._waits_for_snapshots and self._keeper.is_storing:
            return True
        background = () if self._waits_for_snapshots else (messages.CommitSnapshot, messages.CommitPosition)
        return any(not isinstance(job, background) for job in self._service.jobs)

    def _emit(self, event: Event) -> None:
        match event:
            case messages.Commit():
                if isinstance(event, messages.CommitPosition):
                    self._with_position = dict(
                        [*self._with_position.items(), (event.part.uri, event.part)][-2 * len(SLOTS) :]
                    )
                self._service.submit(event)
                return
            case messages.Printed() | messages.TraceWritten():
                self._keeper.keep(event)
                return
            case messages.CheckFailed():
                event.error.args = (self._redact(str(event.error)),)
            case messages.Notice() | messages.ResumeDiffers():
                event = replace(event, text=self._redact(event.text))
            case messages.Saved(marker):
                part = replace(marker.part, metrics=self._redact.metrics(marker.part.metrics))
                event = messages.Saved(replace(marker, part=part))
        self._events.append(event)

    def _answer(self) -> None:
        if isinstance(due := self._after_jobs, Start):
            if "pull" not in self._service.jobs:  # the last attempt's snapshot may still be on its way to the storage
                self._after_jobs = None
                self._start(due)
        elif due and not self._is_waiting_for_service():
            self._after_jobs = None
            if isinstance(due, messages.Ended):
                is_storing = bool(self._service.jobs) or self._keeper.is_storing
                due = messages.Ended(
                    self._whole_snapshots(), self._ranks.unkillable, is_storing, self._whole_replicas()
                )
            self._events.append(due)
        now = time.monotonic()
        # A digest comes at a step's end, where the agent and the flow would take the cores from the ranks.
        is_urgent = any(not isinstance(event, messages.StepDigested) for event in self._events)
        if self._answer_by is None or not (is_urgent or now >= self._answer_by):
            return
        self._agent.send(self._ranks.take(self._keeper.pid) + self._events)
        self._events, self._answer_by = [], None

    def _fork(self, work: Callable[[], NoReturn], new_rank: RankProcess | None = None) -> int:
        if pid := os.fork():
            return pid
        gc.freeze()
        gc.enable()
        atexit.register(_thaw_for_triton)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL if new_rank else signal.SIG_IGN)  # a last save needs the others
        signal.set_wakeup_fd(-1)
        for wire in filter(None, (self._agent, self._service.wire, self._keeper.wire)):
            wire.socket.close()
        for rank in self._ranks:
            rank.close(keep_stack=rank is new_rank)
        raise Forked(work)


def _thaw_for_triton() -> None:
    """Unfreezes the heap at exit if Triton is loaded, whose bindings would report each frozen object as a leak."""
    if "triton._C.libtriton" in sys.modules:
        gc.unfreeze()


def main(agent: Wire, reaper: int) -> None:
    """The reaper names itself. If it is killed while this process starts, the parent is already another process."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is handled once there can be ranks to tell.
    processes.adopt_orphans()
    commands: list[Command] = []
    while not commands:
        commands = agent.receive()
    setup = commands.pop(0)
    assert isinstance(setup, Setup)
    TIMEOUTS.adopt(setup.timeouts)
    os.environ[SCRATCH_VARIABLE] = setup.scratch
    try:
        Launcher(agent, setup).serve(commands, reaper)
    except Forked as child:
        work = child.work
    else:  # the reaper does the same, unless it was killed
        processes.kill_descendants(seconds=TIMEOUTS.unkillable)
        shutil.rmtree(setup.scratch, ignore_errors=True)
        os._exit(0)
    work()


if __name__ == "__main__":
    main(Wire(socket.socket(fileno=int(sys.argv[1]))), int(sys.argv[2]))
