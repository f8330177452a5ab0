"""Uploads, checksums and verifies a node's checkpoints. It outlives the ranks, so a crash loses no upload."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Literal, NoReturn

from ..checkpoints import opening, snapshots, storage, writing
from ..checkpoints.failures import explain
from ..errors import StorageError
from ..messages import CheckFailed, Event, Saved, Setup, Staged, StoreSnapshot, Verified, Verify
from ..timeouts import TIMEOUTS
from ..wire import Wire
from .mirror import Mirror

NICENESS = 10  # the ranks come first

StorageJob = Staged | StoreSnapshot | Verify | Literal["check", "pull", "push"]


def serve(setup: Setup, wire: Wire) -> NoReturn:
    """Gives one answer for each job."""
    os.nice(NICENESS)
    mirror, writer = Mirror(setup), writing.Writer(setup.job.checkpoint_folder)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            for job in wire.receive():
                wire.send(_answer(setup, mirror, writer, job))
    os._exit(0)


def _answer(setup: Setup, mirror: Mirror, writer: writing.Writer, job: StorageJob) -> Event | None:
    try:
        match job:
            case Staged():
                return Saved(
                    writing.add_checksums(job.marker) if job.marker else writer.commit(job.part, Path(job.files))
                )
            case StoreSnapshot():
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
        if isinstance(job, Staged):
            shutil.rmtree(job.files, ignore_errors=True)  # which tells the rank that its backlog has room


def _store_snapshot(setup: Setup, writer: writing.Writer, job: StoreSnapshot) -> Saved | None:
    from ..checkpoints.loop_files import write_snapshot

    part = job.part
    on_disk = storage.is_local(part.uri)
    staged = Path(f"{part.uri if on_disk else Path(setup.scratch, 'snapshot')}.staging-{part.rank}")
    try:
        if storage.read(part.marker_uri):  # the rank had asked for it before it died
            return None
        header = snapshots.read_header(job.files.ranks[job.local_rank])
        assert header
        with writing.explained(staged, ours=True):
            staged.mkdir(parents=True)
            write_snapshot(staged, job.files, job.local_rank, header)
        return Saved(writer.commit(part, staged))
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        job.pin.unlink(missing_ok=True)


def _check(setup: Setup) -> None:
    folder, _, name = setup.job.lease.rpartition("/")
    deadline = time.monotonic() + TIMEOUTS.storage_visible
    while name not in storage.names(folder):
        if time.monotonic() > deadline:
            raise StorageError(
                f"This node does not see what the flow process wrote to {folder}, so checkpoints could not "
                "be resumed. Give GPUSafeTaskRunner(storage=...) an object store, or a folder that the flow's "
                "machine and all nodes mount at the same path."
            )
        time.sleep(0.2)
    trial = f"{folder}/trial-{os.urandom(6).hex()}"
    storage.write(trial, b"")
    storage.remove(trial)
