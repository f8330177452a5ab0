"""The ranks' whole output in the storage: where it lies, and how it is written and read. See docs/formats.md."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from . import storage
from .format import UNREADABLE

CHUNK_BYTES = 256 << 10  # An object store cannot append, so the last chunk is written again until it is full.
KEPT_CHUNKS = 128  # This many are kept at the start of an output, and as many at its end.
_ABOUT = "about.json"


@dataclass(frozen=True)
class About:
    """Says where the output of one rank in one attempt comes from."""

    call: str  # the folder of the checkpoints, within the storage
    token: str  # the attempt's token, which is in the name of each checkpoint that it has saved
    node: str
    time: float = 0  # Unix time, of the first output while the attempt runs, and then of its end


def run_folder(root: str, task_run_id: str) -> str:
    return f"{root}/logs/{task_run_id}"


def rank_folder(run: str, attempt: int, rank: int) -> str:
    return f"{run}/attempt-{attempt}/rank-{rank}"


def task_runs(root: str) -> list[str]:
    """Lists the ids of the task runs that have any output."""
    return sorted(storage.names(f"{root}/logs"))


def attempts(run: str) -> list[int]:
    return _numbers(run, r"attempt-(\d+)")


def ranks(run: str, attempt: int) -> list[int]:
    return _numbers(f"{run}/attempt-{attempt}", r"rank-(\d+)")


def read(folder: str) -> Iterator[str]:
    """One rank's output, in pieces. A line says where a part was left out."""
    expected = 0
    for number in _numbers(folder, r"(\d+)\.log"):
        if (chunk := storage.read(_chunk(folder, number))) is None:  # The rank has printed on meanwhile.
            continue
        if number > expected:
            yield f"[About {(number - expected) * CHUNK_BYTES / 2**20:,.1f} MiB of output are left out here.]\n"
        expected = number + 1
        yield chunk.decode(errors="replace")


def about(folder: str) -> About | None:
    with contextlib.suppress(*UNREADABLE):
        fields = json.loads(storage.read(f"{folder}/{_ABOUT}") or "")
        return About(str(fields["call"]), str(fields["token"]), str(fields["node"]), float(fields["time"]))
    return None


def origins(run: str) -> list[About]:
    """Returns the origin of each attempt's output."""
    folders = (rank_folder(run, attempt, rank) for attempt in attempts(run) for rank in ranks(run, attempt)[:1])
    return list(filter(None, map(about, folders)))


def delete(run: str) -> None:
    storage.remove_tree(run)
    if storage.is_local(run):
        with contextlib.suppress(OSError):  # It goes only if it is now empty.
            os.rmdir(os.path.dirname(run))


class OutputWriter:
    """Stores the output of one rank in one attempt.

    One thread adds text, and never waits for the other, which stores it.
    """

    def __init__(self, folder: str, origin: About) -> None:
        self.folder, self._origin = folder, origin
        self._lock = threading.Lock()
        self._last, self._last_chunk = 0, bytearray()
        self._unstored: dict[int, bytearray] = {}
        self._stored: set[int] = set()
        self._is_described = False

    def add(self, text: str) -> None:
        """The text ends with a whole line."""
        with self._lock:
            if len(self._last_chunk) >= CHUNK_BYTES:
                self._last, self._last_chunk = self._last + 1, bytearray()
                self._unstored = {number: chunk for number, chunk in self._unstored.items() if self._is_kept(number)}
            self._last_chunk += text.encode()
            self._unstored[self._last] = self._last_chunk

    def store(self, *, is_final: bool = False) -> None:
        """A rank that has printed nothing leaves no file. After an error, the next call goes on where this one was."""
        with self._lock:
            chunks = {number: bytes(chunk) for number, chunk in self._unstored.items()}
        if (chunks and not self._is_described) or (is_final and self._is_described):
            self.describe()
        for number, chunk in chunks.items():
            storage.write(_chunk(self.folder, number), chunk)
            self._stored.add(number)
            with self._lock:
                if len(self._unstored.get(number, b"")) == len(chunk):
                    del self._unstored[number]
        for number in [number for number in self._stored if not self._is_kept(number)]:
            storage.remove(_chunk(self.folder, number))
            self._stored.remove(number)

    def describe(self) -> None:
        content = json.dumps(asdict(replace(self._origin, time=time.time())))
        storage.write(f"{self.folder}/{_ABOUT}", content.encode())
        self._is_described = True

    def _is_kept(self, number: int) -> bool:
        return number < KEPT_CHUNKS or number > self._last - KEPT_CHUNKS


def _chunk(folder: str, number: int) -> str:
    return f"{folder}/{number:06}.log"


def _numbers(folder: str, pattern: str) -> list[int]:
    return sorted(int(match[1]) for name in storage.names(folder) if (match := re.fullmatch(pattern, name)))
