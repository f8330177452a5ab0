"""One file of the snapshot memory, as a rank maps it, and the places of tensors within it."""

import bisect
import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence

import psutil
import torch

from ..rank.modes import default_modes

ALIGNMENT = 64
SEGMENT = 256 << 20  # CUDA registers this much at a time, and holds up the training's launches meanwhile.
FREE_SHARE = 0.5  # Each growth of the snapshots may take this share of the node's available memory.
PORTABLE = 1  # The flag with which memory is registered for all GPUs.
SMALLEST_PIECE = 64 << 10
STRIPES_PER_RANK = 8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_MADV_POPULATE_READ = 22  # It maps shared memory for writing too, and existing pages faster than POPULATE_WRITE.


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

    def own_bytes(self, offset: int, size: int) -> torch.Tensor | None:
        """Returns these bytes, if all are this rank's to write."""
        is_own = sum(len(part) for _, part in self.runs(offset, size)) == size
        return self._bytes[offset : offset + size] if is_own else None


def stripes(writer: int, writers: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields one writer's stripes of a range. They grow with their offset, so any state is shared out evenly. Pure."""
    offset = 0
    while offset < end:
        width = SEGMENT if writers == 1 else power_of_two(offset // (STRIPES_PER_RANK * writers), SEGMENT)
        if (first := max(start, offset + writer * width)) < (last := min(end, offset + (writer + 1) * width)):
            yield first, last
        offset += writers * width


def power_of_two(wanted: int, most: int) -> int:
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
