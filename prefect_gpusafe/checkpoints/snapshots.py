"""A node's snapshot memory, as its launcher, its ranks and its checkpoint service all see it.

There are two slots. Each has one file for what the node's ranks have in common, and one for each rank. A rank's file
begins with the place of its header, which is written last. A slot is whole when all its headers name one snapshot.
"""

import mmap
import os
import pickle
import struct
from dataclasses import dataclass
from pathlib import Path

from .format import Part

SLOTS = (0, 1)
DATA_START = mmap.PAGESIZE
_POINTER = struct.Struct("QQ")  # the header's offset and length


@dataclass(frozen=True)
class Entry:
    """Where one tensor lies."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes
    offset: int
    shared: bool  # in the node's file, and not the rank's


@dataclass(frozen=True)
class Header:
    """It holds none of the user's objects, so any process may read it."""

    part: Part  # under which it goes to the storage
    tree: bytes  # all but the tensors, as torch.save wrote it
    entries: tuple[Entry, ...]
    shared: tuple[Entry, ...]  # all that the node's file holds
    on_first_node: frozenset[str] = frozenset()  # the shared keys that every node has the same


@dataclass(frozen=True)
class SlotFiles:
    shared: str
    ranks: tuple[str, ...]  # by local rank


@dataclass(frozen=True)
class NodeMemory:
    slots: tuple[SlotFiles, ...]
    pins: Path  # a file here keeps the ranks from overwriting a slot that is on its way to the storage

    @classmethod
    def create(cls, ranks: int, scratch: Path) -> "NodeMemory":
        """The files start empty, and their memory is freed when the last process that has them open ends."""

        def new_file() -> str:
            return f"/proc/{os.getpid()}/fd/{os.memfd_create('gpusafe-snapshot')}"

        (scratch / "pins").mkdir()
        return cls(
            tuple(SlotFiles(new_file(), tuple(new_file() for _ in range(ranks))) for _ in SLOTS), scratch / "pins"
        )

    def headers(self, slot: int) -> list[Header]:
        """By local rank, or none unless the slot is whole."""
        headers = [header for header in map(read_header, self.slots[slot].ranks) if header]
        whole = len(headers) == len(self.slots[slot].ranks) and len({one.part.uri for one in headers}) == 1
        return headers if whole else []

    def find(self, uri: str | None) -> int | None:
        """The slot that holds this snapshot."""
        return next((slot for slot in SLOTS if any(header.part.uri == uri for header in self.headers(slot))), None)

    def pin(self, slot: int, part: Part) -> Path:
        pin = self.pins / f"{slot}-{part.rank}-{part.uri.rpartition('/')[2]}"
        pin.touch()
        return pin

    def pinned(self) -> set[int]:
        return {int(name.partition("-")[0]) for name in os.listdir(self.pins)}

    def unpin_all(self) -> None:
        for pin in self.pins.iterdir():
            pin.unlink()


def read_header(file: str) -> Header | None:
    with open(file, "rb") as opened:
        offset, length = _POINTER.unpack(opened.read(_POINTER.size).ljust(_POINTER.size, b"\0"))
        return pickle.loads(os.pread(opened.fileno(), length, offset)) if length else None


def write_header(descriptor: int, header: Header, offset: int) -> None:
    """A kill leaves the pointer as it was, or complete."""
    content = pickle.dumps(header)
    with open(descriptor, "r+b", closefd=False) as file:
        file.seek(offset)
        file.write(content)
    os.pwrite(descriptor, _POINTER.pack(offset, len(content)), 0)


def erase_header(descriptor: int) -> None:
    os.pwrite(descriptor, _POINTER.pack(0, 0), 0)
