"""Decides what follows when some ranks' loaders have ended and others have not, and takes all through such steps."""

import contextlib
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from ...checkpoints.loop_files import leaves
from ...common.metrics import snapshot
from ...errors import GPUSafeError, plural
from ...rank import gpu_work
from ...rank.context import RankContext
from ...rank.peers import Peers

Uneven = Literal["drop", "keep"] | None

DROPPED_BATCHES, DROPPED_SHARE = 1, 0.05  # A training may lose this many batches of each rank, or this share of all.
MOST_AHEAD, MOST_BYTES_AHEAD = 16, 16 << 20
NO_BATCH = object()  # A rank whose loader has ended gets it. It crosses the boundaries, and gives the code nothing.


class ReadAhead(Iterator[Any]):
    """Holds a few of a stream's batches, so that the ranks need not agree in each step that all have one."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self._depth = batches, -1
        self.ready: deque[Any] = deque()

    def __next__(self) -> Any:
        while len(self.ready) <= max(0, self._depth) and (batch := next(self._batches, NO_BATCH)) is not NO_BATCH:
            self.ready.append(batch)
            if self._depth < 0:
                size = sum(getattr(leaf, "nbytes", None) or sys.getsizeof(leaf) for leaf in leaves(batch).values())
                self._depth = min(MOST_AHEAD, MOST_BYTES_AHEAD // max(1, size))
        if not self.ready:
            raise StopIteration
        return self.ready.popleft()


class LeftByAnother(Exception):
    """Another rank's code has left the iterator, in a step for which this rank had no batch."""


class UnevenStep:
    def __init__(self) -> None:
        self.saves: list[Mapping[str, Any] | None] = []

    def note_save(self, metrics: Mapping[str, Any] | None) -> None:
        self.saves = [snapshot(metrics)]


@contextlib.contextmanager
def uneven_step(peers: Peers, save: Callable[[Mapping[str, Any] | None], None]) -> Iterator[UnevenStep]:
    """At the step's end, all ranks do what the code has done on those that had a batch: a save, or a `break`."""
    step, leaving = UnevenStep(), None
    try:
        yield step
    except GeneratorExit as error:
        leaving = error
    saves, has_left = peers.reduce((step.saves, bool(leaving)), lambda a, b: (a[0] or b[0], a[1] or b[1]))
    for metrics in saves:
        save(metrics)
    if has_left:
        raise leaving or LeftByAnother


class Surplus:
    """Judges the batches that some ranks have left when the first has none. All ranks call each method together."""

    def __init__(self, uneven: Uneven, context: RankContext) -> None:
        self._uneven, self._context = uneven, context
        self._steps = 0
        self._collectives = 0  # the count before the steps that show whether they use any

    def note_step(self) -> None:
        """Counts a step. Collectives count only from the second on, since DDP's first step has extra ones."""
        self._steps += 1
        if self._steps <= 2 and self._uneven != "drop" and self._context.world_size > 1:
            self._collectives = _count_collectives()

    def may_keep(self, *, trains: bool) -> bool:
        return self._uneven == "keep" or not (self._uneven or trains)

    def require_no_collectives(self) -> None:
        if self._context.peers.any(bool(self._steps) and _count_collectives() > self._collectives):
            self._context.channel.refuse(
                GPUSafeError(
                    "The ranks' loaders have unequal numbers of batches, and the steps use collectives, which would "
                    "wait for the ranks that have ended. Move those after the loop, or give each rank as many batches. "
                    'To leave the surplus out, write loop.batches(loader, uneven="drop").'
                )
            )

    def drop(self, steps: int, rest: int | Iterator[Any]) -> None:
        """`rest` is the number of this rank's batches that are left after that many steps, or those batches."""
        if self._uneven == "drop":
            return
        context = self._context
        allowed = max(DROPPED_BATCHES, int(steps * context.world_size * DROPPED_SHARE / (1 - DROPPED_SHARE)))
        if not isinstance(rest, int):
            batches, rest = rest, 0
            for _ in itertools.islice(batches, allowed + 1):
                context.channel.report(None, None, {})  # This is no stall.
                rest += 1
        most, in_all = context.peers.reduce((rest, rest), lambda a, b: (max(a[0], b[0]), a[1] + b[1]))
        head = "The ranks' loaders have unequal numbers of batches: the shortest has"
        if most > DROPPED_BATCHES and in_all > allowed:
            context.channel.refuse(
                GPUSafeError(
                    f"{head} {steps:,}, so at least {in_all:,} of the others' would be left out. Split the data "
                    'evenly, as a DistributedSampler does. Or write loop.batches(loader, uneven="drop") to leave them '
                    'out, or "keep" for steps without collectives.'
                )
            )
        if context.rank == 0:
            context.channel.say_once(f"{head} {steps:,}, which leaves out {in_all:,} {plural('batch', in_all)} in all.")


def _count_collectives() -> int:
    return sum(counts.launched for counts in (gpu_work.count_collectives() or {}).values())
