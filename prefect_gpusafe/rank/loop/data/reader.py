"""Reads one rank's loader, so that a pass gives the same batches again in another process."""

import contextlib
import pickle
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...modes import default_modes
from ...random_state import PrivateRandom, Seeds, set_raw_state
from . import parts
from .sampling import Rest, Tap

END = object()  # It stands in the place of a batch when a pass has ended.
LOOK_AHEAD = 8  # A wrapper that has drawn more batches than this beyond those that it gave does not give one for each.

_PLAIN_ITERATIONS = ("DataLoader.__iter__", "StatefulDataLoader.__iter__")
_PLAIN_WRAPPERS = ("DataLoaderShard", "_FabricDataLoader")  # Accelerate's and Fabric's


class Reader:
    """The loader draws its random numbers from a private state, so they do not depend on what the training draws."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self.parts = parts.parts_of(loader)
        self.carriers = parts.carriers(self.parts)
        loaders = [one for one in self.parts if parts.is_torch_loader(one)]
        self._indexed = [one for one in loaders if not isinstance(one.dataset, IterableDataset)]
        # The one DataLoader whose sampler decides all batches, if there is such a one.
        self.sampled: DataLoader[Any] | None = self._indexed[0] if len(self._indexed) == len(loaders) == 1 else None
        self.can_skip = self.sampled is not None and _can_skip(loader, self.sampled)
        self.stateful = None if self.can_skip else _part_with_state(loader)
        self._is_stream = any(isinstance(one, IterableDataset) for one in self.parts)
        self.length = None if self._is_stream else _length(loader)  # That of a stream is only an estimate.
        self._taps: list[Tap] = []
        self._random: PrivateRandom | None = None
        self._epochs_before: list[tuple[Any, int]] = []  # the parts whose epoch was changed, each with its earlier one
        self._had_begun = any(
            isinstance(one, _BaseDataLoaderIter) and (one._num_workers or one._num_yielded) for one in self.parts
        )

    @property
    def first_samples(self) -> list[int]:
        return self._taps[0].first_samples if self._taps else []

    @property
    def iterators(self) -> list[Any]:
        """The parts that are used up by being read."""
        found = [one for one in self.parts if isinstance(one, types.GeneratorType | _BaseDataLoaderIter)]
        return [one for one in found if not getattr(one, "_persistent_workers", False)]

    def set_epoch(self, epoch: int) -> None:
        takers = [one for one in self.parts if hasattr(type(one), "set_epoch")]
        self._epochs_before = [(one, one.epoch) for one in takers if getattr(one, "epoch", epoch) != epoch]
        for part in takers:
            part.set_epoch(epoch)

    def undo_a_late_epoch(self) -> bool:
        """Takes back `set_epoch` after the first batch, if a wrapper had begun to read before it.

        The epoch would otherwise reach the next pass. Returns whether it took any back.
        """
        began_here = any(tap.drawn for tap in self._taps) or self._is_stream or self.stateful is not None
        if began_here or not self._had_begun:
            return False
        for part, epoch in self._epochs_before:
            part.set_epoch(epoch)
        return bool(self._epochs_before)

    def read(
        self, seeds: Seeds, *, skip: int = 0, rest: Rest | None = None, state: bytes | None = None
    ) -> Iterator[Any]:
        """Yields a pass: from its start, without the first `skip` requests, over `rest`, or from a `loader_state()`."""
        random = self._random = PrivateRandom(seeds)
        tapped = self._indexed if self.stateful is None or rest else []
        self._taps = [Tap(one, seeds.derived(index), skip, rest) for index, one in enumerate(tapped)]
        with default_modes():
            loader_state, random_state = pickle.loads(state) if state else (None, None)
        with random, contextlib.ExitStack() as stack:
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
            with random:
                batch = next(iterator, END)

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
