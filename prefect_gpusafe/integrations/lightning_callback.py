"""The callback, apart from its base class, which `lightning.pytorch` and `pytorch_lightning` each have."""

import contextlib
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..proofs.changes import facts_of
from ..rank.current import context_of, current_rank
from ..state.settings import Settings
from . import lightning_state
from .fit import FrameworkFit, rehearsal_folder, resume_folder, settings_of, trained_by
from .hooks import hooked, replaced
from .lightning_position import FitPosition
from .lightning_state import loaders_of

_FILE = "lightning.ckpt"
_FINDERS_FILES = (".lr_find_", ".scale_batch_size_")  # A finder saves the model there, and restores it when it is done.


def trainer_options() -> dict[str, Any]:
    """Returns the arguments that make a Trainer use all of the task's ranks, and start no others."""
    me = current_rank()
    # Only DDP gives the loaders a sampler whose order is the same for any number of ranks.
    strategy = "ddp" if me.world_size > 1 or context_of(me).assignment.job.options.most_elastic_workers else "auto"
    return {
        "accelerator": me.device.type,
        "devices": me.local_world_size,
        "num_nodes": me.num_nodes,
        "strategy": strategy,
    }


def resume_path() -> str | None:
    """Returns the `ckpt_path` for the next `fit`."""
    folder = resume_folder(_FILE)
    return str(folder / _FILE) if folder else None


class CallbackHooks:
    """The hooks of the Lightning callback.

    They commit only where a fit can go on exactly: after all that follows a step or an epoch.
    """

    state_key = "GPUSafeCallback"

    def __init__(self, every_n_steps: int | None = None) -> None:
        self._me = current_rank()
        self._every_n_steps = every_n_steps
        self._sigterm = signal.getsignal(signal.SIGTERM)
        self._hooks = contextlib.ExitStack()
        self._fit: FrameworkFit | None = None
        self._loaded: tuple[Path, dict[str, Any]] | None = None  # the checkpoint of this fit, until it runs
        self._metrics_before: dict[str, Any] = {}  # the metrics as they were before the last batch
        self._saving: dict[str, Any] = {}
        self._position: FitPosition | None = None
        self._saved_circumstances: dict[str, Any] | None = None
        self._settings = Settings({})
        self._saved_step = self._watched_step = -1
        self._is_finishing = False

    @property
    def best_model_path(self) -> str:
        """Serves `ckpt_path="best"` in a Trainer without a ModelCheckpoint.

        It gives the newest checkpoint, as the default one would.
        """
        newest = self._fit and self._fit.newest
        return str(newest.path / _FILE) if newest else ""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Lightning asks its first checkpoint callback for the best model.
        trainer.callbacks = [*(callback for callback in trainer.callbacks if callback is not self), self]
        if stage == "fit":
            self._hooks.close()
            if folder := rehearsal_folder(self._me):
                lightning_state.write_into(trainer, folder)
            self._loaded, position = None, FitPosition(trainer, self._me.rank, self._hooks)
            self._position = position
            # Sharding strategies read the checkpoint only after on_fit_start, and a Tuner's fit ends there.
            self._hooks.enter_context(hooked(trainer, "_run_stage", before=lambda: self._begin(trainer, position)))

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and not (file := Path(trainer.ckpt_path)).name.startswith(_FINDERS_FILES):
            self._loaded = file, checkpoint
            if saved := checkpoint.get("callbacks", {}).get(self.state_key):
                lightning_state.point_to_new_folders(trainer, checkpoint["callbacks"], saved.get("kept", []))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._settings = settings_of(module, trainer.optimizers, [*schedulers, *trainer.early_stopping_callbacks])
        # A finder among the callbacks has made Lightning forget the rest of the checkpoint, which is still to come.
        connector = trainer._checkpoint_connector
        if self._loaded and not connector._loaded_checkpoint:
            connector._ckpt_path, connector._loaded_checkpoint = str(self._loaded[0]), self._loaded[1]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        signal.signal(signal.SIGTERM, self._sigterm)  # Lightning's own handler exits without a save
        self._saved_step = self._watched_step = trainer.global_step
        if self._fit:
            self._fit.context.channel.note_sigterm_first()
            facts = facts_of(next(iter(loaders_of(trainer)), None))
            self._fit.go_on_from(self._saved_circumstances, trainer.global_step, self._settings, facts)
            self._fit.watch(trained_by(module, trainer.optimizers), trainer.global_step)
            self._skip_as_planned(trainer, self._fit)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit and self._position:
            self._fit.watcher.begin_step(trainer.global_step + 1, *self._position.as_loaded(batch, batch_idx))
        self._metrics_before = dict(trainer._logger_connector._callback_metrics)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit and isinstance(outputs, Mapping) and "loss" in outputs:
            self._fit.watcher.note_metrics({"loss": outputs["loss"]})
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

    def _begin(self, trainer: Any, position: FitPosition) -> None:
        (file, checkpoint), self._loaded = self._loaded or (None, {}), None
        loaded, resumed = checkpoint.get("callbacks", {}).get(self.state_key, {}), file and file.parent
        fit = self._fit = FrameworkFit(self._me, resumed)
        if resumed:
            lightning_state.restore(trainer, fit, resumed, loaded.get("kept", []))
        position.begin(loaded, fit)
        self._saved_circumstances = loaded.get("circumstances", {}) if resumed else None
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
        self._hooks.enter_context(hooked(loop, "on_run_end", before=lambda: fit.watcher.end()))
        self._hooks.enter_context(hooked(loop, "run", after=lambda: self._end(trainer, fit)))

    def _end(self, trainer: Any, fit: FrameworkFit) -> None:
        """A module may pass over all its batches, or count no step, so this asks for a batch and not for a step."""
        loop = trainer.fit_loop
        is_asked_to_train = 0 not in (trainer.limit_train_batches, trainer.max_epochs, trainer.max_steps)
        has_no_batch = not loop.epoch_loop.batch_progress.total.ready and not trainer.global_step
        if (
            (has_no_batch or loop.max_batches == 0)
            and is_asked_to_train
            and not (fit.has_stopped or trainer.should_stop)
        ):
            fit.refuse_empty_data()
        fit.end(trainer.global_step)

    def _skip_as_planned(self, trainer: Any, fit: FrameworkFit) -> None:
        """A step that is passed over still counts, as it does in the loop and the Trainer."""
        loop = trainer.fit_loop.epoch_loop
        if not (fit.watcher.skips_any and trainer.lightning_module.automatic_optimization):
            return
        run, progress = loop.automatic_optimization.run, loop.automatic_optimization.optim_progress.optimizer.step

        def run_unless_skipped(*args: Any, **kwargs: Any) -> Any:
            if not fit.watcher.skips(trainer.global_step + 1):
                return run(*args, **kwargs)
            if not loop._should_accumulate():
                progress.increment_ready()
                progress.increment_completed()
            return {}

        self._hooks.enter_context(replaced(loop.automatic_optimization, "run", run_unless_skipped))

    def _after_batch(self, trainer: Any, fit: FrameworkFit, position: FitPosition) -> None:
        loop, step = trainer.fit_loop, trainer.global_step
        if step != self._watched_step:
            self._watched_step = step
            fit.watcher.end_step()
        if loop.epoch_loop._is_training_done or (trainer.should_stop and loop._can_stop_early):
            return  # the end of the epoch comes next
        if step != self._saved_step and not loop._should_accumulate():
            was_finishing = self._is_finishing
            self._save_if(trainer, fit, position, due=bool(self._every_n_steps and step % self._every_n_steps == 0))
            # As for any early stop, Lightning then validates before the epoch's end.
            if self._is_finishing and not was_finishing:
                loop.epoch_loop.on_advance_end(loop._data_fetcher)

    def _save_if(self, trainer: Any, fit: FrameworkFit, position: FitPosition, *, due: bool) -> None:
        if not (trainer.global_step or trainer.fit_loop.epoch_loop.batch_progress.total.ready):
            self._end(trainer, fit)  # A stream shows only now that it is empty.
        fit.at_boundary(
            lambda: self._commit(trainer, fit, position),
            is_due=due,
            ends_early=trainer.should_stop,
            can_resize=position.can_resize,
        )
        if fit.has_stopped and not self._is_finishing:
            self._finish(trainer)

    def _finish(self, trainer: Any) -> None:
        trainer.should_stop = self._is_finishing = True
        self._hooks.enter_context(replaced(trainer.fit_loop, "min_epochs", None))
        self._hooks.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))

    def _commit(self, trainer: Any, fit: FrameworkFit, position: FitPosition) -> None:
        # Sharding strategies write from every rank to rank 0's path, so it cannot be the checkpoint's own folder.
        shared = Path(trainer.strategy.broadcast(f"{trainer.default_root_dir}/{fit.private_name()}"))
        kept = fit.gather(lightning_state.files_to_keep(trainer))[0]
        self._saving = position.state() | {"kept": kept, "circumstances": fit.circumstances}
        try:
            trainer.save_checkpoint(shared / _FILE, weights_only=False)
        finally:
            self._saving = {}
        # Lightning keeps each metric until it is logged again, so only the newer ones are of these weights.
        measured = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if value is not self._metrics_before.get(name)
        }
        with fit.save(trainer.global_step, measured, has_ended=position.has_ended, resize=position.resize) as folder:
            fit.copy_in(shared, folder)
            lightning_state.add(fit, folder, kept)
        shutil.rmtree(shared, ignore_errors=True)
        fit.gather(None)  # A slow rank could otherwise remove the next save's files.
        self._saved_step = trainer.global_step
