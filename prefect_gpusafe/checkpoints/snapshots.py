"""A node's snapshot memory, as its launcher, its ranks and its checkpoint service all see it.

The tensors lie in one file for what all ranks have in common, and in one file for each rank. A snapshot is a header
from each rank that says where, so two snapshots share the tensors that have not changed between them. A rank writes its
header last, into a free slot, and a slot is whole when all its headers name one snapshot.

A slot may also hold *replicas*: the headers and the own tensors of the ranks of the node before this one.
"""

import os
import pickle
import secrets
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common.host import memory_file
from .format import RankSave

# They are for the newest snapshot, the next, one on its way to the storage, and two whose replicas other nodes hold.
SLOTS = range(5)
RESCUED = "-rescued"  # It ends the name of a checkpoint that was stored with replicas.
_LENGTH = struct.Struct("Q")  # It begins a header's file, and is 0 while there is no header.


Shapes = dict[str, tuple[int, ...]]  # by the tensors' keys


@dataclass(frozen=True)
class Entry:
    """Says where one tensor lies in the snapshot memory, or several small ones end to end."""

    shapes: Shapes
    dtype: str
    size: int  # in bytes
    offset: int
    shared: bool  # It lies in the node's file, and not in the rank's.
    digest: int  # a hash of the keys and the content
    checksums: tuple[int, ...]  # those of its pieces, as they were at the boundary


@dataclass(frozen=True)
class Header:
    """Describes one rank's part of a snapshot. It holds none of the user's objects, so any process may read it."""

    part: RankSave  # It goes to the storage as this part.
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
    replica_files: tuple[tuple[RankFiles, ...], ...]  # by slot and local rank
    pins: Path  # A file here keeps the ranks from overwriting a slot that is still being read.

    @classmethod
    def create(cls, ranks: int, scratch: Path) -> "NodeMemory":
        """The files start empty, and their memory is freed when the last process that has them open ends."""

        def new_files(name: str, count: int) -> tuple[str, ...]:
            return tuple(f"/proc/{os.getpid()}/fd/{memory_file(f'gpusafe-{name}')}" for _ in range(count))

        (scratch / "pins").mkdir()
        shared, *per_rank = new_files("tensors", 1 + ranks)
        headers = tuple(new_files("snapshot", ranks) for _ in SLOTS)
        replicas = tuple(tuple(RankFiles(*new_files("replica", 2), shared=shared) for _ in per_rank) for _ in SLOTS)  # type: ignore[misc]
        return cls(shared, tuple(per_rank), headers, replicas, scratch / "pins")

    def files(self, slot: int, local_rank: int) -> RankFiles:
        return RankFiles(self.header_files[slot][local_rank], self.local[local_rank], self.shared)

    def headers(self, slot: int) -> list[Header]:
        """Returns the slot's headers by local rank, or none unless the slot is whole."""
        return _of_one_snapshot(self.header_files[slot])

    def replicas(self, slot: int) -> list[Header]:
        """Returns none unless they are whole, and of the snapshot whose shared tensors this node holds there."""
        replicas = _of_one_snapshot([files.header for files in self.replica_files[slot]])
        return (
            replicas
            if replicas and any(header.part.uri == replicas[0].part.uri for header in self.headers(slot))
            else []
        )

    def erase(self, slot: int, local_rank: int) -> None:
        replica = self.replica_files[slot][local_rank]
        for file in (self.header_files[slot][local_rank], replica.header, replica.local):
            os.truncate(file, 0)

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


def _of_one_snapshot(files: Sequence[str]) -> list[Header]:
    headers = [header for header in map(read_header, files) if header]
    return headers if len(headers) == len(files) and len({header.part.uri for header in headers}) == 1 else []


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
