"""Checks that a saved state fits the loop's objects, and loads it into them."""

import contextlib
import copy
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ...checkpoints.loop_files import TENSOR, LoopCheckpoint, RankState, TreePath, fill, is_stub, map_leaves
from ...errors import StorageError
from .. import gpu_work
from ..modes import default_modes
from .memory import copy_into
from .state import State, describe, is_dtensor, modules, parameters, shard_offset


class Restorer:
    """It restores in place. So a resume takes no more device memory than the training, and CUDA graphs stay valid."""

    def __init__(self, state: State, saved: RankState, others: LoopCheckpoint | None, source: str) -> None:
        """`others` has the other ranks' shards. A snapshot needs none, as it is from the same gang."""
        self._state, self._saved, self._others, self._source = state, saved, others, source
        self.tree = saved.tree

    def restore(self, names: Collection[str]) -> None:
        gpu_work.finish()
        if difference := next(
            self._differences({name: self._state.state_of(name) for name in self._state.parts}), None
        ):
            raise self._misfit(difference)
        for name in names:
            part = self._state.parts[name]
            try:
                self._restore_part(name, part)
            except (KeyError, ValueError, TypeError, IndexError) as error:
                raise self._misfit(f"{name}.load_state_dict() raised {error!r}") from error
            for module, training in zip(modules(part), self.tree["training"][name], strict=False):
                module.training = training
        self._restore_gradients()
        gpu_work.finish()

    def _restore_part(self, name: str, part: Any) -> None:
        if isinstance(part, torch.Tensor):
            if is_stub(saved := self.tree["state"][name]):
                self._overwrite(part, saved, ("state", name))
            else:
                part.detach().copy_(saved)
        elif isinstance(part, torch.optim.Optimizer):
            self._restore_optimizer(name, part)
        elif isinstance(part, nn.Module):
            self._load(name, functools.partial(self._module_tensor, self._state.state_of(name)))
        else:
            self._restore_object(name)

    def _load(self, name: str, tensor_for: Any) -> Any:
        with default_modes():
            state = fill(copy.deepcopy(self.tree["state"][name]), ("state", name), tensor_for)
        self._state.load(name, state)
        return state

    def _module_tensor(self, live: Any, stub: dict[str, Any], path: TreePath) -> torch.Tensor:
        template = _at(live, path[2:])
        if str(path[2]).endswith("_extra_state") or not self._fits(template, stub):
            return self._like(template, stub, path)
        return self._overwrite(template, stub, path)

    def _restore_optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        live, own = self._state.state_of(name), parameters(optimizer)
        overwritten: set[int] = set()

        def tensor_for(stub: dict[str, Any], path: TreePath) -> torch.Tensor:
            held = _at(live, path[2:])
            if (
                self._fits(held, stub)
                and not (
                    path[2] == "state"
                    and type(own[path[3]]) is nn.Parameter
                    and held.data_ptr() == own[path[3]].data_ptr()
                )
                and id(held) not in overwritten
            ):
                overwritten.add(id(held))
                return self._overwrite(held, stub, path)
            return self._like(own[path[3]] if path[2] == "state" else held, stub, path)

        loaded = self._load(name, tensor_for)
        # load_state_dict() copies a rate that is a tensor, and a captured graph would go on reading the old one.
        for group, given in zip(optimizer.param_groups, loaded.get("param_groups", ()), strict=False):
            group.update({key: value for key, value in given.items() if isinstance(value, torch.Tensor)})

    def _restore_object(self, name: str) -> None:
        """Its tensors may be views of anything, so only its own load_state_dict() may overwrite them.

        It first gets the state in host memory. An object that copies is then restored. One that keeps what it is
        given has let go of its device tensors, which makes room for the new ones.
        """
        places = _places(self._state.state_of(name))
        if any(isinstance(place, torch.device) and place.type != "cpu" for place in places.values()):
            with contextlib.suppress(RuntimeError):  # It may insist on device tensors.
                self._load(name, lambda stub, path: self._like(_on_host(places.get(path[2:])), stub, path))
                if _devices(_places(self._state.state_of(name))) == _devices(places) == self._saved_devices(name):
                    return
        self._load(name, lambda stub, path: self._like(places.get(path[2:]), stub, path))

    def _saved_devices(self, name: str) -> dict[TreePath, torch.device]:
        devices = {}
        fill(self.tree["state"][name], (), lambda stub, path: devices.update({path: _device_of(stub)}))
        return devices

    def _restore_gradients(self) -> None:
        gradients = self.tree["gradients"]
        self._state.stepped = self._state.optimizers.keys() - gradients.keys()
        for name, stubs in gradients.items():
            own = parameters(self._state.optimizers[name])
            for index, stub in stubs.items():
                parameter, path = own[index], ("gradients", name, index)
                if not is_stub(stub):
                    parameter.grad = stub.to(parameter.device)
                elif self._fits(parameter.grad, stub):
                    self._overwrite(parameter.grad, stub, path)
                else:
                    parameter.grad = self._like(parameter, stub, path)

    def _misfit(self, difference: str) -> StorageError:
        return StorageError(
            f"{self._source} does not fit the state that resumable() was given: {difference}. Nothing was overwritten. "
            "Give it the same state, or start afresh with a new flow run or another checkpoint_key."
        )

    def _differences(self, live: dict[str, Any]) -> Iterator[str]:
        saved = self.tree["state"]
        yield from _key_differences("", saved, live)
        for name, part in self._state.parts.items():
            then, now = self.tree["kinds"][name], describe(part)
            if then["kind"] != now["kind"]:
                yield f"{name} was saved as {then['kind']}, but is {now['kind']} now"
            elif "groups" in now:
                yield from _group_differences(name, then["groups"], now["groups"])
            elif isinstance(part, nn.Module):
                yield from _key_differences(f"{name}.", saved[name], live[name])
                for key, tensor in live[name].items():
                    yield from self._tensor_differences(f"{name}.{key}", saved[name][key], tensor)
            elif isinstance(part, torch.Tensor):
                yield from self._tensor_differences(name, saved[name], part)

    def _tensor_differences(self, name: str, stub: Any, live: Any) -> Iterator[str]:
        if is_stub(stub) and isinstance(live, torch.Tensor) and not nn.parameter.is_lazy(live):
            saved = self._saved.tensors[stub[TENSOR]]
            if (shape := tuple(stub.get("shape", saved.shape))) != tuple(live.shape):
                yield f"{name} was saved with shape {shape}, but has {tuple(live.shape)} now"
            if saved.dtype != live.dtype:
                yield f"{name} was saved as {saved.dtype}, but is {live.dtype} now"

    def _fits(self, live: Any, stub: dict[str, Any]) -> bool:
        saved = self._saved.tensors[stub[TENSOR]]
        if not (is_dtensor(live) or type(live) in (torch.Tensor, nn.Parameter)) or live.is_meta:
            return False
        expanded = any(stride == 0 and length > 1 for stride, length in zip(live.stride(), live.shape, strict=True))
        return (live.shape, live.dtype) == (tuple(stub.get("shape", saved.shape)), saved.dtype) and not expanded

    @default_modes()
    def _overwrite(self, live: Any, stub: dict[str, Any], path: TreePath) -> torch.Tensor:
        local = live.to_local() if is_dtensor(live) else live
        offset = shard_offset(live) if is_dtensor(live) else (0,) * live.dim()
        with torch.inference_mode() if local.is_inference() else contextlib.nullcontext():
            copy_into(local.detach(), self._block(stub, path, offset, tuple(local.shape)))
        return live  # type: ignore[no-any-return]

    @default_modes()
    def _like(self, template: Any, stub: dict[str, Any], path: TreePath) -> torch.Tensor:
        """A new tensor, sharded and laid out as the template if that has its shape. The template may be a device."""
        saved = self._saved.tensors[stub[TENSOR]]
        shape = tuple(stub.get("shape", saved.shape))
        has_shape = (
            isinstance(template, torch.Tensor) and not nn.parameter.is_lazy(template) and template.shape == shape
        )
        if has_shape and (shape or "offset" in stub):
            new = torch.empty_like(template, dtype=saved.dtype, requires_grad=False)
            return self._overwrite(new, stub, path)
        device = template if isinstance(template, torch.device) else _device_of(stub)
        return self._block(stub, path, (0,) * len(shape), shape).to(device, copy=True)

    def _block(
        self, stub: dict[str, Any], path: TreePath, offset: tuple[int, ...], shape: tuple[int, ...]
    ) -> torch.Tensor:
        saved = self._saved.tensors[stub[TENSOR]]
        if "offset" not in stub:
            return saved[tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))]
        if (stub["offset"], tuple(saved.shape)) == (offset, shape):
            return saved
        if not self._others:
            raise self._misfit(f"{stub[TENSOR]} is sharded otherwise than in the last attempt")
        return self._others.region(path, offset, shape)


def _device_of(stub: dict[str, Any]) -> torch.device:
    """The same one among this rank's GPUs, which may have other ordinals than those of the rank that saved it."""
    gpus = gpu_work.own_gpus()
    if stub["device"] == "cpu" or not gpus:
        return torch.device("cpu")
    return torch.device("cuda", gpus[min(stub.get("gpu", 0), len(gpus) - 1)])


def _places(state: Any) -> dict[TreePath, Any]:
    """The device of each tensor, which does not keep it alive. A sharded one stands for itself."""
    places = {}

    def note(leaf: Any, path: TreePath) -> None:
        if isinstance(leaf, torch.Tensor):
            places[path] = leaf if is_dtensor(leaf) else leaf.device

    map_leaves(state, (), note)
    return places


def _devices(places: dict[TreePath, Any]) -> dict[TreePath, torch.device]:
    return {path: getattr(place, "device", place) for path, place in places.items()}


def _on_host(place: Any) -> Any:
    return place if is_dtensor(place) else torch.device("cpu")


def _at(tree: Any, path: TreePath) -> Any:
    try:
        return functools.reduce(lambda node, step: node[step], path, tree)
    except (KeyError, IndexError, TypeError):
        return None


def _key_differences(prefix: str, saved: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
    yield from (f"{prefix}{key} is not in the checkpoint" for key in live if key not in saved)
    yield from (f"the checkpoint has {prefix}{key}, which was not given" for key in saved if key not in live)


def _group_differences(name: str, saved: list[list[Any]], live: list[list[Any]]) -> Iterator[str]:
    if (then := list(map(len, saved))) != (now := list(map(len, live))):
        yield f"{name} was saved with parameter groups of sizes {then}, but has {now} now"
    flat = ([shape for group in groups for shape in group] for groups in (saved, live))
    for index, (before, after) in enumerate(zip(*flat, strict=False)):
        if before != after:
            yield f"parameter {index} of {name} was saved with shape {before}, but has {after} now"
