"""The loop that users hold."""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

from ..rank.context import RankContext
from ..rank.fit import Fit
from . import iterating
from .block import Block
from .data.sources import batches_of_dataset, batches_of_loader, numbered_steps
from .data.stand_in import LoopLoader
from .data.uneven import Uneven
from .state import State
from .variables.scopes import holder_of_with
from .winding_down import Spinning

T = TypeVar("T")


@contextlib.contextmanager
def resumable(parts: Mapping[str, Any], context: RankContext) -> Iterator["Loop"]:
    state = State(parts)
    fit = Fit(context, state.trained().checksums, takes_snapshots=context.assignment.memory is not None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fit.listening())
        block = Block(state, fit, holder_of_with(sys._getframe(1)), stack)
        try:
            yield Loop(block)
        except Spinning:
            if context.rank == 0:
                context.channel.warn_once(
                    "The loop has nothing more to yield, but the code keeps making iterators. So the rest of the "
                    "`with` block is skipped. Leave that loop when loop.stopped is true."
                )
        block.leave()


class Loop:
    """Get it from `current_rank().resumable(...)`. All ranks must use it in the same way."""

    def __init__(self, block: Block) -> None:
        self._block = block

    @property
    def step(self) -> int:
        """The step under way, from 1. Before the first, the restored step, or 0."""
        cursor = self._block.cursor
        return self._block.resume.step_seen_by_code() if cursor.is_replaying else cursor.position.step

    @property
    def stopped(self) -> bool:
        """Whether `future.stop()` or the time budget has ended the loop. It then trains nothing more."""
        return self._block.fit.has_stopped

    def steps(self, count: int) -> Iterator[int]:
        """Yields 1 to `count`, starting after the restored step."""
        source = numbered_steps(count := operator.index(count))
        return iterating.steps(self._block, self._line, lambda *_: source, (None, count))

    @overload
    def batches(self, dataset: Iterable[T], /, *, uneven: Uneven = None) -> LoopLoader[T]: ...

    @overload
    def batches(
        self, dataset: Any, batch_size: int, *, shuffle: bool = True, seed: int = 0, **loader_options: Any
    ) -> LoopLoader[Any]: ...

    def batches(self, dataset: Any, batch_size: int | None = None, **options: Any) -> LoopLoader[Any]:
        """Stands in for a loader. Each of its batches is one step, and a resume goes on within the epoch.

        Without `batch_size`, it takes a DataLoader, or any other iterable of this rank's own batches. With it, it
        takes a dataset, and gives this rank's part of each batch: `batch_size` then counts over all ranks.

        Where the ranks' loaders have unequal lengths, `uneven="drop"` ends all with the first, and "keep" lets each go
        to its own end.
        """
        state, context = self._block.state, self._block.context
        arguments = (dataset, batch_size, *options, *options.values())
        if batch_size is None:
            source = batches_of_loader(dataset, options, state, context)
            loader, length = dataset, functools.partial(len, dataset)
        else:
            most_ranks = context.assignment.job.options.most_elastic_workers
            source, batches = batches_of_dataset(dataset, batch_size, options, most_ranks, state, context)
            loader, length = (
                types.SimpleNamespace(dataset=dataset, batch_size=batch_size),
                functools.partial(len, batches),
            )
        return LoopLoader(
            loader, length, functools.partial(iterating.steps, self._block, self._line, source, arguments)
        )

    def epochs(self, count: int) -> Iterator[int]:
        """Yields 0 to `count` - 1, starting at the restored epoch."""
        return iterating.epochs(self._block, self._line, operator.index(count))

    def save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """A checkpoint of the state as it is now. All ranks call it.

        It does nothing after a stop, since the code has then trained on only a part of its epoch.
        """
        self._block.save(metrics)

    def ignore(self, *names: str) -> None:
        """Says that these variables do not matter to the training, so that they are neither kept nor judged.

        Example:
            loop.ignore("previews", "self.cache")
        """
        for name in names:
            if not (isinstance(name, str) and all(map(str.isidentifier, name.strip().split(".")))):
                what = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
                raise TypeError(f'loop.ignore() takes names, such as "previews" or "self.cache", and not {what}.')
            self._block.keeper.ignored.add(name.strip())

    @property
    def _line(self) -> int:
        """The line that the function with the `with` block is in. A resume knows an iterator by it."""
        return self._block.keeper.holder.f_lineno
