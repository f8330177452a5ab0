"""Puts a resumed Lightning fit exactly where it was.

Left alone, Lightning guesses from its counters what is still to do, and may skip a validation or a scheduler's step.
It also forgets the random state, the place in the epoch's data, the logged metrics, which layers it had thawed, and
that it had stopped.
"""

import contextlib
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ..proofs.samples import Fetch
from ..rank.current import current_rank
from ..state.random_state import derived_seed, get_random_state, seed_all, set_random_state
from . import lightning_state, metric_states
from .fit import FrameworkFit
from .hooks import hooked, tapped
from .lightning_state import generators_of, loaders_of, stateful_loaders
from .loading import Carried, FirstBatch, Requests, fetch_of, seed_if_persistent


class FitPosition:
    def __init__(self, trainer: Any, rank: int, hooks: contextlib.ExitStack) -> None:
        """Hooks into the fit's loops until the stack is closed. Lightning may make the loaders before `begin`."""
        self._trainer, self._rank, self._hooks = trainer, rank, hooks
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._started = self._must_fast_forward = self._has_restored_loaders = False
        self._at_iter: Any = None  # the random state from which the epoch's iterator was made
        self._at_first: Any = None  # the random state from which its first batch was taken
        self._carried, self._first = Carried(), FirstBatch()
        self._requests: Requests | None = None  # those of the training's loader, if it has just one
        self._loaded_batch: list[Any] = []  # the last batch, before the module's hooks have changed it
        hooks.enter_context(hooked(self._loop, "_load_combined_loader_states", after=self._note_loaders))
        hooks.enter_context(hooked(self._epoch_loop.val_loop, "setup_data", after=self._note_validation_loaders))
        hooks.enter_context(tapped(trainer.precision_plugin, "convert_input", self._note_batch, argument=True))

    def begin(self, loaded: dict[str, Any], fit: FrameworkFit) -> None:
        """Takes up the position, once Lightning has restored what it does.

        `loaded` is an earlier `state()`, or empty.
        """
        trainer, saved_ranks = self._trainer, len(loaded.get("ranks", ()))
        self._fit, self._metric_states = fit, [saved.get("metric_states") for saved in loaded.get("ranks", ())]
        self._exact = loaded.get("exact")  # absent where the checkpoint was taken in one of Lightning's own hooks
        self._was_resized = bool(self._exact) and saved_ranks != trainer.world_size
        self._local = _local_state(loaded, self._rank, trainer.world_size)
        self._batches, self._sums = loaded.get("batches", 0), self._local.get("sums", {})
        self._resumes_within_epoch = bool(self._batches)
        self._loader_states: bytes | None = self._local.get("loaders")
        if "loaders" in self._local:
            self._loop._combined_loader_states_to_load = []
        if self._exact:
            trainer.should_stop = self._exact["should_stop"]
            trainer.accumulate_grad_batches = self._exact["accumulate"]
            _set_flags(trainer.lightning_module, self._exact.get("flags", {}))
        if self._was_resized:
            self._resize(saved_ranks, loaded["exact"].get("shares_an_order", False))
        for hook in (
            hooked(self._loop, "on_run_start", after=self._start_fit),
            hooked(self._loop, "run", after=self._call_hooks_of_ended_fit),
            hooked(self._epoch_loop, "on_run_start", before=self._before_epoch, after=self._start_epoch),
            hooked(self._epoch_loop, "on_advance_end", before=self._add_earlier_sums),
        ):
            self._hooks.enter_context(hook)

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold of the position. All ranks call it."""
        trainer, within_epoch = self._trainer, self._is_within_epoch
        local = {
            "now": self._random(),
            "at_iter": self._at_iter,
            "at_first": self._at_first,
            "metrics": {name: value.detach().cpu() for name, value in trainer.callback_metrics.items()},
            "sums": {key: _sum_of(metric) for key, metric in self._epoch_metrics().items()} if within_epoch else {},
            "loaders": lightning_state.save(trainer),
            "metric_states": metric_states.save(self._metric_owners),
            "first": self._first.save() if within_epoch else None,
        }
        exact = {"should_stop": trainer.should_stop, "accumulate": trainer.accumulate_grad_batches}
        return {
            "batches": self._epoch_loop.batch_progress.current.completed if within_epoch else 0,
            "exact": exact | {"flags": _flags(trainer.lightning_module), "shares_an_order": self._shares_an_order},
            "ranks": self._fit.gather(local),
        }

    def can_resize(self, ranks: int) -> bool:
        """Returns whether that many ranks could go on from here.

        Within an epoch, that many ranks must keep the global batch, and take the same samples in each step.
        """
        trainer = self._trainer
        if trainer.strategy.handles_gradient_accumulation or trainer.should_stop:  # DeepSpeed's state fits one size.
            return False
        if not self._is_within_epoch:
            return not self.has_ended
        return self._shares_an_order and self._passes_per_step(trainer.world_size, ranks) is not None

    def as_loaded(self, batch: Any, number: int) -> tuple[Any, Fetch | None]:
        """Returns the step's batch as the loader gave it, and how."""
        fetch = fetch_of(self._requests, number) if self._loaded_batch else None
        batch = self._loaded_batch.pop() if self._loaded_batch else batch
        if not number:
            self._first.note(batch, fetch)
        return batch, fetch

    @property
    def has_ended(self) -> bool:
        trainer = self._trainer
        epochs_done = 0 <= trainer.max_epochs <= self._loop.epoch_progress.current.processed
        return bool(epochs_done or 0 <= trainer.max_steps <= trainer.global_step or trainer.should_stop)

    @property
    def resize(self) -> str:
        return "exact" if not self._is_within_epoch else "rounded" if self._shares_an_order else "lossy"

    @property
    def _metric_owners(self) -> list[Any]:
        return [self._trainer.lightning_module, *self._trainer.callbacks]

    @property
    def _is_within_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.total
        return bool(epochs.completed < epochs.started)

    @property
    def _shares_an_order(self) -> bool:
        samplers = [getattr(loader, "sampler", None) for loader in loaders_of(self._trainer)]
        return all(type(sampler) is DistributedSampler for sampler in samplers)

    def _passes_per_step(self, ranks_before: int, ranks: int) -> int | None:
        """Returns the `accumulate_grad_batches` with which that many ranks keep the global batch, if there is one."""
        passes, rest = divmod(self._trainer.accumulate_grad_batches * ranks_before, ranks)
        return passes if not rest and self._trainer.lightning_module.automatic_optimization else None

    def _resize(self, before: int, shared_an_order: bool) -> None:
        """Lightning counts each rank's batches, so the same count is now another place in the data."""
        trainer, ranks, changes = self._trainer, self._trainer.world_size, []
        if passes := self._passes_per_step(before, ranks):
            trainer.accumulate_grad_batches = passes
        else:
            passes = trainer.accumulate_grad_batches
            changes.append(
                f"The global batch is {ranks / before:.2g} times what it was, so an epoch has another number of steps. "
                "A schedule that counts steps is not adapted."
            )
        taken, self._batches = self._batches * before, self._batches * before // (ranks * passes) * passes
        if taken:
            progress = self._epoch_loop.batch_progress.current
            progress.ready = progress.started = progress.processed = progress.completed = self._batches
        if taken and not shared_an_order:
            text = (
                f"With {ranks} ranks in the place of {before}, the samples of up to {taken} batches would come twice "
                "in this epoch, and as many not at all, since the loader has no DistributedSampler. Resume with "
                f"{before} ranks, or from an epoch's end."
            )
            self._fit.context.note_difference(trainer.global_step, ("the batch",), text)
        elif repeated := taken - self._batches * ranks:
            changes.append(f"The samples of {repeated} of one rank's batches come twice in this epoch.")
        if changes:
            self._fit.say(f"The Lightning fit goes on with {ranks} ranks in the place of {before}: {' '.join(changes)}")

    def _start_fit(self) -> None:
        self._started, self._must_fast_forward = True, bool(self._resumes_within_epoch and self._local)
        if self._local and not self._batches and not self._exact and self._loop.restarting:
            self._must_fast_forward = True  # The epoch needs a new iterator.
        if self._exact and not self._resumes_within_epoch:
            self._clear_restart()
        if self._local:
            device = self._trainer.strategy.root_device
            metrics = {name: value.to(device) for name, value in self._local.get("metrics", {}).items()}
            self._trainer.callback_metrics.update(metrics)
            self._restore_metrics()
            self._set_random(self._local["now"])
            self._loop._resuming_from_checkpoint = False  # Lightning would otherwise take the batches of epoch 0 again.

    def _call_hooks_of_ended_fit(self) -> None:
        """Lightning skips them when nothing is left to train, but some change the model, as weight averaging does."""
        if self._exact and not self._started:
            self._loop.on_run_start()
            self._loop.on_run_end()

    def _restore_metrics(self) -> None:
        metric_states.restore(self._metric_owners, self._metric_states, self._fit, self._trainer.global_step)

    def _note_loaders(self) -> None:
        requests = [Requests.of(loader, self._hooks, self._rank) for loader in loaders_of(self._trainer)]
        is_alone = len(requests) == 1 and self._loop._combined_loader.iterables is loaders_of(self._trainer)[0]
        self._requests, self._carried = requests[0] if is_alone else None, Carried()
        self._note_iter()

    def _note_validation_loaders(self) -> None:
        for loader in getattr(self._epoch_loop.val_loop._combined_loader, "flattened", ()):
            seed_if_persistent(loader, self._hooks, self._rank)

    def _note_batch(self, batch: Any) -> None:
        self._loaded_batch = [batch] if self._trainer.training else []

    def _note_iter(self) -> None:
        self._at_iter = self._random()

    def _before_epoch(self) -> None:
        if self._has_restored_loaders:
            self._has_restored_loaders = False
            lightning_state.forget_restored_states(self._trainer)
        if self._loader_states and not self._resumes_within_epoch:
            lightning_state.restore_before_epoch(self._trainer, self._loader_states)
        if self._trainer.current_epoch:  # the first epoch's iterator was made with the loaders
            self._note_iter()

    def _start_epoch(self) -> None:
        self._at_first = self._random()
        if self._must_fast_forward:
            self._must_fast_forward = False
            self._fast_forward()
        self._loader_states = None
        if self._exact:
            self._clear_restart()

    def _fast_forward(self) -> None:
        """Reads through the batches that the epoch had done."""
        fetcher = self._loop._data_fetcher
        if self._exact:
            self._at_iter, self._at_first = self._local["at_iter"], self._local["at_first"]
        elif self._trainer.current_epoch:
            self._at_iter, self._at_first = self._local["at_epoch"] or self._local["now"], None
        else:
            self._at_iter, self._at_first = None, self._local["at_epoch"]
        if self._loader_states:
            self._set_random(self._at_iter or self._local["now"])
            lightning_state.restore_within_epoch(self._trainer, self._loader_states, self._batches)
            self._has_restored_loaders = True
        elif self._was_resized or not stateful_loaders(self._trainer):  # Lightning restores those of an older release.
            if self._at_iter:
                if not self._trainer.current_epoch:
                    fetcher.teardown()  # starting persistent workers draws a random number
                self._set_random(self._at_iter)
                iter(fetcher)
            if self._at_first:
                self._set_random(self._at_first)
            fetcher.fetched = len(getattr(fetcher, "batches", ()))
            for number in range(self._batches):
                batch, *_ = next(fetcher)
                if not number:
                    saved = self._local.get("first") if self._fit.has_the_same_data else None
                    fetch = fetch_of(self._requests, 0)
                    self._first.check(saved, batch, fetch, self._fit.context, self._trainer.global_step)
                current_rank().report()
        if self._resumes_within_epoch:
            self._restore_metrics()  # A hook at the epoch's start may have reset them.
            self._set_random(self._local["now"])

    def _clear_restart(self) -> None:
        """The checkpoint was taken where nothing is left half done."""
        for loop in (self._loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()

    def _epoch_metrics(self) -> dict[str, Any]:
        return {
            key: result
            for key, result in self._epoch_loop._results.items()
            if result.is_tensor and result.meta.on_epoch
        }

    def _add_earlier_sums(self) -> None:
        """A metric that is logged `on_epoch` exists again after its first batch, and gets the earlier ones then."""
        for key, metric in self._epoch_metrics().items() if self._sums else ():
            if key in self._sums:
                value, count = (total.to(metric.value.device) for total in self._sums.pop(key))
                extreme = torch.maximum if metric.meta.is_max_reduction else torch.minimum
                summed = metric.meta.is_mean_reduction or metric.meta.is_sum_reduction
                metric.value = value + metric.value if summed else extreme(value, metric.value)
                if metric.meta.is_mean_reduction:
                    metric.cumulated_batch_size = count + metric.cumulated_batch_size
        if self._epoch_loop._is_training_done:
            self._sums = {}

    def _random(self) -> tuple[Any, ...]:
        generators = [generator.get_state() for generator in generators_of(self._trainer)]
        return get_random_state(), generators, self._carried.save(self._plain_loaders)

    def _set_random(self, state: tuple[Any, ...]) -> None:
        set_random_state(state[0])
        for generator, saved in zip(generators_of(self._trainer), state[1], strict=False):
            generator.set_state(saved.cpu())
        are_made_anew = self._trainer.reload_dataloaders_every_n_epochs and not self._resumes_within_epoch
        for carried in () if are_made_anew else state[2:]:  # Layouts 1 and 2 have none.
            self._carried.restore(self._plain_loaders, carried)

    @property
    def _plain_loaders(self) -> list[Any]:
        """Those without a state of their own."""
        stateful = set(map(id, stateful_loaders(self._trainer)))
        return [loader for loader in loaders_of(self._trainer) if id(loader) not in stateful]


def _flags(model: torch.nn.Module) -> dict[str, dict[str, bool]]:
    """Returns the flags that freezing and thawing change, and that no state_dict has."""
    flags = {"requires_grad": {name: parameter.requires_grad for name, parameter in model.named_parameters()}}
    for flag in ("training", "track_running_stats"):
        flags[flag] = {name: vars(module)[flag] for name, module in model.named_modules() if flag in vars(module)}
    return flags


def _set_flags(model: torch.nn.Module, flags: dict[str, dict[str, bool]]) -> None:
    for flag, by_name in flags.items():
        for name, member in model.named_parameters() if flag == "requires_grad" else model.named_modules():
            if name in by_name and getattr(member, flag, None) != by_name[name]:
                setattr(member, flag, by_name[name])


def _sum_of(metric: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return metric.value.detach().cpu(), getattr(metric, "cumulated_batch_size", torch.tensor(0, device="cpu")).cpu()


def _local_state(loaded: dict[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    """Returns this rank's part of the loaded state.

    After a resize, a rank gets what the rank of its number had, but for its loaders' states.
    """
    if len(ranks := loaded.get("ranks", ())) == world_size:
        return dict(ranks[rank])
    if rank < len(ranks):
        return dict(ranks[rank], loaders=None)
    if ranks:  # A new rank must not draw what another one does.
        seed_all(derived_seed((loaded["batches"], ranks[0]["now"][0][0], rank)))
        return dict(ranks[0], loaders=None, sums={}, now=(get_random_state(), *ranks[0]["now"][1:]))
    if len(loaded.get("random", ())) == world_size:  # an older release's, with one state for the epoch's start
        now, at_epoch = loaded["random"][rank]
        return {"now": (now, []), "at_epoch": at_epoch and (at_epoch, [])}
    return {}
