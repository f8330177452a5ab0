"""Gives a resumed Hugging Face Trainer the batches that it would have got, with the same random numbers in them.

Left alone, it loads a batch ahead from the training's own random state, starts its workers' random numbers anew, and
forgets the state of a sampler.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer

from ..proofs.samples import Fetch
from ..rank.current import current_rank
from ..rank.modes import default_modes
from ..state.random_state import PrivateRandom, Seeds
from .fit import FrameworkFit
from .hooks import replaced, tapped
from .loading import Carried, FirstBatch, Requests, draws_while_loading, fetch_of, seed_if_persistent


class TrainerData:
    def __init__(self, trainer: Any, fit: FrameworkFit, hooks: contextlib.ExitStack) -> None:
        self._trainer, self._fit, rank = trainer, fit, fit.context.rank
        self._loader = trainer.callback_handler.train_dataloader
        # A dispatcher loads all ranks' batches on rank 0, so its requests are not those of this rank's batches.
        is_sharded = type(self._loader).__name__ != "DataLoaderDispatcher"
        requests = Requests.of(self._loader, hooks, rank, seeds=True)
        self._requests = requests if is_sharded and requests is not None and not requests.is_stream else None
        self._carried, self._first = Carried(), FirstBatch()
        self._at_epoch: dict[str, bytes] = {}
        self._saved: dict[str, Any] = {}
        self._epoch = self._number = self._to_skip = 0
        self._random: PrivateRandom | None = None  # None until the epoch's first batch
        self._fetches: deque[Fetch | None] = deque()  # of the batches that have been taken for this step
        self._get_batches, self._run_epoch = trainer.get_batch_samples, trainer._run_epoch
        hooks.enter_context(replaced(trainer, "get_batch_samples", self._take))
        hooks.enter_context(replaced(trainer, "_run_epoch", self._run))
        if type(trainer).get_resumed_dataloader is Trainer.get_resumed_dataloader:
            hooks.enter_context(replaced(trainer, "get_resumed_dataloader", self._skip))
        hooks.enter_context(
            tapped(trainer, "get_eval_dataloader", lambda loader: seed_if_persistent(loader, hooks, rank))
        )

    def next_fetch(self) -> Fetch | None:
        return self._fetches.popleft() if self._fetches else None

    def save(self, *, is_within_epoch: bool) -> dict[str, Any]:
        if not is_within_epoch:
            return {"carried": self._carried.save([self._loader])}
        must_read = self._requests is not None and draws_while_loading(self._loader)
        return {"carried": self._at_epoch, "first": self._first.save(), "must_read": must_read}

    def restore(self, saved: dict[str, Any]) -> None:
        self._saved = saved
        self._carried.restore([self._loader], saved.get("carried", {}))

    def _run(self, *args: Any, epoch: int, **kwargs: Any) -> None:
        self._epoch, self._number, self._random = epoch, 0, None
        self._at_epoch = self._carried.save([self._loader])
        self._run_epoch(*args, epoch=epoch, **kwargs)

    def _skip(self, loader: Any, batches: int) -> Any:
        """The Trainer's own way makes another loader, whose sampler may miss the epoch."""
        self._to_skip = batches
        return loader

    def _take(self, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if not self._random:
            with default_modes():
                torch.empty((), dtype=torch.int64).random_()  # The Trainer's own pass draws this, so dropout stays.
            options = self._trainer.args
            seed = options.seed if options.data_seed is None else options.data_seed
            self._random = PrivateRandom(Seeds(seed, seed, seed).derived(self._epoch))
        self._fetches.clear()
        with self._random:
            if self._to_skip:
                self._read_through(batches)
            return self._get_batches(self._noted(batches), *args, **kwargs)

    def _noted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._fetches.append(fetch := fetch_of(self._requests, self._number))
            if not self._number:
                self._first.note(batch, fetch)
            self._number += 1
            yield batch

    def _read_through(self, batches: Iterator[Any]) -> None:
        """Of a dataset with indices, it loads only the first batch, unless loading moves a generator."""
        self._number, self._to_skip, requests = self._to_skip, 0, self._requests
        to_read = self._number
        if requests is not None and not self._saved.get("must_read"):
            requests.skipped, to_read = range(1, self._number), 1
        for number, batch in zip(range(to_read), batches, strict=False):
            current_rank().report()
            if not number:
                saved = self._saved.get("first") if self._fit.has_the_same_data else None
                step = self._trainer.state.global_step
                self._first.check(saved, batch, fetch_of(requests, 0), self._fit.context, step)
