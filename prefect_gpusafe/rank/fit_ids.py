"""Gives each fit of a task its id, and says whether it resumes from the checkpoints that have that id.

A fit is a loop or a framework's training. Ids count from 1, and 0 stands for what is saved outside a fit. A fit within
a loop's iterator has a large id, which is a digest of its place in that loop, since a resume skips the steps before it.
"""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..checkpoints.resume_plan import Offer
from ..task.targets import FunctionTarget, ScriptTarget
from .fit_labels import Label, SavedFit, find_saved, label_here
from .known_checkpoints import KnownCheckpoints
from .peers import Peers

Weights = Callable[[], set[tuple[int, ...]]]  # It gives the checksums of a fit's weights as they are now.
# A loop's count of iterators, and its epoch and its step where the code is within one.
FitKey = tuple[int, tuple[int, int] | None, int | None]


class Choice(NamedTuple):
    fit_id: int
    label: Label
    is_stale: bool = False  # Its checkpoints rest on work that has gone further since, or that is being done again.


class _Enclosing(NamedTuple):
    """A loop that is under way."""

    fit_id: int
    fit_key: Callable[[], FitKey | None]  # It gives None before the loop's first iterator.
    hand_over: Callable[[], None]  # It is called before an inner fit takes the snapshot memory.


class _End(NamedTuple):
    step: int
    weights: set[tuple[int, ...]] | None  # None where they are not known


class FitIds:
    """Matches each fit with its checkpoints. Rank 0 decides, since the ranks may come to a fit in different ways."""

    def __init__(self, known: KnownCheckpoints, peers: Peers, target: FunctionTarget | ScriptTarget) -> None:
        self._known, self._peers, self._target = known, peers, target
        self._enclosing: list[_Enclosing] = []
        self._places: dict[int, object] = {}  # of each fit that has begun
        self._ends: defaultdict[object, dict[int, _End]] = defaultdict(dict)  # by place
        self._next: Choice | None = None
        self._choices = 0  # since the last fit began
        self.labels: dict[int, Label] = {}

    def choose(self, weights: Weights | None = None) -> Choice:
        """Returns what holds for the next fit. It stays so until that begins, or the code has gone on to another."""
        label, place = label_here(self._target), self._place()
        if self._next and self._next.label["items"] == label["items"]:
            return self._next
        label["after"] = {str(fit_id): end.step for fit_id, end in self._ends.get(place, {}).items()}
        if begun := [(loop.fit_id, loop.fit_key()) for loop in self._enclosing if loop.fit_key() is not None]:
            label["within"] = [begun[0][0], repr(begun[0][1])]  # Retention asks whether the outermost loop is past it.
        self._choices += 1
        if waiting := self._waiting(place):
            name = f"fit-{len(self._places)}-{self._choices}"
            fit_id, is_stale = self._peers.from_first(name, lambda: self._decide(label, place, waiting, weights))
        else:
            fit_id, is_stale = None, False
        self._next = Choice(fit_id or next(itertools.filterfalse(self._is_taken, _ids(place))), label, is_stale)
        return self._next

    def begin(self, weights: Weights | None) -> Choice:
        if self._enclosing:
            self._enclosing[-1].hand_over()
        choice, self._next, self._choices = self.choose(weights), None, 0
        self._places[choice.fit_id], self.labels[choice.fit_id] = self._place(), choice.label
        return choice

    def end(self, fit_id: int, step: int, weights: Weights | None) -> None:
        place = self._places[fit_id]
        self._ends[place][fit_id] = _End(step, weights() if weights and self._waiting(place) else None)

    @contextlib.contextmanager
    def around(
        self, fit_id: int, fit_key: Callable[[], FitKey | None], hand_over: Callable[[], None]
    ) -> Iterator[None]:
        """Makes the fits that begin within the block inner fits of this loop."""
        self._enclosing.append(loop := _Enclosing(fit_id, fit_key, hand_over))
        try:
            yield
        finally:
            self._enclosing.remove(loop)

    def _decide(
        self, label: Label, place: object, waiting: dict[int, Offer], weights: Weights | None
    ) -> tuple[int | None, bool]:
        newest = next(fit_id for fit_id in self._known.offers if fit_id in waiting)
        saved = {
            fit_id: SavedFit(
                offer.part.label if (offer.part.label or {}).get("target") == label["target"] else None,
                has_ended=fit_id != newest or bool((offer.position or {}).get("ended_by")),
                is_same_call=self._known.origin(offer) != "another call",
            )
            for fit_id, offer in waiting.items()
        }
        if (fit_id := find_saved(label, saved)) is None:
            return None, False
        keys = (key for loop in self._enclosing if (key := loop.fit_key()))
        if saved[fit_id].has_ended and not saved[fit_id].is_same_call and any(key[1:] != (None, None) for key in keys):
            return fit_id, True  # Another call does the step around it again, and must not train on past its `break`.
        offered = {str(key): offer.progress for key, offer in self._known.offers.items()}
        then = (saved[fit_id].label or {"after": offered})["after"]
        moved = [end for key, end in self._ends.get(place, {}).items() if then.get(str(key)) != end.step]
        now = weights() if weights and moved else None
        return fit_id, any(now is None or end.weights is None or now & end.weights for end in moved)

    def _waiting(self, place: object) -> dict[int, Offer]:
        """Returns the offers for this place whose fits have not begun."""
        taken = itertools.takewhile(self._is_taken, _ids(place))
        return {fit_id: self._known.offers[fit_id] for fit_id in taken if fit_id not in self._places}

    def _is_taken(self, fit_id: int) -> bool:
        return fit_id in self._places or fit_id in self._known.offers

    def _place(self) -> object:
        places = ((loop.fit_id, loop.fit_key()) for loop in reversed(self._enclosing))
        return next((place for place in places if place[1] is not None), None)


def _ids(place: object) -> Iterator[int]:
    for number in itertools.count(1):
        yield number if place is None else int.from_bytes(hashlib.sha256(repr((place, number)).encode()).digest()[:6])
