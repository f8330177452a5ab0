"""Splits an epoch into batches, and those among the ranks, so that a resume can begin at any batch."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ...proofs.digests import DIGESTED_VALUES, digest_of, settled
from ...proofs.samples import Fetch
from ...rank.modes import default_modes
from ...state.random_state import PrivateRandom, SeededRequest, Seeds, derived_seed, random_state_kept

_OWNED_OPTIONS = ("sampler", "batch_sampler", "generator", "in_order")


@dataclass(frozen=True)
class Split:
    batch_size: int  # over all ranks
    rank: int
    world_size: int
    drop_last: bool
    most_ranks: int = 0  # the largest size of an elastic gang, whose batches must not depend on its present size

    @property
    def smallest(self) -> int:
        return max(self.world_size, self.most_ranks)

    def bounds(self, samples: int, start: int) -> Iterator[tuple[int, int]]:
        """Yields the bounds of each batch from `start` on.

        A last batch with fewer samples than ranks joins the one before it.
        """
        end = samples - samples % self.batch_size if self.drop_last else samples
        while start < end:
            stop = start + self.batch_size if end - start - self.batch_size >= self.smallest else end
            yield start, stop
            start = stop

    def count(self, samples: int, start: int) -> int:
        """Returns the number of batches from `start` on."""
        left = (samples - samples % self.batch_size if self.drop_last else samples) - start
        whole, rest = divmod(max(0, left), self.batch_size)
        return whole + (rest >= self.smallest or (rest > 0 and not whole))

    def local_part(self, batch: list[Any]) -> list[Any]:
        """Returns this rank's samples of a batch. If the batch has fewer than there are ranks, a sample is repeated."""
        return batch[self.rank :: self.world_size] or [batch[self.rank % len(batch)]]

    def weight(self, samples: int) -> float:
        """Returns the factor that makes the mean of the ranks' mean losses the mean over a batch of this size."""
        return len(range(self.rank, samples, self.world_size)) * self.world_size / samples


class Batches:
    """One pass over a dataset. It yields each batch with the number of samples that are taken after it."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool,
        rank: int,
        world_size: int,
        options: dict[str, Any],
        most_ranks: int = 0,
    ) -> None:
        if isinstance(dataset, DataLoader):
            raise TypeError("A DataLoader has a batch size of its own. Write loop.batches(loader), without one.")
        if name := next((name for name in _OWNED_OPTIONS if name in options), None):
            raise TypeError(
                f"With a batch_size, loop.batches() sets the order itself, so it takes no {name}. Use shuffle and "
                "seed, or make the DataLoader yourself and write loop.batches(loader)."
            )
        if batch_size < (ranks := max(world_size, most_ranks)):
            raise ValueError(f"batch_size counts over all ranks, so it must be at least {ranks}, not {batch_size}.")
        self._dataset, self._shuffle, self._options = dataset, shuffle, dict(options)
        self._collate = self._options.pop("collate_fn", None) or default_collate
        self.split = Split(batch_size, rank, world_size, bool(self._options.pop("drop_last", False)), most_ranks)
        self._is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
        self.fetch: Fetch | None = None  # that of the last batch

    @property
    def fetching(self) -> Any:
        """Stands for a DataLoader that takes this rank's indices of a batch as its request."""
        options = {"num_workers": 0, "worker_init_fn": None, "timeout": 0, "multiprocessing_context": None}
        ours = {"dataset": _Fetcher(self._dataset, self._collate), "collate_fn": _as_it_is, "batch_sampler": None}
        return None if self._is_stream else SimpleNamespace(**options | self._options | ours)

    def __len__(self) -> int:
        return self.split.count(len(self._dataset), 0)

    def count(self, start: int) -> int | None:
        return None if self._is_stream else self.split.count(len(self._dataset), start)

    @default_modes()  # The samples are fetched later, under the user's modes.
    def load(
        self,
        seed: object,
        start: int,
        compare_stream: Callable[[set[Any]], None] = lambda digests: None,
        caught_up: Callable[[bool], None] = lambda reads_ahead: None,
    ) -> Iterator[tuple[Any, int]]:
        """Yields this rank's part of each batch from `start` on.

        For a stream, `compare_stream` is called once, with digests of the first batch before it is split.
        """
        # With a generator of its own, the loader leaves the training's random state alone.
        generator = torch.Generator().manual_seed(derived_seed(seed))
        options = {"batch_size": None, "collate_fn": _as_it_is, "generator": generator, **self._options}
        if self._is_stream:
            loader = DataLoader(_Stream(self._dataset, self._collate, self.split, seed), **options)
            return _after(start, iter(loader), compare_stream, caught_up)
        caught_up(False)
        count = len(self._dataset)
        order = torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
        fetching, unfetched = self.fetching, deque[tuple[Fetch, int]]()

        def requests() -> Iterator[Any]:
            """Yields each batch's request with its own seed, so that no batch depends on earlier ones."""
            for begin, end in self.split.bounds(count, start):
                indices, of_batch = (
                    self.split.local_part(order[begin:end].tolist()),
                    derived_seed((seed, begin, self.split.rank)),
                )
                unfetched.append((Fetch(indices, of_batch if fetching.num_workers else None, fetching), end))
                yield SeededRequest(indices, of_batch) if fetching.num_workers else indices

        def with_ends(batches: Iterator[Any]) -> Iterator[tuple[Any, int]]:
            for batch in batches:
                self.fetch, end = unfetched.popleft()
                yield batch, end

        return with_ends(iter(DataLoader(fetching.dataset, sampler=requests(), **options)))


class _Wrapper:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getattr__(self, name: str) -> Any:
        """Passes on the dataset's attributes, for a worker_init_fn that looks at get_worker_info().dataset."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)


class _Fetcher(_Wrapper, torch.utils.data.Dataset[Any]):
    def __getitem__(self, indices: list[int]) -> Any:
        many = getattr(self._dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [self._dataset[index] for index in indices])


class _Stream(_Wrapper, IterableDataset[Any]):
    """Every rank reads the same stream, under the same random state, and keeps its part of each batch."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], split: Split, seed: object) -> None:
        super().__init__(dataset, collate)
        self._split, self._seed = split, seed

    def __iter__(self) -> Iterator[tuple[Any, int, object]]:
        seed = derived_seed((self._seed, getattr(get_worker_info(), "id", 0)))
        batches, random = self._batches(), PrivateRandom(Seeds(seed, seed, seed))
        for number in itertools.count():
            with random:
                if not (batch := next(batches, None)):
                    return
                digest = None if number else _telling_digests(batch)
                with random_state_kept():  # Ranks collate different samples, and must go on with the same stream.
                    collated = self._collate(self._split.local_part(batch))
            yield collated, len(batch), digest

    def _batches(self) -> Iterator[list[Any]]:
        samples, split = iter(self._dataset), self._split
        ahead: list[Any] = []
        while ahead := ahead + list(itertools.islice(samples, split.batch_size + split.smallest - len(ahead))):
            if split.drop_last and len(ahead) < split.batch_size:
                return
            size = (
                split.batch_size if split.drop_last or len(ahead) == split.batch_size + split.smallest else len(ahead)
            )
            yield ahead[:size]
            ahead = ahead[size:]


def _telling_digests(samples: list[Any]) -> set[Any]:
    """Returns a digest for each field that differs among the samples. Their labels agree under any augmentation."""
    fields = list(enumerate(zip(*(settled(digest_of(sample)) for sample in samples[:DIGESTED_VALUES]), strict=False)))
    return {(index, digests) for index, digests in fields if len(set(digests)) > 1} or {tuple(fields)}


def _after(
    start: int,
    loader: Iterator[tuple[Any, int, Any]],
    compare_stream: Callable[[set[Any]], None],
    caught_up: Callable[[bool], None],
) -> Iterator[tuple[Any, int]]:
    taken, first = 0, next(loader, None)
    compare_stream(first[2] if first else {None})
    for batch, size, _ in itertools.chain([first] if first else [], loader):
        taken += size
        if taken > start:
            yield batch, taken
        elif taken == start:
            caught_up(False)


def _as_it_is(value: Any) -> Any:
    return value
