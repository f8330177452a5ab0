"""Uploads, checksums and verifies a node's checkpoints. It outlives the ranks, so a crash loses no upload."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Literal, NoReturn

from ..checkpoints import opening, storage, writing
from ..checkpoints.failures import explain
from ..errors import StorageError
from ..messages import CheckFailed, Event, Saved, Setup, Staged, Verified, Verify
from ..timeouts import TIMEOUTS
from ..wire import Wire
from .mirror import Mirror

StorageJob = Staged | Verify | Literal["check", "pull", "push"]


def serve(setup: Setup, wire: Wire) -> NoReturn:
    """Gives one answer for each job."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the last save before a preemption must get out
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
