"""Makes a framework's loader give the same batches after a restart, and checks that it does.

A framework makes the loader's iterator itself, so all that can be reached is the stream of requests from the sampler.
"""

import contextlib
import functools
import itertools
import pickle
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..common.torch_private import MAKE_ITERATOR, iterator_maker_of
from ..loop.data import parts
from ..loop.data.passes import OTHER_SAMPLES
from ..proofs.digests import digest_of, settled
from ..proofs.samples import Fetch, are_same_samples
from ..rank.context import RankContext
from ..state.random_state import PrivateRandom, SeededRequest, Seeds, derived_seed, seed_all
from .hooks import replaced

MOST_REMEMBERED = 4096  # requests whose batches the training has not come to yet
_END = object()


class Requests:
    """Stands between a DataLoader and its sampler.

    Where it seeds, a batch's random numbers follow from the random state at the pass's start and from the batch's
    number. So they depend neither on the batches before it nor on how long a worker has lived.
    """

    def __init__(self, loader: Any, rank: int, *, seeds: bool) -> None:
        self._loader, self._rank, self._seeds = loader, rank, seeds
        self._name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._name)
        self.fetches: dict[int, Fetch] = {}
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.skipped = range(0)  # The next pass loads none of these batches.

    @classmethod
    def of(cls, loader: Any, hooks: contextlib.ExitStack, rank: int, *, seeds: bool = False) -> "Requests | None":
        """Hooks into the loader, if its iterator is torch's own. Persistent workers are always seeded."""
        loader = getattr(loader, "base_dataloader", loader)  # Accelerate wraps it.
        if getattr(type(loader), MAKE_ITERATOR, None) is not iterator_maker_of(DataLoader):
            return None
        if not isinstance(requests := vars(loader).get(MAKE_ITERATOR), cls):
            requests = cls(loader, rank, seeds=seeds or loader.persistent_workers)
            if requests.is_stream and not loader.persistent_workers:
                return None
            hooks.enter_context(replaced(loader, MAKE_ITERATOR, requests))
        return requests

    def __call__(self) -> Any:
        """Makes the loader's iterator. Persistent workers start only once in a process, so that must draw nothing."""
        loader = self._loader
        generator = (
            torch.Generator().manual_seed(torch.initial_seed()) if loader.persistent_workers else loader.generator
        )
        with replaced(loader, self._name, self), replaced(loader, "generator", generator):
            return iterator_maker_of(DataLoader)(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model's hyperparameters may hold the loader, and are pickled."""
        return functools.partial, (iterator_maker_of(DataLoader), self._loader)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        """Torch calls `iter` twice for a first pass, and a sampler may draw in that call."""
        return self._seeded() if self._seeds else self._noted(iter(self._sampler))

    def _noted(self, requests: Iterator[Any]) -> Iterator[Any]:
        for number, request in enumerate(requests):
            self._note(number, request, None)
            yield request

    def _seeded(self) -> Iterator[Any]:
        seeds, workers = Seeds.draw(), self._loader.num_workers
        skipped, self.skipped = self.skipped, range(0)
        with (order := PrivateRandom(seeds)):
            requests = iter(self._sampler)
        for number in itertools.count():
            with order:
                request = next(requests, _END)
            if request is _END:
                return
            seed = derived_seed((seeds, self._rank, number))
            if self.is_stream:  # It may seed itself, so its workers are seeded only as new ones would be.
                yield SeededRequest(request, seed) if number < workers else request
            elif number not in skipped:
                self._note(number, request, seed)
                if not workers:
                    seed_all(seed)
                yield SeededRequest(request, seed) if workers else request

    def _note(self, number: int, request: Any, seed: int | None) -> None:
        self.fetches.pop(number - MOST_REMEMBERED, None)
        self.fetches[number] = Fetch(request, seed, self._loader)


def seed_if_persistent(loader: Any, hooks: contextlib.ExitStack, rank: int) -> None:
    """A validation's persistent workers would draw from the training's random state once in each process."""
    if getattr(loader, "persistent_workers", False):
        Requests.of(loader, hooks, rank)


def fetch_of(requests: Requests | None, number: int) -> Fetch | None:
    """Returns how the batch of that number in its pass was loaded, if that is known."""
    return None if requests is None else requests.fetches.pop(number, None)


class Carried:
    """What loaders carry from one pass into the next: their parts' random generators, counters and states."""

    def __init__(self) -> None:
        self._as_made: dict[str, int | None] = {}  # A generator may be made at its first use.

    def save(self, loaders: Iterable[Any]) -> dict[str, bytes]:
        saved = {}
        for owner_name, owner in _owners(loaders).items():
            if parts.carriers([owner]):
                saved[owner_name] = parts.state_of(owner)
            for name, value in getattr(owner, "__dict__", {}).items():
                key = f"{owner_name}.{name}"
                if value is None or (type(value) is int and hasattr(type(owner), "__iter__")):
                    if value != self._as_made.setdefault(key, value):
                        saved[key] = pickle.dumps(value)
                elif _is_generator(value):
                    saved[key] = pickle.dumps(value)
        return saved

    def restore(self, loaders: Iterable[Any], saved: dict[str, bytes]) -> None:
        moved = self.save(loaders).keys() & self._as_made.keys()
        owners = _owners(loaders)
        for key, state in ({key: pickle.dumps(self._as_made[key]) for key in moved} | saved).items():
            owner_name, _, name = key.partition(".")
            if (owner := owners.get(owner_name)) is None:
                continue
            if not name:
                parts.set_state(owner, state)
            elif _is_generator(value := pickle.loads(state)) and _is_generator(held := getattr(owner, name, None)):
                parts.set_state(held, parts.state_of(value))
            else:
                vars(owner)[name] = value


def draws_while_loading(loader: Any) -> bool:
    """Returns whether the dataset or the collator has a generator of its own, which each loaded batch moves."""
    loading = [*parts.parts_of(loader.dataset), *_collators(loader)]
    return any(_is_generator(value) for part in loading for value in getattr(part, "__dict__", {}).values())


def _owners(loaders: Iterable[Any]) -> dict[str, Any]:
    """Names each part by its type, since a part that is made at its first use would shift their order."""
    loaders, seen, named = list(loaders), Counter[str](), {}
    found = [part for loader in loaders for part in parts.parts_of(loader)]
    found += [part for loader in loaders for part in _collators(loader)]
    for part in {id(value): value for value in found}.values():
        if not (isinstance(part, DataLoader | Requests) or _is_generator(part)):
            seen[name := type(part).__name__] += 1
            named[f"{name} {seen[name]}"] = part
    return named


def _collators(loader: Any) -> list[Any]:
    """The Hugging Face Trainer wraps a collator."""
    collator = getattr(loader, "collate_fn", None)
    return [collator, getattr(collator, "data_collator", None)]


def _is_generator(value: Any) -> bool:
    return isinstance(value, parts.GENERATORS) and not isinstance(value, random.SystemRandom)


class FirstBatch:
    """The first batch of a pass. A resume within the pass loads it again, and so sees whether the data is the same."""

    def __init__(self) -> None:
        self._request: int | None = None
        self._digest: Any = None

    def note(self, batch: Any, fetch: Fetch | None) -> None:
        self._request, self._digest = fetch.digest if fetch else None, digest_of(batch)

    def save(self) -> dict[str, Any] | None:
        return None if self._digest is None else {"request": self._request, "mark": settled(self._digest)}

    def check(
        self, saved: dict[str, Any] | None, batch: Any, fetch: Fetch | None, context: RankContext, step: int
    ) -> None:
        self.note(batch, fetch)
        if not saved:
            return
        has_other_indices = None not in (saved["request"], self._request) and saved["request"] != self._request
        loads = fetch.load_again(under_its_seed=False) if fetch else None
        if has_other_indices or not are_same_samples(saved["mark"], settled(self._digest), loads=loads):
            text = f"The epoch begins with other samples than before the restart, {OTHER_SAMPLES}"
            context.note_difference(step, ("the batch",), text)
