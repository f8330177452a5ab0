"""Reads one rank's loader, so that a pass gives the same batches again in another process.

For one pass, a `Tap` stands between a DataLoader and its sampler, to skip batches, to seed them, and to split them
anew. A *request* is what the sampler gives for one batch: a list of indices, or without batching one index.
"""

import contextlib
import copy
import itertools
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ...checkpoints.loop_files import CountedEpoch
from ...common import torch_private
from ...proofs.samples import Fetch, indices_in
from ...rank.modes import default_modes
from ...state.random_state import (
    PrivateRandom,
    SeededRequest,
    Seeds,
    derived_seed,
    gpu_random_state,
    seed_all,
    set_gpu_random_state,
    set_raw_state,
)
from . import parts
from .batches import Split
from .record import PassRecord

_SAME_ORDER_AT_ANY_SIZE = ("DistributedSampler.__iter__", "StatefulDistributedSampler.__iter__")
_NO_REQUEST = object()

END = object()  # It stands in the place of a batch when a pass has ended.
MOST_AHEAD = 4096  # requests
LOOK_AHEAD = 8  # A wrapper that has drawn more batches than this beyond those that it gave does not give one for each.

_PLAIN_ITERATIONS = ("DataLoader.__iter__", "StatefulDataLoader.__iter__")
_THREADS_OF_A_DATALOADER = ("QueueFeederThread", "(_pin_memory_loop)")  # They run none of the user's code.
_PLAIN_WRAPPERS = ("DataLoaderShard", "_FabricDataLoader")  # Accelerate's and Fabric's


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


_NO_SKIP = Skip()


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


class Reader:
    """Reads one rank's pass over a loader, in a way that a resume can repeat.

    The loader draws its random numbers from a private state, so they do not depend on what the training draws.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self.parts = parts.parts_of(loader)
        self.carriers = parts.carriers(self.parts)
        loaders = [part for part in self.parts if parts.is_torch_loader(part)]
        self._indexed = [inner for inner in loaders if not isinstance(inner.dataset, IterableDataset)]
        # The one DataLoader whose sampler decides all batches, if there is such a one.
        self.sampled: DataLoader[Any] | None = self._indexed[0] if len(self._indexed) == len(loaders) == 1 else None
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
        tapped = self._indexed if self.stateful is None or skip.rest else []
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
        if not (self.fetching and self._taps and self._taps[0].unfetched):
            return None
        return Fetch(*self._taps[0].unfetched.popleft(), self.fetching)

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
