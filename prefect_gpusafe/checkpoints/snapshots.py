"""A node's snapshot memory, as its launcher, its ranks and its checkpoint service all see it.

The tensors lie in one file for what all ranks have in common, and in one file for each rank. A snapshot is a header
from each rank that says where, so two snapshots share the tensors that have not changed between them. The headers have
three slots: for the newest snapshot, for the next, and for one that is on its way to the storage. A rank writes its
header last, and a slot is whole when all its headers name one snapshot.
"""

import os
import pickle
import secrets
import struct
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..common.host import memory_file
from .format import Part

SLOTS = (0, 1, 2)
_LENGTH = struct.Struct("Q")  # It begins a header's file, and is 0 while there is no header.


@dataclass(frozen=True)
class Entry:
    """Says where one tensor lies in the snapshot memory."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes
    offset: int
    shared: bool  # It lies in the node's file, and not in the rank's.
    digest: int  # a hash of the key and the content


@dataclass(frozen=True)
class Header:
    """Describes one rank's part of a snapshot. It holds none of the user's objects, so any process may read it."""

    part: Part  # It goes to the storage as this part.
    tree: bytes  # all but the tensors, as torch.save wrote it
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class RankFiles:
    """The files that hold one rank's part of one snapshot."""

    header: str
    local: str
    shared: str


@dataclass(frozen=True)
class NodeMemory:
    shared: str
    local: tuple[str, ...]  # by local rank
    header_files: tuple[tuple[str, ...], ...]  # by slot and local rank
    pins: Path  # A file here keeps the ranks from overwriting a slot that is still being read.

    @classmethod
    def create(cls, ranks: int, scratch: Path) -> "NodeMemory":
        """The files start empty, and their memory is freed when the last process that has them open ends."""

        def new_files(name: str, count: int) -> tuple[str, ...]:
            return tuple(f"/proc/{os.getpid()}/fd/{memory_file(f'gpusafe-{name}')}" for _ in range(count))

        (scratch / "pins").mkdir()
        shared, *per_rank = new_files("tensors", 1 + ranks)
        return cls(shared, tuple(per_rank), tuple(new_files("snapshot", ranks) for _ in SLOTS), scratch / "pins")

    def files(self, slot: int, local_rank: int) -> RankFiles:
        return RankFiles(self.header_files[slot][local_rank], self.local[local_rank], self.shared)

    def headers(self, slot: int) -> list[Header]:
        """Returns the slot's headers by local rank, or none unless the slot is whole."""
        headers = [header for header in map(read_header, self.header_files[slot]) if header]
        whole = len(headers) == len(self.local) and len({one.part.uri for one in headers}) == 1
        return headers if whole else []

    def find(self, uri: str | None, local_rank: int = 0) -> int | None:
        """Returns the slot in which this rank has its header of a snapshot that is known to be whole."""
        headers = (read_header(files[local_rank]) for files in self.header_files) if uri else ()
        return next((slot for slot, header in enumerate(headers) if header and header.part.uri == uri), None)

    def pin(self, slot: int) -> Path:
        (pin := self.pins / f"{slot}-{secrets.token_hex(6)}").touch()
        return pin

    def pinned(self) -> set[int]:
        return {int(name.partition("-")[0]) for name in os.listdir(self.pins)}

    def unpin_all(self, *, but: Collection[Path]) -> None:
        for pin in set(self.pins.iterdir()) - set(but):
            pin.unlink(missing_ok=True)


def read_header(file: str) -> Header | None:
    with open(file, "rb") as opened:
        [length] = _LENGTH.unpack(opened.read(_LENGTH.size).ljust(_LENGTH.size, b"\0"))
        return pickle.loads(opened.read(length)) if length else None


def write_header(file: str, header: Header) -> None:
    """Writes a header into a file that has none. A kill leaves the file with a complete header or with none."""
    content = pickle.dumps(header)
    with open(file, "r+b") as opened:
        opened.write(_LENGTH.pack(0) + content)
        opened.flush()
        os.pwrite(opened.fileno(), _LENGTH.pack(len(content)), 0)


def erase_header(file: str) -> None:
    with open(file, "r+b") as opened:
        opened.write(_LENGTH.pack(0))
