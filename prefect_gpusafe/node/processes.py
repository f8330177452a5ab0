"""Adopts, watches and kills descendants, for the reaper and the launcher."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterator

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this the parent of every orphaned descendant, so that not even a daemon gets away."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def signal_pipe(*signals: signal.Signals) -> int:
    """A descriptor from which the numbers of these signals can be read as they arrive."""
    read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return read


def reap() -> Iterator[tuple[int, int]]:
    """The id and exit status (negative for a signal) of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_descendants(spare: int | None = None) -> None:
    """Returns when none is left but `spare`. The children of the killed are adopted, and so come next."""
    while children := [child for child in psutil.Process().children() if child.pid != spare]:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        waiting = {child.pid for child in children}
        while waiting := {pid for pid in waiting if not os.waitpid(pid, os.WNOHANG)[0]}:
            time.sleep(0.002)


def io_bytes() -> int:
    """The bytes that all descendants have read and written, which leaves out most socket traffic."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            counters = process.io_counters()
            total += counters.read_chars + counters.write_chars
    return total


def oom_kills() -> int:
    """How often the kernel's OOM killer has struck on this machine."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as statistics:
        return sum(int(line.split()[1]) for line in statistics if line.startswith("oom_kill "))
    return 0
