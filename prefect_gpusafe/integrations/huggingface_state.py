"""Saves and restores what a Hugging Face Trainer forgets: its best model, its callbacks' state, and that it stopped.

It also keeps the Trainer's global batch and its place in the data when the number of ranks changes. The Trainer takes
its batch size for each rank, and works out its place from its step. Left alone after a resize, it would skip or repeat
samples, or take the training for finished.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import has_length

from ..checkpoints.checkpoint import reference_to
from ..checkpoints.markers import scan
from ..state.random_state import get_random_state, set_random_state
from .fit import EXTRAS_FOLDER, FrameworkFit
from .hooks import replaced

Batch = tuple[int, int]  # the samples of one rank's pass, and the passes of one step

_STATE = f"{EXTRAS_FOLDER}/state.pt"
_BEST = f"{EXTRAS_FOLDER}/best"  # two levels down, since the Trainer takes a folder on the first for an adapter
_NOT_WEIGHTS = ("optimizer", f"{EXTRAS_FOLDER}/")


@dataclass(frozen=True)
class Layout:
    """How a training's steps cover its data. It is saved with each checkpoint."""

    ranks: int
    asked: Batch  # by the TrainingArguments
    used: Batch
    global_batch: int
    steps_per_epoch: int | None = None  # None for a stream
    offset: int = 0  # The Trainer's step and this give the number of steps that this layout would have made by now.

    def keeping_batch(self, ranks: int) -> "Layout | None":
        """Returns the same global batch on that many ranks, with no more samples in a pass than were asked for."""
        per_rank, rest = divmod(math.prod(self.used) * self.ranks, ranks)
        if rest or self.global_batch != math.prod(self.used) * self.ranks:  # Some ranks may share their batches.
            return None
        size = max(size for size in range(1, self.asked[0] + 1) if per_rank % size == 0)
        return replace(self, ranks=ranks, used=(size, per_rank // size))

    def going_on_from(self, saved: "Layout", step: int) -> tuple["Layout", int]:
        """Moves this layout to the saved place in the data.

        Returns it with the number of samples that then come twice.
        """
        epoch, steps = divmod(step + saved.offset, saved.steps_per_epoch or step + saved.offset + 1)
        steps, repeated = divmod(steps * saved.global_batch, self.global_batch)
        return replace(self, offset=epoch * (self.steps_per_epoch or 0) + steps - step), repeated


class Resizing:
    """Adapts one run of the Trainer's inner loop to another number of ranks."""

    def __init__(self, trainer: Any, saved: Layout | None, step: int, say: Callable[[str], None]) -> None:
        """`saved` is the layout of the checkpoint, which is of that step."""
        args, self._trainer, self._step, self._say = trainer.args, trainer, step, say
        asked = trainer._train_batch_size, args.gradient_accumulation_steps
        self.layout = Layout(args.world_size, asked, asked, trainer.get_total_train_batch_size(args))
        self.is_possible = not (trainer.is_deepspeed_enabled or args.auto_find_batch_size)
        is_affected = saved and (saved.ranks != args.world_size or saved.offset or saved.used != saved.asked)
        self._saved = saved if is_affected and self.is_possible else None
        if self._saved and self._saved.asked == asked:
            self.layout = self._saved.keeping_batch(args.world_size) or self.layout

    def keeps_batch_on(self, ranks: int) -> bool:
        return self.is_possible and self.layout.keeping_batch(ranks) is not None

    def install(self, hooks: contextlib.ExitStack) -> None:
        trainer = self._trainer
        count_steps, find_place = trainer.set_initial_training_values, trainer._init_training_state
        if self.layout.used != self.layout.asked:
            hooks.enter_context(replaced(trainer, "_train_batch_size", self.layout.used[0]))
            hooks.enter_context(replaced(trainer.args, "gradient_accumulation_steps", self.layout.used[1]))

        def count_adapted_steps(args: Any, loader: Any) -> tuple[Any, ...]:
            return self._counted(loader, *count_steps(args, loader))

        def find_adapted_place(max_steps: int, steps_per_epoch: int, *more: Any) -> tuple[int, int]:
            place: tuple[int, int] = find_place(max_steps, steps_per_epoch, *more)
            if not self.layout.offset:
                return place
            epoch, steps = divmod(self._step + self.layout.offset, steps_per_epoch)
            return epoch, 0 if trainer.args.ignore_data_skip else steps * self.layout.used[1]

        hooks.enter_context(replaced(trainer, "set_initial_training_values", count_adapted_steps))
        hooks.enter_context(replaced(trainer, "_init_training_state", find_adapted_place))

    def _counted(self, loader: Any, epochs: int, steps_per_epoch: int, *more: int) -> tuple[Any, ...]:
        """Takes and gives what `Trainer.set_initial_training_values` returns."""
        *unchanged, passes_per_epoch, max_steps = more
        self.layout = replace(self.layout, steps_per_epoch=steps_per_epoch if has_length(loader) else None)
        if not (saved := self._saved):
            return epochs, steps_per_epoch, *more
        self.layout, repeated = self.layout.going_on_from(saved, self._step)
        offset = self.layout.offset
        if self.layout.steps_per_epoch is None:
            steps_per_epoch = max(1, max_steps + offset)
            passes_per_epoch = steps_per_epoch * self.layout.used[1]
        elif self._trainer.args.max_steps > 0:
            epochs = math.ceil((max_steps + offset) / steps_per_epoch)
        else:
            max_steps -= offset
        if self.layout.global_batch != saved.global_batch:
            self._say(
                f"With {self.layout.ranks} ranks in the place of {saved.ranks}, the Trainer's global batch goes from "
                f"{saved.global_batch} samples to {self.layout.global_batch}: the training now ends at step "
                f"{max_steps:,}, and the rate's schedule follows that. It goes on at its place in the data, where "
                f"{repeated} {'sample comes' if repeated == 1 else 'samples come'} twice."
            )
        return epochs, steps_per_epoch, *unchanged, passes_per_epoch, max_steps


def add(
    trainer: Any,
    fit: FrameworkFit,
    source: Path,
    folder: Path,
    output: Path,
    extras: dict[str, Any],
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
        torch.save(
            extras | {"best": best, "random": random_states, "circumstances": fit.circumstances}, folder / _STATE
        )


def extras_in(folder: Path) -> dict[str, Any]:
    return dict(torch.load(folder / _STATE)) if (folder / _STATE).exists() else {}


def layout_in(folder: Path) -> tuple[Layout | None, int]:
    """Returns the layout of a checkpoint that has one, and its step."""
    if not (fields := extras_in(folder).get("layout")):
        return None, 0
    return Layout(**fields), TrainerState.load_from_json(str(folder / "trainer_state.json")).global_step


def restore(trainer: Any, fit: FrameworkFit, folder: Path, output: Path, saved: dict[str, Any]) -> bool:
    """Restores what the Trainer forgets, and returns whether the training had ended. All ranks call it."""
    args, state = trainer.args, trainer.state
    if not args.restore_callback_states_from_checkpoint:
        _restore_callbacks(trainer)
    if not saved:
        _find_best_among_checkpoints(trainer, fit, folder, output)
        return bool(state.global_step >= state.max_steps)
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


def _find_best_among_checkpoints(trainer: Any, fit: FrameworkFit, folder: Path, output: Path) -> None:
    """Finds the best model for a checkpoint that holds only the Trainer's own files."""
    state, best = trainer.state, TrainerState.load_from_json(str(folder / "trainer_state.json")).best_model_checkpoint
    if not best or all(fit.gather(state.best_model_checkpoint)):
        return
    name = Path(best).name
    found = folder if name == f"checkpoint-{state.global_step}" else folder.parent / name
    if not all(fit.gather(found.is_dir())):
        candidates = (
            stored
            for stored in scan(fit.context.folder).stored
            if stored.complete and name == f"checkpoint-{stored.step}"
        )
        if not (stored := next((stored for stored in candidates if "trainer_state.json" in stored.files()), None)):
            text = (
                f"The best model so far, {name}, is gone. Put it beside the checkpoint that the Trainer resumes from."
            )
            fit.context.note_difference(state.global_step, ("the best model",), text)
            return
        found = reference_to(stored).path
    state.best_model_checkpoint = str(output / name)
    fit.copy_out(found, output / name, skip=_NOT_WEIGHTS)
