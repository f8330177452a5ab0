"""Connects a Lightning Trainer to its GPU task.

trainer = Trainer(**trainer_options(), callbacks=[GPUSafeCallback()])
trainer.fit(model, ckpt_path=resume_path())
"""

import random
import shutil
import signal
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from .. import integrations
from ..rank.adopting import gather
from ..rank.context import current_rank

__all__ = ["GPUSafeCallback", "resume_path", "trainer_options"]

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
    """The `ckpt_path` for this attempt."""
    return integrations.resume_path(_FILE)


class GPUSafeCallback(Checkpoint):  # of that kind, it runs last and replaces the default ModelCheckpoint
    """Reports metrics and progress, commits a checkpoint after each epoch, and saves and stops on preemption.

    Args:
        every_n_steps: Also commit after this many optimizer steps.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        self._me = current_rank()
        self._every_n_steps = every_n_steps
        self._sigterm = signal.getsignal(signal.SIGTERM)
        self._saved_step = -1
        self._batches = 0  # done in this epoch
        self._epoch_random: list[Any] | None = None  # the random state at its start
        self._loaded: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._sigterm)  # Lightning's own handler exits without a save
        self._saved_step = trainer.global_step
        if self._loaded and len(self._loaded["random"]) == self._me.world_size:
            now, self._epoch_random = self._loaded["random"][self._me.rank]
            self._batches = self._loaded["batches"]
            _set_random_state(self._epoch_random or now)
            self._epoch_random = _random_state()
            _replay_epoch(trainer, self._batches)
            if self._batches:
                _set_random_state(now)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._epoch_random = self._epoch_random or _random_state()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._batches += 1
        step, total = trainer.global_step, trainer.estimated_stepping_batches
        due = step % max(1, trainer.log_every_n_steps) == 0  # reading a metric makes the GPU catch up
        self._me.report(
            trainer.callback_metrics if due else None, step=step, total=int(total) if 0 < total < 1e18 else None
        )
        if trainer.is_last_batch:
            return  # the end of the epoch is the better place
        if step != self._saved_step and not trainer.fit_loop._should_accumulate():
            self._save_if(trainer, bool(self._every_n_steps and step % self._every_n_steps == 0))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._me.report()  # a long validation is no stall

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._me.report(trainer.callback_metrics, step=trainer.global_step)
        if self._batches:
            self._batches, self._epoch_random = 0, None
            self._save_if(trainer, True)

    def state_dict(self) -> dict[str, Any]:
        """Lightning's checkpoints lack the random states, so a resumed run would draw other dropout masks."""
        return {"batches": self._batches, "random": gather((_random_state(), self._epoch_random), self._me.world_size)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def _save_if(self, trainer: Trainer, due: bool) -> None:
        if (stop := self._me.should_stop()) or due:
            # Sharding strategies write from every rank to rank 0's path, so it cannot be a private folder.
            folder = Path(
                trainer.strategy.broadcast(
                    f"{trainer.default_root_dir}/saving-{random.SystemRandom().getrandbits(48):x}"
                )
            )
            trainer.save_checkpoint(folder / _FILE)
            self._me.adopt_checkpoint(trainer.global_step, folder, metrics=trainer.callback_metrics)
            shutil.rmtree(folder, ignore_errors=True)
            self._saved_step = trainer.global_step
        if stop:
            raise SystemExit("Preempted, after a last checkpoint.")


def _replay_epoch(trainer: Trainer, batches: int) -> None:
    """Lightning resumes any epoch with the first batches of epoch 0. This brings the loaders to where they were."""
    loop: Any = trainer.fit_loop
    loaders = loop._combined_loader.flattened
    if any(hasattr(loader, "load_state_dict") for loader in loaders):  # Lightning has restored those
        return
    if trainer.current_epoch:
        for loader in loaders:
            _set_sampler_epoch(loader, trainer.current_epoch)
        iter(loop._data_fetcher)
    fetcher = loop._data_fetcher
    for _ in range(batches):
        next(fetcher)
        current_rank().report()
    fetcher.fetched -= batches  # Lightning adds them itself


def _random_state() -> list[Any]:
    name, keys, *rest = np.random.get_state()  # as built-in values, which a safe torch.load accepts
    gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
    return [random.getstate(), (name, np.asarray(keys).tolist(), *rest), torch.get_rng_state().tolist(), gpu]


def _set_random_state(state: list[Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(torch.tensor(state[2], dtype=torch.uint8))
    if state[3] and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.tensor(state[3], dtype=torch.uint8))
