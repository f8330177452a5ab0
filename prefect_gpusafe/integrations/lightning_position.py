"""Puts a resumed Lightning fit exactly where it was.

Left alone, Lightning guesses from its counters what is still to do, and may skip a validation or a scheduler's step.
It also forgets the random state, the place in the epoch's data, the logged metrics, and that it had stopped.
"""

import contextlib
from typing import Any

import torch

from ..rank.context import current_rank
from ..rank.random_state import get_random_state, set_random_state
from .fit import FrameworkFit, hooked


class Position:
    def __init__(
        self, trainer: Any, fit: FrameworkFit, rank: int, loaded: dict[str, Any], hooks: contextlib.ExitStack
    ) -> None:
        """`loaded` is an earlier `state()`, or empty. The hooks into the fit's loops are left on the stack."""
        self._trainer, self._fit = trainer, fit
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._exact = loaded.get("exact")  # absent where the checkpoint was taken in one of Lightning's own hooks
        self._own = _own_state(loaded, rank, trainer.world_size)
        self._batches = loaded.get("batches", 0)
        self._sums = self._own.get("sums", {})
        self._started = self._replay_due = False
        self._at_iter: Any = None  # the random state from which the epoch's iterator was made
        self._at_first: Any = None  # and that from which its first batch was taken
        if self._exact:
            trainer.should_stop = self._exact["should_stop"]
            trainer.accumulate_grad_batches = self._exact["accumulate"]
        for hook in (
            hooked(self._loop, "_load_combined_loader_states", after=self._note_iter),
            hooked(self._loop, "on_run_start", after=self._start_fit),
            hooked(self._loop, "run", after=self._call_hooks_of_ended_fit),
            hooked(self._epoch_loop, "on_run_start", before=self._before_epoch, after=self._start_epoch),
            hooked(self._epoch_loop, "on_advance_end", before=self._add_earlier_sums),
        ):
            hooks.enter_context(hook)

    def state(self) -> dict[str, Any]:
        """Collective."""
        trainer, epochs = self._trainer, self._loop.epoch_progress.total
        within_epoch = epochs.completed < epochs.started
        own = {
            "now": self._random(),
            "at_iter": self._at_iter,
            "at_first": self._at_first,
            "metrics": {name: value.detach().cpu() for name, value in trainer.callback_metrics.items()},
            "sums": {key: _sum_of(metric) for key, metric in self._epoch_metrics().items()} if within_epoch else {},
        }
        return {
            "batches": self._epoch_loop.batch_progress.current.completed if within_epoch else 0,
            "exact": {"should_stop": trainer.should_stop, "accumulate": trainer.accumulate_grad_batches},
            "ranks": self._fit.gather(own),
        }

    def _start_fit(self) -> None:
        self._started, self._replay_due = True, bool(self._batches and self._own)
        if self._own and not self._batches and not self._exact and self._loop.restarting:
            self._replay_due = True  # for a new iterator
        if self._exact and not self._batches:
            self._clear_restart()
        if self._own:
            device = self._trainer.strategy.root_device
            metrics = {name: value.to(device) for name, value in self._own.get("metrics", {}).items()}
            self._trainer.callback_metrics.update(metrics)
            self._set_random(self._own["now"])
            self._loop._resuming_from_checkpoint = False  # or it would take the batches of epoch 0 again

    def _call_hooks_of_ended_fit(self) -> None:
        """Lightning skips them when nothing is left to train, but some change the model, as weight averaging does."""
        if self._exact and not self._started:
            self._loop.on_run_start()
            self._loop.on_run_end()

    def _note_iter(self) -> None:
        self._at_iter = self._random()

    def _before_epoch(self) -> None:
        if self._trainer.current_epoch:  # the first epoch's iterator was made with the loaders
            self._note_iter()

    def _start_epoch(self) -> None:
        self._at_first = self._random()
        if self._replay_due:
            self._replay_due = False
            self._replay()
        if self._exact:
            self._clear_restart()

    def _replay(self) -> None:
        """Reads through the batches that the epoch had done."""
        fetcher = self._loop._data_fetcher
        if self._exact:
            self._at_iter, self._at_first = self._own["at_iter"], self._own["at_first"]
        elif self._trainer.current_epoch:
            self._at_iter, self._at_first = self._own["at_epoch"] or self._own["now"], None
        else:
            self._at_iter, self._at_first = None, self._own["at_epoch"]
        if not any(hasattr(loader, "load_state_dict") for loader in self._loaders()):  # Lightning restores those
            if self._at_iter:
                if not self._trainer.current_epoch:
                    fetcher.teardown()  # starting persistent workers draws a random number
                self._set_random(self._at_iter)
                iter(fetcher)
            if self._at_first:
                self._set_random(self._at_first)
            fetcher.fetched = len(getattr(fetcher, "batches", ()))
            for _ in range(self._batches):
                next(fetcher)
                current_rank().report()
        if self._batches:
            self._set_random(self._own["now"])

    def _clear_restart(self) -> None:
        """The checkpoint was taken where nothing is left half done."""
        for loop in (self._loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()

    def _epoch_metrics(self) -> dict[str, Any]:
        return {key: one for key, one in self._epoch_loop._results.items() if one.is_tensor and one.meta.on_epoch}

    def _add_earlier_sums(self) -> None:
        """A metric that is logged `on_epoch` exists again after its first batch, and gets the earlier ones then."""
        for key, metric in self._epoch_metrics().items() if self._sums else ():
            if key in self._sums:
                value, count = (one.to(metric.value.device) for one in self._sums.pop(key))
                extreme = torch.maximum if metric.meta.is_max_reduction else torch.minimum
                summed = metric.meta.is_mean_reduction or metric.meta.is_sum_reduction
                metric.value = value + metric.value if summed else extreme(value, metric.value)
                if metric.meta.is_mean_reduction:
                    metric.cumulated_batch_size = count + metric.cumulated_batch_size
        if self._epoch_loop._is_training_done:
            self._sums = {}

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened) if self._loop._combined_loader is not None else []

    def _generators(self) -> list[torch.Generator]:
        owners = [owner for loader in self._loaders() for owner in (loader, getattr(loader, "sampler", None))]
        generators = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def _random(self) -> tuple[Any, list[torch.Tensor]]:
        return get_random_state(), [generator.get_state() for generator in self._generators()]

    def _set_random(self, state: tuple[Any, list[torch.Tensor]]) -> None:
        set_random_state(state[0])
        for generator, own in zip(self._generators(), state[1], strict=False):
            generator.set_state(own.cpu())


def _sum_of(metric: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return metric.value.detach().cpu(), getattr(metric, "cumulated_batch_size", torch.tensor(0, device="cpu")).cpu()


def _own_state(loaded: dict[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    """Empty if the checkpoint is from another number of ranks."""
    if len(loaded.get("ranks", ())) == world_size:
        return dict(loaded["ranks"][rank])
    if len(loaded.get("random", ())) == world_size:  # an older release's, with one state for the epoch's start
        now, at_epoch = loaded["random"][rank]
        return {"now": (now, []), "at_epoch": at_epoch and (at_epoch, [])}
    return {}
