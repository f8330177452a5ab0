"""The objects that a loop saves: their state as a tree and its tensors, and the way back."""

import contextlib
import copy
import functools
import io
import pickle
import sys
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...checkpoints.loop_files import TENSOR, TreePath, map_leaves
from .. import gpu_work
from ..modes import default_modes, without_autograd

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
SAMPLED_ELEMENTS = 2048


@dataclass(frozen=True)
class Captured:
    """The tensors are the live ones, or for a sharded one this rank's shard."""

    tree: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    @default_modes()
    def tree_bytes(self, **more: Any) -> bytes:
        buffer = io.BytesIO()
        torch.save(self.tree | more, buffer)
        return buffer.getvalue()

    @default_modes()
    def fingerprint(self) -> tuple[Any, ...]:
        """Changes when the state does, without reading large tensors in full."""
        marks = [(version(tensor), sample(tensor, SAMPLED_ELEMENTS)) for tensor in self.tensors.values()]
        return pickle.dumps(self.tree), *marks


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def sample(tensor: torch.Tensor, elements: int) -> int:
    flat = tensor.reshape(-1)
    picked = flat[:: max(1, len(flat) // elements)].cpu().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(picked.view(torch.uint8).numpy().data)


class State:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        for name, part in parts.items():
            if not (
                isinstance(part, torch.Tensor) or all(hasattr(part, one) for one in ("state_dict", "load_state_dict"))
            ):
                raise TypeError(
                    f"resumable({name}=...) is a {type(part).__name__}. Give a tensor, or an object with state_dict() "
                    "and load_state_dict(). Keep a number in a tensor, and change that in place."
                )
        self.parts = dict(parts)
        self.optimizers = {name: part for name, part in parts.items() if isinstance(part, Optimizer)}
        self.stepped: set[str] = set(self.optimizers)  # since the present step began

    def watch_optimizers(self, hooks: contextlib.ExitStack) -> None:
        for name, optimizer in self.optimizers.items():
            hooks.callback(optimizer.register_step_post_hook(functools.partial(self._note_step, name)).remove)

    def fingerprints(self) -> dict[str, tuple[Any, ...]]:
        return {name: self.capture([name]).fingerprint() for name in self.parts}

    def capture(self, names: Iterable[str] | None = None) -> Captured:
        """It waits for the GPUs, whose other streams may still be writing the state."""
        parts = self.parts if names is None else {name: self.parts[name] for name in names}
        gpus = gpu_work.own_gpus()
        tensors: dict[str, torch.Tensor] = {}
        keys: dict[tuple[Any, ...], str] = {}

        def to_stub(value: Any, path: TreePath) -> Any:
            sharded = is_dtensor(value)
            if not (sharded or _is_plain(value)):
                return value
            local = (value.to_local() if sharded else value).detach()
            key = "/".join(map(str, path[1:] if path[0] == "state" else path))
            while key in tensors:
                key += "'"
            if local.numel():  # tied weights are stored once
                key = keys.setdefault((local.device, local.data_ptr(), local.dtype, local.shape, local.stride()), key)
            tensors.setdefault(key, local)
            stub: dict[str, Any] = {TENSOR: key, "device": local.device.type}
            if local.is_cuda and local.device.index in gpus[1:]:
                stub["gpu"] = gpus.index(local.device.index)
            return stub | {"offset": shard_offset(value), "shape": tuple(value.shape)} if sharded else stub

        tree = {
            "state": {name: self.state_of(name) for name in parts},
            "kinds": {name: describe(part) for name, part in parts.items()},
            "training": {name: [one.training for one in modules(part)] for name, part in parts.items()},
            # Gradients that no step has used yet are being accumulated.
            "gradients": {
                name: {index: one.grad for index, one in enumerate(parameters(optimizer)) if one.grad is not None}
                for name, optimizer in self.optimizers.items()
                if name in parts and name not in self.stepped
            },
        }
        gpu_work.finish()
        with default_modes():
            return Captured(map_leaves(tree, (), to_stub), tensors)

    def state_of(self, name: str) -> Any:
        part = self.parts[name]
        if isinstance(part, torch.Tensor):
            return part
        state = part.state_dict()
        if isinstance(part, nn.Module):
            return dict(zip(plain_keys(part, state), state.values(), strict=True))
        return state

    @without_autograd()
    def load(self, name: str, state: Any) -> None:
        """For any part but a tensor."""
        part = self.parts[name]
        if isinstance(part, nn.Module):
            own = copy.copy(part.state_dict())  # which has the wrappers' prefixes, and the layers' versions
            own.update({key: state[plain] for key, plain in zip(own, plain_keys(part, own), strict=True)})
            part.load_state_dict(own)
        else:
            part.load_state_dict(state)

    def _note_step(self, name: str, *_: Any) -> None:
        self.stepped.add(name)


def describe(part: Any) -> dict[str, Any]:
    """What must be the same for a saved state to fit, beside the shapes of its tensors."""
    if isinstance(part, Optimizer):
        groups = [[tuple(one.shape) for one in group["params"]] for group in part.param_groups]
        return {"kind": type(part).__name__, "groups": groups}
    if isinstance(part, torch.optim.lr_scheduler.LRScheduler):
        return {"kind": type(part).__name__}
    return {
        "kind": "module" if isinstance(part, nn.Module) else "tensor" if isinstance(part, torch.Tensor) else "object"
    }


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def modules(part: Any) -> list[nn.Module]:
    """Without the wrappers."""
    found = part.modules() if isinstance(part, nn.Module) else ()
    return [module for module in found if not any(_is_wrapper(module, name) for name in module._modules)]


def plain_keys(module: nn.Module, state: Mapping[str, Any]) -> list[str]:
    """Without the prefixes of DDP, torch.compile and the like."""
    keys = []
    for key in state:
        owner: Any = module
        kept = []
        for name in key.split("."):
            while owner is not None and name not in owner._modules and (hidden := _wrapped_by(owner)):
                owner = hidden  # this wrapper leaves its prefix out by itself
            if not (owner is not None and _is_wrapper(owner, name)):
                kept.append(name)
            owner = owner._modules.get(name) if owner is not None else None
        keys.append(".".join(kept))
    return keys


def _is_wrapper(module: nn.Module, child: str) -> bool:
    return child in _WRAPPED or (
        child == "module" and isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    )


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    return next((child for name, child in module._modules.items() if _is_wrapper(module, name)), None)


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def shard_offset(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def _is_plain(value: Any) -> bool:
    """Any other tensor stays in the tree."""
    dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    return dense and not (value.is_quantized or value.is_nested or value.is_meta)
