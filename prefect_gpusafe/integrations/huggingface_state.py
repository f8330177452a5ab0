"""Saves and restores what a Hugging Face Trainer forgets: its best model, its callbacks' state, and that it stopped."""

import dataclasses
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerState

from ..checkpoints.checkpoint import reference_to
from ..checkpoints.markers import scan
from ..rank.random_state import get_random_state, set_random_state
from .fit import EXTRAS_FOLDER, FrameworkFit
from .huggingface_resizing import Layout

_STATE = f"{EXTRAS_FOLDER}/state.pt"
_BEST = f"{EXTRAS_FOLDER}/best"  # two levels down, since the Trainer takes a folder on the first for an adapter
_NOT_WEIGHTS = ("optimizer", f"{EXTRAS_FOLDER}/")


def add(
    trainer: Any,
    fit: FrameworkFit,
    source: Path,
    folder: Path,
    output: Path,
    layout: Layout | None,
    *,
    stopped_early: bool,
) -> None:
    """Adds what the Trainer forgets to the checkpoint in `folder`, which already holds the files of `source`.

    All ranks call it.
    """
    best_paths, random_states = zip(*fit.gather((trainer.state.best_model_checkpoint, get_random_state())), strict=True)
    best = Path(best_paths[0]).name if best_paths[0] else None
    if best and output / best != source:
        fit.copy_in(output / best, folder / _BEST, skip=_NOT_WEIGHTS)
    if trainer.args.process_index == 0:
        (folder / EXTRAS_FOLDER).mkdir(exist_ok=True)
        extras = {"best": best, "stopped_early": stopped_early, "random": random_states}
        torch.save(
            extras | {"layout": layout and dataclasses.asdict(layout), "circumstances": fit.circumstances},
            folder / _STATE,
        )


def circumstances_in(folder: Path) -> dict[str, Any]:
    return torch.load(folder / _STATE).get("circumstances", {}) if (folder / _STATE).exists() else {}


def layout_in(folder: Path) -> tuple[Layout | None, int]:
    """Returns the layout of a checkpoint that has one, and its step."""
    if not ((folder / _STATE).exists() and (fields := torch.load(folder / _STATE).get("layout"))):
        return None, 0
    return Layout(**fields), TrainerState.load_from_json(str(folder / "trainer_state.json")).global_step


def restore(trainer: Any, fit: FrameworkFit, folder: Path, output: Path) -> bool:
    """Restores what the Trainer forgets, and returns whether the training had ended. All ranks call it."""
    args, state = trainer.args, trainer.state
    if not args.restore_callback_states_from_checkpoint:
        _restore_callbacks(trainer)
    if not (folder / _STATE).exists():
        _find_best_among_checkpoints(trainer, fit, output)
        return bool(state.global_step >= state.max_steps)
    saved = torch.load(folder / _STATE)
    state.best_model_checkpoint = saved["best"] and str(output / saved["best"])
    if saved["best"]:
        fit.copy_out(folder / _BEST if (folder / _BEST).exists() else folder, output / saved["best"], skip=_NOT_WEIGHTS)
    ended = bool(saved["stopped_early"] or state.global_step >= state.max_steps)
    if ended and len(saved["random"]) == args.world_size:  # otherwise the Trainer restores it, at its first step
        set_random_state(saved["random"][args.process_index])
    return ended


def _restore_callbacks(trainer: Any) -> None:
    """Restores the callbacks in place. The Trainer's own option makes new callbacks, in another order."""
    by_name = defaultdict(list)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            by_name[type(callback).__name__].append(callback)
    for name, callbacks in by_name.items():
        saved = trainer.state.stateful_callbacks.setdefault(name, {})
        states = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]  # each save appends to a list
        for callback, state in zip(callbacks, states, strict=False):
            vars(callback).update(state.get("attributes", {}))


def _find_best_among_checkpoints(trainer: Any, fit: FrameworkFit, output: Path) -> None:
    """Finds the best model for a checkpoint that holds only the Trainer's own files."""
    state = trainer.state
    if not state.best_global_step or all(fit.gather(state.best_model_checkpoint)):
        return
    for stored in scan(fit.saver.folder).stored:
        if stored.complete and stored.step == state.best_global_step and "trainer_state.json" in stored.files():
            state.best_model_checkpoint = str(output / f"checkpoint-{stored.step}")
            fit.copy_out(reference_to(stored).path, Path(state.best_model_checkpoint), skip=_NOT_WEIGHTS)
            return
    print(f"WARNING: The best model so far, of step {state.best_global_step}, was not kept.", file=sys.stderr)
