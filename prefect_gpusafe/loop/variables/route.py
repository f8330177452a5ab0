"""The way by which a resume comes back to a position, with the variables that the code had at each point of it.

A resume runs the block from its top. The *route* has a *leg* for each iterator that it meets on the way. An iterator
that it passes over leaves the variables that it had ended with, and a saved epoch begins with those that it began
with. These records are *waypoints*. So the code between them does as it did before, and builds what cannot be kept.

Where the code has come to one place many times, as within a plain `for epoch in range(n)`, all those visits are one
leg. A resume takes its first visit for the last, and no finished epoch's code runs again.
"""

import contextlib
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from types import FrameType, GeneratorType
from typing import Any

from ...errors import GPUSafeError
from ...rank import interpreter
from ...rank.modes import default_modes
from ...state.settings import Phases
from ..position import Opened
from . import contents, iterators
from .keeper import Frozen, Keeper
from .leaves import carried_from, leaves_of
from .legs import Leg, Stored, Waypoint, start_after_a_late_end
from .recording import Record, Start
from .scopes import call_chain, hidden_state_problem, running_frames, site_of
from .values import dumps, is_value
from .walking import Walk
from .weight_changes import WeightChecksums, WeightReader

_NOTHING_BUILT = Start({}, {}, {}, frozenset())


class Route:
    """Follows the iterators of a loop. It is local to its rank, and waits for a GPU only at the first one."""

    def __init__(self, keeper: Keeper, phases: Phases, weights: WeightReader) -> None:
        self.keeper, self.phases, self.weights = keeper, phases, weights
        self._weights_at_end: WeightChecksums | None = None  # of the last iterator that lay in no epoch
        self._changed_by_rest: set[str] = set()  # from there to the end of the block
        self.entry = Waypoint(None, 0)
        self._legs: list[Leg] = []
        self._walks: list[Walk] | None = None  # within `reusing_one_walk`
        self.is_judging = True  # After a stop, nothing more is saved, and so nothing is refused.
        self.may_release = False  # A resume has no more need for what the code has let go of.
        self.steps: Leg | None = None  # that of the last iterator of steps
        self.epochs: Leg | None = None  # that of the epochs that the code is within
        self._after_last_pass: Record | None = None  # of the code's own loop, if the block ends with that
        self.last_update = 0  # the last step in which a backward pass has run, or an optimizer has stepped
        self._updates = 0  # the count of those in this attempt, as of that step
        self.is_outlasted = False  # A wrapper is giving the last steps of an iterator that has ended.
        self._outlasting = contextlib.ExitStack()  # It ends the wait for that wrapper.
        self._wrappers: dict[Leg, weakref.ref[Any]] = {}  # what the `for` of each open leg holds

    def close(self) -> None:
        self._outlasting.close()
        self._wrappers.clear()
        for leg in filter(None, (self.steps, self.epochs)):
            leg.is_open, leg.source = False, None
        self._legs, self.steps, self.epochs, self._after_last_pass = [], None, None, None

    def begin(self, entered: Opened, opened: Opened, arguments: tuple[Any, ...], *, of_epochs: bool) -> Leg:
        """Adds a leg for an iterator that is asked for its first item.

        It merges that with an earlier visit that was alike. `arguments` are those that the iterator was made with, a
        loader first.
        """
        self._outlasting.close()
        self.end(self.steps)
        if of_epochs or len(opened.numbers) == 1:
            self.end(self.epochs)
        frames = running_frames(self.keeper.holder)
        site, legs = site_of(frames), self.epochs.inner if self.epochs else self._legs
        self.keeper.note_iterator(site)
        for ended in (leg for leg in legs if not (leg.asked or leg.has_ended_late)):
            ended.begin = None  # A resume passes over it.
        walk = self.keeper.walk(site, source=arguments[0], is_quick=True)
        start = replace(self.keeper.start(walk), settings=dumps(self.phases.assigned(), by_value=True))
        if legs and legs[-1].has_ended_late:
            start = start_after_a_late_end(legs[-1], site, walk, start, self.keeper.identities)
        leg = Leg(entered, opened, site, self._identity(arguments, walk), start, start, arguments[0])
        leg.modes = self.phases.modes()
        leg.problem = leg.problem_at_start = hidden_state_problem(frames)
        wrappers = (node.value for node in walk.nodes if node.kind is iterators.WRAPPER)
        leg.drawn_first = frozenset(id(iterator) for wrapper in wrappers for iterator in iterators.drawn_ahead(wrapper))
        leg.may_be_outlasted = any(call.may_hold_items for call in site[1:]) or any(
            node.kind is iterators.HALF_READ and iterators.is_waiting(node.value) for node in walk.nodes
        )
        if self.is_judging and not self.epochs and (problem := self.keeper.problem(walk, start)):
            raise refusal(problem)
        alike = (
            other for other in legs if (other.arguments, other.first.signature) == (leg.arguments, start.signature)
        )
        if earlier := next(
            (other for other in alike if call_chain(other.site) == call_chain(site) and not leg.problem), None
        ):
            del legs[legs.index(earlier) :]
            leg.entered, leg.first, leg.steps_before = earlier.entered, earlier.first, earlier.steps
        self._note_start(leg, walk, start, is_recorded=bool(earlier) or leg.source is not None)
        legs.append(leg)
        for visit in [other for other in legs if call_chain(other.site) == call_chain(site)][-3:-2]:
            if visit.end and visit.end.record:  # The visits that a resume has to make one by one may be many.
                visit.end.record.drop_large_tensors()
        self._watch_wrapper(leg, frames)
        self.steps, self.epochs = (None, leg) if of_epochs else (leg, self.epochs)
        return leg

    def begin_again(self, leg: Leg) -> None:
        """Records an iterator's start anew, after a resume has restored the variables that it began with."""
        walk = self.keeper.walk(leg.site, source=leg.source, is_quick=True)
        self._note_start(leg, walk, self.keeper.start(walk), is_recorded=True)

    def begin_epoch(self, leg: Leg, *, is_walked: bool) -> None:
        """Raises if the epoch's start is not safe. Without a walk, no boundary within the epoch is safe."""
        self._outlasting.close()
        leg.epoch, leg.left, leg.inner, self.steps = None, None, [], None
        if is_walked:
            walk = self.keeper.walk(leg.site, is_quick=True)
            if problem := self._call_site_problem(leg) or self.keeper.problem(walk, leg.start):
                raise refusal(problem)
            leg.epoch = self._waypoint(leg, walk)
            self.keeper.note_work(walk, leg.start)
            if self.may_release:
                self.keeper.release(walk)

    def end(self, leg: Leg | None, *, is_now: bool = False) -> None:
        """Takes the waypoint of an iterator's end.

        `is_now` is false where the code had left the iterator earlier, which goes unseen while a variable holds it.
        """
        if not (leg and leg.is_open):
            return
        if leg is self.epochs:
            self.end(self.steps)
            self.epochs = None
        source, leg.source, leg.is_open = leg.source, None, False
        left = leg.left if leg.left and leg.left[0].step == self.keeper.step and not is_now else None
        leg.left = None
        leg.has_ended_late |= not (is_now or left)
        self._wrappers.pop(leg, None)
        reader, leg.steps = leg.reader, self.keeper.step - leg.first_step
        is_asked = reader and interpreter.flow_of(reader.code).is_call(reader.offset) and not leg.problem_at_start
        if is_asked and (not is_now or self._call_site_problem(leg)):
            leg.ends_alike, leg.asked = False, leg.asked or leg.steps
        walk = self.keeper.walk(leg.site, source=source, is_quick=True, slots="outer" if is_now else "none")
        self.keeper.note_work(walk, leg.start, source)
        leg.end_signature = self.keeper.signature_at_end(walk, leg.site) if is_now else None
        legs = self._legs if leg in self._legs else self._legs[-1].inner
        alike = (other for other in legs if other.end_signature == leg.end_signature and is_now)
        earlier = next((other for other in alike if call_chain(other.site) == call_chain(leg.site)), leg)
        if earlier is not leg and leg in legs:
            del legs[legs.index(earlier) : legs.index(leg)]
            leg.entered, leg.first, leg.arguments = earlier.entered, earlier.first, earlier.arguments
            leg.start, leg.steps_before = replace(leg.start, values=earlier.first.values), earlier.steps
        leg.end = left[0] if left else self._waypoint(leg, walk)
        if left:
            leg.note_leaving(left[1], self.keeper.entry)
        self._weights_at_end = self.weights.checksums() if leg in self._legs else None
        if not (is_now or left):  # The code may have begun to evaluate since.
            leg.end.modes = leg.modes

    def note_updates(self, count: int) -> None:
        """A save within a step calls it too, or the next boundary would find the route changed."""
        if count != self._updates:
            self._updates, self.last_update = count, self.keeper.step

    def note_used_up(self, leg: Leg) -> None:
        """Ends the leg of an iterator that has no item left.

        A prefetcher around it still has the last steps to give, so the waypoint is taken again after those.
        """
        self.end(leg, is_now=True)
        frames = {id(frame): frame for frame in running_frames(self.keeper.holder)} if leg.may_be_outlasted else {}
        frame = frames.get(leg.reader.frame_id) if leg.reader else None
        if frame and interpreter.flow_of(frame.f_code).operation(interpreter.offset_of(frame)) == "FOR_ITER":
            self.is_outlasted = True
            self._outlasting.callback(setattr, self, "is_outlasted", False)
            self._outlasting.callback(interpreter.call_after_for(frame, lambda: self._end_again(leg)))

    def _end_again(self, leg: Leg) -> None:
        self.is_outlasted = False
        leg.end = self._waypoint(leg, self.keeper.walk(leg.site, is_quick=True, slots="outer, just after"))

    def note_closed(self, leg: Leg) -> None:
        """Ends the leg of an iterator that was just closed, if the frames show a `break` or a `return` from it."""
        if leg.is_open and (leaving := leg.leaving(self.keeper.holder)):
            leg.note_leaving(leaving, self.keeper.entry)
            self.end(leg, is_now=True)

    def _watch_wrapper(self, leg: Leg, frames: list[FrameType]) -> None:
        """A progress bar in a variable keeps the iterator open after a `break`. Its own generator shows that one."""

        def note_left(_: object) -> None:
            if leaving := leg.leaving(self.keeper.holder):
                walk = self.keeper.walk(leg.site, source=leg.source, is_quick=True, slots="outer")
                leg.left = self._waypoint(leg, walk), leaving

        if leg.reader and leg.reader is not leg.site[-1]:
            wrapper = interpreter.iterator_of_for(frames[leg.site.index(leg.reader)])
            if isinstance(wrapper, GeneratorType):
                self._wrappers[leg] = weakref.ref(wrapper, note_left)

    def leave(self) -> None:
        self._outlasting.close()
        holder = self.keeper.holder
        for leg in (leg for leg in (self.steps, self.epochs) if leg and leg.is_open and leg.site):
            flow, head = interpreter.flow_of(holder.f_code), leg.site[0].offset
            if flow.operation(head) == "FOR_ITER":
                leg.ends_alike = flow.follows_the_end_of(head, interpreter.offset_of(holder))
        self.end(self.steps)
        self.end(self.epochs)
        if self._weights_at_end:
            self._changed_by_rest = self.weights.checksums().changes_since(self._weights_at_end)
        for leg in (leg for leg in self._legs[-1:] if leg.site):
            flow = interpreter.flow_of(holder.f_code)
            if leg.has_ended_late or flow.loop_ends_block(leg.site[0].offset, self.keeper.entry):
                walk = self.keeper.walk(leg.site[:1], is_quick=True, slots="none")
                self._after_last_pass = self.keeper.record(walk, leg.start, is_waypoint=True)[0]

    @property
    def was_cut_off(self) -> bool:
        """Whether the code has left the last iterator before its end, at a limit for the training's steps."""
        return bool(self.steps and self.steps.was_cut_off)

    @property
    def can_be_passed_over(self) -> bool:
        """Whether a retry that gets nothing from the last iterator would leave the block as the code has."""
        walk = self._walk()
        is_alike = all(leg.ends_alike and not leg.problem_at_start for leg in self._legs[-1:])
        return is_alike and not self.keeper.problem(walk, self.keeper.start(walk))

    @property
    def has_lost_its_place(self) -> bool:
        """Whether the code has left the last iterator unseen, so that a later call could not go on from its end."""
        last = next((leg.inner[-1] if leg.inner else leg for leg in self._legs[-1:]), None)
        return bool(last and last.has_lost_its_place(self.keeper.entry))

    def problem(self, *, is_first: bool) -> str | None:
        """Says why this boundary is not safe. The answer then stands for the rest of its iterator."""
        leg, epochs = self.current, self.epochs
        if not leg:
            return None
        if epochs and leg is not epochs:
            if not epochs.epoch:
                return "no earlier epoch had any steps"
            if earlier := next((leg.problem_at_start for leg in epochs.inner if leg.problem_at_start), None):
                return earlier
            if not all(leg.ends_alike for leg in epochs.inner):
                return "the code has left an earlier iterator of the epoch otherwise than by a plain `break`"
        if not (leg.problem or is_first):
            leg.problem = self._call_site_problem(leg) or self.keeper.problem(self._walk(), leg.start)
        return leg.problem_at_start if is_first else leg.problem

    def holds_a_graph(self) -> bool:
        """Returns whether a variable holds a tensor that a backward pass could go through."""
        return any(node.is_needed and tensor.grad_fn for node, tensor in self._walk().tensors())

    def advance_counts(self, skipped: int, *, unless_at: Collection[int] = ()) -> None:
        """Advances each `enumerate` that waits for this iterator, by items that the code does not get."""
        walk = self._walk()
        for node in walk.nodes:
            if (
                type(node.value) is enumerate
                and iterators.is_waiting(node.value)
                and node.members["count"] not in unless_at
            ):
                interpreter.set_count(node.value, node.members["count"] + skipped)

    def leaves(self, *, only_carried: bool) -> dict[str, Any]:
        leg = self.current
        record = self.keeper.record(self._walk(), leg.start if leg else _NOTHING_BUILT)[0]
        with default_modes():
            earlier = carried_from(leg.stored() for leg in self._legs) if only_carried else ()
            return leaves_of(record.stored(), only_carried=only_carried, earlier=earlier)

    @property
    def has_a_safe_start(self) -> bool:
        return bool(self.epochs or (self.current and not self.current.problem_at_start))

    def leaves_at_epoch_start(self) -> dict[str, Any]:
        record = self.epochs and self.epochs.epoch and self.epochs.epoch.record
        earlier = carried_from(leg.stored(between_epochs=True) for leg in self._legs)
        return leaves_of(record.stored(), only_carried=True, earlier=earlier) if record else {}

    def check_frozen(self) -> None:
        self.keeper.check_tensors()

    def watch_tensors(self, objects: Mapping[str, Any]) -> contents.Changed:
        return contents.watch_tensors(self.keeper.walk_objects(objects))

    def watch_everything(self, objects: Mapping[str, Any]) -> contents.Changed:
        return contents.watch_everything(lambda: self.keeper.walk_objects(objects))

    def capture(self) -> tuple[Stored | None, Frozen]:
        """Returns the route and the variables. Within a step, they are what the next boundary would find."""
        if not self._legs:
            return None, []
        leg, walk = self.current, self._walk()
        start = leg.start if leg else self.keeper.start(walk)
        record, frozen = self.keeper.record(walk, start)
        if self.may_release:
            self.keeper.release(walk)
        with default_modes():
            stored = {
                "entry": self.entry.stored(),
                "legs": [other.stored(between_epochs=other is leg) for other in self._legs],
                "at": record.stored(),
                "last_update": self.last_update,
                "rest_has_changed_weights": "weights" in self._changed_by_rest,
                "rest_has_changed_buffers": "buffers" in self._changed_by_rest,
                "after_last_pass": self._after_last_pass and self._after_last_pass.stored(),
            }
        return stored | {"has_left": not leg, "problem": None if leg else self.keeper.problem(walk, start)}, frozen

    @property
    def current(self) -> Leg | None:
        return next((leg for leg in (self.steps, self.epochs) if leg and leg.is_open), None)

    @contextlib.contextmanager
    def reusing_one_walk(self) -> Iterator[None]:
        """Reuses one walk within the block, for the safety check and the snapshot. No user code may run within it."""
        self._walks = []
        try:
            yield
        finally:
            self._walks = None

    def _walk(self) -> Walk:
        if self._walks:
            return self._walks[0]
        leg = self.current
        walk = self.keeper.walk(leg.site, source=leg.source) if leg else self.keeper.walk(())
        if self._walks is not None:
            self._walks.append(walk)
        return walk

    def _call_site_problem(self, leg: Leg) -> str | None:
        """Returns a problem unless the code asks for this item where it asked for the first, as a resume will."""
        if leg.problem_at_start or call_chain(site_of(running_frames(self.keeper.holder))) == call_chain(leg.site):
            return leg.problem_at_start
        return "the code asks the iterator for its items from more than one place"

    def _note_start(self, leg: Leg, walk: Walk, start: Start, *, is_recorded: bool) -> None:
        """Records the variables at an iterator's start, with which a resume reads its loader up to the position."""
        leg.start = replace(start, values=leg.first.values)
        if is_recorded and self.keeper.is_worth_keeping(leg.source):
            walk = self.keeper.walk(leg.site, source=leg.source, keeps_source=True, is_quick=True)
            start = self.keeper.start(walk)
        if is_recorded:
            leg.begin = self.keeper.record(walk, replace(start, values=leg.first.values), is_waypoint=True)[0]

    def _waypoint(self, leg: Leg, walk: Walk) -> Waypoint:
        record, _ = self.keeper.record(walk, leg.start, is_waypoint=True)
        return Waypoint(
            record, self.keeper.step, dumps(self.phases.note_waypoint(), by_value=True), self.phases.modes()
        )

    def _identity(self, arguments: tuple[Any, ...], walk: Walk) -> Hashable:
        """Returns a key for an iterator's arguments. A new list equals no other, since its id may have been reused."""

        def identity(value: Any) -> Hashable:
            if is_value(type(value)):
                return repr(value)
            node, found = walk.by_id.get(id(value)), self.keeper.identities.of(value)
            return found if isinstance(found, int) or (node and node.origin) else object()

        return tuple(map(identity, arguments))


def refusal(problem: str) -> GPUSafeError:
    return GPUSafeError(
        f"This training could not resume after a failure: {problem}. Give the data to loop.batches(), and read that "
        "in a `for`. Or make it anew in each epoch. If the variable does not "
        'matter to the training, call loop.ignore("its name") first.'
    )
