"""Checksums of tensors, computed where the tensors are, and the same on every device.

A tensor's bytes, in the order of its indices, are cut into pieces. A piece is read as a matrix of 64-bit words with a
prime number of columns. Its checksum is a randomly weighted sum over the sums of its rows and of its columns. So two
elements that are swapped, or that change by opposite amounts, show in a row or in a column. A plain sum misses both.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..rank.modes import default_modes
from .tensors import memory_of

LARGEST_PIECE = 32 << 20
WORD = 8
COLUMNS = 1021
ROW_BYTES = COLUMNS * WORD
CACHED_ROWS = 256  # A CPU still has this many in its cache when it sums them a second time.
BATCH = 32  # The sums of this many pieces are weighted together.


class Piece(NamedTuple):
    """A run of a tensor's bytes. It begins and ends between two elements."""

    tensor: torch.Tensor
    start: int
    size: int

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    def in_place(self) -> torch.Tensor | None:
        """Returns the bytes, if they lie side by side in the tensor's memory and begin at a whole word."""
        tensor = self.tensor
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or tensor.data_ptr() % WORD:
            return None
        if tensor.storage_offset() * tensor.itemsize % WORD:
            return None
        flat = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        return flat if self.size == len(flat) else flat[self.start : self.start + self.size]

    def copy_to(self, buffer: torch.Tensor) -> torch.Tensor:
        """Fills the start of a buffer of bytes, with no temporary tensor, and returns that part."""
        filled, item = buffer[: self.size], self.tensor.itemsize
        _copy_elements(self.tensor, self.start // item, filled.view(self.tensor.dtype))
        return filled


class Joined(NamedTuple):
    """A piece that is made of whole flat tensors of one dtype. One kernel brings many of them together."""

    tensors: list[torch.Tensor]
    size: int
    start: int = 0

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def in_place(self) -> None:
        return None

    def copy_to(self, buffer: torch.Tensor) -> torch.Tensor:
        filled = buffer[: self.size]
        torch.cat(self.tensors, out=filled.view(self.tensors[0].dtype))
        return filled


def pieces_of(tensor: torch.Tensor, piece_size: int = LARGEST_PIECE) -> list[Piece]:
    size = tensor.nbytes
    return [Piece(tensor, start, min(piece_size, size - start)) for start in range(0, size, piece_size)]


class Checksums:
    """Queues the work for pieces on one device, on the current stream. It never waits for the device."""

    def __init__(self, pieces: Sequence[Piece | Joined]) -> None:
        """It is for these pieces, which are then added in any order."""
        self._device, self._left = pieces[0].device, len(pieces)
        self._width = 2 * COLUMNS + max(piece.size for piece in pieces) // ROW_BYTES
        self._sums: torch.Tensor | None = None  # a row for each piece of the batch
        self._filled = 0
        self._results: list[torch.Tensor] = []
        self._buffer: torch.Tensor | None = None

    def add(self, piece: Piece | Joined) -> None:
        if (data := piece.in_place()) is None:
            if self._buffer is None or len(self._buffer) < piece.size:
                self._buffer = None
                self._buffer = torch.empty(piece.size, dtype=torch.uint8, device=self._device)
            data = piece.copy_to(self._buffer)
        self.add_bytes(data)
        if not self._left:
            self._buffer = None

    def add_bytes(self, data: torch.Tensor) -> None:
        """Sums a piece into one row of `_sums`: the bytes past its last whole row, then its columns, then its rows."""
        rows, rest = divmod(len(data), ROW_BYTES)
        sums = self._next_row()
        if rest:
            sums.view(torch.uint8)[:rest].copy_(data[rows * ROW_BYTES :] if rows else data)
        if rows:
            matrix = data[: rows * ROW_BYTES].view(torch.int64).view(rows, COLUMNS)
            of_columns, of_rows = sums[COLUMNS : 2 * COLUMNS], sums[2 * COLUMNS : 2 * COLUMNS + rows]
            if matrix.is_cpu:
                _sum_on_host(matrix.numpy(), of_columns.numpy(), of_rows.numpy())
            else:
                torch.sum(matrix, 0, out=of_columns)
                torch.sum(matrix, 1, out=of_rows)

    def result(self) -> torch.Tensor:
        """Returns one number for each piece that was added, on the device."""
        self._weigh()
        return torch.cat(self._results) if self._results[1:] else self._results[0]

    def _next_row(self) -> torch.Tensor:
        if self._filled == BATCH:
            self._weigh()
        if self._sums is None:
            self._sums = torch.zeros(min(BATCH, self._left), self._width, dtype=torch.int64, device=self._device)
        self._filled, self._left = self._filled + 1, self._left - 1
        return self._sums[self._filled - 1]

    def _weigh(self) -> None:
        """Reduces each row of `_sums` to a checksum. It weights half words, or two flips of top bits would cancel."""
        if self._sums is not None:
            self._results.append((self._sums.view(torch.int32) * weights_on(self._device)[: 2 * self._width]).sum(1))
            self._sums, self._filled = None, 0


def _sum_on_host(matrix: NDArray[np.int64], of_columns: NDArray[np.int64], of_rows: NDArray[np.int64]) -> None:
    """NumPy sums columns more than twice as fast as torch does. `of_columns` must hold zeros."""
    for start in range(0, len(matrix), CACHED_ROWS):
        block = matrix[start : start + CACHED_ROWS]
        of_columns += block.sum(0)
        block.sum(1, out=of_rows[start : start + CACHED_ROWS])


@default_modes()
def checksums(tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """Returns the checksums of each tensor's pieces. It waits once for each GPU."""
    return checksums_of_pieces([pieces_of(tensor) for tensor in tensors])


class KnownChecksums:
    """The checksums of tensors that nothing has changed since. It holds those, so that no other gets their memory."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[torch.Tensor, tuple[int, ...]]] = {}

    def add(self, known: Iterable[tuple[torch.Tensor, tuple[int, ...]]]) -> None:
        self._known |= {memory_of(tensor): (tensor, sums) for tensor, sums in known}

    def of(self, groups: Sequence[Sequence[Piece | Joined]]) -> list[tuple[int, ...]]:
        """Returns the checksums of each group, which has a tensor's pieces or joins several. It reads the unknown."""
        keys = (memory_of(group[0].tensor) if group and isinstance(group[0], Piece) else None for group in groups)
        found = list(map(self._known.get, keys))
        read = iter(checksums_of_pieces([group for group, known in zip(groups, found, strict=True) if not known]))
        return [known[1] if known else next(read) for known in found]


@default_modes()
def checksums_of_pieces(groups: Sequence[Sequence[Piece | Joined]]) -> list[tuple[int, ...]]:
    queued = {device: of_device.result() for device, of_device in queue_checksums(groups).items()}
    results = {device: iter(result.tolist()) for device, result in queued.items()}
    return [tuple(next(results[piece.device]) for piece in group) for group in groups]


def queue_checksums(groups: Sequence[Sequence[Piece | Joined]]) -> dict[torch.device, Checksums]:
    """Queues all reads of each device's pieces, in their order. The pieces may change after those."""
    by_device = defaultdict(list)
    for piece in itertools.chain.from_iterable(groups):
        by_device[piece.device].append(piece)
    queued = {device: Checksums(pieces) for device, pieces in by_device.items()}
    for device, pieces in by_device.items():
        for piece in pieces:
            queued[device].add(piece)
    return queued


@functools.cache
def weights_on(device: torch.device) -> torch.Tensor:
    """Makes odd numbers that look random, with the SplitMix64 mixer.

    They are made on the device, since a copy to it would block.
    """
    count = 2 * (2 * COLUMNS + LARGEST_PIECE // ROW_BYTES)
    weights = torch.arange(1, count + 1, device=device) * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        weights = (weights ^ (weights >> shift)) * factor
    return (weights ^ (weights >> 31)) | 1


def _copy_elements(source: torch.Tensor, first: int, destination: torch.Tensor) -> None:
    """Fills a flat tensor with the elements of one of any layout, from the element `first` on."""
    count = len(destination)
    if source.dim() <= 1:
        destination.copy_(source.reshape(-1)[first : first + count])
        return
    inner = math.prod(source.shape[1:])
    for start, end in _split_at_rows(first, first + count, inner):
        part = destination[start - first : end - first]
        if start % inner or end % inner:
            _copy_elements(source[start // inner], start % inner, part)
        else:
            part.view(-1, *source.shape[1:]).copy_(source[start // inner : end // inner])


def _split_at_rows(start: int, end: int, row: int) -> Iterable[tuple[int, int]]:
    """Splits a range into up to three runs: the rest of a row, whole rows, and the beginning of a row."""
    first_whole = min(end, -(-start // row) * row)
    last_whole = max(first_whole, end // row * row)
    return [run for run in ((start, first_whole), (first_whole, last_whole), (last_whole, end)) if run[0] < run[1]]
