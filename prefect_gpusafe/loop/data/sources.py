"""The three sources of a loop's steps: a count, a dataset that the loop splits, and a loader of the user's."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ...proofs.changes import BATCH_SIZE, DATASET_LENGTH
from ...proofs.samples import Fetch
from ...rank.context import RankContext
from ...state.gradients import parameters
from ...state.tensors import is_dtensor
from ..position import Position
from ..state import State
from .batches import Batches, Split
from .interference import Interference
from .passes import Pass


class Source(Protocol):
    """One iterator's items. `start` says how much was taken before, in the source's own unit."""

    @property
    def can_resize(self) -> bool:
        """Whether another number of ranks could go on after the last item, and see each sample once."""

    @property
    def facts(self) -> dict[str, int]:
        """What a resume compares with the saved ones, by names that read well in a sentence."""

    @property
    def is_uneven(self) -> bool:
        """Whether some ranks have got NO_BATCH as their last item."""

    @property
    def fetching(self) -> Any:
        """The DataLoader, or its like, that can load any batch by itself. It is None if there is no such one."""

    @property
    def fetch(self) -> Fetch | None:
        """How the last item was fetched."""

    @property
    def interference(self) -> Interference | None:
        """It watches the data, if there is any."""

    def count(self, start: int) -> int | None:
        """Returns the items that are left, if that is known."""

    def load(self, start: int, caught_up: Callable[[bool], None]) -> Iterator[tuple[Any, int]]:
        """Yields each item, with what has been taken after it.

        If it has to read up to `start`, it then calls `caught_up`, with whether a thread may have read beyond that.
        """


SourceAt = Callable[[Position], Source]  # It is given the position of the iterator, and may be collective.


@dataclass(frozen=True)
class _SameAtAnySize:
    count: Callable[[int], int | None]
    load: Callable[[int, Callable[[bool], None]], Iterator[tuple[Any, int]]]
    facts: dict[str, int] = field(default_factory=dict)
    batches: Batches | None = None
    interference: Interference | None = None
    can_resize, is_uneven = True, False

    @property
    def fetching(self) -> Any:
        return None if self.batches is None else self.batches.fetching

    @property
    def fetch(self) -> Fetch | None:
        return None if self.batches is None else self.batches.fetch


def numbered_steps(count: int) -> Source:
    return _SameAtAnySize(
        lambda start: max(0, count - start), lambda start, _: ((step, step) for step in range(start + 1, count + 1))
    )


def batches_of_dataset(
    dataset: Any,
    batch_size: int,
    options: dict[str, Any],
    most_ranks: int,
    state: State,
    context: RankContext,
) -> tuple[SourceAt, Batches]:
    """`most_ranks` is that of an elastic gang, or 0."""
    size, seed, shuffle = (
        operator.index(batch_size),
        operator.index(options.pop("seed", 0)),
        options.pop("shuffle", True),
    )
    options.pop("uneven", None)  # Every rank has a part of each batch.
    batches = Batches(dataset, size, shuffle, context.rank, context.world_size, options, most_ranks)

    def compare_stream(digests: set[Any]) -> None:
        """`digests` are those of the stream's first batch, before each rank takes its part."""
        if not context.peers.reduce(digests, set.intersection):
            context.note_difference(
                0,
                ("the batch",),
                "The stream differs from rank to rank. With a batch_size, each rank keeps only its part of what it "
                "reads, so most samples would be dropped. Write loop.batches(DataLoader(stream, batch_size=...)) "
                "instead, with the size for one rank.",
            )

    def load(
        at: Position, interference: Interference, start: int, caught_up: Callable[[bool], None]
    ) -> Iterator[tuple[Any, int]]:
        if batches.count(start) == 0:
            return iter(())
        loaded = batches.load((seed, at.epoch, at.iterator), start, compare_stream, caught_up)
        if batches.fetching is not None:
            interference.watch_tensors({"dataset": dataset, "collate_fn": options.get("collate_fn")})
        return weighted(loaded, start, batches.split, state, context.channel.say_once) if most_ranks else loaded

    def pass_at(at: Position) -> Source:
        interference = Interference(state)
        return _SameAtAnySize(batches.count, functools.partial(load, at, interference), facts, batches, interference)

    facts = {BATCH_SIZE: size} | ({} if batches.count(0) is None else {DATASET_LENGTH: len(dataset)})
    return pass_at, batches


def batches_of_loader(loader: Any, options: dict[str, Any], state: State, context: RankContext) -> SourceAt:
    uneven: Any = options.pop("uneven", None)
    uneven = uneven.strip().lower() if isinstance(uneven, str) else uneven
    if uneven not in (None, "drop", "keep"):
        raise ValueError(f'uneven={uneven!r} is not known. Write "drop" or "keep".')
    if options or not isinstance(loader, Iterable):
        what = f"has {next(iter(options))}=..." if options else f"was given a {type(loader).__name__}"
        raise TypeError(
            f"loop.batches() {what}, but no batch_size. Write loop.batches(dataset, batch_size, ...), or give it "
            "only a DataLoader or another iterable of this rank's batches."
        )

    def pass_at(at: Position) -> Pass:
        # Outside loop.epochs(), the passes that one line of the code makes are its epochs.
        epoch = at.epoch if len(at.iterator) > 1 or not at.sites else at.sites[-1][1] - 1
        return Pass(loader, (at.epoch, at.iterator), epoch, uneven, state, context)

    return pass_at


def weighted(
    batches: Iterator[tuple[Any, int]], start: int, split: Split, state: State, say: Callable[[str], None]
) -> Iterator[tuple[Any, int]]:
    """Yields the batches, and meanwhile scales this rank's gradients by its share of each, before DDP's mean."""
    for batch, end in batches:
        with contextlib.ExitStack() as hooks:
            if (end - start) % split.world_size:
                _scale_gradients(state, split.weight(end - start), hooks, say)
            yield batch, end
        start = end


def _scale_gradients(state: State, weight: float, hooks: contextlib.ExitStack, say: Callable[[str], None]) -> None:
    found = [parameter for optimizer in state.optimizers.values() for parameter in parameters(optimizer)]
    found += [live for live in state.live_objects().values() if isinstance(live, torch.nn.Parameter)]
    if any(map(is_dtensor, found)):
        say(
            "A batch does not divide evenly among the ranks: with a sharded model, the weights then depend a little "
            "on the gang's size. Choose a batch_size that every size divides, and drop_last=True."
        )
        return

    def scale(gradient: torch.Tensor) -> torch.Tensor:
        return gradient * weight

    for parameter in {id(parameter): parameter for parameter in found if parameter.requires_grad}.values():
        hooks.callback(parameter.register_hook(scale).remove)
