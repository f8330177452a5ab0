"""Sends each rank's own part of a snapshot to the next node, so that the snapshot outlasts the loss of a node.

The other nodes hold the shared tensors already. A small part goes with every snapshot. A large one goes in the
background, as often as the link and the memory allow. All nodes hold on to that snapshot until a later one has gone.
"""

import concurrent.futures
import functools
import mmap
import os
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from time import monotonic

import torch

from ..checkpoints import snapshots
from ..checkpoints.format import RankSave
from ..checkpoints.snapshots import Entry, Header, NodeMemory
from ..common.host import available_memory
from ..protocol.assignment import RankInfo
from ..rank.links import Link
from ..rank.modes import default_modes
from ..rank.peers import Peers
from ..state.bundles import Bundle
from ..state.checksums import checksums_of_pieces
from .arena import FREE_SHARE, allocate

SMALL_PART = 16 << 20
LINK_SHARE = 0.1  # Large parts are under way for at most this share of the time, since the training needs the link.
SENT_AT_ONCE = 64 << 20  # A link's timeout holds for this much.


@dataclass(frozen=True, eq=False)
class WholeSnapshot:
    """A snapshot that every rank has committed."""

    slot: int
    part: RankSave
    entries: tuple[Entry, ...]
    piece_size: int = 0
    taken_at: float = field(default_factory=monotonic)


class Replicator:
    """All ranks call each method together, so they hold on to the same snapshots."""

    def __init__(self, memory: NodeMemory, info: RankInfo, peers: Peers) -> None:
        """`peers` are those of the calling thread."""
        self._memory, self._info, self._peers = memory, info, peers
        self._threads = concurrent.futures.ThreadPoolExecutor(2, "gpusafe-replica")
        self._replicated: WholeSnapshot | None = None
        self._under_way: tuple[WholeSnapshot, Future[bool]] | None = None
        self._rests_until = 0.0
        self._granted = 0  # the bytes for which there was room
        self.lacks_room = False

    @property
    def held(self) -> list[WholeSnapshot]:
        return list(filter(None, (self._replicated, self._under_way and self._under_way[0])))

    def offer(self, whole: WholeSnapshot) -> None:
        """Starts to replicate a snapshot, if that is due. It waits only where all parts are small."""
        if self._info.num_nodes == 1:
            return
        own, shared = (sum(entry.size for entry in whole.entries if entry.shared == kind) for kind in (False, True))
        needed = 4 * own + 2 * shared // self._info.local_world_size  # for two replicas, and two more snapshots
        is_large = own > SMALL_PART
        lacks_room = is_large and needed > self._granted and needed - self._granted > self._room()
        is_sending = self._under_way is not None and not self._under_way[1].done()
        local = [is_large, lacks_room, is_sending, monotonic() < self._rests_until]
        is_large, self.lacks_room, is_sending, rests = self._peers.reduce(local, lambda a, b: list(map(max, a, b)))
        if is_sending:
            return
        self._settle()
        if is_large and (self.lacks_room or rests):
            return
        self._granted = max(self._granted, needed if is_large else 0)
        self._under_way = whole, self._threads.submit(self._transfer, whole, *self._links)
        if not is_large:
            self._settle()

    def release(self) -> None:
        """Lets go of its snapshots, whose memory the next one needs."""
        self._settle()
        self._replicated, self._granted = None, 0

    def _settle(self) -> None:
        if self._under_way and self._under_way[1].result():
            self._replicated = self._under_way[0]
        self._under_way = None

    def _room(self) -> float:
        return available_memory() * FREE_SHARE / self._info.local_world_size

    @functools.cached_property
    def _links(self) -> tuple[Peers, Link, Link]:
        peers = self._peers.for_another_thread()
        return peers, *peers.ring(self._info.local_world_size)

    def _transfer(self, whole: WholeSnapshot, peers: Peers, outgoing: Link, incoming: Link) -> bool:
        """Returns whether every rank's replica has arrived intact."""
        began, sending = monotonic(), self._threads.submit(self._send, whole, outgoing)
        is_intact = self._receive(whole, incoming)
        sending.result()
        is_intact = peers.all(is_intact)
        self._rests_until = began + (monotonic() - began) / LINK_SHARE
        return is_intact

    def _send(self, whole: WholeSnapshot, link: Link) -> None:
        files = self._memory.files(whole.slot, self._info.local_rank)
        header = snapshots.read_header(files.header)
        assert header
        link.send(replace(header, part=whole.part))  # A save's position is in no header.
        own = [entry for entry in header.entries if entry.size and not entry.shared]
        memory = _mapped(files.local, max((entry.offset + entry.size for entry in own), default=0))
        for entry in own:
            for start in range(0, entry.size, SENT_AT_ONCE):
                link.send_bytes(memory[entry.offset : entry.offset + entry.size][start : start + SENT_AT_ONCE])

    def _receive(self, whole: WholeSnapshot, link: Link) -> bool:
        """Receives a replica. It writes the header last, and only if the bytes have the checksums of the boundary."""
        files, header = self._memory.replica_files[whole.slot][self._info.local_rank], link.receive()
        assert isinstance(header, Header)
        shared = [entry for entry in header.entries if entry.shared]
        own = [entry for entry in header.entries if not entry.shared]
        offsets = allocate([entry.size for entry in own], ())
        own = [replace(entry, offset=offset) for entry, offset in zip(own, offsets, strict=True)]
        os.truncate(files.header, 0)
        os.truncate(files.local, end := max((entry.offset + entry.size for entry in own), default=0))
        memory = _mapped(files.local, end)
        received = [(entry, memory[entry.offset : entry.offset + entry.size]) for entry in own if entry.size]
        for _, data in received:
            link.receive_into(data)
        fits = header.part.uri == whole.part.uri and shared == [entry for entry in whole.entries if entry.shared]
        if is_intact := fits and all(_is_intact(entry, data, whole.piece_size) for entry, data in received):
            snapshots.write_header(files.header, replace(header, entries=(*shared, *own)))
        return is_intact


def _mapped(file: str, size: int) -> memoryview:
    if not size:
        return memoryview(b"")
    with open(file, "r+b") as opened:
        return memoryview(mmap.mmap(opened.fileno(), size))


@default_modes()
def _is_intact(entry: Entry, data: memoryview, piece_size: int) -> bool:
    bundle = Bundle(entry.shapes, [torch.frombuffer(data, dtype=torch.uint8)], entry.size)
    return checksums_of_pieces([bundle.pieces(piece_size)]) == [entry.checksums]
