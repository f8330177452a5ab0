"""Where the user's code stands among a loop's iterators, and the way back there on a resume. Pure.

A resume runs the code from its top once more. This is the *replay*: iterators yield nothing, but for the saved epoch,
until the code asks the iterator at which the position was recorded. That is the *arrival*.
"""

import enum
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ..checkpoints.format import Resize

# A line of the function that holds the `with` block, and how many iterators were made there so far.
Site = tuple[int, int]


@dataclass(frozen=True)
class Position:
    """A boundary, at which a resume goes on."""

    step: int = 0
    epoch: int = 0
    iterator: tuple[int, ...] = ()  # its number among the loop's, and for one within an epoch, its number there
    taken: int = 0  # the steps or the samples that were taken from that iterator
    ended_by: str | None = None  # the call that has left the loop
    sites: tuple[Site, ...] = ()  # one for each number
    first_step: int = 0  # the step at which that iterator began
    program: int | None = None  # a digest of the code and its arguments. The sites hold only for the same one.
    # The code had left its last iterator in a way that an empty one would not repeat, as by `return`, or ends with a
    # variable that cannot be kept. So only a later call goes on from here, and a retry does the last steps again.
    must_be_redone: bool = False
    was_left: bool = False  # The code had left its last iterator before the end of that, as by `break`.
    resize: Resize = "exact"  # Only an elastic gang notes anything else.

    def before_the_end(self) -> "Position":
        """Returns the same boundary, without what says that the loop has ended there."""
        return replace(self, ended_by=None, must_be_redone=False, was_left=False)

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Position":
        position = cls(**fields)
        sites = tuple((line, count) for line, count in position.sites)
        return replace(position, iterator=tuple(position.iterator), sites=sites)


@dataclass(frozen=True, eq=False)
class Opened:
    """An iterator from which the code has asked its first item."""

    numbers: tuple[int, ...]
    sites: tuple[Site, ...]
    counts: tuple[Site, ...] = ()  # the iterators that each line had made by then, within its epoch or outside any

    def key(self, *, by_site: bool) -> tuple[Any, ...]:
        return self.sites if by_site else self.numbers

    def stored(self) -> tuple[Any, ...]:
        return self.numbers, self.sites, self.counts

    @classmethod
    def from_stored(cls, fields: tuple[Any, ...]) -> "Opened":
        return cls(*fields)


class Relation(enum.Enum):
    """The relation of an iterator to the position that a replay seeks."""

    BEFORE = enum.auto()
    AROUND = enum.auto()  # The position lies within one of its epochs.
    AT = enum.auto()
    AFTER = enum.auto()


class _Scope:
    """Numbers the iterators of the loop, or those of one epoch."""

    def __init__(self, around: Opened | None = None) -> None:
        self.around, self.count = around, 0
        self.by_line: Counter[int] = Counter()

    def open(self, line: int) -> Opened:
        self.count += 1
        self.by_line[line] += 1
        numbers, sites = (self.around.numbers, self.around.sites) if self.around else ((), ())
        return Opened((*numbers, self.count), (*sites, (line, self.by_line[line])), tuple(self.by_line.items()))


class Cursor:
    def __init__(self, program: int | None, target: Position | None, *, stays_ended: bool = False) -> None:
        """`target` is the position to resume at. With `stays_ended`, the replay lasts until the loop is left."""
        self.target, self.stays_ended = target, stays_ended
        self._program = program
        # Conditions on the state may come out otherwise in a replay, which changes numbers but no site. An edit of the
        # code changes sites, and seldom numbers.
        self.is_same_program = bool(target and program is not None and target.program == program)
        self.resumes_same_program = bool(self.is_same_program and target and not target.ended_by)
        # It holds once the step under way is done.
        self.position = replace((target or Position()).before_the_end(), resize="exact", program=program)
        self.steps: Opened | None = None  # the iterator of steps that has not been seen to end
        self.epochs: Opened | None = None  # the iterator of epochs that has not been seen to end
        self._left_epochs = False
        self._top = self._scope = _Scope()

    @property
    def is_replaying(self) -> bool:
        return self.target is not None

    @property
    def in_epoch(self) -> bool:
        return self._scope is not self._top

    @property
    def has_begun(self) -> bool:
        return self._top.count > 0

    @property
    def was_left(self) -> bool:
        """Whether the code has left the last iterator before its end, as far as that is known."""
        return self.steps is not None or self._left_epochs

    def fit_key(self, *, is_outlasted: bool) -> tuple[int, tuple[int, int] | None, int | None] | None:
        """Returns a key for the fits that begin here, the same in every attempt, or None before the first iterator.

        With `is_outlasted`, a prefetcher is giving the last steps of an iterator that has ended.
        """
        if not self.has_begun:
            return None
        epoch = (self.position.epoch, self._scope.count) if self.in_epoch else None
        return self._top.count, epoch, self.position.taken if self.steps else -1 if is_outlasted else None

    def open(self, line: int, *, of_epochs: bool) -> Opened:
        """Opens an iterator, which shows that the code has left the one that was open in its place."""
        self.steps = None
        if of_epochs:
            self.leave_epochs()
        self._left_epochs = False
        return self._scope.open(line)

    def skip_to(self, opened: Opened, later: Opened) -> Opened:
        """Renumbers the iterator that was just opened as `later`, which skips the visits of that line between them."""
        line, count = opened.sites[-1][0], later.sites[-1][1]
        counts = dict(later.counts) if self.is_same_program else {line: count}
        self._scope.count, self._scope.by_line = later.numbers[-1], self._scope.by_line | Counter(counts)
        numbers, sites = (*opened.numbers[:-1], later.numbers[-1]), (*opened.sites[:-1], (line, count))
        return Opened(numbers, sites, tuple(self._scope.by_line.items()))

    def go_back_to(self, position: Position) -> None:
        """Seeks the end of an earlier iterator in the place of the saved position."""
        assert self.target
        self.position = replace(position, program=self._program)
        self.target = replace(position, ended_by=self.target.ended_by)

    def relate(self, opened: Opened) -> tuple[Opened, Relation]:
        relation = self._relation(opened) if self.target else Relation.AFTER
        if self.target and self.resumes_same_program and relation in (Relation.AROUND, Relation.AT):
            opened = replace(opened, numbers=self.target.iterator[: len(opened.numbers)])
            self._scope.count = opened.numbers[-1]
        return opened, relation

    def begin_steps(self, opened: Opened, relation: Relation) -> None:
        self.steps = opened
        at = self.position
        taken, first_step = (at.taken, at.first_step) if relation is Relation.AT else (0, at.step)
        self.position = replace(at, iterator=opened.numbers, sites=opened.sites, taken=taken, first_step=first_step)

    def take_step(self, taken: int) -> None:
        self.position = replace(self.position, step=self.position.step + 1, taken=taken)

    def before_epoch(self, opened: Opened, epoch: int) -> None:
        self.steps, self.epochs, self._scope = None, opened, self._top
        step = self.position.step
        self.position = Position(
            step, epoch, opened.numbers, sites=opened.sites, first_step=step, program=self._program
        )

    def enter_epoch(self, opened: Opened) -> None:
        self.epochs, self._scope = opened, _Scope(opened)

    def leave_epochs(self) -> None:
        """Closes the iterator of epochs. The last epoch counts as done unless an iterator in it was left early."""
        self._left_epochs |= self.epochs is not None
        if self.epochs and self.in_epoch and not (self.steps or self.is_replaying):
            self.before_epoch(self.epochs, self.position.epoch + 1)
        self.epochs, self._scope = None, self._top

    def _relation(self, opened: Opened) -> Relation:
        assert self.target
        if self.stays_ended:
            return Relation.BEFORE
        ours, sought = (
            (opened.sites, self.target.sites) if self.resumes_same_program else (opened.numbers, self.target.iterator)
        )
        if ours == sought:
            return Relation.AT
        if ours == sought[: len(ours)]:
            return Relation.AROUND
        if sought and (self.resumes_same_program or opened.numbers < self.target.iterator):
            return Relation.BEFORE
        return Relation.AFTER
