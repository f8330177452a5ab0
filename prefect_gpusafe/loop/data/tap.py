"""Stands between a DataLoader and its sampler for one pass: to skip batches, to seed them, and to split them anew.

A *request* is what the sampler gives for one batch: a list of indices, or without batching one index.
"""

import contextlib
import copy
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ...common import torch_private
from ...proofs.samples import indices_in
from ...state.random_state import (
    PrivateRandom,
    SeededRequest,
    Seeds,
    derived_seed,
    seed_all,
)
from .batches import Split

_SAME_ORDER_AT_ANY_SIZE = ("DistributedSampler.__iter__", "StatefulDistributedSampler.__iter__")
_NO_REQUEST = object()

MOST_AHEAD = 4096  # requests


@dataclass(frozen=True)
class SharedOrder:
    """An order of the samples that all ranks know, and of which each step takes the next run."""

    sampler: Any  # It gives the whole order.
    split: Split
    outlasts_a_resize: bool = True  # The order does not depend on the number of ranks.

    @property
    def length(self) -> int:
        return len(self.sampler)

    @classmethod
    def of(cls, loader: DataLoader[Any], world_size: int) -> "SharedOrder | None":
        outer: Any = loader.batch_sampler
        is_shard = type(outer).__name__ == "BatchSamplerShard"  # Accelerate's
        batches = outer.batch_sampler if is_shard else outer
        if type(batches).__name__ != "BatchSampler" or not isinstance(batches, BatchSampler):
            return None
        sampler, size, drop_last = batches.sampler, batches.batch_size, batches.drop_last
        if not hasattr(sampler, "__len__"):
            return None
        if is_shard:
            size = size if outer.split_batches else size * outer.num_processes
            return cls(sampler, Split(size, outer.process_index, outer.num_processes, drop_last))
        if isinstance(sampler, DistributedSampler) and type(sampler).__iter__.__qualname__ in _SAME_ORDER_AT_ANY_SIZE:
            whole, ranks = copy.copy(sampler), sampler.num_replicas
            whole.rank, whole.num_replicas = 0, 1
            whole.num_samples = whole.total_size = len(sampler.dataset)  # type: ignore[arg-type]
            return cls(whole, Split(size * ranks, sampler.rank, ranks, drop_last))
        return cls(sampler, Split(size, 0, 1, drop_last), outlasts_a_resize=False) if world_size == 1 else None


class Rest(NamedTuple):
    """The samples of a shared order that are left."""

    order: SharedOrder
    taken_samples: int


class Skip(NamedTuple):
    """Where a pass is taken up."""

    taken: int = 0  # requests
    drawn: int = 0
    sampler_has_ended: bool = False
    rest: Rest | None = None  # With it, the requests to come are this rank's part of that.
    caught_up: Callable[[], None] = lambda: None  # It is called when the sampler is as far as it was at the save.


class Tap:
    """Takes the sampler's place while a pass begins. The pass's iterator then holds on to it.

    The sampler draws from a random state of its own, and each batch is loaded under a seed of its own. So neither
    depends on which batches were loaded before.
    """

    def __init__(self, loader: DataLoader[Any], seeds: Seeds, skip: Skip) -> None:
        self._seeds, self._skip = seeds, skip
        self._has_persistent_workers = loader.persistent_workers
        # It must not hold the loader, which holds it. Workers that are ended by the garbage collector take 5 s.
        self._sampler, self._has_workers = torch_private.requests_of(loader), loader.num_workers > 0
        self._thread = threading.current_thread()
        self.drawn = skip.taken  # requests
        self.sampler_has_ended = self.is_on_another_thread = False
        self.unfetched: deque[tuple[Any, int]] = deque(maxlen=MOST_AHEAD)  # each request with its seed
        self.first_samples: list[int] = []  # the samples of the first request, or with `rest` all that were taken

    @contextlib.contextmanager
    def in_place(self, loader: DataLoader[Any]) -> Iterator[None]:
        """Replaces the loader's sampler within the block.

        A DataLoader forbids a new sampler, hence `vars`. It draws from its generator only when its workers start.
        """
        attributes = vars(loader)
        if attributes.get("_initial_iter_for_state_dict"):  # Asked for its state, torchdata has begun the pass already.
            attributes |= {torch_private.ITERATOR: None, "_initial_iter_for_state_dict": False}
        name, generator = "batch_sampler" if torch_private.collates(loader) else "sampler", attributes["generator"]
        _give_to_persistent_workers(loader, stand_in := _StandIn(self._sampler, self._requests()))
        attributes |= {name: stand_in, "generator": None}
        try:
            yield
        finally:
            attributes |= {name: self._sampler, "generator": generator}
            _give_to_persistent_workers(loader, self._sampler)

    def _requests(self) -> Iterator[Any]:
        requests = self._split_anew(*self._skip.rest) if self._skip.rest else self._sampled_requests()
        random = PrivateRandom(self._seeds.derived("sampler"))
        if self._has_persistent_workers and threading.current_thread() is self._thread:
            self._seeds.derived("workers").apply()  # The loader has drawn their seed only if they have just started.
        for number in itertools.count():
            # On a prefetcher's thread, the global random state is the training's once the first batch has come.
            self.is_on_another_thread = threading.current_thread() is not self._thread
            is_ours = number == 0 or not self.is_on_another_thread
            with random if is_ours else contextlib.nullcontext():
                request = next(requests, _NO_REQUEST)
            if request is _NO_REQUEST:
                return
            self.drawn += 1
            seed = derived_seed((self._seeds.torch, self.drawn))
            self.unfetched.append((request, seed))
            if is_ours and not self._has_workers:
                seed_all(seed)
            yield SeededRequest(request, seed) if self._has_workers else request

    def _sampled_requests(self) -> Iterator[Any]:
        requests, skip = self._to_the_end(self._sampler), self._skip
        first = list(itertools.islice(requests, 1))
        self.first_samples = indices_in(first[0]) if first else []
        requests = itertools.chain(first, requests)
        deque(itertools.islice(requests, skip.taken), maxlen=0)
        ahead = list(itertools.islice(requests, None if skip.sampler_has_ended else max(0, skip.drawn - skip.taken)))
        skip.caught_up()
        yield from itertools.chain(ahead, requests)

    def _split_anew(self, order: SharedOrder, taken_samples: int) -> Iterator[Any]:
        drawn = self._to_the_end(order.sampler)
        samples = list(itertools.islice(drawn, None if self._skip.sampler_has_ended else order.length))
        self.first_samples = indices_in(samples[:taken_samples])
        self._skip.caught_up()
        samples += drawn
        for start, end in order.split.bounds(len(samples), taken_samples):
            yield order.split.local_part(samples[start:end])

    def _to_the_end(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """A sampler may change its state as it ends. Torch's RandomSampler then draws from its generator once more."""
        yield from sampler
        self.sampler_has_ended = True


def is_beginning_a_pass(loader: DataLoader[Any]) -> bool:
    return isinstance(torch_private.requests_of(loader), _StandIn)


def _give_to_persistent_workers(loader: DataLoader[Any], sampler: Any) -> None:
    if (iterator := torch_private.iterator_of(loader)) is not None:
        torch_private.give_requests(iterator, sampler)


class _StandIn:
    """Acts as the sampler for a wrapper that asks for its length or sets its epoch."""

    def __init__(self, sampler: Any, requests: Iterator[Any]) -> None:
        self._sampler, self._requests = sampler, requests

    def __iter__(self) -> Iterator[Any]:
        return self._requests

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._sampler, name)
