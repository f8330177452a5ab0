"""The adapters for a module, whole or only as far as it trains."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...checkpoints.loop_files import TreePath
from ...common import torch_private
from ...rank.modes import default_modes
from ..checksums import checksums
from ..tensors import SavedTensor, dense_parts, is_dtensor
from .base import Adapter, SavedPart, set_requires_grad, shape_of, tensor_misfits


@dataclass(frozen=True)
class Trainable:
    """What `trainable()` gives."""

    module: nn.Module


def trainable(module: nn.Module) -> Trainable:
    """Makes `resumable` keep only a module's buffers and the parameters that train, under their own names.

    The frozen rest is not stored. A resume checks that your code has built it the same.

    Example:
        with me.resumable(model=trainable(lora_model), optimizer=optimizer) as loop:
            ...
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"trainable() takes a torch.nn.Module, not a {type(module).__name__}.")
    return Trainable(module)


class ModuleAdapter(Adapter):
    """Keeps a module. Its keys are stored without the prefixes of DDP, torch.compile and the like."""

    holds_weights = True

    def __init__(self, name: str, part: nn.Module) -> None:
        super().__init__(name, part)
        self._buffers_at_entry = self._buffer_shapes()
        self._plain_keys: dict[str, str] = {}  # as of the last state, by that one's own keys

    def state(self) -> dict[str, Any]:
        return self._whole_state()

    def describe(self) -> dict[str, Any]:
        at_entry = self._buffers_at_entry
        return {
            "kind": "module",
            "training": self.modes(),
            "requires_grad": [parameter.requires_grad for parameter in self.part.parameters()],
            "resized": {
                key: at_entry.get(key) for key, now in self._buffer_shapes().items() if now != at_entry.get(key)
            },
        }

    def misfits(self, saved: SavedPart) -> Iterator[str]:
        live, resizes = self._whole_state(), self._resized_buffers(saved)
        known = saved.state.keys() | saved.description.get("frozen", {}).keys()
        yield from (f"{self.name}.{key} is not in the checkpoint" for key in live if key not in known)
        for key in known - resizes:
            if key not in live:
                yield f"the checkpoint has {self.name}.{key}, which was not given"
        for key, value in saved.state.items():
            if key in live and key not in resizes and not key.endswith("_extra_state"):
                yield from tensor_misfits(f"{self.name}.{key}", value, live[key])

    def restore(self, saved: SavedPart) -> None:
        self._resize_buffers(saved)
        wrapped = copy.copy(self.part.state_dict())  # It has the wrappers' prefixes, and the layers' versions.
        keys = dict(zip(plain_keys(self.part, list(wrapped)), wrapped, strict=True))

        def tensor_for(tensor: SavedTensor, path: TreePath) -> Any:
            live = wrapped[keys[path[0]]] if len(path) == 1 else None
            if tensor.is_lazy:
                return live
            if path[0].endswith("_extra_state"):
                return tensor.new(like=live)
            return tensor.copy_to(live) if tensor.fits(live) else tensor.new(torch.device("cpu"), like=live)  # type: ignore[arg-type]

        wrapped.update({keys[key]: value for key, value in saved.build(tensor_for).items()})
        if type(self.part).load_state_dict is nn.Module.load_state_dict:
            # The keys are the module's own, yet some layers, such as 4-bit ones, reject those that they write.
            self.part.load_state_dict(wrapped, strict=False)
        else:
            self.part.load_state_dict(wrapped)
        self.set_modes(saved.description["training"])
        set_requires_grad(list(self.part.parameters()), saved)

    def modes(self) -> list[bool]:
        """Returns for each layer whether it is in training mode."""
        return [module.training for module in self._modules()]

    def set_modes(self, modes: Iterable[int]) -> None:
        for module, training in zip(self._modules(), modes, strict=False):
            module.training = bool(training)

    def _whole_state(self) -> dict[str, Any]:
        state = self.part.state_dict()
        if state.keys() != self._plain_keys.keys():
            self._plain_keys = dict(zip(state, plain_keys(self.part, list(state)), strict=True))
        return {self._plain_keys[key]: value for key, value in state.items()}

    def _modules(self) -> list[nn.Module]:
        return [
            module
            for module in self.part.modules()
            if not any(_is_wrapper(module, name) for name in torch_private.children_of(module))
        ]

    def _buffer_shapes(self) -> dict[str, tuple[int, ...] | None]:
        buffers = dict(self.part.named_buffers(remove_duplicate=False))
        return dict(zip(plain_keys(self.part, list(buffers)), map(shape_of, buffers.values()), strict=True))

    def _resized_buffers(self, saved: SavedPart) -> set[str]:
        """Returns the buffers that the training has resized or added.

        Another shape at the start shows an edit of the model.
        """
        if "resized" not in saved.description:  # An older release did not note them.
            return set(self._buffers_at_entry) & set(saved.state)
        then = saved.description["resized"]
        return {key for key in then if key in saved.state and then[key] == self._buffers_at_entry.get(key)}

    def _resize_buffers(self, saved: SavedPart) -> None:
        if not (keys := self._resized_buffers(saved)):
            return
        modules = dict(self.part.named_modules(remove_duplicate=False))
        prefixes = plain_keys(self.part, [f"{name}.*".lstrip(".") for name in modules])
        owners = dict(zip(prefixes, modules.values(), strict=True))  # The innermost comes last.
        for key in keys:
            prefix, _, name = key.rpartition(".")
            owner, value = owners[f"{prefix}.*".lstrip(".")], saved.state[key]
            live = torch_private.buffers_of(owner).get(name)
            if isinstance(value, SavedTensor) and not (value.is_lazy or value.fits(live) or nn.parameter.is_lazy(live)):
                owner.register_buffer(name, value.new(None if live is None else live.device))


class TrainableAdapter(ModuleAdapter):
    """Keeps a module without the parameters that have been frozen and unchanged since the loop was entered."""

    def __init__(self, name: str, part: nn.Module) -> None:
        super().__init__(name, part)
        state = self._whole_state()
        left_out = {
            key: value for key, value in state.items() if dense_parts(value) and not key.endswith("_extra_state")
        }
        self._checksums = _checksums_of({key: left_out[key] for key in left_out.keys() - self._changing()})
        self._sharded = {key for key in self._checksums if is_dtensor(state[key])}
        # The frozen tensors and their checksums, as of the last call of `state`.
        self.frozen: list[tuple[torch.Tensor, tuple[int, ...]]] = []

    def state(self) -> dict[str, Any]:
        state = self._whole_state()
        self._keep(self._changing() | (self._checksums.keys() - state.keys()))
        self.frozen = [
            pair
            for key, expected in self._checksums.items()
            for pair in zip(dense_parts(state[key]), expected, strict=True)
        ]
        return {key: value for key, value in state.items() if key not in self._checksums}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"frozen": dict(sorted(self._checksums.items()))}

    def misfits(self, saved: SavedPart) -> Iterator[str]:
        yield from super().misfits(saved)
        state, then = self._whole_state(), saved.description.get("frozen", {})
        compared = then.keys() & state.keys() - (self._sharded if saved.resized else set())
        for key, now in _checksums_of({key: state[key] for key in sorted(compared)}).items():
            if now != then[key]:
                yield f"the frozen {self.name}.{key}, which trainable() does not store, has changed since the save"

    def restore(self, saved: SavedPart) -> None:
        if "frozen" in saved.description:
            self._keep(saved.state.keys())
        else:  # The whole module was saved, and its frozen weights may differ from those at the entry.
            self._checksums = {}
        super().restore(saved)

    def keep_what_has_changed(self) -> None:
        state = self._whole_state()
        now = _checksums_of({key: state[key] for key in self._checksums if key in state})
        self._keep({key for key in now if now[key] != self._checksums[key]})

    def _keep(self, keys: Any) -> None:
        self._checksums = {key: sums for key, sums in self._checksums.items() if key not in keys}

    def _changing(self) -> set[str]:
        training = [
            name for name, parameter in self.part.named_parameters(remove_duplicate=False) if parameter.requires_grad
        ]
        return {*plain_keys(self.part, training), *self._buffer_shapes()}


@default_modes()
def _checksums_of(values: Mapping[str, Any]) -> dict[str, list[tuple[int, ...]]]:
    parts = {key: dense_parts(value) for key, value in values.items()}
    found = iter(checksums([part for dense in parts.values() for part in dense]))
    return {key: [next(found) for _ in dense] for key, dense in parts.items()}


def plain_keys(module: nn.Module, keys: list[str]) -> list[str]:
    """Returns the keys without the prefixes of DDP, torch.compile and the like."""
    plain = []
    for key in keys:
        owner: Any = module
        kept = []
        for name in key.split("."):
            while owner is not None and name not in torch_private.children_of(owner) and (hidden := _wrapped_by(owner)):
                owner = hidden  # This wrapper leaves its prefix out by itself.
            if not (owner is not None and _is_wrapper(owner, name)):
                kept.append(name)
            owner = torch_private.children_of(owner).get(name) if owner is not None else None
        plain.append(".".join(kept))
    return plain


def _is_wrapper(module: nn.Module, child: str) -> bool:
    return child in torch_private.WRAPPED_CHILDREN or (
        child == "module" and isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    )


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    return next((child for name, child in torch_private.children_of(module).items() if _is_wrapper(module, name)), None)
