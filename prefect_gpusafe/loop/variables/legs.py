"""One iterator's part of a route, with its waypoints, and how the code has left that iterator."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

from ...rank import interpreter
from ...state.random_state import get_random_state
from ..data import parts
from ..position import Opened
from . import iterators
from .breaks import Ends, what_break_ends
from .recording import Record, Start
from .scopes import SCOPE, Call, Site, call_chain, running_frames
from .syntax import parsed
from .values import is_same
from .walking import Identities, Node, Walk

_LEAVING = ("POP_TOP", "POP_ITER")  # the instructions at which a `for` lets go of its iterator

Stored = dict[str, Any]


@dataclass
class Waypoint:
    record: Record | None
    step: int
    settings: bytes | None = None  # those of the optimizers and schedulers
    modes: dict[str, bytes] = field(default_factory=dict)  # for each given module, which of its layers are training
    random: bytes = field(default_factory=lambda: parts.dumps(get_random_state()))

    def stored(self) -> Stored:
        return vars(self) | {"record": self.record and self.record.stored()}


class Leaving(NamedTuple):
    is_alike: bool  # The code goes on as it does after the iterator's end.
    ends: Ends | None


@dataclass(eq=False)
class Leg:
    entered: Opened  # the visit that a resume makes
    opened: Opened  # the latest visit, which that one stands for
    site: Site
    arguments: Hashable
    first: Start
    start: Start
    source: Any = None  # the loader, while it is being read
    is_open: bool = True
    begin: Record | None = None  # the variables at the start of the latest visit
    end: Waypoint | None = None
    end_signature: Hashable | None = None
    epoch: Waypoint | None = None
    inner: list["Leg"] = field(default_factory=list)
    problem: str | None = None  # why no boundary after its first is safe
    problem_at_start: str | None = None
    ends_alike: bool = True  # The code went on after it as it does after an empty one.
    has_ended_late: bool = False  # Its end includes what the code did between leaving it and the next iterator.
    break_ends: Ends | None = None  # what the `break` that has left it is meant to end, if that is known
    # The end, and how it was left, if the `for` has let go of a wrapper. The code may still ask the iterator for more.
    left: tuple[Waypoint, Leaving] | None = None
    has_more: bool = True  # It may have had items left.
    may_be_outlasted: bool = False  # A wrapper may still have items for the code when this iterator has ended.
    first_step: int = 0
    modes: dict[str, bytes] = field(default_factory=dict)  # the modules', at the start of the latest visit
    used_up_at: dict[str, Any] | None = None  # the position at its end, if it gave all of a count of steps or epochs
    steps: int = 0  # that it has given, once it has ended
    steps_before: int = 0  # those of the visit before this one
    asked: int = 0  # the items that the code took by `next`, if an empty iterator would raise where that one had not
    drawn_first: frozenset[int] = frozenset()  # the ids of the iterators that a `zip` reads just before this one

    @property
    def results(self) -> list[str]:
        """The variables that each step sets anew, and that only the code after the iterator reads."""
        flows = [(interpreter.flow_of(call.code), call.offset) for call in self.site]
        return sorted(
            name for flow, at in flows for name in flow.needed(at, has_ended=True) - flow.needed(at, has_ended=False)
        )

    @property
    def reader(self) -> Call | None:
        """The call that takes the items, past the wrappers that only hand them on."""
        return next((call for call in reversed(self.site) if not call.hands_items_on), None)

    @property
    def functions(self) -> list[str]:
        return [call.code.co_qualname for call in self.site if not interpreter.is_generator(call.code)]

    def stored(self, *, between_epochs: bool = False) -> Stored:
        return {
            "entered": self.entered.stored(),
            "opened": self.opened.stored(),
            "functions": self.functions,
            "lines": [interpreter.flow_of(call.code).line(call.offset) for call in self.site],
            "used_up_at": self.used_up_at,
            "asked": self.asked,
            "steps": (self.steps_before, self.steps),
            "break_ends": self.break_ends and self.break_ends.value,
            "has_ended_late": self.has_ended_late,
            "results": self.results,
            "settings": self.first.settings,
            "begin": self.begin and self.begin.stored(),
            "end": self.end and self.end.stored(),
            "epoch": self.epoch.stored() if self.epoch and not between_epochs else None,
            "inner": [] if between_epochs else [leg.stored() for leg in self.inner],
        }

    @property
    def was_cut_off(self) -> bool:
        """Whether the code has left it before its end, at a limit for the training's steps."""
        if not self.has_more:
            return False
        ends = self.left[1].ends if self.left else self._what_its_breaks_end() if self.is_open else self.break_ends
        return ends is Ends.TRAINING

    def has_lost_its_place(self, entry: int) -> bool:
        """A `for` that took its items by `next` is gone. And after a `break`, the rest of the pass would count twice.

        `entry` is the offset of the `with` block, here and below.
        """
        if not (self.has_ended_late and self.reader):
            return False
        if self.asked:
            return len(self.opened.numbers) == 1 and "FOR_ITER" in self._loops_around(entry)
        return self._may_repeat(entry)

    def note_leaving(self, leaving: Leaving, entry: int) -> None:
        """A `break` caps each pass only where there may be another."""
        is_only_pass = leaving.ends is Ends.PASS and not self._may_repeat(entry)
        self.ends_alike, self.break_ends = leaving.is_alike, None if is_only_pass else leaving.ends

    def _may_repeat(self, entry: int) -> bool:
        return len(self.opened.numbers) > 1 or any(self._loops_around(entry))

    def _loops_around(self, entry: int) -> Iterator[str]:
        """Yields the operations that end the code's own loops around its reader."""
        for depth, call in enumerate(self.site):
            flow, after = interpreter.flow_of(call.code), -1 if depth else entry
            if not call.hands_items_on:
                yield from (flow.operation(at) for exits in flow.exits_around(call.offset, after) for at in exits)

    def _what_its_breaks_end(self) -> Ends | None:
        """Serves where the code has left the `for` unseen, by whichever of them."""
        if not (reader := self.reader):
            return None
        return what_break_ends(parsed(reader.code, None), interpreter.flow_of(reader.code).line(reader.offset))

    def leaving(self, holder: FrameType) -> Leaving | None:
        """Says how the code is leaving the iterator's `for`, or returns None unless it is doing so now."""
        running = {id(frame): frame for frame in running_frames(holder)}
        calls = [call for call in self.site if call is self.site[0] or not call.hands_items_on]
        if calls and all(call.frame_id in running and running[call.frame_id].f_code is call.code for call in calls):
            flow, reader = interpreter.flow_of(calls[-1].code), running[calls[-1].frame_id]
            head, offset = calls[-1].offset, interpreter.offset_of(reader)
            if flow.operation(offset) in _LEAVING or (offset == head and flow.operation(head) == "FOR_ITER"):
                is_alike = offset == head or flow.operation(head) != "FOR_ITER" or flow.goes_on_alike(head, offset)
                return Leaving(is_alike, what_break_ends(parsed(reader.f_code, reader.f_globals), flow.line(offset)))
        return None


def start_after_a_late_end(earlier: Leg, site: Site, walk: Walk, start: Start, identities: Identities) -> Start:
    """Counts the lines since the earlier iterator as its last step, since its waypoint includes what they did.

    A replay does that once more. So what they have changed is restored, except in variables that they set anew.
    """
    then, now = call_chain(earlier.site), call_chain(site)
    carried = {
        (call.code.co_qualname, f" {name}")
        for depth, call in enumerate(earlier.site)
        if then[:depth] == now[:depth]
        for name in interpreter.flow_of(call.code).live_after_loop(call.offset)
    }

    def is_older(node: Node, key: Any = None) -> bool:
        if node.kind is SCOPE and node.key[0] == "frame":
            return (node.key[-1], key) in carried
        if node.parent and node.parent.kind is iterators.GENERATOR:  # What it holds is part of its place.
            return is_older(node.parent)
        return bool(node.origin) or identities.of(node.value) in earlier.start.paths

    changed = {node.path for node in walk.nodes if node.kind.is_whole and is_older(node)}
    changed |= {
        path
        for node in walk.nodes
        for key, member in node.members.items()
        if type(member) is not Node and (path := (*node.path, key)) in start.values and is_older(node, key)
        if not is_same(earlier.start.values.get(path, node), member)
    }
    return replace(start, values={path: value for path, value in start.values.items() if path not in changed})
