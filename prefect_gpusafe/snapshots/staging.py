"""Moves a captured state into snapshot memory, while the next forward and backward pass run.

The state's checksums are queued on the training's stream, so they describe it as it was at the boundary. A side stream
later copies each piece into a small buffer on the GPU, takes the checksum of that buffer, and copies the buffer to the
host. So a piece counts only if the very bytes that reached the host are those of the boundary. The quick check for NaN
reads that buffer too, and so costs the training's stream nothing.

The training waits while tensors on the host are copied. So those are read as little as possible until it goes on.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from ..rank import gpu_work
from ..state.bundles import Bundle, bundles_of
from ..state.captured import Captured
from ..state.checksums import (
    LARGEST_PIECE,
    Checksums,
    Joined,
    Piece,
    checksums,
    checksums_of_pieces,
    pieces_of,
    queue_checksums,
    weights_on,
)
from ..state.tensors import JUDGED, copy_into, sum_of
from .arena import Arena, power_of_two

CLONED_BYTES = 4 << 20  # The clones may take this much on the GPUs in all, and as much on the host.
PIECES_PER_RANK = 16

_Pieces = Sequence[Piece | Joined]


class Transfer(NamedTuple):
    """One piece of which this rank copies all or a part."""

    bundle: int
    piece: int  # its index among those of its bundle
    arena: Arena
    offset: int


def piece_size_for(total_bytes: int, local_ranks: int) -> int:
    """Returns a size at which few pieces span two ranks' stripes, and the buffer on the GPU stays small."""
    return power_of_two(total_bytes // (PIECES_PER_RANK * local_ranks), LARGEST_PIECE)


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


def _read_back(queued: dict[torch.device, Checksums]) -> dict[torch.device, _Readback]:
    return {device: _Readback(of_device.result()) for device, of_device in queued.items()}


def _wait_for_checksums(readbacks: dict[torch.device, _Readback]) -> Callable[[_Pieces], tuple[int, ...]]:
    """Returns a function that gives each group's checksums. It must be asked in the order of the groups."""
    found = {device: iter(readback.wait()) for device, readback in readbacks.items()}
    return lambda pieces: tuple(next(found[piece.device]) for piece in pieces)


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
        self.keys = keys = [next(iter(bundle.shapes)) for bundle in live]  # Each bundle goes by its first.
        early = {
            index for index, bundle in enumerate(live) if bundle.device.type == "cpu" or keys[index] in changes_early
        }
        cloned = _small_ones(live, lambda index: index in early or keys[index] not in captured.optimized)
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
        self._on_host = {index for index, bundle in enumerate(live) if bundle.device.type == "cpu"}
        self._settled = cloned | self._on_host  # Nothing changes these before the thread has read them.
        now = [pieces for index, pieces in enumerate(self.pieces) if index not in self._settled]
        self._at_boundary = queue_checksums([*now, *(pieces for pieces, _ in self._frozen)])
        gpus = {live[index].device for index in cloned - self._on_host} | self._at_boundary.keys()
        for gpu in gpus:
            weights_on(gpu)  # They are made once, and the training's stream must not meet them half made.
        self._after_boundary = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}
        self._copied_on_host: list[Transfer] = []
        self._unread: dict[int, list[int | Piece]] = {}  # by bundle: each piece's checksum, or its copy
        self.checksums: list[tuple[int, ...]] = []  # each bundle's, after `wait_for_digests`
        self._in_flight: list[tuple[list[Transfer], _Readback]] = []
        self._sums: list[torch.Tensor] = []  # of the screened pieces that have been copied, on the host
        self.frozen_has_changed = self.is_not_finite = False

    @property
    def early_on_host(self) -> set[int]:
        return self.early & self._on_host

    def release(self) -> None:
        """Lets go of the clones, and of tensors that the code has replaced."""
        self.bundles, self.pieces, self._frozen, self._frozen_on_host, self._at_boundary = [], [], [], [], {}

    def wait_for_digests(self, unread: Collection[int]) -> list[int]:
        """Returns each bundle's digest. That of an `unread` one stands only for its keys, until `read_copies`."""
        self._unread = {index: [] for index in unread}
        with contextlib.ExitStack() as stack:
            for gpu, event in self._after_boundary.items():
                _side_stream(gpu).wait_event(event)
                stack.enter_context(torch.cuda.stream(_side_stream(gpu)))
            settled = queue_checksums([self.pieces[index] for index in sorted(self._settled - set(unread))])
            readbacks = _read_back(settled), _read_back(self._at_boundary)
        at_boundary, of_settled = map(_wait_for_checksums, reversed(readbacks))  # The later one covers both waits.
        self.is_not_finite = self._not_finite() is not None
        self.checksums = [
            () if index in unread else of_settled(pieces) if index in self._settled else at_boundary(pieces)
            for index, pieces in enumerate(self.pieces)
        ]
        self.frozen_has_changed = any(at_boundary(pieces) != expected for pieces, expected in self._frozen)
        return [bundle.digest(self.piece_size, sums) for bundle, sums in zip(self.bundles, self.checksums, strict=True)]

    def read_copies(self) -> dict[int, int]:
        """Returns the digests of the unread bundles, after `copy`. The training may have gone on."""
        copies = [[piece for piece in pieces if isinstance(piece, Piece)] for pieces in self._unread.values()]
        found = itertools.chain.from_iterable(checksums_of_pieces(copies))
        for index, pieces in self._unread.items():
            self.checksums[index] = tuple(next(found) if isinstance(piece, Piece) else piece for piece in pieces)
        return {index: self.bundles[index].digest(self.piece_size, self.checksums[index]) for index in self._unread}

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
        self._copy_on_host(by_device[torch.device("cpu")])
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
        for transfer in self._copied_on_host:
            for _, copy in transfer.arena.runs(transfer.offset, self.pieces[transfer.bundle][transfer.piece].size):
                self._sums += self._screen(transfer, copy)
        return all(sums.isfinite().all() for sums in self._sums)

    def frozen_on_host_has_changed(self) -> bool:
        """Checks the host's frozen tensors. A dataset may be large, so this runs while the training goes on."""
        return checksums([tensor for tensor, _ in self._frozen_on_host]) != [sums for _, sums in self._frozen_on_host]

    def _copy_on_host(self, transfers: list[Transfer]) -> None:
        """Of an unread bundle, it also reads the pieces that another rank copies in whole or in part."""
        self._copied_on_host, copies = transfers, {}
        for transfer in transfers:
            piece = self.pieces[transfer.bundle][transfer.piece]
            if (data := piece.in_place()) is None:
                data = piece.copy_to(torch.empty(piece.size, dtype=torch.uint8))
            for run, destination in transfer.arena.runs(transfer.offset, piece.size):
                copy_into(destination, data[run])
            if (copy := transfer.arena.own_bytes(transfer.offset, piece.size)) is not None:
                copies[transfer.bundle, transfer.piece] = Piece(copy, 0, piece.size)
        for index, found in self._unread.items():
            for number, piece in enumerate(self.pieces[index]):
                found.append(copies.get((index, number)) or checksums_of_pieces([[piece]])[0][0])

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


def _small_ones(bundles: list[Bundle], comes_first: Callable[[int], bool]) -> set[int]:
    """Chooses the bundles to clone. That costs the training less than their checksums, or than waiting for their copy.

    Those come first that a forward pass may change, such as batch norm's buffers.
    """
    chosen, used = set(), defaultdict[str, int](int)
    for index, bundle in sorted(enumerate(bundles), key=lambda item: (not comes_first(item[0]), item[1].nbytes)):
        if used[bundle.device.type] + bundle.nbytes <= CLONED_BYTES:
            used[bundle.device.type] += bundle.nbytes
            chosen.add(index)
    return chosen
