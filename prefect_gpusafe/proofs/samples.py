"""Tells other samples from the same samples with other random augmentation, by the digests of two batches."""

import itertools
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from ..state.random_state import SeededRequest, random_state_kept, seed_all
from .digests import digest_of, settled

# A value counts as repeatable after this many loads. An augmentation may apply to only a few samples.
MOST_LOADS, MOST_LOADING_SECONDS = 64, 30

Digest = Sequence[int]


@dataclass(frozen=True)
class Fetch:
    """How a batch came from a dataset with indices."""

    request: Any  # its indices
    seed: int | None  # None where it drew from the training's random state
    loader: Any  # It has the dataset, the collator and the options of the workers.
    earlier: tuple["Fetch", ...] = ()  # A framework's step has all batches of one update.

    @property
    def digest(self) -> int | None:
        indices = [index for fetch in (*self.earlier, self) for index in indices_in(fetch.request)]
        return zlib.crc32(repr(indices).encode()) if indices else None

    def load_again(self, *, under_its_seed: bool = True) -> Iterator[Digest]:
        """Yields the batch's digest, again and again. If the loader has workers, a new one does all of that."""
        loader, has_workers, fetches = self.loader, self.loader.num_workers > 0, (*self.earlier, self)

        def requests() -> Iterator[Any]:
            for number, fetch in enumerate(fetches * MOST_LOADS):
                seed = fetch.seed if under_its_seed and fetch.seed is not None else number
                if not has_workers:
                    seed_all(seed)
                yield SeededRequest(fetch.request, seed) if has_workers else fetch.request

        options = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "timeout")}
        collates = loader.batch_sampler is not None
        options |= {"batch_sampler": requests()} if collates else {"sampler": requests(), "batch_size": None}
        options |= {"num_workers": 1, "multiprocessing_context": loader.multiprocessing_context} if has_workers else {}
        with random_state_kept():
            batches = iter(DataLoader(loader.dataset, **options))
        for _ in range(MOST_LOADS):
            with random_state_kept():
                digest = [value for _ in fetches for value in digest_of(next(batches))]
            yield settled(digest)


def indices_in(request: Any) -> list[int]:
    members = request if isinstance(request, list | tuple) else [request]
    return [int(member) for member in members if hasattr(member, "__index__") and getattr(member, "ndim", 0) == 0]


def are_same_samples(
    then: Digest, now: Digest, others: Sequence[Digest] = (), loads: Iterable[Digest] | None = None
) -> bool:
    """`others` are the digests of other batches, and `loads` those of this batch when it is loaded again.

    With `loads`, the samples are others if a tensor differs that loading does not change. Without, they are the same
    if a value agrees that tells batches apart, as labels do. Text has a negative digest, and may be a temporary path.
    """
    differing = {
        index for index, (a, b) in enumerate(itertools.zip_longest(then, now, fillvalue=0)) if abs(a) != abs(b)
    }
    if not differing:
        return True
    agreeing = set(range(len(now))) - differing
    is_told = any(
        not others or any(other[index : index + 1] != now[index : index + 1] for other in others) for index in agreeing
    )
    if loads is None:
        return is_told
    repeatable = {index for index in differing if not (is_told and index < len(now) and now[index] < 0)}
    deadline, first = time.monotonic() + MOST_LOADING_SECONDS, None
    for digest in loads if repeatable else ():
        first = first or digest
        if len(digest) != len(first):
            return True  # An augmentation changes the batch's structure, so its values cannot be paired.
        repeatable = {index for index in repeatable if digest[index : index + 1] == first[index : index + 1]}
        if not repeatable or time.monotonic() > deadline:
            break
    return not repeatable
