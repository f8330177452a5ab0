"""An adapter for each kind of state: it captures that kind, says whether a saved one fits, and restores it in place.

`adapters_for` chooses among them. A new kind is a new adapter, and a line there.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...common import torch_private
from ...errors import StorageError
from .base import Adapter, AttributesAdapter, LiveObjects, TensorAdapter, is_stateful
from .loaders import LoaderAdapter, TorchdataAdapter
from .modules import ModuleAdapter, Trainable, TrainableAdapter
from .optimizers import MasterWeightsAdapter, OptimizerAdapter, PartitionedOptimizerAdapter

_USE_DEEPSPEEDS_OWN = "Use ZeRO 1 or 2, or call engine.save_checkpoint() and then me.adopt_checkpoint()."


def adapters_for(name: str, part: Any, live_objects: LiveObjects) -> dict[str, Adapter]:
    """Returns the adapters for a part. A wrapper with several kinds of state gets several, named as `part.inner`."""
    adapt = functools.partial(adapters_for, live_objects=live_objects)
    if isinstance(part, torch.Tensor):
        return {name: TensorAdapter(name, part)}
    module = part.module if isinstance(part, Trainable) else part
    if isinstance(module, nn.Module):
        if any(hasattr(parameter, "ds_id") for parameter in module.parameters()):
            raise _cannot_keep(name, "a model under DeepSpeed's ZeRO 3", _USE_DEEPSPEEDS_OWN)
        kind = TrainableAdapter if isinstance(part, Trainable) else ModuleAdapter
        adapters: dict[str, Adapter] = {name: kind(name, module)}
        if _is(module, "deepspeed.runtime.engine", "DeepSpeedEngine"):
            counters = ["global_steps", "global_samples", "micro_steps", "skipped_steps"]
            inner: dict[str, Any] = {"optimizer": module.optimizer, "scheduler": module.lr_scheduler}
            inner["scaler"] = getattr(module, "torch_autocast_z0_gradscaler", None)
            return adapters | _inner(name, inner, adapt) | _attributes(f"{name}.counters", module, counters)
        return adapters
    if _is(part, "accelerate.optimizer", "AcceleratedOptimizer"):
        return adapt(name, part.optimizer) | _inner(name, {"scaler": part.scaler}, adapt)
    if _is(part, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"):
        if hasattr(part, "sub_group_size"):
            raise _cannot_keep(name, "an optimizer of DeepSpeed's ZeRO 3", _USE_DEEPSPEEDS_OWN)
        scaler = getattr(part, "loss_scaler", None) or getattr(part, "loss_scale_config", part)
        scale = ["cur_scale", "cur_iter", "cur_hysteresis", "last_overflow_iter"]
        masters = MasterWeightsAdapter(f"{name}.master_weights", part)
        return adapt(name, part.optimizer) | {masters.name: masters} | _attributes(f"{name}.loss_scale", scaler, scale)
    if _is(part, "torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"):
        if torch_private.steps_within_ddp(part):
            raise _cannot_keep(name, "an optimizer that steps within DDP", "Leave out overlap_with_ddp.")
        return {name: PartitionedOptimizerAdapter(name, part, live_objects)}
    if isinstance(part, Optimizer):
        if not torch_private.was_constructed(part) and hasattr(part, "optimizer"):
            return adapt(name, part.optimizer)  # It only wraps one, as Fabric's does.
        return {name: OptimizerAdapter(name, part, live_objects)}
    if _is(part, "torchdata.stateful_dataloader", "StatefulDataLoader") and torch_private.ITERATOR in vars(part):
        return {name: TorchdataAdapter(name, part)}
    if is_stateful(part):
        is_loader = isinstance(part, Iterable) and not isinstance(part, Mapping)
        return {name: (LoaderAdapter if is_loader else Adapter)(name, part)}
    raise TypeError(
        f"resumable({name}=...) is a {type(part).__name__}. Give a tensor, or an object with state_dict() "
        "and load_state_dict(). Leave anything else out: the loop keeps your variables by itself."
    )


def _cannot_keep(name: str, what: str, remedy: str) -> StorageError:
    return StorageError(f"resumable({name}=...) is {what}, whose state the loop cannot keep. {remedy}")


def _inner(name: str, parts: Mapping[str, Any], adapt: Callable[[str, Any], dict[str, Adapter]]) -> dict[str, Adapter]:
    found = (adapt(f"{name}.{suffix}", part) for suffix, part in parts.items() if is_stateful(part))
    return {key: adapter for adapters in found for key, adapter in adapters.items()}


def _attributes(name: str, part: Any, attributes: list[str]) -> dict[str, Adapter]:
    return {name: AttributesAdapter(name, part, attributes)}


def _is(part: Any, module: str, name: str) -> bool:
    """Returns whether a part is of the named class.

    It imports nothing, since a part can be of a class only if its module is loaded.
    """
    return isinstance(part, getattr(sys.modules.get(module), name, ()))
