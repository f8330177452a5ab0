"""Keeps a DataLoader's workers alive through a SIGTERM to all processes, so that the rank can finish its step and save.

Torch lets a worker die of a SIGTERM that does not come from its parent, and then raises an error in the rank. Here a
worker has a handler that does nothing. A blocked or ignored signal would stay so in its children, such as a decoder.
"""

import functools
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import forkserver, popen_fork
from typing import Any

from ..common import torch_private

# A handler cannot tell who has sent a signal, so `terminate` sends this one too. Any other process ignores it.
END_WORKER = signal.SIGURG

_torchs_worker_loop = torch_private.WORKER_LOOP.find()  # A spawned worker imports this module anew.


def protect_workers() -> None:
    terminate, start_server = popen_fork.Popen.terminate, forkserver.ForkServer.ensure_running

    def terminate_workers_too(process: Any) -> None:
        process._send_signal(END_WORKER)
        terminate(process)

    def start_protected_server(server: Any) -> None:
        """Starts a fork server that preloads torch and survives SIGTERM, since workers leave when it dies."""
        server.set_forkserver_preload(list(dict.fromkeys([*server._preload_modules, f"{__package__}.fork_server"])))
        start_server(server)

    torch_private.WORKER_HANDLERS.apply(lambda original: original)  # Each worker replaces it for itself.
    torch_private.WORKER_LOOP.apply(lambda _: _protected_worker_loop)
    popen_fork.Popen.terminate = terminate_workers_too  # type: ignore[method-assign, assignment]
    forkserver.ForkServer.ensure_running = start_protected_server  # type: ignore[method-assign, assignment]


def outlast_sigterm() -> None:
    """Makes this process survive SIGTERM. Its children do not inherit that."""

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is _do_nothing:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, _do_nothing)
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(after_in_child=restore_default)


def _do_nothing(*_: object) -> None:
    pass


def _protected_worker_loop(*args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signals, wakeup = os.pipe()  # Any thread may get a signal, also one that a library started before this one.
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(END_WORKER, lambda *_: os._exit(0))
    threading.Thread(target=_end_when_asked, args=(signals,), daemon=True).start()

    def set_handlers(set_torchs_handlers: Callable[[], None]) -> None:
        set_torchs_handlers()
        outlast_sigterm()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    torch_private.WORKER_HANDLERS.apply(lambda original: functools.partial(set_handlers, original))
    _torchs_worker_loop(*args, **kwargs)


def _end_when_asked(signals: int) -> None:
    """That is how a loader ends a worker that does not leave by itself, even one that is within a library's call."""
    while END_WORKER not in os.read(signals, 64):
        pass
    os._exit(0)
