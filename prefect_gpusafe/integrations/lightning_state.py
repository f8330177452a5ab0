"""Saves and restores what Lightning forgets: the files and scores of ModelCheckpoint, and each rank's loaders.

A retry's ModelCheckpoint may find its folder empty, or have another. Of stateful loaders, Lightning saves only rank
0's, and one batch too late if a loader has no length. It drops their state at an epoch's end, and where the loaders
were made before the checkpoint was read.
"""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from ..loop.data import parts
from .fit import EXTRAS_FOLDER, FrameworkFit

Kept = list[tuple[str, str, str, bool]]  # a callback's key, a path, that path within its dirpath, and if it is a file


def files_to_keep(trainer: Any) -> Kept:
    """Lists the files of ModelCheckpoint. Those in an object store are left out, since they outlast the node."""
    kept = []
    for callback in _model_checkpoints(trainer).values():
        top = callback.best_k_models if callback.save_top_k > 0 else ()
        for path in sorted({callback.best_model_path, callback.last_model_path, *top}):
            if os.path.exists(path) and Path(path).is_relative_to(callback.dirpath):
                kept.append((callback.state_key, path, os.path.relpath(path, callback.dirpath), os.path.isfile(path)))
    return kept


def add(fit: FrameworkFit, folder: Path, kept: Kept) -> None:
    """Copies those files into the checkpoint. All ranks call it."""
    for index, (_, path, _, _) in enumerate(kept):
        fit.copy_in(Path(path), folder / EXTRAS_FOLDER / f"kept-{index}")


def point_to_new_folders(trainer: Any, states: dict[str, Any], kept: Kept) -> None:
    """Edits the loaded states. A ModelCheckpoint would drop its scores, since a logger gives it a new dirpath."""
    for key, callback in _model_checkpoints(trainer).items():
        if state := states.get(key):
            moved = {path: os.path.join(callback.dirpath, name) for owner, path, name, _ in kept if owner == key}
            state["dirpath"] = callback.dirpath
            state["best_k_models"] = {moved.get(path, path): score for path, score in state["best_k_models"].items()}
            for field in ("best_model_path", "kth_best_model_path", "last_model_path"):
                state[field] = moved.get(state[field], state[field])


def restore(trainer: Any, fit: FrameworkFit, folder: Path, kept: Kept) -> None:
    """Puts those files and their scores back. All ranks call it."""
    callbacks = _model_checkpoints(trainer)
    for index, (key, _, name, is_file) in enumerate(kept):
        if key in callbacks:
            destination = Path(callbacks[key].dirpath, name)
            fit.copy_out(folder / EXTRAS_FOLDER / f"kept-{index}", destination.parent if is_file else destination)


def write_into(trainer: Any, folder: Path) -> None:
    for index, callback in enumerate(_model_checkpoints(trainer).values()):
        callback.dirpath = str(folder / str(index))


def _model_checkpoints(trainer: Any) -> dict[str, Any]:
    return {
        callback.state_key: callback for callback in trainer.checkpoint_callbacks if hasattr(callback, "best_k_models")
    }


def loaders_of(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def stateful_loaders(trainer: Any) -> list[Any]:
    """A sampler that Lightning has wrapped hides its state from the loader, which is therefore read through."""
    return [
        loader
        for loader in filter(parts.has_state_dict, loaders_of(trainer))
        if not any(type(part).__name__ == "DistributedSamplerWrapper" for part in parts.parts_of(loader))
    ]


def generators_of(trainer: Any) -> list[torch.Generator]:
    """Lists the random generators of the fit's loaders.

    Those of the loaders and their samplers come first, in the order of an older release's checkpoints.
    """
    loaders = loaders_of(trainer)
    owners = [owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None))]
    found = [getattr(owner, "generator", None) for owner in owners]
    found += [part for loader in loaders for part in parts.parts_of(loader)]
    return [value for value in found if isinstance(value, torch.Generator)]


def save(trainer: Any) -> bytes | None:
    """Returns the loaders' states as bytes.

    A sharding strategy's checkpoint may hold only what a safe `torch.load` accepts.
    """
    if not (loaders := stateful_loaders(trainer)):
        return None
    ahead = list(getattr(trainer.fit_loop._data_fetcher, "batches", ()))
    return parts.dumps(([loader.state_dict() for loader in loaders], ahead))


def restore_before_epoch(trainer: Any, saved: bytes) -> None:
    """Restores the loaders for a resume between two epochs.

    Only a loader that goes on from its last pass needs its state. Any other would finish that pass.
    """
    for loader, state in zip(stateful_loaders(trainer), pickle.loads(saved)[0], strict=True):
        if not parts.begins_anew(loader):
            loader.load_state_dict(state)


def forget_restored_states(trainer: Any) -> None:
    """Clears the loaders' restored states after the epoch that was taken up.

    A Hugging Face stream would begin each later epoch at the restored place.
    """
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
