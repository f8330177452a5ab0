"""What a process takes from its machine: a private temporary folder, folders that it knows, and free memory."""

import contextlib
import ctypes
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

MFD_CLOEXEC = 1

SCRATCH_VARIABLE = "PREFECT_GPUSAFE_SCRATCH"


def process_scratch() -> str:
    """Returns a private folder that gets removed: the node's in a gang, else one for the life of this process."""
    return os.environ.get(SCRATCH_VARIABLE) or _temporary_folder().name


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gpusafe-")


@dataclass(frozen=True)
class KnownFolder:
    """A folder that another process can tell from one of the same name on another machine, or in a container."""

    path: str
    identity: tuple[str, int, int]

    @classmethod
    def at(cls, path: str | Path) -> "KnownFolder":
        stat = os.stat(path)
        return cls(str(path), (Path("/proc/sys/kernel/random/boot_id").read_text(), stat.st_dev, stat.st_ino))

    @property
    def is_here(self) -> bool:
        return os.path.isdir(self.path) and self == self.at(self.path)


def memory_file(name: str) -> int:
    """Returns the descriptor of a new file in memory. Conda's Pythons lack `os.memfd_create`, so it asks libc."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def available_memory() -> int:
    """Returns the bytes of memory that are left, within the limit of this process's control group if it has one."""
    amounts = [psutil.virtual_memory().available]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            root = Path("/sys/fs/cgroup", controllers)
            cgroup = root / name.lstrip("/")
            amounts += _cgroup_room(folder for folder in (cgroup, *cgroup.parents) if folder.is_relative_to(root))
    return min(amounts)


def _cgroup_room(folders: Iterable[Path]) -> Iterator[int]:
    for folder in folders:
        for limit, held in (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem"))):
            with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - sum(int(statistics.get(name, 0)) for name in held)
