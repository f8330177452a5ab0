"""Connects a Hugging Face Trainer to its GPU task.

trainer = Trainer(..., callbacks=[GPUSafeCallback()])
trainer.train(resume_from_checkpoint=resume_path())
"""

import contextlib
import dataclasses
import functools
import inspect
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..errors import PayloadError
from ..proofs.changes import facts_of
from ..rank.current import Rank, current_rank
from ..state.settings import Settings
from . import huggingface_state, metric_states
from .fit import FrameworkFit, rehearsal_folder, resume_folder, say, settings_of, trained_by
from .hooks import hooked, replaced
from .huggingface_data import TrainerData
from .huggingface_state import Resizing

__all__ = ["GPUSafeCallback", "resume_path"]


def resume_path() -> str | None:
    """Returns the `resume_from_checkpoint` for the next `train`."""
    folder = resume_folder("trainer_state.json")
    return str(folder) if folder else None


class GPUSafeCallback(TrainerCallback):
    """Reports the Trainer's logs and progress, commits its checkpoints, and saves and stops on preemption."""

    def __init__(self) -> None:
        self._me = current_rank()
        self._training: _Training | None = None
        self._resizing: Resizing | None = None
        self._settings = Settings({})
        _wrap_inner_loop()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.world_size != self._me.world_size:
            raise PayloadError(
                f"The Trainer counts {args.world_size} processes, but the task has {self._me.world_size} ranks, so "
                "they would train separate copies. Leave ACCELERATE_USE_CPU and the ranks' variables as they are set."
            )
        trainer, resumed = _calling_trainer()
        unfinished = self._end_training()
        # That option begins the training again with a smaller batch.
        same_fit = unfinished and args.auto_find_batch_size
        fit = unfinished.fit if unfinished and same_fit else FrameworkFit(self._me, resumed)
        self._training = _Training(self._me, fit, trainer, resumed, self._resizing, self._settings)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._me.report(step=state.global_step, total=state.max_steps)
        if self._training:
            self._training.epoch_ended, self._training.written, self._training.metrics = False, None, {}

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training:
            self._training.epoch_ended = True
            if not control.should_training_stop:  # a callback may have drawn random numbers since the save
                self._training.written = None

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._me.report()  # a long evaluation is no stall

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training:
            self._training.written = None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._me.report(logs, step=state.global_step)
        if self._training:
            self._training.metrics |= logs or {}

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._training:
            training.due = True
            if not args.save_only_model:
                training.written = training.output / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_training()

    @contextlib.contextmanager
    def _around_inner_loop(self, trainer: Any, resumed: str | None) -> Iterator[None]:
        saved, step = huggingface_state.layout_in(Path(resumed)) if resumed else (None, 0)
        self._resizing = Resizing(trainer, saved, step, functools.partial(say, self._me))

        def note_settings() -> None:
            self._settings = settings_of(trainer.model, [trainer.optimizer], [trainer.lr_scheduler])

        with contextlib.ExitStack() as hooks:
            self._resizing.install(hooks)
            hooks.enter_context(hooked(trainer, "create_scheduler", after=note_settings))
            if folder := rehearsal_folder(self._me):
                hooks.enter_context(replaced(trainer.args, "output_dir", str(folder)))
                hooks.enter_context(replaced(trainer.args, "push_to_hub", False))
            yield

    def _end_training(self) -> "_Training | None":
        training, self._training = self._training, None
        if training:
            training.hooks.close()
        return training


class _Training:
    """One `train`. It commits only where the Trainer resumes: after all that follows a step, or an epoch."""

    def __init__(
        self,
        me: Rank,
        fit: FrameworkFit,
        trainer: Any,
        resumed: Path | None,
        resizing: Resizing | None,
        settings: Settings,
    ) -> None:
        self._me, self.fit, self._trainer, self._resizing = me, fit, trainer, resizing
        self._saved_step = trainer.state.global_step
        self.output = Path(trainer._get_output_dir(trainer._trial))
        self.metrics: dict[str, Any] = {}  # the metrics that were logged since the weights last changed
        self.due = False  # the Trainer has saved since the last commit
        self.written: Path | None = None  # its folder, while that holds the present state
        self.epoch_ended = False
        self.hooks = contextlib.ExitStack()
        self.hooks.enter_context(hooked(trainer, "_maybe_log_save_evaluate", after=self._between_steps))
        self.hooks.enter_context(hooked(trainer, "_finalize_training", before=self._commit_the_end))
        if trainer.args.enable_jit_checkpoint:  # its handler saves within a step, and lets `train` return
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            fit.context.channel.take_sigterm()
        self.hooks.enter_context(fit.listening())
        self._data = TrainerData(trainer, fit, self.hooks)
        extras = huggingface_state.extras_in(resumed) if resumed else None
        self._watch(extras, settings)
        if resumed:
            self._resume(resumed, extras or {})

    def _watch(self, extras: dict[str, Any] | None, settings: Settings) -> None:
        trainer, args, step = self._trainer, self._trainer.args, self._trainer.state.global_step
        facts = facts_of(trainer.callback_handler.train_dataloader)
        facts["the batch size of a rank"] = args.train_batch_size
        self.fit.go_on_from(None if extras is None else extras.get("circumstances", {}), step, settings, facts)
        self.fit.watch(trained_by(trainer.model, [trainer.optimizer]), step)
        watcher, training_step, optimizer_step = self.fit.watcher, trainer.training_step, trainer.optimizer.step
        is_skipped = False

        def watched_step(model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
            nonlocal is_skipped
            fetch = self._data.next_fetch()
            if is_skipped := watcher.skips(trainer.state.global_step + 1):
                return torch.zeros((), device=args.device)
            watcher.begin_step(trainer.state.global_step + 1, inputs, fetch)
            watcher.note_metrics({"loss": (loss := training_step(model, inputs, *more, **options))})
            return loss

        def step_unless_skipped(*more: Any, **options: Any) -> Any:
            return None if is_skipped else optimizer_step(*more, **options)

        self.hooks.enter_context(replaced(trainer, "training_step", watched_step))
        if watcher.skips_any:
            self.hooks.enter_context(replaced(trainer.optimizer, "step", step_unless_skipped))

    def _resume(self, folder: Path, extras: dict[str, Any]) -> None:
        trainer = self._trainer
        self.hooks.enter_context(replaced(trainer.args, "eval_on_start", False))
        has_ended = huggingface_state.restore(trainer, self.fit, folder, self.output, extras)
        if ranks := extras.get("ranks"):
            self._data.restore(ranks[self._me.rank % len(ranks)]["data"])
            metric_states.restore(
                self._metric_owners, [saved["metrics"] for saved in ranks], self.fit, self._saved_step
            )
        if self.fit.must_finish and not has_ended:
            self.fit.stop()
        if has_ended or self.fit.has_stopped:
            trainer.control.should_training_stop = True  # The Trainer reads this only after one more step.
            self.hooks.enter_context(replaced(trainer, "_run_epoch", lambda *args, **kwargs: None))

    @property
    def _metric_owners(self) -> list[Any]:
        return [self._trainer, *self._trainer.callback_handler.callbacks]

    def _between_steps(self) -> None:
        state, control = self._trainer.state, self._trainer.control
        ending = control.should_training_stop
        self.fit.watcher.end_step()
        if not self.epoch_ended and (ending or control.should_epoch_stop or state.epoch % 1 == 0):
            return  # the end of the epoch comes next, and a resume from here would skip its evaluation
        if not state.global_step and ending:
            return
        early = ending and state.global_step < state.max_steps
        self.fit.at_boundary(
            lambda: self._commit(stopped_early=early),
            is_due=self.due or ending,
            ends_early=early,
            can_resize=lambda ranks: not ending and self._can_resize(ranks),
        )
        if self.fit.has_stopped:
            control.should_training_stop = True

    def _can_resize(self, ranks: int) -> bool:
        resizing = self._resizing
        return bool(resizing and resizing.is_possible and (self.epoch_ended or resizing.keeps_batch_on(ranks)))

    def _commit_the_end(self) -> None:
        """The epochs may run out before the last step, if a loader is shorter than it says."""
        args, state = self._trainer.args, self._trainer.state
        if not (state.global_step or self.fit.has_stopped) and (args.max_steps > 0 or args.num_train_epochs > 0):
            self.fit.refuse_empty_data()
        self.fit.watcher.end()
        if self._saved_step != self._trainer.state.global_step and not self.fit.has_stopped:
            self.fit.watcher.require_finite()
            self._commit(stopped_early=True)
        self.fit.end(state.global_step)

    def _commit(self, *, stopped_early: bool) -> None:
        private = self.output / self.fit.private_name()
        source = self.written or self._save_to(private)
        state, layout = self._trainer.state, self._resizing.layout if self._resizing else None
        has_ended = stopped_early or state.global_step >= state.max_steps
        # An epoch that a callback or the last step has cut short is taken up where it was.
        is_within_epoch = not self.epoch_ended or state.epoch % 1 != 0
        local = {
            "data": self._data.save(is_within_epoch=is_within_epoch),
            "metrics": metric_states.save(self._metric_owners),
        }
        extras = {
            "layout": layout and dataclasses.asdict(layout),
            "stopped_early": stopped_early,
            "ranks": self.fit.gather(local),
        }
        resize = "exact" if self.epoch_ended else "rounded"
        with self.fit.save(state.global_step, self.metrics, has_ended=has_ended, resize=resize) as folder:
            self.fit.copy_in(source, folder)
            huggingface_state.add(self._trainer, self.fit, source, folder, self.output, extras)
        if not self.written:
            shutil.rmtree(private, ignore_errors=True)
            self.fit.gather(None)  # A slow rank could otherwise remove the next save's files.
        self.due, self._saved_step = False, self._trainer.state.global_step

    def _save_to(self, folder: Path) -> Path:
        """A save that the Trainer did not plan must not rotate its checkpoints, or become its best."""
        trainer = self._trainer
        with (
            replaced(trainer, "_get_output_dir", lambda trial: str(folder)),
            replaced(trainer.args, "save_only_model", False),
            replaced(trainer.args, "push_to_hub", False),
            replaced(trainer.state, "best_model_checkpoint", trainer.state.best_model_checkpoint),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
        return folder / f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"


@functools.cache
def _wrap_inner_loop() -> None:
    """The Trainer makes its loader and counts its steps before it calls any callback."""
    inner_loop = Trainer._inner_training_loop

    @functools.wraps(inner_loop)
    def with_callbacks(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, GPUSafeCallback):
                    stack.enter_context(callback._around_inner_loop(trainer, kwargs.get("resume_from_checkpoint")))
            return inner_loop(trainer, *args, **kwargs)

    Trainer._inner_training_loop = with_callbacks  # type: ignore[method-assign, assignment]


def _calling_trainer() -> tuple[Trainer, Path | None]:
    """Returns the Trainer that is calling back, and the folder that it resumes from. It tells a callback neither."""
    frame = inspect.currentframe()
    while frame:
        names = frame.f_locals
        if isinstance(names.get("self"), Trainer) and "resume_from_checkpoint" in names:
            return names["self"], Path(names["resume_from_checkpoint"]) if names["resume_from_checkpoint"] else None
        frame = frame.f_back
    raise PayloadError("GPUSafeCallback works only within Trainer.train().")
