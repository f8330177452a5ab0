"""Carries the files and scores of Lightning's ModelCheckpoint through a retry, whose folder may be another or empty."""

import os
from pathlib import Path
from typing import Any

from .fit import OWN_FOLDER, FrameworkFit

Kept = list[tuple[str, str, str, bool]]  # a callback's key, a path, that path within its dirpath, and if it is a file


def files_to_keep(trainer: Any) -> Kept:
    """Those in an object store are left out, as they outlast the node."""
    kept = []
    for callback in _model_checkpoints(trainer).values():
        top = callback.best_k_models if callback.save_top_k > 0 else ()
        for path in sorted({callback.best_model_path, callback.last_model_path, *top}):
            if os.path.exists(path) and Path(path).is_relative_to(callback.dirpath):
                kept.append((callback.state_key, path, os.path.relpath(path, callback.dirpath), os.path.isfile(path)))
    return kept


def add(fit: FrameworkFit, folder: Path, kept: Kept) -> None:
    """Collective."""
    for index, (_, path, _, _) in enumerate(kept):
        fit.copy_in(Path(path), folder / OWN_FOLDER / f"kept-{index}")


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
    """Collective."""
    callbacks = _model_checkpoints(trainer)
    for index, (key, _, name, is_file) in enumerate(kept):
        if key in callbacks:
            destination = Path(callbacks[key].dirpath, name)
            fit.copy_out(folder / OWN_FOLDER / f"kept-{index}", destination.parent if is_file else destination)


def write_into(trainer: Any, folder: Path) -> None:
    for index, callback in enumerate(_model_checkpoints(trainer).values()):
        callback.dirpath = str(folder / str(index))


def _model_checkpoints(trainer: Any) -> dict[str, Any]:
    return {one.state_key: one for one in trainer.checkpoint_callbacks if hasattr(one, "best_k_models")}
