"""Keeps a DataLoader's workers alive through a SIGTERM to all processes, so that the rank can finish its step and save.

Torch lets a worker die of a SIGTERM that does not come from its parent, and then raises an error in the rank.
"""

import multiprocessing
import os
import signal
import threading
from typing import Any

from torch.utils.data._utils import worker
from torch.utils.data._utils.worker import _worker_loop


def protect_workers() -> None:
    worker._worker_loop = _protected_worker_loop


def _protected_worker_loop(*args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_end_on_sigterm_from_parent, daemon=True).start()
    _worker_loop(*args, **kwargs)


def _end_on_sigterm_from_parent() -> None:
    """Lets a SIGTERM from the parent end this worker.

    That is how a loader ends a worker that does not leave by itself.
    """
    parent = multiprocessing.parent_process()
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != (parent and parent.pid):
        pass
    os._exit(0)
