"""Uploads, checksums and verifies a node's checkpoints. It outlives the ranks, so a crash loses no upload.

`serve` runs in the service's process. `ServiceLink` is the launcher's side, which knows the jobs that are not answered
yet, and whether they move.
"""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import socket
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

import psutil

from ..checkpoints import opening, snapshots, storage, writing
from ..checkpoints.storage import explain
from ..common.timeouts import TIMEOUTS, polling
from ..errors import StorageError
from ..protocol.assignment import SCRIPT_FOLDER, WORKING_FILES
from ..protocol.messages import (
    CheckFailed,
    Commit,
    CommitFiles,
    CommitPosition,
    CommitSnapshot,
    Event,
    Notice,
    PositionSaved,
    Saved,
    Setup,
    Verified,
    Verify,
)
from ..protocol.wire import Wire
from . import processes

NICENESS = 10  # the ranks come first

StorageJob = Commit | Verify | Literal["check", "pull", "push", "keep working files"]

Fork = Callable[[Callable[[], NoReturn]], int]

REPEATS = 2  # A job that has outlived this many services is taken to be what kills them.


def script_folder(setup: Setup) -> str:
    folder = setup.job.checkpoint_folder
    return f"{folder if storage.is_local(folder) else setup.scratch}/{SCRIPT_FOLDER}"


class Mirror:
    """Keeps a script's folder in an object store between attempts, and knows the working folder as it was at first."""

    def __init__(self, setup: Setup) -> None:
        self._url, self._folder = f"{setup.job.checkpoint_folder}/{SCRIPT_FOLDER}", Path(script_folder(setup))
        self._pulled: dict[str, tuple[int, int]] | None = None  # None until the copy is whole
        self.working_copy = writing.WorkingCopy() if setup.works_in_a_copy else None

    def pull(self) -> None:
        if storage.is_local(self._url):
            self._folder.mkdir(exist_ok=True)
            return
        self._pulled = None
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        storage.download(self._url, storage.sizes(self._url), self._folder)
        self._pulled = writing.stamps_in(self._folder)

    def push(self) -> None:
        """Stores only what this node has changed, so that nodes do not undo each other's work."""
        if self._pulled is None:
            return
        stamps = writing.stamps_in(self._folder)
        for name, stamp in stamps.items():
            if self._pulled.get(name) != stamp:
                storage.upload(f"{self._url}/{name}", self._folder / name)
        for name in self._pulled.keys() - stamps.keys():
            storage.remove(f"{self._url}/{name}")
        self._pulled = stamps


def serve(setup: Setup, wire: Wire) -> NoReturn:
    """Answers each job once, under the job's number. Each rank's jobs run in order, beside those of the others."""
    os.nice(NICENESS)
    mirror, writer = Mirror(setup), writing.Writer(setup.job.checkpoint_folder)
    lanes: defaultdict[int | None, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    def work(number: int, job: StorageJob, is_repeated: bool) -> None:
        try:
            wire.send((number, _answer(setup, mirror, writer, job, is_repeated)))
        except BaseException:  # The launcher starts another service.
            traceback.print_exc()
            os._exit(1)

    with contextlib.suppress(EOFError):
        while True:
            for number, job, is_repeated in wire.receive():
                lanes[job.rank if isinstance(job, Commit) else None].submit(work, number, job, is_repeated)
    os._exit(0)


def _answer(setup: Setup, mirror: Mirror, writer: writing.Writer, job: StorageJob, is_repeated: bool) -> Event | None:
    try:
        if is_repeated and isinstance(job, CommitFiles | CommitSnapshot) and (marker := writing.read_marker(job.part)):
            return Saved(writing.add_checksums(marker))  # The last service died before it could answer.
        match job:
            case CommitFiles():
                return Saved(writing.add_checksums(job.marker) if job.marker else writer.commit(job.part, job.ticket))
            case CommitPosition():
                return PositionSaved(job.part) if writing.set_position(job.part) else None
            case CommitSnapshot():
                return _store_snapshot(setup, writer, job)
            case Verify():
                return Verified(opening.verify_share(job.stored, job.node, job.nodes))
            case "check":
                _check(setup)
            case "pull":
                mirror.pull()
            case "push":
                mirror.push()
            case "keep working files" if mirror.working_copy:
                stored = mirror.working_copy.store_changes(lambda: f"{setup.job.checkpoint_folder}/{WORKING_FILES}")
                return Notice(0, stored) if stored else None
        return None
    except (StorageError, OSError) as error:
        problem = error if isinstance(error, StorageError) else explain(error, setup.scratch)
        return CheckFailed(StorageError(f"On {setup.node}: {problem}", retryable=problem.retryable))
    finally:
        if isinstance(job, Commit):
            remove_ticket(job)


def remove_ticket(job: Commit) -> None:
    """Removes a job's ticket, by which its rank learns that the job is done."""
    if isinstance(job, CommitFiles):
        shutil.rmtree(job.ticket, ignore_errors=True)
    else:
        job.ticket.unlink(missing_ok=True)


def _store_snapshot(setup: Setup, writer: writing.Writer, job: CommitSnapshot) -> Saved | None:
    from ..checkpoints.loop_files import write_snapshot

    part = job.part
    on_disk = storage.is_local(part.uri)
    staged = Path(f"{part.uri if on_disk else Path(setup.scratch, 'snapshot')}.staging-{part.rank}")
    try:
        if storage.read(part.marker_uri):  # the rank had asked for it before it died
            return None
        header = snapshots.read_header(job.files.header)
        assert header
        with writing.explained(staged, ours=True):
            shutil.rmtree(staged, ignore_errors=True)  # A service that has died may have left it.
            staged.mkdir(parents=True)
            write_snapshot(staged, job.files, header)
        return Saved(writer.commit(part, staged, is_late=job.is_late))
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _check(setup: Setup) -> None:
    folder, _, name = setup.job.lease.rpartition("/")
    if not any(name in storage.names(folder) for _ in polling(TIMEOUTS.storage_visible, interval=0.2)):
        raise StorageError(
            f"This node does not see what the flow process wrote to {folder}, so checkpoints could not "
            "be resumed. Give GPUSafeTaskRunner(storage=...) an object store, or a folder that the flow's "
            "machine and all nodes mount at the same path."
        )
    trial = f"{folder}/trial-{os.urandom(6).hex()}"
    storage.write(trial, b"")
    storage.remove(trial)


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
        return [pending.job for pending in self._unanswered.values()]

    def start(self) -> None:
        ours, theirs = socket.socketpair()
        self.wire = Wire(ours)
        self.pid = self._fork(functools.partial(serve, self._setup, Wire(theirs)))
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
        if hopeless := [number for number, pending in self._unanswered.items() if pending.repeats == REPEATS]:
            remedy = "Check the node's memory, and whether something kills that process."
            events.append(
                self._give_up(hopeless, f"the checkpoint service has died {REPEATS + 1} times on one job. {remedy}")
            )
        self.wire.socket.close()
        self.start()
        for number, pending in self._unanswered.items():
            pending.repeats += 1
            self._send(number)
        return events

    def _compare_with_grace(self, now: float) -> list[Event]:
        """The first snapshot that is stored shows how long a last one would take."""
        grace = self._setup.job.options.grace_seconds
        snapshots = (pending for pending in self._unanswered.values() if isinstance(pending.job, CommitSnapshot))
        if self._has_warned_of_grace or all(now < pending.since + grace for pending in snapshots):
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
        pending = self._unanswered[number]
        with contextlib.suppress(ConnectionError):  # The service has died, which `receive` finds.
            self.wire.send((number, pending.job, pending.repeats > 0))

    def _give_up(self, numbers: list[int], reason: str) -> CheckFailed:
        for number in numbers:
            if isinstance(job := self._unanswered.pop(number).job, Commit):
                remove_ticket(job)
        return CheckFailed(StorageError(f"On {self._setup.node}, {reason}", retryable=True))
