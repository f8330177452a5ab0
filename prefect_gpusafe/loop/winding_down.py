"""Lets the code run on to the end of its block once the loop has nothing more to train."""

import contextlib
import operator
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..rank import interpreter
from ..rank.interpreter import flow_of, offset_of
from ..state.gradients import parameters
from .variables.iterators import inner_iterators
from .variables.keeper import Keeper
from .variables.scopes import call_chain, running_frames, site_of


class Spinning(BaseException):
    """Takes code that would never leave the `with` block to its end."""


class WindDown:
    def __init__(self, keeper: Keeper, stack: contextlib.ExitStack) -> None:
        self._keeper, self._stack = keeper, stack
        self._visits: set[Hashable] = set()

    def end_loops(self, *, in_epoch: bool) -> None:
        """Makes the code's own loops around this iterator end when they next test whether to go on.

        Only a `for` over a list or a range within an epoch goes on, since its next item may be the validation.
        """
        for frame, loops in self._loops():
            branches: dict[int, Any] = {}
            for exits in loops:
                slot = _slot_of_for(frame, exits)
                if slot is None:
                    branches |= exits
                elif not (in_epoch and _items_left(frame, slot)):
                    interpreter.write_slot(frame, slot, iter(()))
                in_epoch = True
            if branches:
                self._stack.callback(interpreter.force_branches(frame, branches))

    def refuse_to_spin(self) -> None:
        """Raises if the code is back at an iterator that has given it nothing, and none of its `for`s has moved on."""
        slots = ((frame, _slot_of_for(frame, exits)) for frame, loops in self._loops() for exits in loops)
        left = tuple(_items_left(frame, slot) for frame, slot in slots if slot is not None)
        visit = call_chain(site_of(running_frames(self._keeper.holder))), left
        if visit in self._visits and visit[0]:
            raise Spinning
        self._visits.add(visit)

    def without_updates(self) -> contextlib.AbstractContextManager[object]:
        """Drops all gradients before each optimizer's step, which then changes nothing. It ends with the block."""
        return self._stack.enter_context(register_optimizer_step_pre_hook(_drop_gradients))

    def is_within_a_loop(self) -> bool:
        return any(loops for _, loops in self._loops())

    def is_within_a_while(self) -> bool:
        return any(loops[-1] and _slot_of_for(frame, loops[-1]) is None for frame, loops in self._loops() if loops)

    def _loops(self) -> Iterator[tuple[FrameType, list[dict[int, Any]]]]:
        """Yields each frame's loops that may make another pass. One that asks for each item by `next` makes none."""
        for frame in running_frames(self._keeper.holder):
            after = self._keeper.entry if frame is self._keeper.holder else -1
            flow, offset = flow_of(frame.f_code), offset_of(frame)
            loops = flow.exits_around(offset, after)
            asks_by_next = flow.is_call(offset) and interpreter.waits_in_plain_sight(frame, for_an_item=True)
            yield frame, loops[:-1] if asks_by_next else loops


def _slot_of_for(frame: FrameType, exits: dict[int, Any]) -> int | None:
    flow = flow_of(frame.f_code)
    return next((flow.depth(offset) - 1 for offset in exits if flow.operation(offset) == "FOR_ITER"), None)


def _items_left(frame: FrameType, slot: int) -> int:
    iterator = interpreter.read_slot(frame, slot)
    return max(map(operator.length_hint, (iterator, *inner_iterators(iterator))))


def _drop_gradients(optimizer: Optimizer, *_: Any) -> None:
    for parameter in parameters(optimizer):
        parameter.grad = None
