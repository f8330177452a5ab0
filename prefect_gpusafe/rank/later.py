"""Commits the saves whose files are still being written, in a thread and in order."""

import concurrent.futures
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ..errors import StorageError


def as_future(value: Any) -> Any:
    future = getattr(value, "upload_completion", value)  # async_save gives two futures if it stages in the background
    if not (hasattr(future, "result") or hasattr(future, "wait")):
        raise TypeError(
            f"commit_after() takes a future, such as dcp.async_save() returns, not a {type(value).__name__}."
        )
    return future


def wait_for(future: Any) -> None:
    (future.result if hasattr(future, "result") else future.wait)()


class LaterCommits:
    def __init__(self) -> None:
        self.used = False
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "gpusafe-commit")
        self._unfinished: list[concurrent.futures.Future[None]] = []
        self._last_failure: str | None = None

    def submit(self, step: int, commit: Callable[[], None], if_failed: Callable[[], None]) -> None:
        """A failure is shown at once, and the training goes on."""

        def run() -> None:
            try:
                commit()
                self._last_failure = None
            except BaseException as error:  # torch's CheckpointException is no Exception
                if_failed()
                self._last_failure = f"The checkpoint of step {step} was not saved: {type(error).__name__}: {error}"
                print(f"ERROR: {self._last_failure}\n{traceback.format_exc()}", file=sys.stderr)

        self.used = True
        self._unfinished.append(self._pool.submit(run))

    def wait(self, unfinished: int) -> None:
        while len(self._unfinished) > unfinished:
            self._unfinished.pop(0).result()

    def forget_failure(self) -> None:
        self._last_failure = None

    def raise_last_failure(self) -> None:
        """The task's result may name that checkpoint."""
        if self._last_failure:
            raise StorageError(f"{self._last_failure}. It was the task's last save.", retryable=True)
