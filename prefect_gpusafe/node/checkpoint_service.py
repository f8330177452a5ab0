"""Uploads, checksums and verifies a node's checkpoints. It outlives the ranks, so a crash loses no upload."""

import contextlib
import os
import shutil
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NoReturn

from ..checkpoints import opening, snapshots, storage, writing
from ..checkpoints.storage import explain
from ..checkpoints.writing import files_in
from ..common.timeouts import TIMEOUTS, polling
from ..errors import StorageError
from ..protocol.messages import (
    SCRIPT_FOLDER,
    CheckFailed,
    Commit,
    CommitFiles,
    CommitPosition,
    CommitSnapshot,
    Event,
    PositionSaved,
    Saved,
    Setup,
    Verified,
    Verify,
)
from ..protocol.wire import Wire

NICENESS = 10  # the ranks come first

StorageJob = Commit | Verify | Literal["check", "pull", "push"]


def script_folder(setup: Setup) -> str:
    folder = setup.job.checkpoint_folder
    return f"{folder if storage.is_local(folder) else setup.scratch}/{SCRIPT_FOLDER}"


class Mirror:
    """Keeps a script's folder in an object store between attempts."""

    def __init__(self, setup: Setup) -> None:
        self._url, self._folder = f"{setup.job.checkpoint_folder}/{SCRIPT_FOLDER}", Path(script_folder(setup))
        self._pulled: dict[str, tuple[int, int]] | None = None  # None until the copy is whole

    def pull(self) -> None:
        if storage.is_local(self._url):
            self._folder.mkdir(exist_ok=True)
            return
        self._pulled = None
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        storage.download(self._url, storage.sizes(self._url), self._folder)
        self._pulled = self._stamps()

    def push(self) -> None:
        """Stores only what this node has changed, so that nodes do not undo each other's work."""
        if self._pulled is None:
            return
        stamps = self._stamps()
        for name, stamp in stamps.items():
            if self._pulled.get(name) != stamp:
                storage.upload(f"{self._url}/{name}", self._folder / name)
        for name in self._pulled.keys() - stamps.keys():
            storage.remove(f"{self._url}/{name}")
        self._pulled = stamps

    def _stamps(self) -> dict[str, tuple[int, int]]:
        return {name: (file.stat().st_size, file.stat().st_mtime_ns) for name, file in files_in(self._folder).items()}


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
