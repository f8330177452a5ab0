"""Finds whether the lines between two iterators have changed a weight or a buffer, by however little."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from ...proofs.weights import Trained
from ...rank.modes import default_modes
from ...state.bundles import bundles_of
from ...state.checksums import queue_checksums
from ...state.tensors import dense_parts, is_dtensor


class WeightChecksums(NamedTuple):
    """Each list has a tensor for each device.

    Buffers count apart, since DDP changes them at the first pass of an evaluation, when it sends out those of rank 0.
    """

    weights: list[torch.Tensor]
    buffers: list[torch.Tensor]

    @default_modes()
    def changes_since(self, earlier: "WeightChecksums") -> set[str]:
        """Returns the names of the fields that differ. It waits for the GPUs."""
        return {
            field
            for field, ours, theirs in zip(self._fields, self, earlier, strict=True)
            if [sums.tolist() for sums in ours] != [sums.tolist() for sums in theirs]
        }


class WeightReader:
    """It reads frozen weights too, so that freezing some changes nothing."""

    def __init__(self, trained: Trained) -> None:
        self._trained, self._shards = trained, dict[str, torch.Tensor]()
        self._weights()  # This notes FSDP's shards.

    @default_modes()
    def checksums(self) -> WeightChecksums:
        """It only queues the work."""
        return WeightChecksums(_checksums(self._weights()), _checksums(self._trained.buffers().values()))

    def _weights(self) -> Iterable[torch.Tensor]:
        """An evaluation may leave a gathered copy in the place of FSDP's shard. The shard is what counts."""
        named: dict[str, torch.Tensor] = {}
        for name, holder in self._trained.holders.items():
            named.update(holder.named_parameters(name) if isinstance(holder, nn.Module) else [(name, holder)])
        self._shards |= {name: weight for name, weight in named.items() if is_dtensor(weight)}
        return (named | self._shards).values()


def _checksums(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    parts = [part for tensor in tensors for part in dense_parts(tensor) if part.untyped_storage().nbytes()]
    bundles = bundles_of({str(index): part for index, part in enumerate(parts)})
    return [of_device.result() for of_device in queue_checksums([bundle.pieces() for bundle in bundles]).values()]
