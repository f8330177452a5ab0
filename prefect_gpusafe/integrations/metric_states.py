"""Keeps what torchmetrics' objects have summed up on each rank. Their state_dict leaves that out."""

import operator
import pickle
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..common import torch_private
from .fit import FrameworkFit


def save(owners: Iterable[Any]) -> bytes | None:
    states = {
        name: (metric.update_count, metric.metric_state)
        for name, metric in _metrics(owners).items()
        if metric.update_count
    }
    return (
        pickle.dumps(torch_private.map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), states))
        if states
        else None
    )


def restore(owners: Iterable[Any], of_ranks: Sequence[bytes | None], fit: FrameworkFit, step: int) -> None:
    """With fewer ranks than before, each also takes over the sums of some that are gone."""
    ours = [pickle.loads(pickled) for pickled in of_ranks[fit.context.rank :: fit.context.world_size] if pickled]
    for name, metric in _metrics(owners).items():
        for index, (updates, state) in enumerate(states[name] for states in ours if name in states):
            if state.keys() != metric.metric_state.keys():
                continue  # The code has put another metric under this name.
            state = torch_private.map_only(torch.Tensor, operator.methodcaller("to", metric.device), state)
            if not index:
                for key, value in state.items():
                    setattr(metric, key, value)
                metric._update_count, metric._computed = updates, None
                continue
            try:
                metric.merge_state(state)
            except RuntimeError as error:
                fit.context.note_difference(step, (name,), f"The sums of {name} cannot go on with fewer ranks: {error}")


def _metrics(owners: Iterable[Any]) -> dict[str, Any]:
    """Finds them in the owners' attributes, and in the modules among those."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    found: dict[int, tuple[str, Any]] = {}
    for owner in owners if kind else ():
        held = {"": owner} if isinstance(owner, nn.Module) else getattr(owner, "__dict__", {})
        for attribute, module in held.items():
            for name, inner in module.named_modules(prefix=attribute) if isinstance(module, nn.Module) else ():
                if kind and isinstance(inner, kind):
                    found.setdefault(id(inner), (f"{type(owner).__name__}.{name}", inner))
    return dict(found.values())
