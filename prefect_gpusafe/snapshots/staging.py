"""Moves a captured state into snapshot memory, while the next forward and backward pass run.

The state's checksums are queued on the training's stream, so they describe it as it was at the boundary. A side stream
later copies each piece into a small buffer on the GPU, takes the checksum of that buffer, and copies the buffer to the
host. So a piece counts only if the very bytes that reached the host are those of the boundary. The quick check for NaN
reads that buffer too, and so costs the training's stream nothing.

An `Arena` is one file of that memory, as this rank maps it.
"""

import bisect
import ctypes
import functools
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import psutil
import torch

from ..rank import gpu_work
from ..rank.modes import default_modes
from ..state.bundles import Bundle, bundles_of
from ..state.captured import Captured
from ..state.checksums import LARGEST_PIECE, Checksums, Joined, Piece, checksums, pieces_of, queue_checksums
from ..state.tensors import JUDGED, copy_into, sum_of

ALIGNMENT = 64
SEGMENT = 256 << 20  # CUDA registers this much at a time, and holds up the training's launches meanwhile.
FREE_SHARE = 0.5  # Each growth of the snapshots may take this share of the node's available memory.
PORTABLE = 1  # The flag with which memory is registered for all GPUs.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_MADV_POPULATE_READ = 22  # It maps shared memory for writing too, and existing pages faster than POPULATE_WRITE.

CLONED_BYTES = 4 << 20  # The clones may take this much on the GPUs in all, and as much on the host.
SMALLEST_PIECE = 64 << 10
PIECES_PER_RANK, STRIPES_PER_RANK = 16, 8


class Arena:
    """One file of the snapshot memory. All that it could ever hold is mapped at once, so it grows without moving.

    The ranks that share it each write and register only their own stripes. Registering takes about 0.1 s a GB, and
    amdgpu charges it to each process, against about the size of the node's memory.
    """

    @default_modes()
    def __init__(self, path: str, writer: int = 0, writers: int = 1) -> None:
        self._writer, self._writers = writer, writers
        self._descriptor = os.open(path, os.O_RDWR)
        span = psutil.virtual_memory().total
        # Python's own mmap refuses a length beyond the end of the file.
        self._address = _libc.mmap(None, span, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self._descriptor, 0)
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _libc.madvise(self._address, span, mmap.MADV_DONTFORK)  # Each data loader's start would copy its page tables.
        self._bytes = torch.frombuffer((ctypes.c_uint8 * span).from_address(self._address), dtype=torch.uint8)
        self._segments: list[tuple[int, int]] = []  # the start and the end of each registration, in order
        self.size = 0  # Up to here, this rank's stripes are ready for copies.
        self.is_registered = True  # CUDA has registered every segment that it was asked to.

    def size_for(self, end: int) -> int:
        """Returns the size to reserve.

        From the second growth on it leaves room, for a tensor that grows in each step.
        """
        if end <= self.size:
            return self.size
        return _round_up(max(end, self.size + self.size // 16), mmap.PAGESIZE)

    @property
    def allocated(self) -> int:
        """The file's size. An earlier attempt or another rank may have allocated more than this rank has made ready."""
        return os.fstat(self._descriptor).st_size

    def reserve(self, size: int, gpu: int | None) -> None:
        """Touches every page, which takes many times as long as a copy into it. It does not hold the GIL."""
        for start, end in stripes(self._writer, self._writers, self.size, size):
            length = end - start
            os.posix_fallocate(self._descriptor, start, length)  # It gives an error now, and not SIGBUS later.
            _libc.madvise(self._address + start, length, _MADV_POPULATE_READ)  # Before Linux 5.14 it does nothing.
            if gpu is not None:
                with torch.cuda.device(gpu):
                    failed = int(torch.cuda.cudart().cudaHostRegister(self._address + start, length, PORTABLE))
                self.is_registered &= not failed
            self._segments.append((start, end))
        self.size = max(self.size, size)

    def runs(self, offset: int, size: int) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields those of these bytes that are this rank's to write, in runs, each with its slice.

        A run ends where a registration does, since one copy cannot span two.
        """
        first = bisect.bisect_right(self._segments, offset, key=lambda segment: segment[1])
        for index in range(first, bisect.bisect_left(self._segments, (offset + size,))):
            start, end = max(offset, self._segments[index][0]), min(offset + size, self._segments[index][1])
            yield slice(start - offset, end - offset), self._bytes[start:end]


def stripes(writer: int, writers: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields one writer's stripes of a range. They grow with their offset, so any state is shared out evenly. Pure."""
    offset = 0
    while offset < end:
        width = SEGMENT if writers == 1 else _power_of_two(offset // (STRIPES_PER_RANK * writers), SEGMENT)
        if (first := max(start, offset + writer * width)) < (last := min(end, offset + (writer + 1) * width)):
            yield first, last
        offset += writers * width


def _power_of_two(wanted: int, most: int) -> int:
    return max(SMALLEST_PIECE, min(most, 1 << max(0, wanted.bit_length() - 1)))


def allocate(sizes: Sequence[int], taken: Iterable[tuple[int, int]]) -> list[int]:
    """Returns an offset for each size, in the first gap that fits. `taken` has offsets and sizes. Pure."""
    gaps, start = [], 0
    for offset, size in sorted(taken):
        if offset > start:
            gaps.append([start, offset])
        start = max(start, _round_up(offset + size, ALIGNMENT))
    offsets = []
    for size in sizes:
        index = next((index for index, (begin, end) in enumerate(gaps) if begin + size <= end), None)
        if index is None:
            offsets.append(start)
            start = _round_up(start + size, ALIGNMENT)
            continue
        offsets.append(gaps[index][0])
        gaps[index][0] = _round_up(gaps[index][0] + size, ALIGNMENT)
        if gaps[index][0] >= gaps[index][1]:
            del gaps[index]
    return offsets


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


class Transfer(NamedTuple):
    """One piece of which this rank copies all or a part."""

    bundle: int
    piece: int  # its index among those of its bundle
    arena: Arena
    offset: int


def piece_size_for(total_bytes: int, local_ranks: int) -> int:
    """Returns a size at which few pieces span two ranks' stripes, and the buffer on the GPU stays small."""
    return _power_of_two(total_bytes // (PIECES_PER_RANK * local_ranks), LARGEST_PIECE)


class _Readback:
    """Checksums on their way to the host, after the work that is on the current stream now."""

    def __init__(self, result: torch.Tensor) -> None:
        self._on_host = result.to("cpu", non_blocking=True)
        self.event = (
            torch.cuda.current_stream(result.device).record_event(torch.cuda.Event(blocking=True))
            if result.is_cuda
            else None
        )

    def wait(self) -> list[int]:
        if self.event:
            self.event.synchronize()
        return self._on_host.tolist()


class Staging:
    """One snapshot's tensors. The training's thread makes it, and the snapshot thread does the rest."""

    def __init__(
        self,
        captured: Captured,
        piece_size: int,
        changes_early: Collection[str],
        start_finite_check: Callable[[], Callable[[], str | None]] | None,
    ) -> None:
        """`changes_early` has the keys of the tensors that may change before an optimizer's next step.

        Without `start_finite_check`, any value that is not finite counts against the weights, which costs far less.
        """
        parts = {key: part for part, keys in captured.keys_of.items() for key in keys}
        live = bundles_of(captured.tensors, lambda key: (parts[key], key in captured.optimized, key in changes_early))
        on_host = (tensor for bundle in live if bundle.device.type == "cpu" for tensor in bundle.tensors)
        if gpu_work.local_gpus() and any(tensor.is_pinned() for tensor in on_host):
            gpu_work.finish()  # A copy into pinned memory may be under way, and only the host can wait for that.
        gpu_work.order_after_other_streams()
        keys = [next(iter(bundle.shapes)) for bundle in live]
        early = {
            index for index, bundle in enumerate(live) if bundle.device.type == "cpu" or keys[index] in changes_early
        }
        cloned = _small_ones(
            {n: bundle for n, bundle in enumerate(live) if n in early or keys[n] not in captured.optimized}
        )
        self.bundles = [bundle.clone() if index in cloned else bundle for index, bundle in enumerate(live)]
        # The training must not go on until these are copied.
        self.early = {index for index in early - cloned if live[index].nbytes}
        self.is_on_gpu = any(bundle.device.type == "cuda" for bundle in live)
        self.pieces, self.piece_size = [bundle.pieces(piece_size) for bundle in self.bundles], piece_size
        self._frozen = [(pieces_of(tensor), expected) for tensor, expected in captured.frozen if not tensor.is_cpu]
        self._frozen_on_host = [(tensor, expected) for tensor, expected in captured.frozen if tensor.is_cpu]

        self._not_finite = start_finite_check() if start_finite_check else lambda: None
        screened = set() if start_finite_check else captured.optimized | captured.of_weights
        self._screened = {index for index, key in enumerate(keys) if key in screened}
        self._at_boundary = self._queue_checksums(on_host=False)
        self.checksums: list[tuple[int, ...]] = []  # each bundle's, after `wait_for_digests`
        self._in_flight: list[tuple[list[Transfer], _Readback]] = []
        self._sums: list[torch.Tensor] = []  # of the screened pieces that have been copied, on the host
        self.frozen_has_changed = self.is_not_finite = False

    def _queue_checksums(self, *, on_host: bool) -> dict[torch.device, _Readback]:
        """Those on the host can wait for the thread: each of its bundles is a clone, or holds the training up."""
        groups = [*self.pieces, *(pieces for pieces, _ in self._frozen)]
        groups = [pieces for pieces in groups if pieces and (pieces[0].device.type == "cpu") == on_host]
        return {device: _Readback(result) for device, result in queue_checksums(groups).items()}

    def release(self) -> None:
        """Lets go of the clones, and of tensors that the code has replaced."""
        self.bundles, self.pieces, self._frozen, self._frozen_on_host = [], [], [], []

    def wait_for_digests(self) -> list[int]:
        """Returns each bundle's digest."""
        readbacks = self._queue_checksums(on_host=True) | self._at_boundary
        found = {device: iter(readback.wait()) for device, readback in readbacks.items()}

        def take(pieces: Sequence[Piece | Joined]) -> tuple[int, ...]:
            return tuple(next(found[piece.device]) for piece in pieces)

        self.is_not_finite = self._not_finite() is not None
        self.checksums = list(map(take, self.pieces))
        self.frozen_has_changed = any([take(pieces) != expected for pieces, expected in self._frozen])  # noqa: C419
        pairs = zip(self.bundles, self.checksums, strict=True)
        return [bundle.digest(self.piece_size, sums) for bundle, sums in pairs]

    def copy(
        self, transfers: Sequence[Transfer]
    ) -> tuple[list[tuple[int, torch.cuda.Event]], list[tuple[int, torch.cuda.Event]]]:
        """Queues the copies, and makes those of host tensors.

        Returns each GPU's events after the early ones and after all.
        """
        by_device = defaultdict(list)
        for transfer in sorted(transfers, key=lambda transfer: transfer.bundle not in self.early):
            by_device[self.bundles[transfer.bundle].device].append(transfer)
        after_early, after_all = [], []
        for device, on_device in by_device.items():
            if device.type == "cuda":
                early, every = self._copy_from_gpu(device, on_device)
                after_early.append((device.index, early))
                after_all.append((device.index, every))
        for transfer in by_device[torch.device("cpu")]:
            piece = self.pieces[transfer.bundle][transfer.piece]
            if (data := piece.in_place()) is None:
                data = piece.copy_to(torch.empty(piece.size, dtype=torch.uint8))
            for run, destination in transfer.arena.runs(transfer.offset, piece.size):
                copy_into(destination, data[run])
            self._sums += self._screen(transfer, data)
        return after_early, after_all

    def wait_for_torn(self) -> set[str]:
        """Waits for the copies. Returns the keys of the tensors that changed before they were copied."""
        return {
            key
            for transfers, readback in self._in_flight
            for transfer, checksum in zip(transfers, readback.wait(), strict=True)
            if checksum != self.checksums[transfer.bundle][transfer.piece]
            for key in self.bundles[transfer.bundle].shapes
        }

    def copies_are_finite(self) -> bool:
        """Returns, after `wait_for_torn`, whether the screened pieces that this rank has copied are finite."""
        return all(sums.isfinite().all() for sums in self._sums)

    def frozen_on_host_has_changed(self) -> bool:
        """Checks the host's frozen tensors. A dataset may be large, so this runs while the training goes on."""
        return checksums([tensor for tensor, _ in self._frozen_on_host]) != [sums for _, sums in self._frozen_on_host]

    def _copy_from_gpu(
        self, device: torch.device, transfers: list[Transfer]
    ) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        """Queues the copies on the side stream. It need not wait, since the host has seen the boundary's checksums."""
        pieces = [self.pieces[transfer.bundle][transfer.piece] for transfer in transfers]
        with torch.cuda.device(device), torch.cuda.stream(stream := _side_stream(device)):
            buffer = torch.empty(max(piece.size for piece in pieces), dtype=torch.uint8, device=device)
            checksums, after_early, sums = Checksums(pieces), stream.record_event(), []
            for transfer, piece in zip(transfers, pieces, strict=True):
                data = piece.copy_to(buffer)
                if transfer.bundle in self.early:
                    after_early.record(stream)
                checksums.add_bytes(data)
                sums += self._screen(transfer, data)
                for run, destination in transfer.arena.runs(transfer.offset, piece.size):
                    destination.copy_(data[run], non_blocking=True)
            self._sums += [torch.stack(sums).to("cpu", non_blocking=True)] if sums else []
            readback = _Readback(checksums.result())
        self._in_flight.append((transfers, readback))
        assert readback.event
        return after_early, readback.event

    def _screen(self, transfer: Transfer, data: torch.Tensor) -> list[torch.Tensor]:
        """Returns the sum of a piece's values, if they must be finite."""
        dtype = self.bundles[transfer.bundle].tensors[0].dtype
        return [sum_of(data.view(dtype))] if transfer.bundle in self._screened and dtype in JUDGED else []


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _small_ones(bundles: dict[int, Bundle]) -> set[int]:
    """Chooses the bundles to clone, such as batch norm's buffers.

    For those, a clone costs less than waiting for their copy.
    """
    chosen, used = set(), defaultdict[str, int](int)
    for index, bundle in sorted(bundles.items(), key=lambda item: item[1].nbytes):
        used[bundle.device.type] += bundle.nbytes
        if used[bundle.device.type] <= CLONED_BYTES:
            chosen.add(index)
    return chosen
