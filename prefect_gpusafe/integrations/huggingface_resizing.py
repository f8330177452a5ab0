"""Keeps a Trainer's global batch and its place in the data when the number of ranks changes.

The Trainer takes its batch size for each rank, and works out its place from its step. Left alone after a resize, it
would skip or repeat samples, or take the training for finished.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from transformers.trainer_utils import has_length

from .fit import replaced

Batch = tuple[int, int]  # the samples of one rank's pass, and the passes of one step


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
        size = max(one for one in range(1, self.asked[0] + 1) if per_rank % one == 0)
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

    def __init__(self, trainer: Any, saved: Layout | None, step: int, warn: Callable[[str], None]) -> None:
        """`saved` is the layout of the checkpoint, which is of that step."""
        args, self._trainer, self._step, self._warn = trainer.args, trainer, step, warn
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
            self._warn(
                f"With {self.layout.ranks} ranks in the place of {saved.ranks}, the Trainer's global batch goes from "
                f"{saved.global_batch} samples to {self.layout.global_batch}: the training now ends at step "
                f"{max_steps:,}, and the rate's schedule follows that. It goes on at its place in the data, where "
                f"{repeated} {'sample comes' if repeated == 1 else 'samples come'} twice."
            )
        return epochs, steps_per_epoch, *unchanged, passes_per_epoch, max_steps
