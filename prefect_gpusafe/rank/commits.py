"""The one queue through which every kind of save of a rank reaches the storage, in order."""

import concurrent.futures
import functools
import secrets
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..checkpoints import storage, writing
from ..checkpoints.format import RankSave
from ..errors import StorageError
from ..protocol.messages import Commit, CommitFiles, CommitPosition, Saved
from .channel import Channel

BACKLOG = 2  # This many saved folders may wait to be committed.


class CommitQueue:
    """A save may first wait for a future, in a thread. It then goes to the node's checkpoint service as a job.

    A job is done when its ticket is gone. With no service, as in a plain Python run, the rank does each job itself.
    """

    def __init__(self, channel: Channel, folder: str, scratch: Path) -> None:
        self._channel, self._folder, self._scratch = channel, folder, scratch
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "gpusafe-commit")
        self._in_thread: list[concurrent.futures.Future[None]] = []
        self._with_service: list[Commit] = []
        self._last_failure: str | None = None

    def wait_for_room(self) -> None:
        """Waits until the queue has room for one more save, before that writes its folder."""
        self._wait_for_thread(BACKLOG - 1)
        self._wait_for_service(BACKLOG - 1, CommitFiles)

    def wait_until_done(self) -> None:
        self._wait_for_thread(0)
        self._wait_for_service(0, Commit)

    def run_now(self, commit: Callable[[], None]) -> None:
        self._wait_for_thread(0)
        commit()
        self._last_failure = None

    def run_later(self, step: int, commit: Callable[[], None], if_failed: Callable[[], None]) -> None:
        """Runs a commit in the thread. A failure is printed at once, and the training goes on."""

        def run() -> None:
            try:
                commit()
                self._last_failure = None
            except BaseException as error:  # torch's CheckpointException is no Exception
                if_failed()
                self._last_failure = f"The checkpoint of step {step} was not saved: {type(error).__name__}: {error}"
                print(f"ERROR: {self._last_failure}\n{traceback.format_exc()}", file=sys.stderr)

        self._in_thread.append(self._pool.submit(run))

    def finish(self) -> None:
        """Raises if the last save has failed, since the task's result may name it. The service outlives the rank."""
        if self._in_thread:
            with self._channel.busy():
                self._wait_for_thread(0)
        if self._last_failure:
            raise StorageError(f"{self._last_failure}. It was the task's last save.", retryable=True)

    def commit_files(self, part: RankSave, staged: Path) -> bool:
        """Commits a save's files, and returns whether the service has taken over the folder.

        On a disk, it returns when the files are synced.
        """
        if part.writers == 1 and not writing.files_in(staged):
            raise writing.empty_save(part.step)
        marker = None
        if storage.is_local(self._folder):
            with writing.explained(staged, ours=True):
                marker = self._writer.commit(part, staged, defer_checksums=self._channel.connected)
            self._wait_for_service(BACKLOG, CommitFiles)
            # After an unfinished job, this one goes the same way, so that they are recorded in order.
            if not self._unfinished(Commit) and all(file.crc32 is not None for file in marker.files.values()):
                self._channel.send(Saved(marker))
                return False
        self.submit(CommitFiles(part.rank, part, staged, marker))
        return True

    def commit_position(self, part: RankSave) -> None:
        if not self._channel.connected:
            writing.set_position(part)
            return
        (ticket := self._scratch / f"position-{secrets.token_hex(6)}").touch()
        self.submit(CommitPosition(part.rank, part, ticket))

    def submit(self, job: Commit) -> None:
        self._with_service = [*self._unfinished(Commit), job]
        self._channel.send(job)

    @functools.cached_property
    def _writer(self) -> writing.Writer:
        return writing.Writer(self._folder)

    def _unfinished(self, kind: type[Commit]) -> list[Commit]:
        return [job for job in self._with_service if isinstance(job, kind) and job.ticket.exists()]

    def _wait_for_thread(self, unfinished: int) -> None:
        while len(self._in_thread) > unfinished:
            self._in_thread.pop(0).result()

    def _wait_for_service(self, unfinished: int, kind: type[Commit]) -> None:
        """Waits until at most that many jobs are left. The launcher gives up a stalled one, so this always ends."""
        while len(self._unfinished(kind)) > unfinished:
            time.sleep(0.02)


def as_future(value: Any) -> Any:
    future = getattr(value, "upload_completion", value)  # async_save gives two futures if it stages in the background
    if not (hasattr(future, "result") or hasattr(future, "wait")):
        raise TypeError(
            f"commit_after() takes a future, such as dcp.async_save() returns, not a {type(value).__name__}."
        )
    return future


def wait_for(future: Any) -> None:
    (future.result if hasattr(future, "result") else future.wait)()
