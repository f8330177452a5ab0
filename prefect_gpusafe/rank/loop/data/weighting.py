"""Makes an elastic gang's gradients those of the whole batch, also where its ranks get unequal parts of it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..gradients import parameters
from ..state import State
from ..tensors import is_dtensor
from .batches import Split


def weighted(
    batches: Iterator[tuple[Any, int]], start: int, split: Split, state: State, warn: Callable[[str], None]
) -> Iterator[tuple[Any, int]]:
    """While a batch is out, this rank's gradients are scaled by its share of it, before DDP averages them."""
    for batch, end in batches:
        with contextlib.ExitStack() as hooks:
            if (end - start) % split.world_size:
                _scale_gradients(state, split.weight(end - start), hooks, warn)
            yield batch, end
        start = end


def _scale_gradients(state: State, weight: float, hooks: contextlib.ExitStack, warn: Callable[[str], None]) -> None:
    found = [one for optimizer in state.optimizers.values() for one in parameters(optimizer)]
    found += [one for one in state.live_objects().values() if isinstance(one, torch.nn.Parameter)]
    if any(map(is_dtensor, found)):
        warn(
            "A batch does not divide evenly among the ranks: with a sharded model, the weights then depend a little "
            "on the gang's size. Choose a batch_size that every size divides, and drop_last=True."
        )
        return

    def scale(gradient: torch.Tensor) -> torch.Tensor:
        return gradient * weight

    for parameter in {id(one): one for one in found if one.requires_grad}.values():
        hooks.callback(parameter.register_hook(scale).remove)
