"""Checks that a saved state fits the loop's objects, and loads it into them."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...checkpoints.loop_files import TENSOR, LoopCheckpoint, RankState, TreePath, fill, is_stub
from ...errors import StorageError
from .memory import copy_into
from .state import State, describe, is_dtensor, modules, parameters, shard_offset


class Restorer:
    def __init__(
        self, state: State, saved: RankState, others: LoopCheckpoint | None, device: torch.device, source: str
    ) -> None:
        """`others` has the other ranks' shards. A snapshot needs none, as it is from the same gang."""
        self._state, self._saved, self._others, self._device, self._source = state, saved, others, device, source
        self.tree = saved.tree

    def restore(self) -> None:
        live = {name: self._state.state_of(name) for name in self._state.parts}
        if difference := next(self._differences(live), None):
            raise self._misfit(difference)
        for name, part in self._state.parts.items():
            tensor_for = functools.partial(self._tensor, part, live[name])
            state = fill(copy.deepcopy(self.tree["state"][name]), ("state", name), tensor_for)
            try:
                self._state.load(name, state)
            except (KeyError, ValueError, TypeError, IndexError) as error:
                raise self._misfit(f"{name}.load_state_dict() raised {error!r}") from error
            for module, training in zip(modules(part), self.tree["training"][name], strict=False):
                module.training = training
        self._restore_gradients()

    def _restore_gradients(self) -> None:
        gradients = self.tree["gradients"]
        self._state.stepped = self._state.optimizers.keys() - gradients.keys()
        for name, stubs in gradients.items():
            own = parameters(self._state.optimizers[name])
            for index, stub in stubs.items():
                own[index].grad = self._like(own[index], stub, ("gradients", name, index)) if is_stub(stub) else stub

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

    def _tensor(self, part: Any, live: Any, stub: dict[str, Any], path: TreePath) -> torch.Tensor:
        """Where loading copies it, the live tensor or a view of the saved one. Any other object gets a new tensor."""
        if isinstance(part, torch.optim.Optimizer) and path[2] == "state":
            template = parameters(part)[path[3]]  # its own state may not exist before its first step
        else:
            template = _at(live, path[2:])
        copies = isinstance(part, torch.Tensor) or (
            type(part).load_state_dict is nn.Module.load_state_dict and not str(path[2]).endswith("_extra_state")
        )
        if copies and not is_dtensor(template) and "offset" not in stub:
            saved = self._saved.tensors[stub[TENSOR]]
            return (
                copy_into(template, saved) if type(template) is torch.Tensor and not template.requires_grad else saved
            )
        return self._like(template, stub, path)

    def _like(self, template: Any, stub: dict[str, Any], path: TreePath) -> torch.Tensor:
        """A new tensor, sharded and laid out as the template if that has its shape."""
        saved = self._saved.tensors[stub[TENSOR]]
        shape = tuple(stub.get("shape", saved.shape))
        if not (
            isinstance(template, torch.Tensor) and not nn.parameter.is_lazy(template) and template.shape == shape
        ) or (not shape and "offset" not in stub):
            template = None
        if template is None:
            device = self._device if stub["device"] == self._device.type else "cpu"
            return self._block(stub, path, (0,) * len(shape), shape).to(device, copy=True)
        new = torch.empty_like(template, dtype=saved.dtype, requires_grad=False)
        if is_dtensor(new):
            local = new.to_local()  # type: ignore[attr-defined]
            local.copy_(self._block(stub, path, shard_offset(new), tuple(local.shape)))
            return new
        return copy_into(new, self._block(stub, path, (0,) * len(shape), shape))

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
