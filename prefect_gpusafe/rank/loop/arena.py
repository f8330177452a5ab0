"""A file of the node's snapshot memory as one rank maps it, and the choice of where each tensor goes in it."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence

import psutil
import torch

from ..modes import default_modes

ALIGNMENT = 64
SEGMENT = 256 << 20  # CUDA registers this much at a time, and holds up the training's launches meanwhile.
PORTABLE = 1  # The flag with which memory is registered for all GPUs.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_MADV_POPULATE_WRITE = 23


class Arena:
    """One file of the snapshot memory. All that it could ever hold is mapped at once, so it grows without moving."""

    @default_modes()
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        span = psutil.virtual_memory().total
        # Python's own mmap refuses a length beyond the end of the file.
        self._address = _libc.mmap(None, span, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self._descriptor, 0)
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _libc.madvise(self._address, span, mmap.MADV_DONTFORK)  # Each data loader's start would copy its page tables.
        self._bytes = torch.frombuffer((ctypes.c_uint8 * span).from_address(self._address), dtype=torch.uint8)
        self._segment_ends: list[int] = []
        self.is_registered = True  # CUDA has registered every segment that it was asked to.

    @property
    def size(self) -> int:
        """The number of bytes that are ready for copies."""
        return self._segment_ends[-1] if self._segment_ends else 0

    def size_for(self, end: int) -> int:
        """Returns the size to reserve.

        From the second growth on it leaves room, for a tensor that grows in each step.
        """
        if end <= self.size:
            return self.size
        return _round_up(max(end, self.size + self.size // 16), mmap.PAGESIZE)

    @property
    def allocated(self) -> int:
        """An earlier attempt or another rank may have allocated more pages than this rank has made ready."""
        return os.fstat(self._descriptor).st_size

    def reserve(self, size: int, gpu: int | None) -> None:
        """Touches every page, which takes many times as long as a copy into it. It does not hold the GIL."""
        while (start := self.size) < size:
            length = min(size - start, SEGMENT)
            os.posix_fallocate(self._descriptor, start, length)  # It gives an error now, and not SIGBUS later.
            _libc.madvise(self._address + start, length, _MADV_POPULATE_WRITE)  # Before Linux 5.14 it does nothing.
            if gpu is not None:
                with torch.cuda.device(gpu):
                    failed = int(torch.cuda.cudart().cudaHostRegister(self._address + start, length, PORTABLE))
                self.is_registered &= not failed
            self._segment_ends.append(start + length)

    def runs(self, offset: int, size: int) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields these bytes in runs, each with its slice.

        A run ends where a registration does, since one copy cannot span two.
        """
        start = offset
        for segment_end in self._segment_ends:
            if (end := min(segment_end, offset + size)) > start:
                yield slice(start - offset, end - offset), self._bytes[start:end]
                start = end

    def view(self, offset: int, size: int) -> torch.Tensor:
        return self._bytes[offset : offset + size]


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
