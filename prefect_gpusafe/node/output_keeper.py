"""Keeps a node's output and profiles in the storage, from a process of its own.

Nothing that goes wrong here fails a training, or holds it up.
"""

import contextlib
import functools
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NoReturn

from ..checkpoints import rank_output, storage
from ..checkpoints.rank_output import About, OutputWriter
from ..common.redaction import Redactor
from ..common.timeouts import TIMEOUTS
from ..errors import StorageError
from ..protocol.messages import Event, Notice, Printed, Profiled, Setup, Start, TraceWritten
from ..protocol.wire import Wire
from .checkpoint_service import Fork

Work = Start | Printed | TraceWritten | Literal["end"]
_NOT_KEPT = "A part of the ranks' output is not kept in the storage"


class KeeperLink:
    """The launcher's side. For a job without an output folder, it does nothing."""

    def __init__(self, setup: Setup, fork: Fork, emit: Callable[[Event], None]) -> None:
        self._setup, self._fork, self._emit = setup, fork, emit
        self.wire: Wire | None = None
        self.pid = 0
        self._unanswered_ends, self._waits_until = 0, 0.0
        self._has_news = False

    @property
    def is_storing(self) -> bool:
        """Whether the end of an attempt's output is on its way, and still worth waiting for."""
        return bool(self._unanswered_ends) and time.monotonic() < self._waits_until

    def begin_attempt(self, start: Start) -> None:
        if self._setup.job.output_folder and not self.wire:
            ours, theirs = socket.socketpair()
            ours.settimeout(TIMEOUTS.store_output)
            self.wire = Wire(ours)
            self.pid = self._fork(functools.partial(_serve, self._setup, Wire(theirs)))
            theirs.close()
        self._send(start)

    def keep(self, event: Printed | TraceWritten) -> None:
        self._has_news = True
        self._send(event)

    def end_attempt(self) -> None:
        if self._has_news and self.wire:
            self._unanswered_ends += 1
            self._has_news, self._waits_until = False, time.monotonic() + TIMEOUTS.store_output
            self._send("end")

    def receive(self) -> None:
        try:
            for answer in self.wire.receive() if self.wire else ():
                if answer == "end":
                    self._unanswered_ends -= 1
                else:
                    self._emit(answer)
        except EOFError:
            self._lose_keeper()

    def _send(self, work: Work) -> None:
        try:
            if self.wire:
                self.wire.send(work)
        except TimeoutError:
            os.kill(self.pid, signal.SIGKILL)
            self._lose_keeper()
        except OSError:
            self._lose_keeper()

    def _lose_keeper(self) -> None:
        """The next attempt gets a new one."""
        if self.wire:
            self.wire.socket.close()
        self.wire, self.pid, self._unanswered_ends = None, 0, 0
        self._emit(Notice(0, f"{_NOT_KEPT}: the process that writes it has died on {self._setup.node}."))


class _Keeper:
    def __init__(self, setup: Setup, wire: Wire) -> None:
        self._setup, self._wire = setup, wire
        self._writers: dict[int, OutputWriter] = {}  # by rank, of the newest attempt
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def take(self, work: Work) -> None:
        match work:
            case Start(attempt, ranks):
                job = self._setup.job
                origin = About("/".join(job.checkpoint_folder.split("/")[-2:]), attempt.token, self._setup.node)
                folder_of = functools.partial(rank_output.rank_folder, job.output_folder or "", attempt.number)
                self._writers = {info.rank: OutputWriter(folder_of(info.rank), origin) for info in ranks}
            case Printed(rank, text):
                self._writers[rank].add(text)
            case TraceWritten(rank):
                upload = functools.partial(self._store_trace, work, self._writers[rank])
                threading.Thread(target=upload, daemon=True).start()
            case "end":
                self._tasks.put(functools.partial(self._store_last, self._writers))

    def store_for_ever(self) -> NoReturn:
        while True:
            try:
                task = self._tasks.get(timeout=TIMEOUTS.output_interval)
            except queue.Empty:
                task = functools.partial(self._store, self._writers)
            task()

    def _store_last(self, writers: dict[int, OutputWriter]) -> None:
        self._store(writers, is_final=True)
        self._wire.send("end")

    def _store(self, writers: dict[int, OutputWriter], *, is_final: bool = False) -> None:
        try:
            for writer in writers.values():
                writer.store(is_final=is_final)
        except StorageError as error:
            self._wire.send(Notice(0, Redactor(self._setup.secrets)(f"{_NOT_KEPT}: {error}")))

    def _store_trace(self, trace: TraceWritten, writer: OutputWriter) -> None:
        redact, uri = Redactor(self._setup.secrets), f"{writer.folder}/trace-{trace.request}.json"
        cleaned = Path(f"{trace.file}.cleaned")
        try:
            with open(trace.file, errors="replace") as lines, open(cleaned, "w") as file:
                file.writelines(redact(line, limit=3 * len(line)) for line in lines)
            writer.describe()
            storage.upload(uri, cleaned)
            self._wire.send(Profiled(trace.rank, trace.request, uri, trace.steps))
        except (StorageError, OSError) as error:
            self._wire.send(Profiled(trace.rank, trace.request, problem=redact(f"The trace was not stored: {error}")))
        finally:
            for path in (trace.file, cleaned):
                path.unlink(missing_ok=True)


def _serve(setup: Setup, wire: Wire) -> NoReturn:
    keeper = _Keeper(setup, wire)
    threading.Thread(target=keeper.store_for_ever, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            for work in wire.receive():
                keeper.take(work)
    os._exit(0)
