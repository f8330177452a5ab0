"""Stands between a DataLoader and its sampler for one pass, to skip batches, to seed them, and to split them anew.

A *request* is what the sampler gives for one batch: a list of indices, or without batching one index.
"""

import contextlib
import copy
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ...random_state import PrivateRandom, Seeds, derived_seed, seed_all
from .batches import Split

_SAME_ORDER_AT_ANY_SIZE = ("DistributedSampler.__iter__", "StatefulDistributedSampler.__iter__")
_END = object()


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


class Tap:
    """Takes the sampler's place while a pass begins. The pass's iterator then holds on to it.

    The sampler draws from a random state of its own, and each batch is loaded under a seed of its own. So neither
    depends on which batches were loaded before.
    """

    def __init__(self, loader: DataLoader[Any], seeds: Seeds, skip: int, rest: Rest | None) -> None:
        """`skip` requests have been taken. With `rest`, the others are this rank's part of that."""
        self._seeds, self._skip, self._rest = seeds, skip, rest
        # It must not hold the loader, which holds it. Workers that are ended by the garbage collector take 5 s.
        self._sampler, self._has_workers = loader._index_sampler, loader.num_workers > 0
        self._thread = threading.current_thread()
        self.drawn = skip  # requests
        self.first_samples: list[int] = []  # the samples of the first request, or with `rest` all that were taken

    @contextlib.contextmanager
    def in_place(self, loader: DataLoader[Any]) -> Iterator[None]:
        """A DataLoader forbids a new sampler, hence `vars`. It draws from its generator only when its workers start."""
        attributes = vars(loader)
        if attributes.get("_initial_iter_for_state_dict"):  # Asked for its state, torchdata has begun the pass already.
            attributes |= {"_iterator": None, "_initial_iter_for_state_dict": False}
        name, generator = "batch_sampler" if loader._auto_collation else "sampler", attributes["generator"]
        _give_to_persistent_workers(loader, stand_in := _StandIn(self._sampler, self._requests()))
        attributes |= {name: stand_in, "generator": None}
        try:
            yield
        finally:
            attributes |= {name: self._sampler, "generator": generator}
            _give_to_persistent_workers(loader, self._sampler)

    def _requests(self) -> Iterator[Any]:
        requests = self._split_anew(*self._rest) if self._rest else self._sampled_requests()
        random = PrivateRandom(self._seeds.derived("sampler"))
        for number in itertools.count():
            # On a prefetcher's thread, the global random state is the training's once the first batch has come.
            is_ours = number == 0 or threading.current_thread() is self._thread
            with random if is_ours else contextlib.nullcontext():
                request = next(requests, _END)
            if request is _END:
                return
            self.drawn += 1
            seed = derived_seed((self._seeds.torch, self.drawn))
            if is_ours and not self._has_workers:
                seed_all(seed)
            yield _Seeded(request, seed) if self._has_workers else request

    def _sampled_requests(self) -> Iterator[Any]:
        for number, request in enumerate(self._sampler):
            if number == 0:
                self.first_samples = _indices_in(request)
            if number >= self._skip:
                yield request

    def _split_anew(self, order: SharedOrder, taken_samples: int) -> Iterator[Any]:
        samples = list(order.sampler)
        self.first_samples = _indices_in(samples[:taken_samples])
        for start, end in order.split.bounds(len(samples), taken_samples):
            yield order.split.local_part(samples[start:end])


def _give_to_persistent_workers(loader: DataLoader[Any], sampler: Any) -> None:
    if loader._iterator is not None:
        loader._iterator._index_sampler = sampler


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


class _Seeded:
    """A worker unpickles a request just before it loads the batch, and is seeded by that."""

    def __init__(self, request: Any, seed: int) -> None:
        self._request, self._seed = request, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_give, (self._request, self._seed)


def _seed_and_give(request: Any, seed: int) -> Any:
    seed_all(seed)
    return request


def _indices_in(request: Any) -> list[int]:
    members = request if isinstance(request, list | tuple) else [request]
    return [int(one) for one in members if hasattr(one, "__index__") and getattr(one, "ndim", 0) == 0]
