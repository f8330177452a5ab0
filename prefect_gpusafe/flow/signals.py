"""What the signals to the flow's process mean for its GPU tasks."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from prefect.exceptions import TerminationSignal

from ..common.timeouts import TIMEOUTS
from ..controller.requests import Cancellation, SaveRequests


@contextlib.contextmanager
def cancelling(cancellation: Cancellation, cause: type[BaseException] | None) -> Iterator[None]:
    """Asks the ranks to save and end, while the block waits for them. A second interruption ends them at once."""
    try:
        cancellation.request(TIMEOUTS.after_sigterm if cause and issubclass(cause, TerminationSignal) else math.inf)
        yield
    except BaseException:
        cancellation.request(0)
        raise


@contextlib.contextmanager
def saving_on_sigusr1() -> Iterator[None]:
    """Makes SIGUSR1 ask for a save. A handler that the user has set is still called."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread may set a handler.
        yield
        return
    theirs = signal.getsignal(signal.SIGUSR1)

    def request_save(number: int, frame: FrameType | None) -> None:
        SaveRequests.count += 1
        if callable(theirs):
            theirs(number, frame)

    signal.signal(signal.SIGUSR1, request_save)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGUSR1) is request_save:
            signal.signal(signal.SIGUSR1, theirs or signal.SIG_DFL)
