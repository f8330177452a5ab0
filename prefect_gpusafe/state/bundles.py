"""Groups a state's small tensors, so that the work on it follows its bytes, and not its count of tensors."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..checkpoints.snapshots import Shapes
from .checksums import LARGEST_PIECE, Joined, Piece, pieces_of

LARGEST_MEMBER, LARGEST_BUNDLE = 1 << 20, 16 << 20
TINY = 16 << 10  # These are kept apart. Batch norm's buffers change in each step, and differ from rank to rank.
_JOINABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


class Bundle(NamedTuple):
    """One tensor, or small ones of one dtype and device. Its bytes are theirs, end to end."""

    shapes: Shapes
    tensors: list[torch.Tensor]  # Several are flat. A clone has one in the place of all.
    nbytes: int

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def dtype(self) -> str:
        return str(self.tensors[0].dtype).removeprefix("torch.")

    def pieces(self, piece_size: int = LARGEST_PIECE) -> Sequence[Piece | Joined]:
        if len(self.tensors) > 1:
            return [Joined(self.tensors, self.nbytes)]
        return pieces_of(self.tensors[0], piece_size if len(self.shapes) == 1 else LARGEST_PIECE)

    def clone(self) -> "Bundle":
        return self._replace(tensors=[torch.cat(self.tensors) if len(self.tensors) > 1 else self.tensors[0].clone()])

    def digest(self, piece_size: int, checksums: Sequence[int]) -> int:
        """Returns a number that stands for its keys, shapes, dtype and bytes."""
        facts = repr((self.shapes, self.dtype, piece_size, tuple(checksums)))
        return int.from_bytes(hashlib.blake2b(facts.encode(), digest_size=8).digest())


def bundles_of(
    tensors: Mapping[str, torch.Tensor], kind_of: Callable[[str], Hashable] = lambda key: None
) -> list[Bundle]:
    """Groups small tensors of the same kind, dtype and device. Any other tensor is a bundle by itself."""
    bundles, groups = [], dict[Hashable, list[tuple[str, torch.Tensor, int]]]()
    for key, tensor in tensors.items():
        size, dtype = tensor.nbytes, tensor.dtype
        if 0 < size <= LARGEST_MEMBER and dtype in _JOINABLE and tensor.is_contiguous():
            groups.setdefault((kind_of(key), tensor.device, dtype, size < TINY), []).append((key, tensor, size))
        else:
            bundles.append(Bundle({key: tuple(tensor.shape)}, [tensor], size))
    for members in groups.values():
        shapes, flat, filled = Shapes(), list[torch.Tensor](), 0
        for key, tensor, size in members:
            if filled + size > LARGEST_BUNDLE:
                bundles.append(Bundle(shapes, flat, filled))
                shapes, flat, filled = {}, [], 0
            shapes[key] = shape = tuple(tensor.shape)
            flat.append(tensor if len(shape) == 1 else tensor.flatten())
            filled += size
        bundles.append(Bundle(shapes, flat, filled))
    return bundles
