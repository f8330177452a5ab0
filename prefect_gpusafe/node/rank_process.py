"""One rank as its launcher sees it: how it is started, and what comes out of its pipes."""

import contextlib
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ..checkpoints.snapshots import NodeMemory
from ..common.host import memory_file
from ..common.metrics import Report
from ..common.redaction import Redactor
from ..common.timeouts import TIMEOUTS
from ..protocol.assignment import Assignment, RankInfo
from ..protocol.messages import (
    CheckFailed,
    Command,
    Commit,
    DumpCollectives,
    Event,
    Exited,
    FlightRecord,
    Heartbeat,
    Output,
    Printed,
    Profiled,
    Raised,
    Reports,
    Resumed,
    Returned,
    Saved,
    Setup,
    ShowStacks,
    Spawned,
    StacksShown,
    Start,
    Terminated,
)
from ..protocol.wire import Wire
from ..rank import bootstrap
from ..task.targets import FOLDER, with_folder
from . import processes
from .checkpoint_service import script_folder
from .output import Log, Stream

REPORT_BACKLOG = 2000


def torchrun_environment(setup: Setup, start: Start, info: RankInfo) -> dict[str, str]:
    variables = {
        "RANK": info.rank,
        "LOCAL_RANK": info.local_rank,
        "GROUP_RANK": info.node_rank,
        "ROLE_RANK": info.rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": info.world_size,
        "LOCAL_WORLD_SIZE": info.local_world_size,
        "GROUP_WORLD_SIZE": info.num_nodes,
        "ROLE_WORLD_SIZE": info.world_size,
        "MASTER_ADDR": start.store_host,
        "MASTER_PORT": start.store_port,
        "TORCHELASTIC_RUN_ID": setup.job.task_run_id,
        "TORCHELASTIC_RESTART_COUNT": start.attempt.number - 1,
        "TORCHELASTIC_MAX_RESTARTS": setup.job.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_ERROR_FILE": f"{setup.scratch}/error-{info.rank}.json",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    return {name: str(value) for name, value in variables.items()}


class RankProcess:
    def __init__(
        self, setup: Setup, start: Start, info: RankInfo, memory: NodeMemory, emit: Callable[[Event], None]
    ) -> None:
        self.rank = info.rank
        self.pid = 0  # It is 0 unless the rank is running.
        self.bytes_read = 0
        self._emit = emit
        self._redact = Redactor(setup.secrets)
        self._log = Log(self._redact, time.monotonic())
        self._reports: deque[Report] = deque(maxlen=REPORT_BACKLOG)
        self._reported = 0
        self._heartbeat: Heartbeat | None = None
        self.terminated = self.raised = False
        self._flight_record = ""
        self._traceback = ""  # It is kept after the output, some of which may still be in the pipes.
        self._stack_requests: dict[str, float] = {}  # the time of each request that has no answer yet
        self._signalled_at: float | None = None
        self._oom_kills = processes.oom_kills()

        ours, theirs = socket.socketpair()
        self._wire = Wire(ours)
        (out, self._stdout), (err, self._stderr) = os.pipe(), os.pipe()
        self._streams = {out: Stream(self._log), err: Stream(self._log)}
        self._signals, signals = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._stack = memory_file("stack")
        self.descriptors = [self._signals, out, err, ours.fileno()]  # the descriptors that are still open for reading
        self._environment = torchrun_environment(setup, start, info)
        if setup.job.target.has_folder:
            folder = self._environment["PREFECT_GPUSAFE_FOLDER"] = script_folder(setup)
            self._environment |= {
                name: with_folder(value, folder) for name, value in os.environ.items() if str(FOLDER) in value
            }
        self._assignment = Assignment(
            job=setup.job,
            attempt=start.attempt,
            info=info,
            scratch=Path(setup.scratch),
            node=setup.node,
            memory=memory,
            secret_variables=tuple(name for name, value in os.environ.items() if value in setup.secrets),
        )
        self._handover = bootstrap.Handover(
            self._assignment, setup.timeouts, channel_fd=theirs.detach(), signals_fd=signals, stack_fd=self._stack
        )

    def become(self, forks: bool) -> NoReturn:
        """Continues in the new process."""
        handover = self._handover
        os.dup2(self._stdout, 1)
        os.dup2(self._stderr, 2)
        os.close(self._stdout)
        os.close(self._stderr)
        os.environ.update(self._environment)
        if forks:
            processes.set_command_line(["prefect-gpusafe", *self._title()])
            bootstrap.main(handover)
        file = self._assignment.scratch / f"handover-{self.rank}"
        file.write_bytes(pickle.dumps(handover))
        for descriptor in (handover.channel_fd, handover.signals_fd, handover.stack_fd):
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, [sys.executable, "-uP", "-m", "prefect_gpusafe.rank", str(file), *self._title()])

    def started(self, pid: int) -> None:
        self.pid = pid
        self._emit(Spawned(self.rank, pid))
        for descriptor in (self._stdout, self._stderr, self._handover.channel_fd, self._handover.signals_fd):
            os.close(descriptor)

    def tell(self, command: Command) -> None:
        with contextlib.suppress(OSError):  # it has ended, which is reported anyway
            self._wire.send(command)

    def terminate(self) -> None:
        if self.pid and not self.terminated:  # To some frameworks, a second SIGTERM means "do not save".
            os.kill(self.pid, signal.SIGTERM)

    def show_stacks(self, command: ShowStacks) -> None:
        if self.pid:
            self._stack_requests[command.request] = time.monotonic()
            self.tell(command)

    def ask_for_stack(self) -> None:
        if self.pid:
            self.tell(DumpCollectives())
            os.kill(self.pid, bootstrap.STACK_SIGNAL)

    def stack(self) -> str:
        stack = os.pread(self._stack, 1 << 20, 0).decode(errors="replace")
        return self._redact(f"{stack}\n{self._flight_record}".strip())

    def read(self, descriptor: int) -> None:
        """Reads once from a descriptor that is ready."""
        try:
            if descriptor in self._streams:
                if not (data := os.read(descriptor, 1 << 16)):
                    raise EOFError
                self.bytes_read += len(data)
                self._redact.add_shared(self._assignment.scratch)
                self._streams[descriptor].feed(data)
                self._keep_output()
            else:
                self._read_signals()  # first, so that no result overtakes the SIGTERM that came before it
                if descriptor != self._signals:
                    events = self._wire.receive()
                    self._redact.add_shared(self._assignment.scratch)
                    for event in events:
                        self._handle(event)
        except EOFError:
            self.descriptors.remove(descriptor)

    def drain(self) -> None:
        for _ in range(100):  # a child of the rank may be writing without end
            if not (ready := select.select(self.descriptors, [], [], 0)[0]):
                break
            for descriptor in ready:
                self.read(descriptor)

    def exited(self, status: int) -> None:
        self.pid = 0
        self.drain()
        for stream in self._streams.values():
            stream.finish()
        self._keep_output(self._traceback)
        self._traceback = ""
        if status == 0 and not self._assignment.job.target.has_result:
            self._emit(Returned(self.rank))
        self._emit(Exited(self.rank, status, self._log.tail(), processes.oom_kills() > self._oom_kills))

    def kill_unless_exiting(self) -> None:
        """Keeps what the rank prints and saves, but not its complaints about peers that were killed first."""
        emit = self._emit
        self._emit = lambda event: emit(event) if isinstance(event, Saved | Commit | Resumed | Printed) else None
        if self.pid and not self.raised:
            os.kill(self.pid, signal.SIGKILL)

    def killed(self) -> None:
        self.exited(-signal.SIGKILL)
        self._heartbeat = None

    def take(self, *, final: bool = False) -> list[Event]:
        """Returns the events that may wait for a poll, and may be dropped: output, reports and the heartbeat."""
        events: list[Event] = [Output(self.rank, line) for line in self._log.take(time.monotonic(), final=final)]
        if bar := self._log.take_bar(time.monotonic(), final=final):
            events.append(Output(self.rank, bar, is_bar=True))
        if self._reports:
            items: list[Report] = [
                (step, total, self._redact.metrics(metrics)) for step, total, metrics in self._reports
            ]
            events.append(Reports(self.rank, items, self._reported - len(items)))
        if self._heartbeat:
            events.append(self._heartbeat)
        self._reports.clear()
        self._reported, self._heartbeat = 0, None
        return events if final else events + self._stacks_by_signal()

    def close(self, *, keep_stack: bool = False) -> None:
        self._wire.socket.close()
        for descriptor in (self._signals, *self._streams, *(() if keep_stack else (self._stack,))):
            os.close(descriptor)

    def _title(self) -> list[str]:
        """Returns the words by which a process list tells a rank."""
        job, attempt, info = self._assignment.job, self._assignment.attempt, self._assignment.info
        rank = f"{info.rank}/{info.world_size}"
        return ["rank", rank, "attempt", str(attempt.number), "task-run", str(job.task_run_id), job.target.short_name]

    def _keep_output(self, more: str = "") -> None:
        if text := self._log.take_all() + more:
            self._emit(Printed(self.rank, text))

    def _stacks_by_signal(self) -> list[Event]:
        """A rank cannot answer while native code holds the GIL. Then faulthandler writes its stacks."""
        now = time.monotonic()
        if self._signalled_at is None:
            is_late = any(now > asked_at + TIMEOUTS.stack_answer for asked_at in self._stack_requests.values())
            if is_late and self.pid and processes.has_handler(self.pid, bootstrap.STACK_SIGNAL):
                os.kill(self.pid, bootstrap.STACK_SIGNAL)
                self._signalled_at = now
            return []
        if now < self._signalled_at + TIMEOUTS.stack_dump:
            return []
        requests, stack = self._stack_requests, self.stack()
        self._stack_requests, self._signalled_at = {}, None
        os.ftruncate(self._stack, 0)
        os.lseek(self._stack, 0, os.SEEK_SET)  # The rank shares this offset.
        threads = {"all threads, while native code holds the GIL": stack}
        return [StacksShown(self.rank, request, threads) for request in requests if stack]

    def _read_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (numbers := os.read(self._signals, 1 << 16)) and self._signals in self.descriptors:
                self.descriptors.remove(self._signals)
            if signal.SIGTERM in numbers and not self.terminated:
                self._handle(Terminated(self.rank))

    def _handle(self, event: Event) -> None:
        match event:
            case Reports():
                self._reports.extend(event.items)
                self._reported += len(event.items) + event.dropped
            case Heartbeat():
                self._heartbeat = event
            case FlightRecord():
                self._flight_record = event.text
            case StacksShown():
                self._stack_requests.pop(event.request, None)
                threads = {self._redact(name): self._redact(stack) for name, stack in event.threads.items()}
                self._emit(replace(event, threads=threads))
            case Profiled():
                self._emit(replace(event, problem=self._redact(event.problem)))
            case Terminated():
                self.terminated = True
                self._emit(event)
            case Raised():
                self.raised = True
                message, traceback = self._redact(event.message, 2000), self._redact(event.traceback)
                self._traceback = f"{traceback}\n"
                self._emit(replace(event, message=message, traceback=traceback, last_output=self._log.tail()))
            case _:
                self.raised = self.raised or isinstance(event, CheckFailed)
                self._emit(event)
