"""The callback, apart from its base class, which `lightning.pytorch` and `pytorch_lightning` each have."""

import contextlib
import shutil
import signal
from pathlib import Path
from typing import Any

from ..rank.context import current_rank
from . import lightning_best
from .fit import FrameworkFit, hooked, replaced, resume_folder
from .lightning_position import Position

_FILE = "lightning.ckpt"


def trainer_options() -> dict[str, Any]:
    """The arguments that make a Trainer use all of the task's ranks, and start no others."""
    me = current_rank()
    strategy = "ddp" if me.world_size > 1 else "auto"
    return {
        "accelerator": me.device.type,
        "devices": me.local_world_size,
        "num_nodes": me.num_nodes,
        "strategy": strategy,
    }


def resume_path() -> str | None:
    """The `ckpt_path` for the next `fit`."""
    folder = resume_folder(_FILE)
    return str(folder / _FILE) if folder else None


class CallbackHooks:
    """It commits only where a fit can go on exactly: after all that follows a step, or an epoch."""

    state_key = "GPUSafeCallback"

    def __init__(self, every_n_steps: int | None = None) -> None:
        self._me = current_rank()
        self._every_n_steps = every_n_steps
        self._sigterm = signal.getsignal(signal.SIGTERM)
        self._hooks = contextlib.ExitStack()
        self._fit: FrameworkFit | None = None
        self._loaded: dict[str, Any] = {}
        self._saving: dict[str, Any] = {}
        self._saved_step = -1
        self._is_finishing = False

    @property
    def best_model_path(self) -> str:
        """For `ckpt_path="best"` in a Trainer without a ModelCheckpoint: the newest, as with the default one."""
        newest = self._fit and self._fit.newest
        return str(newest.path / _FILE) if newest else ""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Lightning asks its first checkpoint callback for the best model.
        trainer.callbacks = [*(callback for callback in trainer.callbacks if callback is not self), self]
        self._loaded = {}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and self.state_key in checkpoint.get("callbacks", {}):
            self._loaded = checkpoint["callbacks"][self.state_key]
            lightning_best.point_to_new_folders(trainer, checkpoint["callbacks"], self._loaded.get("kept", []))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        resumed = Path(trainer.ckpt_path).parent if trainer.ckpt_path else None
        fit = self._fit = FrameworkFit(self._me, resumed)
        if resumed:
            lightning_best.restore(trainer, fit, resumed, self._loaded.get("kept", []))
        position = Position(trainer, fit, self._me.rank, self._loaded, self._hooks)
        self._hooks.enter_context(fit.listening())
        self._is_finishing = False
        if resumed and fit.must_finish and not fit.has_stopped:
            fit.stop()
        if resumed and fit.has_stopped:
            self._finish(trainer)
        loop = trainer.fit_loop
        self._hooks.enter_context(
            hooked(loop.epoch_loop, "on_advance_end", after=lambda: self._after_batch(trainer, fit, position))
        )
        self._hooks.enter_context(
            hooked(loop, "on_advance_end", after=lambda: self._save_if(trainer, fit, position, due=True))
        )

    def on_train_start(self, trainer: Any, module: Any) -> None:
        signal.signal(signal.SIGTERM, self._sigterm)  # Lightning's own handler exits without a save
        if self._fit:
            self._fit.saver.channel.note_sigterm_first()
        self._saved_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        step, total = trainer.global_step, trainer.estimated_stepping_batches
        due = step % max(1, trainer.log_every_n_steps) == 0  # reading a metric makes the GPU catch up
        self._me.report(
            trainer.callback_metrics if due else None, step=step, total=int(total) if 0 < total < 1e18 else None
        )

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._me.report()  # a long validation is no stall

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._me.report(trainer.callback_metrics, step=trainer.global_step)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._hooks.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._hooks.close()

    def state_dict(self) -> dict[str, Any]:
        return self._saving

    def _after_batch(self, trainer: Any, fit: FrameworkFit, position: Position) -> None:
        loop, step = trainer.fit_loop, trainer.global_step
        if loop.epoch_loop._is_training_done or (trainer.should_stop and loop._can_stop_early):
            return  # the end of the epoch comes next
        if step != self._saved_step and not loop._should_accumulate():
            was_finishing = self._is_finishing
            self._save_if(trainer, fit, position, due=bool(self._every_n_steps and step % self._every_n_steps == 0))
            # As for any early stop, Lightning then validates before the epoch's end.
            if self._is_finishing and not was_finishing:
                loop.epoch_loop.on_advance_end(loop._data_fetcher)

    def _save_if(self, trainer: Any, fit: FrameworkFit, position: Position, *, due: bool) -> None:
        fit.at_boundary(lambda: self._commit(trainer, fit, position), is_due=due, ends_early=trainer.should_stop)
        if fit.has_stopped and not self._is_finishing:
            self._finish(trainer)

    def _finish(self, trainer: Any) -> None:
        trainer.should_stop = self._is_finishing = True
        self._hooks.enter_context(replaced(trainer.fit_loop, "min_epochs", None))
        self._hooks.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))

    def _commit(self, trainer: Any, fit: FrameworkFit, position: Position) -> None:
        # Sharding strategies write from every rank to rank 0's path, so it cannot be the checkpoint's own folder.
        shared = Path(trainer.strategy.broadcast(f"{trainer.default_root_dir}/{fit.private_name()}"))
        kept = fit.gather(lightning_best.files_to_keep(trainer))[0]
        self._saving = position.state() | {"kept": kept}
        try:
            trainer.save_checkpoint(shared / _FILE, weights_only=False)
        finally:
            self._saving = {}
        with fit.save(trainer.global_step, trainer.callback_metrics) as folder:
            fit.copy_in(shared, folder)
            lightning_best.add(fit, folder, kept)
        shutil.rmtree(shared, ignore_errors=True)
        fit.gather(None)  # or a slow rank could remove the next save's files
        self._saved_step = trainer.global_step
