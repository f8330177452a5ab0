"""Keeps the place of each rank's stateful loaders in a Lightning fit.

Lightning saves only rank 0's, and one batch too late if a loader has no length. It drops them at an epoch's end, and
where the loaders were made before the checkpoint was read.
"""

import pickle
from typing import Any

import torch

from ..rank.loop.data import parts


def loaders_of(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def stateful_loaders(trainer: Any) -> list[Any]:
    """A sampler that Lightning has wrapped hides its state from the loader, which is therefore read through."""
    return [
        loader
        for loader in filter(parts.has_own_state, loaders_of(trainer))
        if not any(type(part).__name__ == "DistributedSamplerWrapper" for part in parts.parts_of(loader))
    ]


def generators_of(trainer: Any) -> list[torch.Generator]:
    """Those of the loaders and their samplers come first, in the order of an older release's checkpoints."""
    loaders = loaders_of(trainer)
    owners = [owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None))]
    found = [getattr(owner, "generator", None) for owner in owners]
    found += [part for loader in loaders for part in parts.parts_of(loader)]
    return [one for one in found if isinstance(one, torch.Generator)]


def save(trainer: Any) -> bytes | None:
    """As bytes, since a sharding strategy's checkpoint may hold only what a safe `torch.load` accepts."""
    if not (loaders := stateful_loaders(trainer)):
        return None
    ahead = list(getattr(trainer.fit_loop._data_fetcher, "batches", ()))
    return parts.dumps(([loader.state_dict() for loader in loaders], ahead))


def restore_before_epoch(trainer: Any, saved: bytes) -> None:
    """Only a loader that goes on from its last pass needs its state. Any other would finish that pass."""
    for loader, state in zip(stateful_loaders(trainer), pickle.loads(saved)[0], strict=True):
        if not parts.begins_anew(loader):
            loader.load_state_dict(state)


def forget_restored_states(trainer: Any) -> None:
    """After the epoch that was taken up. A Hugging Face stream would begin each later one at the restored place."""
    for loader in stateful_loaders(trainer):
        parts.forget_loaded_states(parts.parts_of(loader))


def restore_within_epoch(trainer: Any, saved: bytes, batches_done: int) -> None:
    """Begins the epoch's pass anew, at the saved place."""
    (states, ahead), fetcher = pickle.loads(saved), trainer.fit_loop._data_fetcher
    for loader, state in zip(stateful_loaders(trainer), states, strict=True):
        loader.load_state_dict(state)
    iter(fetcher)
    fetcher.fetched += batches_done + len(ahead)
    if ahead:
        fetcher.batches[:0] = ahead
