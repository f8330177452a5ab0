"""The adapter for any stateful object, which is the base of the others, and those for tensors and plain attributes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...checkpoints.loop_files import TreePath, leaves, map_leaves
from ..tensors import SavedTensor, is_dtensor

LiveObjects = Callable[[], dict[tuple[Any, ...], Any]]


@dataclass
class SavedPart:
    """What was saved of one part. Each tensor in `state` is a SavedTensor."""

    state: Any
    description: dict[str, Any]
    resized: bool  # The gang has another number of ranks now.
    from_cpu: bool  # None of its ranks' tensors was on a GPU.

    def build(self, tensor_for: Callable[[SavedTensor, TreePath], Any]) -> Any:
        """Builds a state to load, with the tensors that the function gives."""

        def leaf(value: Any, path: TreePath) -> Any:
            return tensor_for(value, path) if isinstance(value, SavedTensor) else _copy_of_list(value)

        return map_leaves(self.state, (), leaf)


class Adapter:
    """Keeps any object that has `state_dict` and `load_state_dict`. It is also the base of the other adapters."""

    holds_weights = False
    shows_its_restore = True  # Just after a restore, `state` gives what was restored.

    def __init__(self, name: str, part: Any) -> None:
        self.name, self.part = name, part

    def state(self) -> Any:
        return self.part.state_dict()

    def describe(self) -> dict[str, Any]:
        """Returns what a restore needs beside the state. It is called after `state`."""
        is_scheduler = isinstance(self.part, torch.optim.lr_scheduler.LRScheduler)
        return {"kind": type(self.part).__name__ if is_scheduler else "object"}

    def misfits(self, saved: SavedPart) -> Iterator[str]:
        """Yields the reasons why the saved part cannot be restored. It changes nothing."""
        yield from ()

    def restore(self, saved: SavedPart) -> None:
        """The object's tensors may be views of anything, so only its own `load_state_dict` may overwrite them.

        It first gets the state in host memory. An object that copies is then restored. One that keeps what it is given
        has let go of its device tensors, which makes room for the new ones.
        """
        sharded = {path: leaf for path, leaf in leaves(self.state()).items() if is_dtensor(leaf)}
        devices = self._devices()
        wanted = {
            path: devices.get(path, leaf.device) if saved.from_cpu else leaf.device
            for path, leaf in leaves(saved.state).items()
            if isinstance(leaf, SavedTensor)
        }
        if any(device.type != "cpu" for device in devices.values()):
            with contextlib.suppress(RuntimeError):  # It may insist on device tensors.
                self._load(saved.build(lambda tensor, path: tensor.new(torch.device("cpu"), like=sharded.get(path))))
                if self._devices() == wanted:
                    return
        self._load(saved.build(lambda tensor, path: tensor.new(wanted[path], like=sharded.get(path))))

    def replaying(self) -> contextlib.AbstractContextManager[object]:
        """Lasts from the restore at the loop's entry until the code has come back to the saved position."""
        return contextlib.nullcontext()

    def _devices(self) -> dict[TreePath, torch.device]:
        return {path: leaf.device for path, leaf in leaves(self.state()).items() if isinstance(leaf, torch.Tensor)}

    def _load(self, state: Any) -> None:
        """Loads a state. An inner object with a state of its own, such as a chained scheduler, is loaded in place."""
        live = {path: leaf for path, leaf in leaves(self.state()).items() if is_stateful(leaf)}

        def in_place(value: Any, path: TreePath) -> Any:
            if path not in live or type(live[path]) is not type(value) or live[path] is value:
                return value
            live[path].load_state_dict(value.state_dict())
            return live[path]

        self.part.load_state_dict(map_leaves(state, (), in_place))


class TensorAdapter(Adapter):
    def __init__(self, name: str, part: torch.Tensor) -> None:
        super().__init__(name, part)
        self.holds_weights = part.requires_grad

    def state(self) -> Any:
        return self.part

    def describe(self) -> dict[str, Any]:
        return {"kind": "tensor", "requires_grad": [self.part.requires_grad]}

    def misfits(self, saved: SavedPart) -> Iterator[str]:
        return tensor_misfits(self.name, saved.state, self.part)

    def restore(self, saved: SavedPart) -> None:
        if isinstance(saved.state, SavedTensor):
            saved.state.copy_to(self.part)
        else:
            self.part.copy_(saved.state)
        set_requires_grad([self.part], saved)


class AttributesAdapter(Adapter):
    """Numbers that an object holds in its attributes, and that no `state_dict` has."""

    def __init__(self, name: str, part: Any, attributes: list[str]) -> None:
        super().__init__(name, part)
        self._attributes = [name for name in attributes if hasattr(part, name)]

    def state(self) -> dict[str, Any]:
        return {name: getattr(self.part, name) for name in self._attributes}

    def _load(self, state: Any) -> None:
        for name, value in state.items():
            setattr(self.part, name, value)


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _copy_of_list(value: Any) -> Any:
    """Copies a list, since the object that loads it may go on to change it."""
    return value.copy() if type(value) is list else value


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def tensor_misfits(name: str, saved: Any, live: Any) -> Iterator[str]:
    if isinstance(saved, SavedTensor) and not saved.is_lazy and isinstance(live, torch.Tensor):
        if shape_of(live) not in (None, saved.shape):
            yield f"{name} was saved with shape {saved.shape}, but has {shape_of(live)} now"
        if saved.dtype != live.dtype:
            yield f"{name} was saved as {saved.dtype}, but is {live.dtype} now"


def set_requires_grad(tensors: list[torch.Tensor], saved: SavedPart) -> None:
    for tensor, wanted in zip(tensors, saved.description.get("requires_grad", ()), strict=False):
        if tensor.requires_grad != wanted and tensor.is_leaf:
            tensor.requires_grad = wanted
