"""Reads one rank's loader, so that a pass gives the same batches again in another process."""

import contextlib
import itertools
import pickle
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ...checkpoints.loop_files import CountedEpoch
from ...common import torch_private
from ...proofs.samples import Fetch
from ...rank.modes import default_modes
from ...state.random_state import (
    PrivateRandom,
    Seeds,
    gpu_random_state,
    set_gpu_random_state,
    set_raw_state,
)
from . import parts
from .record import PassRecord
from .tap import Skip, Tap

_NO_SKIP = Skip()

END = object()  # It stands in the place of a batch when a pass has ended.
LOOK_AHEAD = 8  # A wrapper that has drawn more batches than this beyond those that it gave does not give one for each.

_PLAIN_ITERATIONS = ("DataLoader.__iter__", "StatefulDataLoader.__iter__")
_THREADS_OF_A_DATALOADER = ("QueueFeederThread", "(_pin_memory_loop)")  # They run none of the user's code.
_PLAIN_WRAPPERS = ("DataLoaderShard", "_FabricDataLoader")  # Accelerate's and Fabric's


class Reader:
    """Reads one rank's pass over a loader, in a way that a resume can repeat.

    The loader draws its random numbers from a private state, so they do not depend on what the training draws.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self.parts = parts.parts_of(loader)
        self.carriers = parts.carriers(self.parts)
        loaders = [part for part in self.parts if parts.is_torch_loader(part)]
        self.indexed = [inner for inner in loaders if not isinstance(inner.dataset, IterableDataset)]
        # The one DataLoader whose sampler decides all batches, if there is such a one.
        self.sampled: DataLoader[Any] | None = self.indexed[0] if len(self.indexed) == len(loaders) == 1 else None
        self.can_skip = self.sampled is not None and _can_skip(loader, self.sampled)
        is_in_order = getattr(self.sampled, "in_order", True)
        self.fetching = self.sampled if self.can_skip and is_in_order else None  # It can load any batch by itself.
        self.stateful = None if self.can_skip else _part_with_state(loader)
        self._is_stream = any(isinstance(part, IterableDataset) for part in self.parts)
        self.length = None if self._is_stream else _length(loader)  # That of a stream is only an estimate.
        # Its batches are new objects that other threads have made, so asking for one runs none of the user's code.
        self.is_of_ray_data = type(loader).__module__.startswith("ray.data.")
        self._taps: list[Tap] = []
        self._threads_before = set(threading.enumerate())
        self._random: PrivateRandom | None = None
        self._epochs_before: list[tuple[Any, int]] = []  # the parts whose epoch was changed, each with its earlier one
        self._had_begun = any(
            torch_private.workers_of(iterator) or torch_private.batches_yielded(iterator)
            for iterator in filter(torch_private.is_loader_iterator, self.parts)
        )

    @property
    def first_samples(self) -> list[int]:
        return self._taps[0].first_samples if self._taps else []

    def note_sampler(self, record: PassRecord) -> None:
        for tap in self._taps[:1]:
            record.drawn, record.sampler_has_ended = tap.drawn, tap.sampler_has_ended

    @property
    def reads_on_a_thread(self) -> bool:
        """Whether a thread reads ahead for this pass. How far it has come then differs from run to run."""
        started = set(threading.enumerate()) - self._threads_before
        is_started = any(not thread.name.endswith(_THREADS_OF_A_DATALOADER) for thread in started)
        return not self.can_skip and (is_started or any(tap.is_on_another_thread for tap in self._taps))

    def set_epoch(self, epoch: int, *, code_sets_epoch: bool) -> None:
        """Gives the epoch to each part whose own the code has not chosen."""
        takers = [part for part in self.parts if hasattr(type(part), "set_epoch")]
        takers = [taker for taker in takers if _is_ours_to_set(getattr(taker, "epoch", None), epoch, code_sets_epoch)]
        self._epochs_before = [(taker, taker.epoch) for taker in takers if getattr(taker, "epoch", epoch) != epoch]
        for part in takers:
            part.set_epoch(CountedEpoch(epoch))

    def undo_a_late_epoch(self) -> bool:
        """Takes back `set_epoch` after the first batch, if a wrapper had begun to read before it.

        The epoch would otherwise reach the next pass. Returns whether that matters to the order.
        """
        began_here = any(tap.drawn for tap in self._taps) or self._is_stream or self.stateful is not None
        if began_here or not self._had_begun:
            return False
        for part, epoch in self._epochs_before:
            part.set_epoch(epoch)
        return any(getattr(part, "shuffle", True) for part, _ in self._epochs_before)

    def read(self, record: PassRecord, skip: Skip = _NO_SKIP, *, from_anchor: bool = False) -> Iterator[Any]:
        """Yields a pass: from its start, from where `skip` says, or from the loader's state."""
        seeds = Seeds(*record.seeds)
        random = self._random = PrivateRandom(seeds)
        tapped = self.indexed if self.stateful is None or skip.rest else []
        self._taps = [Tap(dataset, seeds.derived(index), skip) for index, dataset in enumerate(tapped)]
        state = record.loader_state if from_anchor else None
        with default_modes():
            loader_state, random_state = pickle.loads(state) if state else (None, None)
        numbers = itertools.count((record.anchor or 0) if from_anchor else skip.taken)
        with random, _drawing_on_gpus(record, next(numbers)), contextlib.ExitStack() as stack:
            for tap, loader in zip(self._taps, tapped, strict=True):
                stack.enter_context(tap.in_place(loader))
            if loader_state:
                parts.set_state(self.stateful, loader_state)
            iterator = iter(self._loader)
            if random_state:
                set_raw_state(random_state)
            batch = next(iterator, END)
        while batch is not END:
            yield batch
            if self.is_of_ray_data:
                yield from iterator
                return
            with random, _drawing_on_gpus(record, next(numbers)):
                batch = next(iterator, END)

    def take_fetch(self) -> Fetch | None:
        """Returns how the next batch that has not been asked about was fetched, if that is known."""
        if self.fetching is None or not (self._taps and self._taps[0].unfetched):
            return None
        return Fetch(*self._taps[0].unfetched.popleft(), self.fetching)

    def loaded_ahead(self, given: int) -> list[DataLoader[Any]]:
        """Returns the DataLoaders without workers that have loaded more batches than this."""
        tapped = zip(self._taps, self.indexed, strict=False)
        return [loader for tap, loader in tapped if tap.drawn > given and not loader.num_workers]

    def loader_state(self) -> bytes:
        """Returns the loader's own state. It is called between two batches."""
        assert self._random
        return parts.dumps((parts.state_of(self.stateful), self._random.state))

    def gives_each_batch(self, given: int) -> bool:
        """Returns whether the loader seems to give one batch for each of its sampler's requests."""
        if self.sampled is None or not self._taps:
            return False
        ahead = self.sampled.num_workers * (self.sampled.prefetch_factor or 0) + LOOK_AHEAD
        return self.can_skip or 0 <= self._taps[0].drawn - given <= ahead


def _is_ours_to_set(present: Any, wanted: int, code_sets_epoch: bool) -> bool:
    """Returns whether the loop may call this part's `set_epoch`, which it may unless the user's code does.

    Where the part's own epoch does not tell, any call of `set_epoch` in the code decides.
    """
    if isinstance(present, CountedEpoch) or present == wanted == 0:
        return True
    return not code_sets_epoch and present in (None, 0, wanted - 1)


@contextlib.contextmanager
def _drawing_on_gpus(record: PassRecord, number: int) -> Iterator[None]:
    """Makes what a loader draws on a GPU for one batch repeatable. It sets no generator for one that draws nothing."""
    outer = gpu_random_state()
    if not record.gpu_draw or number < record.gpu_draw[0]:
        yield
        if not record.gpu_draw and gpu_random_state() != outer:
            record.gpu_draw = number, outer
        return
    if number == record.gpu_draw[0]:
        set_gpu_random_state(record.gpu_draw[1])
    else:
        Seeds(*record.seeds).derived(("GPU", number)).apply_on_gpus()
    try:
        yield
    finally:
        set_gpu_random_state(outer)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _can_skip(loader: Any, sampled: DataLoader[Any]) -> bool:
    """Returns whether each request makes one batch, and loading one changes nothing that a later one depends on."""
    is_plain = type(sampled).__iter__.__qualname__ in _PLAIN_ITERATIONS
    if not (is_plain and (loader is sampled or type(loader).__name__ in _PLAIN_WRAPPERS)):
        return False
    keeps_a_sampler = parts.has_state_dict(sampled) and any(map(parts.has_state_dict, _carriers_of(sampled)))
    return not (keeps_a_sampler or _carriers_of(sampled.dataset))


def _carriers_of(part: Any) -> list[Any]:
    return parts.carriers(parts.parts_of(part))


def _part_with_state(loader: Any) -> Any:
    """Returns the loader, or the stream of a DataLoader that has no workers, and so never reads ahead."""
    if parts.has_state_dict(loader):
        return loader
    reads_here = type(loader) is DataLoader and not loader.num_workers and isinstance(loader.dataset, IterableDataset)
    return loader.dataset if reads_here and parts.has_state_dict(loader.dataset) else None
