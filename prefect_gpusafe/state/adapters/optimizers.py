"""The adapters for optimizers: plain ones, partitioned ones, and the master weights within DeepSpeed's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ...checkpoints.loop_files import TreePath, leaves
from ..gradients import parameters
from ..tensors import SavedTensor, dense_parts
from .base import Adapter, LiveObjects, SavedPart, set_requires_grad, shape_of, tensor_misfits


class OptimizerAdapter(Adapter):
    def __init__(self, name: str, part: Optimizer, live_objects: LiveObjects) -> None:
        super().__init__(name, part)
        self._live_objects, self._groups_at_entry = live_objects, len(part.param_groups)

    def describe(self) -> dict[str, Any]:
        """Describes the groups. The keys of their parameters let a restore add a group that the loop had added."""
        added = [group["params"] for group in self.part.param_groups[self._groups_at_entry :]]
        keys = {id(live): key for key, live in self._live_objects().items()} if added else {}
        return {
            "kind": type(self.part).__name__,
            "groups": [[shape_of(parameter) for parameter in group["params"]] for group in self.part.param_groups],
            "added": [[keys.get(id(parameter)) for parameter in group] for group in added],
            "requires_grad": [parameter.requires_grad for parameter in parameters(self.part)],
        }

    def misfits(self, saved: SavedPart) -> Iterator[str]:
        missing = self._missing_groups(saved)
        if any(key is None for group in missing for key in group):
            yield f"{self.name} was given a parameter group in the loop, whose parameters are in no given module"
            return
        then = saved.description["groups"]
        now = [
            [shape_of(parameter) for parameter in group]
            for group in (*(group["params"] for group in self.part.param_groups), *missing)
        ]
        if list(map(len, then)) != list(map(len, now)):
            sizes = [list(map(len, groups)) for groups in (then, now)]
            yield f"{self.name} was saved with parameter groups of sizes {sizes[0]}, but has {sizes[1]} now"
        flat = ([shape for group in groups for shape in group] for groups in (then, now))
        for index, (before, after) in enumerate(zip(*flat, strict=False)):
            if None not in (before, after) and before != after:
                yield f"parameter {index} of {self.name} was saved with shape {before}, but has {after} now"

    def restore(self, saved: SavedPart) -> None:
        for group in self._missing_groups(saved):
            type(self.part).add_param_group(self.part, {"params": group})
        live, params = leaves(self.state()), parameters(self.part)
        taken = {part.data_ptr() for parameter in params for part in dense_parts(parameter)}

        def tensor_for(tensor: SavedTensor, path: TreePath) -> torch.Tensor:
            held = live.get(path)
            if tensor.fits(held) and taken.isdisjoint(addresses := [part.data_ptr() for part in dense_parts(held)]):
                taken.update(filter(None, addresses))
                return tensor.copy_to(held)  # type: ignore[arg-type]
            if path[0] != "state" or not isinstance(path[1], int) or path[1] >= len(params):
                return tensor.new(like=held)
            parameter = params[path[1]]
            stays_on_cpu = tensor.device.type == "cpu" and (path[-1] == "step" or not saved.from_cpu)
            return tensor.new(torch.device("cpu") if stays_on_cpu else parameter.device, like=parameter)

        state, groups = saved.build(tensor_for), self.part.param_groups
        self._load(state)
        if (loaded := self.part.param_groups) is not groups:  # The code may hold the list, or one of its groups.
            for group, values in zip(groups, loaded, strict=True):
                group.update(values)
            self.part.param_groups = groups
        # load_state_dict() copies a rate that is a tensor, and a captured graph would go on reading the old one.
        for group, given in zip(self.part.param_groups, state.get("param_groups", ()), strict=False):
            group.update({key: value for key, value in given.items() if isinstance(value, torch.Tensor)})
        set_requires_grad(params, saved)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Keeps the replay from adding a group that the restore has added already. It only sets that one's numbers."""
        add = self.part.add_param_group

        def add_unless_present(group: dict[str, Any]) -> None:
            members = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
            group_of = {id(parameter): known for known in self.part.param_groups for parameter in known["params"]}
            present = [group_of.get(id(member[1] if isinstance(member, tuple) else member)) for member in members]
            if not all(present):
                add(group | {"params": members})
            elif present and (known := present[0]):
                known.update({key: value for key, value in group.items() if type(known.get(key)) is float})

        self.part.add_param_group = add_unless_present
        try:
            yield
        finally:
            del self.part.add_param_group

    def _load(self, state: Any) -> None:
        """Loads a state. Its tensors bypass `load_state_dict`, which would cast each to its parameter's dtype."""
        params, withheld = parameters(self.part), {}

        def withhold(_: Optimizer, loading: dict[str, Any]) -> dict[str, Any]:
            numbers = [number for group in loading["param_groups"] for number in group["params"]]
            by_number = dict(zip(numbers, params, strict=False))
            withheld.update({by_number.get(key, key): value for key, value in loading["state"].items()})
            return loading | {"state": {}}

        with (
            self.part.register_load_state_dict_pre_hook(withhold),
            self.part.register_load_state_dict_post_hook(
                lambda optimizer: optimizer.state.update(withheld), prepend=True
            ),
        ):
            self.part.load_state_dict(state)

    def _missing_groups(self, saved: SavedPart) -> list[list[Any]]:
        added = saved.description.get("added", [])
        count = len(saved.description["groups"]) - len(self.part.param_groups)
        live = self._live_objects() if count > 0 else {}
        return [[live.get(key) for key in group] for group in added[-count:]] if 0 < count <= len(added) else []


class PartitionedOptimizerAdapter(OptimizerAdapter):
    """ZeroRedundancyOptimizer, whose own `state_dict` needs all ranks' state on one. Each rank saves its own part."""

    def state(self) -> dict[str, Any]:
        local = self.part.optim.state
        partition = {
            index: local[parameter] for index, parameter in enumerate(parameters(self.part)) if parameter in local
        }
        return Optimizer.state_dict(self.part) | {"state": partition}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"partitioned": True}

    def restore(self, saved: SavedPart) -> None:
        """Restores this rank's partition. After a resize, the saved state has the entries of all ranks."""
        for group in self._missing_groups(saved):
            type(self.part).add_param_group(self.part, {"params": group})
        local = set(map(id, parameters(self.part.optim)))
        partition = [index for index, parameter in enumerate(parameters(self.part)) if id(parameter) in local]
        saved.state["state"] = {
            index: saved.state["state"][index] for index in partition if index in saved.state["state"]
        }
        super().restore(saved)

    def _load(self, state: Any) -> None:
        params = parameters(self.part)
        self.part.optim.state.clear()
        self.part.optim.state.update({params[index]: value for index, value in state["state"].items()})
        for groups in (self.part.param_groups, self.part.optim.param_groups):
            for group, saved in zip(groups, state["param_groups"], strict=False):
                group.update({key: value for key, value in saved.items() if key != "params"})


class MasterWeightsAdapter(Adapter):
    """The float32 weights that DeepSpeed's inner optimizer updates. Under ZeRO, a rank has only its partition."""

    def state(self) -> list[torch.Tensor]:
        return parameters(self.part.optimizer)

    def misfits(self, saved: SavedPart) -> Iterator[str]:
        if saved.resized and hasattr(self.part, "partition_count"):
            yield "DeepSpeed's ZeRO splits its state by the number of ranks, which has changed"
        for index, (then, now) in enumerate(zip(saved.state, self.state(), strict=False)):
            yield from tensor_misfits(f"{self.name}[{index}]", then, now)

    def restore(self, saved: SavedPart) -> None:
        for then, now in zip(saved.state, self.state(), strict=True):
            then.copy_to(now)
