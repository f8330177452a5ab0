"""Adopts, watches and kills descendants, for the reaper and the launcher."""

import contextlib
import ctypes
import math
import os
import re
import signal
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import psutil

from ..common.timeouts import TIMEOUTS

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this the parent of every orphaned descendant, so that not even a daemon gets away."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def signal_pipe(*signals: signal.Signals) -> int:
    """Returns a descriptor from which the numbers of these signals can be read as they arrive."""
    read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return read


def set_command_line(words: Sequence[str]) -> None:
    """Overwrites the arguments that a forked process has inherited, as far as there is room. See proc_pid_stat(5)."""
    with contextlib.suppress(OSError):  # A sandbox may not allow it.
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
        text = b"\0".join(map(os.fsencode, words))[: max(0, end - start - 1)]
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(text.ljust(end - start, b"\0"))


def has_handler(pid: int, number: int) -> bool:
    """Returns whether a process handles a signal. Without a handler, most signals would end it."""
    with contextlib.suppress(OSError):
        if caught := re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes()):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return False


def reap() -> Iterator[tuple[int, int]]:
    """Yields the id and the exit status (negative for a signal) of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_descendants(spare: Collection[int] = (), seconds: float = math.inf) -> list[int]:
    """Returns when none is left but `spare`, or after `seconds` with the ids of those that did not die.

    The children of the killed are adopted, and so come next. The helpers that remove shared memory come last.
    """
    began, killed = time.monotonic(), set()
    while children := [child for child in psutil.Process().children() if child.pid not in spare]:
        if (waited := time.monotonic() - began) > seconds:
            break
        for child in children:
            with contextlib.suppress(psutil.Error):
                if child.pid not in killed and (waited > TIMEOUTS.cleanup_helpers or not _cleans_up(child)):
                    killed.add(child.pid)
                    child.kill()
        time.sleep(0.002 + min(waited / 10, 1))
        for child in children:
            os.waitpid(child.pid, os.WNOHANG)
    for survivor in children:
        with contextlib.suppress(psutil.Error):
            for below in survivor.children(recursive=True):
                below.kill()
    remove_shared_memory(killed)
    return [child.pid for child in children]


def _cleans_up(process: psutil.Process) -> bool:
    """Such a helper removes what its clients have left in /dev/shm once they are gone, and then ends."""
    with contextlib.suppress(psutil.Error):
        return any(word.endswith("torch_shm_manager") or ".resource_tracker " in word for word in process.cmdline())
    return False


def remove_shared_memory(pids: Collection[int]) -> None:
    """Removes the files that torch and OpenMP have named after these processes, which have ended."""
    for file in Path("/dev/shm").glob("*_*"):
        if (named := re.match(r"(?:torch|__KMP_REGISTERED_LIB)_(\d+)_", file.name)) and int(named[1]) in pids:
            with contextlib.suppress(OSError):
                file.unlink()


def io_bytes(processes: Iterable[psutil.Process]) -> int:
    """Counts the bytes that these processes have read and written, which leaves out most socket traffic."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            counters = process.io_counters()
            total += counters.read_chars + counters.write_chars
    return total


def cpu_seconds(family: Iterable[psutil.Process], roots: Collection[int]) -> dict[int, float]:
    """Returns the CPU time of each root with its descendants. In `family`, parents come before their children."""
    totals, root_of = dict.fromkeys(roots, 0.0), {pid: pid for pid in roots}
    for process in family:
        with contextlib.suppress(psutil.Error), process.oneshot():
            if root := root_of.setdefault(process.pid, root_of.get(process.ppid(), 0)):
                totals[root] += sum(process.cpu_times()[:4])
    return totals


def threads_at_fork(harmless: int) -> int:
    """Counts this process's threads, native ones too. Pools that prepare for a fork, as OpenBLAS's does, do not count.

    Nor does the thread of Arrow's allocator, which a child does without. Importing `datasets` or pandas starts it.
    """
    if psutil.Process().num_threads() > harmless:
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    names = []
    for thread in psutil.Process().threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            names.append(psutil.Process(thread.id).name())
    return len(names) - names.count("jemalloc_bg_thd")


def oom_kills() -> int:
    """Returns how often the kernel's OOM killer has struck on this machine."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as statistics:
        return sum(int(line.split()[1]) for line in statistics if line.startswith("oom_kill "))
    return 0
