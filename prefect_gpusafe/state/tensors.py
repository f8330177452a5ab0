"""The kinds of tensor that a state may hold, and how a saved one gets back into a live one."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn

from ..checkpoints.loop_files import TENSOR, SavedRank, TreePath, rebuild
from ..common import torch_private
from ..rank import gpu_work
from ..rank.modes import default_modes

_ORDINARY = (torch.Tensor, nn.Parameter)

JUDGED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # Only these are checked for NaN.


def is_dtensor(value: object) -> bool:
    if type(value) in _ORDINARY:
        return False
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_shard(tensor: Any) -> torch.Tensor:
    return torch_private.shard_of(tensor) if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def shard_offset(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def inner_names(tensor: Any) -> list[str]:
    """Returns the attributes that hold the tensors of a wrapper subclass, such as a float8 weight."""
    return list(tensor.__tensor_flatten__()[0]) if hasattr(type(tensor), "__tensor_flatten__") else []


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor's elements lie in its own memory.

    Any other, such as a sparse one, is pickled with the tree.
    """
    if type(tensor) not in _ORDINARY and (
        nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def is_ordinary(value: Any) -> bool:
    """Returns whether a value is a dense tensor of one of torch's two usual classes, as nearly all are."""
    return type(value) in _ORDINARY and is_dense(value)


def plain_view(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of a dense tensor, without its subclass and its graph."""
    if type(tensor) in _ORDINARY:
        return tensor.detach()
    with torch_private.without_subclasses():
        return tensor.detach()


def dense_parts(value: Any) -> list[torch.Tensor]:
    """Returns the tensors that hold the bytes of this rank's part of a tensor of any kind."""
    if not isinstance(value, torch.Tensor):
        return []
    if is_dense(value):
        return [plain_view(value)]
    return [part for name in inner_names(value) for part in dense_parts(getattr(value, name))]


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for two live dense tensors if they show the same elements in the same order."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def copy_into(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Does what `copy_` does, for tensors of one shape and dtype.

    memmove is up to twice as fast as one of torch's threads.
    """
    plain = all(tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() for tensor in (destination, source))
    if not plain or torch.get_num_threads() > 1 or destination.nbytes != source.nbytes:
        destination.copy_(source)
    else:
        ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)


def to_local_gpu(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
    """Serves as the `map_location` for the tensors that were pickled within other objects."""
    gpus = gpu_work.local_gpus()
    if not (gpus and location.startswith("cuda")):
        return storage
    ordinal = torch.device(location).index
    return storage.cuda(ordinal if ordinal in gpus else gpus[0])  # type: ignore[return-value]


class SavedTensor:
    """A tensor of a saved state, which is read only when it is needed. It may have been sharded otherwise."""

    def __init__(self, saved: SavedRank, stub: dict[str, Any], path: TreePath) -> None:
        self._saved, self._stub, self._path = saved, stub, path
        self.is_lazy, self.is_sharded = bool(stub.get("lazy")), "offset" in stub
        self._parts = {
            name: SavedTensor(saved, part, (*path, "parts", name)) for name, part in stub.get("parts", {}).items()
        }
        dense = None if stub[TENSOR] is None else saved.tensors[stub[TENSOR]]
        self.shape = tuple(stub.get("shape", () if dense is None else dense.shape))
        self.dtype: torch.dtype | None = stub.get("dtype") if dense is None else dense.dtype

    @property
    def device(self) -> torch.device:
        """The GPU with the same index among this rank's as when it was saved, or the CPU."""
        if self._parts:
            return next(iter(self._parts.values())).device
        gpus = gpu_work.local_gpus()
        if self._stub.get("device", "cpu") == "cpu" or not gpus:
            return torch.device("cpu")
        return torch.device("cuda", gpus[min(self._stub.get("gpu", 0), len(gpus) - 1)])

    def fits(self, live: Any) -> bool:
        """Returns whether the saved tensor can be copied into the live one."""
        if self.is_lazy or not isinstance(live, torch.Tensor) or nn.parameter.is_lazy(live):
            return False
        if (tuple(live.shape), live.dtype) != (self.shape, self.dtype):
            return False
        local = local_shard(live)
        if self._parts:
            return set(inner_names(local)) == self._parts.keys()
        if not is_dense(local):
            return False
        return not any(stride == 0 and size > 1 for stride, size in zip(local.stride(), local.shape, strict=True))

    def pairs(
        self, live: torch.Tensor, offset: tuple[int, ...] | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields each dense part of a live tensor of this shape, with the saved values that belong there."""
        local = local_shard(live)
        offset = shard_offset(live) if is_dtensor(live) else offset
        if not self._parts:
            for part in dense_parts(local)[:1]:  # An older release saved no wrapper in parts.
                yield part, self._block(offset, tuple(part.shape))
        for name, saved in self._parts.items():
            yield from saved.pairs(getattr(local, name), offset if "offset" in saved._stub else None)

    @default_modes()
    def copy_to(self, live: torch.Tensor) -> torch.Tensor:
        for destination, values in self.pairs(live):
            with torch.inference_mode() if destination.is_inference() else contextlib.nullcontext():
                copy_into(destination, values)
        return live

    @default_modes()
    def new(self, device: torch.device | None = None, *, like: Any = None) -> torch.Tensor:
        """Makes a new tensor of the saved values. It is sharded and laid out as `like`, if that has its shape."""
        device = device or self.device
        has_shape = isinstance(like, torch.Tensor) and not nn.parameter.is_lazy(like) and like.shape == self.shape
        if has_shape and is_dtensor(like) and (self.shape or "offset" in self._stub):
            local = self._new_local(like.device, shard_offset(like), tuple(local_shard(like).shape))
            sharding = {"shape": like.shape, "stride": like.stride(), "run_check": False}
            from_local = sys.modules["torch.distributed.tensor"].DTensor.from_local
            return cast(torch.Tensor, from_local(local, like.device_mesh, like.placements, **sharding))
        if has_shape and is_dense(like) and "class" not in self._stub:
            return self.copy_to(torch.empty_like(plain_view(like), dtype=self.dtype, device=device))
        return self._new_local(device, None, self.shape)

    def _new_local(self, device: torch.device, offset: tuple[int, ...] | None, size: tuple[int, ...]) -> torch.Tensor:
        if not self._parts:
            return rebuild(self._stub, self._block(offset, size).to(device, copy=True), size)
        parts = {
            name: part._new_local(device, offset, size) if "offset" in part._stub else part.new(device)
            for name, part in self._parts.items()
        }
        return rebuild(self._stub, parts, size)

    def _block(self, offset: tuple[int, ...] | None, size: tuple[int, ...]) -> torch.Tensor:
        return self._saved.block(self._stub, self._path, offset or (0,) * len(size), size)


def sum_of(part: torch.Tensor) -> torch.Tensor:
    """Sums a tensor without overflow in float16. The sum is finite only if all values are."""
    return part.sum(dtype=torch.float32 if part.dtype == torch.float16 else None)
