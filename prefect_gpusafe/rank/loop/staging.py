"""Moves a captured state into snapshot memory, while the next forward and backward pass run.

The state's checksums are queued on the training's stream, so they describe it as it was at the boundary. A side stream
later copies each piece into a small buffer on the GPU, takes the checksum of that buffer, and copies the buffer to the
host. So a piece counts only if the very bytes that reached the host are those of the boundary.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from .. import gpu_work
from .arena import Arena
from .checksums import LARGEST_PIECE, Checksums, Piece, pieces_of
from .state import Captured
from .tensors import copy_into

CLONED_BYTES = 4 << 20  # The clones may take this much on the GPUs in all, and as much on the host.
SMALLEST_PIECE = 64 << 10
PIECES_PER_RANK = 16


class Transfer(NamedTuple):
    """One piece that this rank copies."""

    key: str
    piece: int  # its index among those of its tensor
    arena: Arena
    offset: int


def piece_size_for(total_bytes: int, local_ranks: int) -> int:
    """Small enough that a node's ranks get even shares, and the buffer on the GPU stays small beside the state."""
    wanted = total_bytes // (PIECES_PER_RANK * local_ranks)
    return max(SMALLEST_PIECE, min(LARGEST_PIECE, 1 << max(0, wanted.bit_length() - 1)))


class _Readback:
    """Checksums on their way to the host, after the work that is on the current stream now."""

    def __init__(self, checksums: Checksums) -> None:
        result = checksums.result()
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
        start_finite_check: Callable[[], Callable[[], str | None]],
    ) -> None:
        """`changes_early` has the keys of the tensors that may change before an optimizer's next step."""
        tensors = dict(captured.tensors)
        if gpu_work.local_gpus() and any(one.is_cpu and one.is_pinned() for one in tensors.values()):
            gpu_work.finish()  # A copy into pinned memory may be under way, and only the host can wait for that.
        gpu_work.order_after_other_streams()
        cloned = _small_ones(
            {
                key: one
                for key, one in tensors.items()
                if one.is_cpu or key not in captured.optimized or key in changes_early
            }
        )
        self.tensors = tensors | {key: tensors[key].clone() for key in cloned}
        # The training must not go on until these are copied.
        self.early = {
            key for key, one in tensors.items() if (one.is_cpu or key in changes_early) and one.numel()
        } - cloned
        self.is_on_gpu = any(one.is_cuda for one in tensors.values())
        self.pieces = {key: pieces_of(tensor, piece_size) for key, tensor in self.tensors.items()}
        self._frozen = [(pieces_of(tensor), expected) for tensor, expected in captured.frozen]
        self._piece_size = piece_size

        self._not_finite = start_finite_check()  # Its result is on the host before the checksums are.
        checksums: dict[torch.device, Checksums] = {}
        for of_tensor in (*self.pieces.values(), *(pieces for pieces, _ in self._frozen)):
            for piece in of_tensor:
                device = piece.tensor.device
                (checksums.get(device) or checksums.setdefault(device, Checksums(device))).add(piece)
        self._at_boundary = {device: _Readback(one) for device, one in checksums.items()}
        self._checksums: dict[str, list[int]] = {}
        self._in_flight: list[tuple[list[Transfer], _Readback]] = []
        self.frozen_has_changed = self.is_not_finite = False

    def wait_for_digests(self) -> dict[str, int]:
        """Returns a number for each key, which stands for the key and its tensor's dtype, shape and bytes."""
        found = {device: iter(readback.wait()) for device, readback in self._at_boundary.items()}

        def take(pieces: list[Piece]) -> list[int]:
            return [next(found[piece.tensor.device]) for piece in pieces]

        self.is_not_finite = self._not_finite() is not None
        self._checksums = {key: take(pieces) for key, pieces in self.pieces.items()}
        self.frozen_has_changed = any([tuple(take(pieces)) != expected for pieces, expected in self._frozen])  # noqa: C419
        facts = {
            key: (key, one.dtype, one.shape, self._piece_size, self._checksums[key])
            for key, one in self.tensors.items()
        }
        return {
            key: int.from_bytes(hashlib.blake2b(repr(one).encode(), digest_size=8).digest())
            for key, one in facts.items()
        }

    def copy(
        self, transfers: Sequence[Transfer]
    ) -> tuple[list[tuple[int, torch.cuda.Event]], list[tuple[int, torch.cuda.Event]]]:
        """Host tensors are copied when it returns. Each GPU gets two events: after the early copies, and after all."""
        by_device = defaultdict(list)
        for transfer in sorted(transfers, key=lambda one: one.key not in self.early):
            by_device[self.tensors[transfer.key].device].append(transfer)
        after_early, after_all = [], []
        for device, on_device in by_device.items():
            if device.type == "cuda":
                early, every = self._copy_from_gpu(device, on_device)
                after_early.append((device.index, early))
                after_all.append((device.index, every))
        for transfer in by_device[torch.device("cpu")]:
            piece = self.pieces[transfer.key][transfer.piece]
            destination = transfer.arena.view(transfer.offset, piece.size)
            if (data := piece.in_place()) is None:
                piece.copy_to(destination)
            else:
                copy_into(destination, data)
        return after_early, after_all

    def wait_for_torn(self) -> set[str]:
        """Waits for the copies. Returns the keys of the tensors that changed before they were copied."""
        return {
            transfer.key
            for transfers, readback in self._in_flight
            for transfer, checksum in zip(transfers, readback.wait(), strict=True)
            if checksum != self._checksums[transfer.key][transfer.piece]
        }

    def _copy_from_gpu(
        self, device: torch.device, transfers: list[Transfer]
    ) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        """The host has seen the boundary's checksums, so the side stream has nothing to wait for."""
        pieces = [self.pieces[transfer.key][transfer.piece] for transfer in transfers]
        with torch.cuda.device(device), torch.cuda.stream(stream := _side_stream(device)):
            buffer = torch.empty(max(piece.size for piece in pieces), dtype=torch.uint8, device=device)
            checksums, after_early = Checksums(device), stream.record_event()
            for transfer, piece in zip(transfers, pieces, strict=True):
                data = piece.copy_to(buffer)
                if transfer.key in self.early:
                    after_early.record(stream)
                checksums.add_bytes(data)
                for run, destination in transfer.arena.runs(transfer.offset, piece.size):
                    destination.copy_(data[run], non_blocking=True)

            readback = _Readback(checksums)
        self._in_flight.append((transfers, readback))
        assert readback.event
        return after_early, readback.event


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _small_ones(tensors: dict[str, torch.Tensor]) -> set[str]:
    """Chooses the tensors to clone, such as batch norm's buffers.

    For those, a clone costs less than waiting for their copy.
    """
    chosen, used = set(), {True: 0, False: 0}
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].nbytes):
        used[tensor.is_cpu] += tensor.nbytes
        if used[tensor.is_cpu] <= CLONED_BYTES:
            chosen.add(key)
    return chosen
