"""Measures a loop's steps, and what a snapshot costs them."""

import contextlib
from collections import deque
from collections.abc import Iterator

from .. import gpu_work
from ..gpu_work import PendingSpans, Span
from .schedule import REMEMBERED


class Pace:
    """On a GPU it uses the GPU's clock, since the host may be far ahead."""

    def __init__(self, alone: tuple[float, ...] = ()) -> None:
        self.steps = {"alone": deque(alone, maxlen=REMEMBERED), "beside a copy": deque[float](maxlen=REMEMBERED)}
        self._spans = PendingSpans()
        self._step: Span | None = None
        self._beside_a_copy = False
        self._cost = self._finished_cost = 0.0

    def note_step(self) -> None:
        """The first step is not measured, since it includes the warm-up."""
        if self._step:
            self._spans.add("beside a copy" if self._beside_a_copy else "alone", self._step)
        self._step, self._beside_a_copy = Span(on_gpu=True) if gpu_work.can_time() else None, False
        self._catch_up()

    @contextlib.contextmanager
    def pause(self, *, is_last: bool) -> Iterator[None]:
        """A snapshot holds the training up at the boundary, and again before the optimizer's step."""
        span = Span(on_gpu=gpu_work.can_time())
        yield
        self._spans.add("last pause" if is_last else "pause", span)
        self._beside_a_copy = True

    def take_cost(self) -> float:
        self._catch_up()
        cost, self._finished_cost = self._finished_cost, 0
        return cost

    def forget_step(self) -> None:
        self._step = None

    def _catch_up(self) -> None:
        for label, seconds in self._spans.take_finished():
            if label in self.steps:
                self.steps[label].append(seconds)
            elif label == "pause":
                self._cost = seconds
            else:
                self._cost, self._finished_cost = 0, max(self._cost + seconds, 1e-9)
