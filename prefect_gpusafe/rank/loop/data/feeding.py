"""Watches how the code feeds its first steps, and warns of the ways that a resume cannot follow."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...saving import Saver
from ..adapters.loaders import LoaderAdapter, TorchdataAdapter
from ..state import State

WATCHED_REQUESTS = 8  # This many requests of each iterator are watched.
PROGRESS_BARS = ("tqdm", "rich")

Call = tuple[int, int]  # a frame's identity, and its instruction


class _Draw(NamedTuple):
    consumer: Call
    number: int  # the batch's number within the loader's pass, from 1
    state_before: Any


class Feeding:
    """A *request* is where the code asks one of the loop's iterators for an item. A *draw* asks a DataLoader's."""

    def __init__(self, state: State, saver: Saver, frame: FrameType) -> None:
        """`frame` is that of the function that holds the `with` block."""
        self._gradients, self._saver, self._frame_id = state.gradients, saver, id(frame)
        self._thread = threading.current_thread()
        self._keeps_a_loader = any(isinstance(one, LoaderAdapter) for one in state.adapters.values())
        self._given = [one for one in state.adapters.values() if isinstance(one, TorchdataAdapter)]
        self._last_draws: dict[TorchdataAdapter, _Draw] = {}  # each loader's last draw since the last request
        # These loaders are drawn from before each request of this iterator.
        self._drawn_first: list[TorchdataAdapter] = []
        # For each span between two requests, it has each iterator's count, by the iterator's identity.
        self._draws: list[dict[int, int]] = []
        self._requests: list[tuple[list[Call], int]] = []  # the calls that led to each, and the backward passes so far
        self._of_steps = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        draw = _BaseDataLoaderIter.__next__

        def watched_draw(iterator: Any) -> Any:
            self._note_draw(iterator)
            return draw(iterator)

        _BaseDataLoaderIter.__next__ = watched_draw  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            _BaseDataLoaderIter.__next__ = draw  # type: ignore[method-assign]

    def begin(self, *, of_steps: bool) -> None:
        """A new iterator is asked for its first item."""
        self._of_steps, self._draws, self._requests = of_steps, [], []

    def note_request(self) -> None:
        """Notes that the code has asked the loop for a step.

        In `zip(loader, loop.steps(n))`, that step's batch is drawn already.
        """
        draws, self._last_draws = self._last_draws, {}
        if not self._requests:
            consumer = self._consumer(sys._getframe(1))
            self._drawn_first = [
                one for one, draw in draws.items() if (draw.consumer, draw.number) == (consumer, one.drawn_batches)
            ]
        for adapter in self._drawn_first:
            adapter.held = draws[adapter].state_before if adapter in draws else None
        if len(self._requests) < WATCHED_REQUESTS:
            callers = list(self._callers(sys._getframe(1).f_back))
            self._requests.append(([(id(one.f_code), one.f_lasti) for one in callers], self._gradients.backward_passes))
            self._draws.append({})
            if self._of_steps:
                self._look_for_a_plain_loader()
            else:
                self._look_for_a_prefetcher(callers)

    def end_request(self) -> None:
        for adapter in self._given:
            adapter.held = None

    def compare_stream(self, mark: object) -> None:
        """Warns if a stream differs between the ranks, which all call this.

        `mark` is that of its first batch, before each rank takes its part.
        """
        if not self._saver.peers.reduce({mark}, set.intersection):
            self._warn(
                "The stream differs from rank to rank: with a batch_size, each rank keeps only its part of what it "
                "reads, so most samples are dropped. Write loop.batches(DataLoader(stream, batch_size=...)) instead, "
                "with the size for one rank."
            )

    def _note_draw(self, iterator: Any) -> None:
        if self._of_steps and 0 < len(self._draws) < WATCHED_REQUESTS:
            self._draws[-1].setdefault(id(iterator), iterator._num_yielded)
        for adapter in self._given:
            if adapter.is_drawn_from(iterator):
                consumer, number = self._consumer(sys._getframe(2)), adapter.drawn_batches + 1
                self._last_draws[adapter] = _Draw(consumer, number, adapter.copy_of_state())

    def _look_for_a_plain_loader(self) -> None:
        before, last = ([{}, {}, *self._draws[:-1]])[-2:]
        if not self._keeps_a_loader and any(count > before.get(key, count) for key, count in last.items()):
            self._warn(
                "A DataLoader feeds loop.steps(): a resume begins that loader anew, so it repeats some samples and "
                "never sees others. Write `for batch in loop.batches(loader)` instead, and leave by `break` at the "
                "last loop.step."
            )

    def _look_for_a_prefetcher(self, callers: list[FrameType]) -> None:
        """Warns of a prefetcher.

        It asks twice before the first backward pass: from two places, or from a generator in between.
        """
        is_ahead = threading.current_thread() is not self._thread
        if callers and len(self._requests) > 1:
            (first, at_first), (second, at_second), (_, now) = self._requests[0], self._requests[1], self._requests[-1]
            is_ahead |= at_first == at_second and (first != second or (_is_iteration(callers[0]) and now > at_second))
        if is_ahead:
            self._warn(
                "A prefetcher draws from loop.batches() ahead of the training: each batch that it draws counts as "
                "trained, so a resume skips those that it held. Put it inside, as in loop.batches(prefetcher(loader))."
            )

    def _callers(self, frame: FrameType | None) -> Iterator[FrameType]:
        """Yields the calling frames up to the function with the `with` block, except those of progress bars."""
        while frame and id(frame) != self._frame_id:
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in PROGRESS_BARS:
                yield frame
            frame = frame.f_back

    def _consumer(self, frame: FrameType) -> Call:
        """Returns the `for` statement or the call of `next` that is waiting for an item."""
        while frame.f_back and id(frame) != self._frame_id and _is_iteration(frame):
            frame = frame.f_back
        return id(frame), frame.f_lasti

    def _warn(self, text: str) -> None:
        if self._saver.rank == 0:
            self._saver.channel.warn_once(text)


def _is_iteration(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"
