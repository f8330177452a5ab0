"""Connects a Hugging Face Trainer to its GPU task.

trainer = Trainer(..., callbacks=[GPUSafeCallback()])
trainer.train(resume_from_checkpoint=resume_path())
"""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..errors import PayloadError
from ..rank.context import current_rank
from . import resume_path

__all__ = ["GPUSafeCallback", "resume_path"]


class GPUSafeCallback(TrainerCallback):
    """Reports the Trainer's logs and progress, commits its checkpoints, and saves and stops on preemption."""

    def __init__(self) -> None:
        self._me = current_rank()
        self._metrics: dict[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.world_size != self._me.world_size:
            raise PayloadError(
                f"The Trainer counts {args.world_size} processes, but the task has {self._me.world_size} ranks, so "
                "they would train separate copies. Leave ACCELERATE_USE_CPU and the ranks' variables as they are set."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._me.report(step=state.global_step, total=state.max_steps)
        if self._me.should_stop():
            control.should_save = control.should_training_stop = True

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._me.report()  # a long evaluation is no stall

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._metrics |= logs or {}
        self._me.report(logs, step=state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        self._me.adopt_checkpoint(state.global_step, folder, metrics=self._metrics)
