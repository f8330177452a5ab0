"""Copies a rank's state into the node's snapshot memory.

What the node's ranks have in common is held once. Each copies a slice of it, and compares the other slices with its
own. So sharing is never assumed: a tensor that turns out to differ goes into the rank's own file too.

The comparison takes longer than the copy. Where steps are long enough, a thread compares the large tensors in host
memory during the next step. A difference then leaves the slot without its header, and so the older one counts.
"""

import concurrent.futures
import ctypes
import functools
import math
import mmap
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from ...checkpoints import snapshots
from ...checkpoints.format import Part
from ...checkpoints.snapshots import DATA_START, Entry, Header, NodeMemory
from ...host_memory import available_memory
from ...messages import RankInfo
from ..modes import default_modes
from .peers import Peers
from .state import Captured, sample, version

SHARED_BYTES = 1024  # a smaller tensor is not worth comparing
ALIGNMENT = 64
PINNED_BYTES = 64 << 20
LARGE_BYTES = 1 << 20  # only such a tensor is compared during the next step
LATE_FAILURES = 3  # after which all is compared at once
FREE_SHARE = 0.5  # of the node's available memory, which snapshots may take

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class NoRoom(Exception):
    """Raised on all ranks together."""


class _File:
    @default_modes()
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDWR)
        self.bytes = torch.empty(0, dtype=torch.uint8)

    def growth(self, size: int) -> int:
        return max(0, size - os.fstat(self.descriptor).st_size)

    def reserve(self, size: int) -> None:
        """Touches every page, which takes many times as long as a copy into it."""
        if size > len(self.bytes):
            os.posix_fallocate(self.descriptor, 0, size)  # an error now, and not SIGBUS later
            memory = mmap.mmap(self.descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            memory.madvise(mmap.MADV_DONTFORK)  # or each data loader's start would copy its page tables
            self.bytes = torch.frombuffer(memory, dtype=torch.uint8)


class SnapshotWriter:
    """`prepare` and `write` are collective."""

    def __init__(self, memory: NodeMemory, info: RankInfo, peers: Peers) -> None:
        self._info, self._peers = info, peers
        self._own = [_File(slot.ranks[info.local_rank]) for slot in memory.slots]
        self._shared = [_File(slot.shared) for slot in memory.slots]
        self._planned_for: list[Entry] | None = None
        self._shared_entries: list[Entry] = []
        self._own_entries: list[Entry] = []
        self._differing: set[str] = set()
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "gpusafe-memory")
        self._reserving: concurrent.futures.Future[None] | None = None
        self._comparing: concurrent.futures.Future[bool] | None = None
        self._comparison_seconds = math.inf  # unknown until one has found no difference
        self._late_failures = 0

    def close(self) -> None:
        self._pool.shutdown()
        for file in (*self._own, *self._shared):
            os.close(file.descriptor)

    @default_modes()
    def prepare(self, captured: Captured, *, wait_seconds: float | None) -> bool:
        """Whether memory for this state is ready on all ranks. If not, a thread is getting it ready."""
        entries = [_entry(key, tensor) for key, tensor in captured.tensors.items()]
        changed = entries != self._planned_for
        answers = self._peers.gather((changed, *self._reserved(0 if changed else wait_seconds)))
        if any(changed for changed, _, _ in answers):
            self._plan(captured, entries)
            answers = self._peers.gather((False, *self._reserved(wait_seconds)))
        if error := next((error for _, _, error in answers if error), None):
            raise NoRoom(error)
        return all(ready for _, ready, _ in answers)

    def last_write_is_whole(self) -> bool:
        """Of this rank alone. It waits for a comparison that is still under way."""
        comparing, self._comparing = self._comparing, None
        if comparing and not comparing.result():
            self._comparison_seconds, self._late_failures = math.inf, self._late_failures + 1
            return False
        return True

    @default_modes()
    def write(self, slot: int, captured: Captured, tree: bytes, part: Part, *, step_seconds: float | None) -> None:
        """After `prepare`. Without `step_seconds` it is for the storage, and whole once every rank has returned."""
        own, shared, tensors = self._own[slot], self._shared[slot], captured.tensors
        rank, ranks = self._info.local_rank, self._info.local_world_size
        snapshots.erase_header(own.descriptor)
        for entry in self._own_entries:
            _copy(tensors[entry.key], own.bytes, entry, 0, entry.size)
        slices = {entry: _slice(entry.size, rank, ranks) for entry in self._shared_entries}
        for entry, (start, end) in slices.items():
            _copy(tensors[entry.key], shared.bytes, entry, start, end)

        def differs(entry: Entry) -> bool:
            start, end = slices[entry]
            others = (0, start), (end, entry.size)
            return not all(_same(tensors[entry.key], shared.bytes, entry, *bounds) for bounds in others)

        differing: list[Entry] = []
        later: dict[Entry, int] = {}  # with each tensor's version now
        if ranks > 1 and slices:
            self._peers.gather(None)
            if self._comparison_seconds < (step_seconds or 0) and self._late_failures < LATE_FAILURES:
                large = (one for one in slices if one.size >= LARGE_BYTES and tensors[one.key].is_cpu)
                later = {entry: version(tensors[entry.key]) for entry in large}
            began = time.monotonic()
            differing = [entry for entry in slices if entry not in later and differs(entry)]
            if not (later or differing):
                self._comparison_seconds = min(self._comparison_seconds, time.monotonic() - began)
        moved = _laid_out(differing, _end(self._own_entries), shared=False)
        own.reserve(_end(moved))
        for entry in moved:
            _copy(tensors[entry.key], own.bytes, entry, 0, entry.size)
        if moved:
            self._differing |= {entry.key for entry in moved}
            self._planned_for = None
        entries = (*self._own_entries, *moved, *(entry for entry in slices if entry.key not in self._differing))
        everywhere = frozenset() if step_seconds else self._same_on_all_nodes(shared, slices)
        header, end = Header(part, tree, entries, tuple(slices), everywhere), _end([*self._own_entries, *moved])

        def finish() -> bool:
            if any(differs(entry) or version(tensors[entry.key]) != then for entry, then in later.items()):
                return False
            snapshots.write_header(own.descriptor, header, end)
            return True

        if later:
            self._comparing = self._pool.submit(finish)
        else:
            finish()

    def _plan(self, captured: Captured, entries: list[Entry]) -> None:
        common = alike_on_all_ranks(self._peers, captured, self._differing)
        self._planned_for, self._comparison_seconds = entries, math.inf
        by_key = sorted(entries, key=lambda one: one.key)  # the same order on every rank
        self._shared_entries = _laid_out([one for one in by_key if one.key in common], DATA_START, shared=True)
        self._own_entries = _laid_out([one for one in entries if one.key not in common], DATA_START, shared=False)
        sizes = dict.fromkeys(self._own, _end(self._own_entries)) | dict.fromkeys(
            self._shared, _end(self._shared_entries)
        )
        growth = sum(file.growth(sizes[file]) for file in (sizes if self._info.local_rank == 0 else self._own))
        nodes = self._peers.gather((self._info.node_rank, growth, available_memory()))
        for node, _, available in nodes:
            needed = sum(more for other, more, _ in nodes if other == node)
            if needed > available * FREE_SHARE:
                raise NoRoom(
                    f"they need {needed / 1e6:,.0f} MB more on a node that has {available / 1e6:,.0f} MB available"
                )
        self._reserving = self._pool.submit(_reserve, sizes)

    def _reserved(self, seconds: float | None) -> tuple[bool, str | None]:
        if not self._reserving or not concurrent.futures.wait([self._reserving], seconds).done:
            return False, None
        error = self._reserving.exception()
        return True, str(error) if error else None

    def _same_on_all_nodes(self, shared: _File, slices: dict[Entry, tuple[int, int]]) -> frozenset[str]:
        if self._info.num_nodes == 1:
            return frozenset()
        own = [
            zlib.crc32(shared.bytes[one.offset + start : one.offset + end].numpy().data)
            for one, (start, end) in slices.items()
        ]
        by_rank, ranks = self._peers.gather(own), self._info.local_world_size
        return frozenset(
            entry.key
            for index, entry in enumerate(slices)
            if all(checksums[index] == by_rank[rank % ranks][index] for rank, checksums in enumerate(by_rank))
        )


def alike_on_all_ranks(peers: Peers, captured: Captured, differing: Iterable[str] = ()) -> set[str]:
    """Collective. The keys of the tensors that a sample shows to be the same, which is no proof."""
    marks = {
        (key, str(tensor.dtype), tuple(tensor.shape), sample(tensor, 16))
        for key, tensor in captured.tensors.items()
        if tensor.nbytes >= SHARED_BYTES and key not in differing
    }
    return {key for key, *_ in set.intersection(*peers.gather(marks))}


def _reserve(sizes: dict[_File, int]) -> None:
    for file, size in sizes.items():
        file.reserve(size)


def _entry(key: str, tensor: torch.Tensor) -> Entry:
    return Entry(key, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.nbytes, 0, False)


def _laid_out(entries: Iterable[Entry], offset: int, *, shared: bool) -> list[Entry]:
    placed = []
    for entry in entries:
        placed.append(replace(entry, offset=offset, shared=shared))
        offset = _end(placed)
    return placed


def _end(entries: list[Entry]) -> int:
    return -(-(entries[-1].offset + entries[-1].size) // ALIGNMENT) * ALIGNMENT if entries else DATA_START


def _slice(size: int, rank: int, ranks: int) -> tuple[int, int]:
    return size * rank // ranks, size * (rank + 1) // ranks


def _copy(tensor: torch.Tensor, memory: torch.Tensor, entry: Entry, start: int, end: int) -> None:
    for offset, chunk in host_chunks(tensor, start, end):
        copy_into(memory[entry.offset + offset : entry.offset + offset + len(chunk)], chunk)


def copy_into(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """As `copy_`, for tensors of one shape and dtype. memmove is up to twice as fast as one of torch's threads."""
    plain = all(one.is_cpu and one.is_contiguous() and not one.is_conj() for one in (destination, source))
    if not plain or torch.get_num_threads() > 1 or destination.nbytes != source.nbytes:
        return destination.copy_(source)
    ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)
    return destination


def _same(tensor: torch.Tensor, memory: torch.Tensor, entry: Entry, start: int, end: int) -> bool:
    base = memory.data_ptr() + entry.offset
    return not any(
        _memcmp(base + offset, chunk.data_ptr(), len(chunk)) for offset, chunk in host_chunks(tensor, start, end)
    )


def host_chunks(tensor: torch.Tensor, start: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
    """These bytes of a tensor, in host memory, each chunk with its offset. A chunk is valid until the next."""
    if start == end:
        return
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if flat.is_cpu:
        yield start, flat[start:end]
        return
    for offset in range(start, end, PINNED_BYTES):
        chunk = flat[offset : min(end, offset + PINNED_BYTES)]
        yield offset, _pinned_buffer()[: len(chunk)].copy_(chunk)


@functools.cache
def _pinned_buffer() -> torch.Tensor:
    return torch.empty(PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
