"""Captures the objects that a loop was given, as a tree of small values and the tensors that it refers to."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from ..checkpoints.loop_files import TENSOR, Reference, TreePath, map_leaves
from ..common import torch_private
from ..proofs.changes import Circumstances
from ..proofs.weights import Trained
from ..rank import gpu_work
from ..rank.modes import default_modes
from ..state import pickling
from ..state.adapters import adapters_for
from ..state.adapters.base import Adapter, TensorAdapter
from ..state.adapters.loaders import LoaderAdapter, TorchdataAdapter
from ..state.adapters.modules import ModuleAdapter, TrainableAdapter
from ..state.adapters.optimizers import OptimizerAdapter
from ..state.bundles import bundles_of
from ..state.captured import Captured
from ..state.checksums import KnownChecksums
from ..state.gradients import Gradients, parameters
from ..state.random_state import random_state_as_bytes
from ..state.settings import Phases, Settings, SetUp
from ..state.tensors import (
    inner_names,
    is_dense,
    is_dtensor,
    is_ordinary,
    local_shard,
    memory_of,
    plain_view,
    shard_offset,
)
from .data.record import DataState
from .result_files import ResultFiles

VARIABLES = "(variables)"  # They are captured as one more part, under a name that none of the code's can have.


class Variables(Protocol):
    def capture(self) -> tuple[Any, list[tuple[torch.Tensor, tuple[int, ...]]]]:
        """Returns a tree to save, and the tensors that it leaves out with the checksums that they must have."""

    def check_frozen(self) -> None: ...

    def watch_tensors(self, objects: Mapping[str, Any]) -> Callable[[], str | None]:
        """Returns a function that names a tensor within these objects that has since been written to."""

    def watch_everything(self, objects: Mapping[str, Any]) -> Callable[[], str | None]:
        """Returns a function that names anything that has since changed within them, or among their globals."""


@dataclass(frozen=True)
class Fingerprint:
    """Two are equal when the state and the random state are."""

    trees: dict[str, bytes]  # a digest for each part
    tensors: dict[str, list[tuple[int, ...]]]  # the checksums of each part's bundles
    random: bytes
    weights: frozenset[str]  # the names of the parts that hold trained weights

    def changed_parts(self, other: "Fingerprint") -> set[str]:
        return {name for name in self.trees if self.trees[name] != other.trees[name]} | self._changed_tensors(other)

    def is_same_but_for_variables(self, other: "Fingerprint") -> bool:
        return self.random == other.random and self.changed_parts(other) <= {VARIABLES}

    def has_same_weights(self, other: "Fingerprint") -> bool:
        return not self.weights & self._changed_tensors(other)

    def _changed_tensors(self, other: "Fingerprint") -> set[str]:
        return {name for name in self.tensors if self.tensors[name] != other.tensors[name]}


class State:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.adapters: dict[str, Adapter] = {}
        for name, part in parts.items():
            self.adapters |= adapters_for(name, part, self.live_objects)
        self.optimizers: dict[str, Optimizer] = {
            name: adapter.part for name, adapter in self.adapters.items() if isinstance(adapter, OptimizerAdapter)
        }
        kinds = OptimizerAdapter | ModuleAdapter
        self.settings = Settings(
            {
                name: adapter.part
                for name, adapter in self.adapters.items()
                if type(adapter) is Adapter or isinstance(adapter, kinds)
            }
        )
        modules = {name: adapter for name, adapter in self.adapters.items() if isinstance(adapter, ModuleAdapter)}
        self.set_up, self.phases = SetUp(self.settings), Phases(self.settings, modules)
        self.circumstances = Circumstances({}, {}, {})  # They are saved with it, and are no part of it.
        self.gradients, self.data, self.files = Gradients(self.optimizers), DataState(), ResultFiles()
        self.variables: Variables | None = None

    def given(self) -> tuple[dict[str, Any], list[Any], list[torch.Tensor]]:
        """Returns the parts, the objects within them that their state covers, and the optimizers' parameters."""
        parts = {name: adapter.part for name, adapter in self.adapters.items()}
        optimized = [parameter for optimizer in self.optimizers.values() for parameter in parameters(optimizer)]
        loaders = (adapter for adapter in self.adapters.values() if isinstance(adapter, TorchdataAdapter))
        covered = [inner for loader in loaders for inner in loader.covered()]
        covered += [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]
        for root in (adapter.part for adapter in self.adapters.values() if isinstance(adapter, ModuleAdapter)):
            for module in root.modules():
                transient = torch_private.transient_buffers_of(module)
                buffers = (buffer for name, buffer in torch_private.buffers_of(module).items() if name not in transient)
                covered += [
                    member
                    for member in (module, *torch_private.parameters_of(module).values(), *buffers)
                    if member is not None
                ]
        return parts, covered, optimized

    def live_objects(self) -> dict[tuple[Any, ...], Any]:
        """Returns the parts and the modules' parameters, each under a key that finds it again in another process."""
        found: dict[tuple[Any, ...], Any] = {}
        for name, adapter in self.adapters.items():
            found[name,] = adapter.part
            if isinstance(adapter, ModuleAdapter):
                found |= {(name, index): parameter for index, parameter in enumerate(adapter.part.parameters())}
        return found

    def trained(self) -> Trained:
        """Returns what the proofs watch. Loaders are left out, since a restore may rightly change their state."""
        kept = {name: adapter for name, adapter in self.adapters.items() if not isinstance(adapter, LoaderAdapter)}
        holders = {
            name: adapter.part for name, adapter in kept.items() if isinstance(adapter, ModuleAdapter | TensorAdapter)
        }
        return Trained(holders, self.optimizers, lambda: {name: adapter.state() for name, adapter in kept.items()})

    def check_frozen(self) -> None:
        """Checks the frozen tensors, and waits for the GPUs to do so. One that has changed is saved from now on."""
        for adapter in self.adapters.values():
            if isinstance(adapter, TrainableAdapter):
                adapter.keep_what_has_changed()
        if self.variables:
            self.variables.check_frozen()

    def capture(self) -> Captured:
        """Collects the state. It does not wait for the GPUs, and reads no tensor."""
        states = {name: adapter.state() for name, adapter in self.adapters.items()}
        kinds = {name: adapter.describe() for name, adapter in self.adapters.items()}
        data = self.data.state()
        variables, frozen = self.variables.capture() if self.variables else (None, [])
        with default_modes():
            captured = Captured({id(live): Reference(key) for key, live in self.live_objects().items()})
            stubs = _Stubs(captured)
            tree: dict[str, Any] = {"state": {}, "kinds": kinds, "gradients": {}}
            for name, state in states.items():
                tree["state"][name] = stubs.replace(name, state, ("state", name))
                captured.of_weights.update(captured.keys_of[name] if self.adapters[name].holds_weights else ())
            for name, optimizer in self.optimizers.items():
                captured.optimized |= {*captured.keys_of[name], *stubs.keys_among(parameters(optimizer))}
                tree["gradients"][name] = stubs.replace(name, self.gradients.to_save(name), ("gradients", name))
            tree["files"] = self.files.sizes()
            tree["variables"] = stubs.replace(VARIABLES, variables, ("variables",))
            captured.tree, captured.frozen = tree | {"data": stubs.replace("", data, ("data",))}, frozen
            for adapter in self.adapters.values():
                captured.frozen += adapter.frozen if isinstance(adapter, TrainableAdapter) else ()
            return captured

    def settled_capture(self) -> Captured:
        """Collects the state after waiting for the GPUs, whose other streams may still be writing it."""
        gpu_work.finish()
        self.check_frozen()
        return self.capture()

    @default_modes()
    def fingerprint(
        self, captured: Captured, read: KnownChecksums | None = None, *, parts_as_in: Fingerprint | None = None
    ) -> Fingerprint:
        """Returns the fingerprint of a settled capture. It reads every byte that has not been `read`.

        With `parts_as_in`, it takes the checksums of the given parts from there, and reads only the variables.
        """
        trees, tensors = {}, {}
        for name in (*self.adapters, VARIABLES):
            tensors[name] = [captured.tensors[key] for key in captured.keys_of[name]]
            of_part = [captured.tree[section].get(name) for section in ("state", "kinds", "gradients")]
            tree = [captured.tree["variables"], captured.tree["files"]] if name == VARIABLES else of_part
            trees[name] = pickling.digest(tree, captured.references, tensors[name], by_value=name == VARIABLES)
        known = {name: parts_as_in.tensors[name] for name in self.adapters} if parts_as_in else {}
        unknown = {name: of_part for name, of_part in tensors.items() if name not in known}
        bundles = {
            name: bundles_of({str(n): tensor for n, tensor in enumerate(of_part)}) for name, of_part in unknown.items()
        }
        found = iter(
            (read or KnownChecksums()).of([bundled.pieces() for of_part in bundles.values() for bundled in of_part])
        )
        return Fingerprint(
            trees,
            known | {name: [next(found) for _ in of_part] for name, of_part in bundles.items()},
            pickle.dumps(random_state_as_bytes()),
            frozenset(name for name, adapter in self.adapters.items() if adapter.holds_weights),
        )


class _Stubs:
    """Replaces the tensors in a tree by the stubs that docs/formats.md describes, and collects them."""

    def __init__(self, captured: Captured) -> None:
        self._captured, self._gpus = captured, gpu_work.local_gpus()
        self._keys: dict[tuple[Any, ...], str] = {}  # by the memory that the tensor covers
        self._part_keys: list[str] = []

    def replace(self, part: str, tree: Any, path: TreePath) -> Any:
        self._part_keys = self._captured.keys_of.setdefault(part, [])
        return map_leaves(tree, path, self._stub)

    def keys_among(self, tensors: list[torch.Tensor]) -> set[str]:
        local = map(local_shard, tensors)
        return {key for shard in local if is_dense(shard) and (key := self._keys.get(memory_of(shard)))}

    def _stub(self, value: Any, path: TreePath, sharding: dict[str, Any] | None = None) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if is_ordinary(value) and not sharding:
            return self._dense_stub(value, path)
        if nn.parameter.is_lazy(value):
            return {TENSOR: None, "lazy": True}
        if is_dtensor(value):
            local = value.to_local()  # type: ignore[attr-defined]
            return self._stub(
                local, path, {"offset": shard_offset(value), "shape": tuple(value.shape), "size": tuple(local.shape)}
            )
        if inner_names(value):
            return self._wrapper_stub(value, path, sharding)
        return self._dense_stub(value, path) | (sharding or {}) if is_dense(value) else value

    def _wrapper_stub(self, wrapper: Any, path: TreePath, sharding: dict[str, Any] | None) -> dict[str, Any]:
        """Describes a wrapper subclass by its inner tensors. Those of its own shape are sharded as it is."""
        names, context = wrapper.__tensor_flatten__()
        inner = {name: getattr(wrapper, name) for name in names}
        parts = {
            name: self._stub(part, (*path, name), sharding if part.shape == wrapper.shape else None)
            for name, part in inner.items()
        }
        layout = {"shape": tuple(wrapper.shape), "dtype": wrapper.dtype} | (sharding or {})
        return {TENSOR: None, "class": type(wrapper), "context": context, "parts": parts} | layout

    def _dense_stub(self, value: torch.Tensor, path: TreePath) -> dict[str, Any]:
        tensor, tensors = plain_view(value), self._captured.tensors
        key = "/".join(map(str, path[1:] if path[0] == "state" else path))
        while key in tensors:
            key += "'"
        if tensor.numel():  # Tied weights are stored once.
            key = self._keys.setdefault(memory_of(tensor), key)
        tensors.setdefault(key, tensor)
        self._part_keys.append(key)
        stub: dict[str, Any] = {TENSOR: key, "device": tensor.device.type}
        if tensor.is_cuda and tensor.device.index in self._gpus[1:]:
            stub["gpu"] = self._gpus.index(tensor.device.index)
        if type(value) is not torch.Tensor and not isinstance(value, nn.Parameter):
            stub |= {"class": type(value), "attributes": vars(value)}
        return stub
