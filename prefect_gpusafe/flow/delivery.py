"""Gets the last logs and states of ordinary tasks to the API before an embedded Ray kills its workers.

Prefect sends them in the background. Flushing after every task would double a small task's cost, so a
worker flushes once it falls idle, and until then leaves a file that the flow process waits for.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from ..timeouts import TIMEOUTS, polling

IDLE_SECONDS = 0.5
LOG_BACKLOG = 5000

_timer: threading.Timer | None = None


@contextlib.contextmanager
def delivered_later(folder: str) -> Iterator[None]:
    """On a worker, around a task."""
    global _timer
    if _timer:
        _timer.cancel()
    try:
        yield
    finally:
        pending = Path(folder, f"undelivered-{os.getpid()}")
        pending.touch()
        _timer = threading.Timer(IDLE_SECONDS, _deliver, [pending])
        _timer.daemon = True
        _timer.start()


def _deliver(pending: Path) -> None:
    EventsWorker.drain_all(timeout=TIMEOUTS.deliver_logs)
    APILogWorker.drain_all(timeout=TIMEOUTS.deliver_logs)
    if _timer is threading.current_thread():  # or another task has ended meanwhile
        pending.unlink(missing_ok=True)


def logs_are_backed_up() -> bool:
    """Prefect's queue of logs has no bound, and only a private way to ask its length."""
    workers = list(APILogWorker._instances.values())  # type: ignore[misc]
    return any(worker._queue.qsize() > LOG_BACKLOG for worker in workers)


def wait_for_workers(folder: str) -> None:
    """In the flow process."""
    workers = {pending: int(pending.name.partition("-")[2]) for pending in Path(folder).glob("undelivered-*")}
    for _ in polling(TIMEOUTS.deliver_logs, interval=0.02):
        if not any(pending.exists() and psutil.pid_exists(worker) for pending, worker in workers.items()):
            return
