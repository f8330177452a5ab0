"""The kinds of iterator. Most of Python's own can be moved to a saved place. A half-read loader cannot."""

import ast
import collections
import contextlib
import gc
import inspect
import itertools
import operator
import types
from collections.abc import Hashable, Iterator
from typing import Any

from ...common import torch_private
from ...common.parsing import parse_python
from ...rank import interpreter
from ...rank.interpreter import EMPTY
from .kinds import Kind, Members, View
from .values import is_value

PROGRESS_BARS = frozenset({"tqdm", "rich", "fastprogress", "progressbar", "alive_progress", "enlighten", "progress"})
_HOLD_NOTHING = (itertools.chain, itertools.takewhile)  # These wait for an item with no other one in hand.


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def inner_iterators(iterator: Any) -> list[Any]:
    """Returns the iterators that a built-in one reads from."""
    if type(iterator) in (zip, map, filter, enumerate):
        return list(filter(is_iterator, iterator.__reduce__()[1]))
    if type(iterator).__module__ != "itertools":
        return []
    referents = (
        inner
        for referent in gc.get_referents(iterator)
        for inner in (referent if type(referent) is tuple else [referent])
    )
    return list(filter(is_iterator, referents))


def is_waiting(iterator: Any) -> bool:
    """Returns whether an iterator has been asked for an item, which it has not given yet."""
    if isinstance(iterator, types.GeneratorType):
        return iterator.gi_running
    return any(map(is_waiting, inner_iterators(iterator)))


def place_of(iterator: Any) -> Hashable:
    """Returns something that changes when any iterator moves on."""
    if torch_private.is_loader_iterator(iterator):
        return int(torch_private.batches_yielded(iterator))
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, *map(_place_or_identity, GENERATOR.all_members(frame).values()))
    if hasattr(iterator, "buffer"):  # a file of text
        return iterator.buffer.tell(), _tell(iterator)
    if hasattr(iterator, "__dict__"):
        return tuple(map(_place_or_identity, vars(iterator).values()))
    sizes = [len(referent) for referent in gc.get_referents(iterator) if type(referent) is list]
    return interpreter.fields_of(iterator), *sizes, *map(place_of, inner_iterators(iterator))


def _place_or_identity(value: Any) -> Hashable:
    return repr(value) if is_value(type(value)) else place_of(value) if is_iterator(value) else id(value)


def owners_of(iterator: Any) -> list[Any]:
    """Returns what an iterator reads: a DataLoader's dataset and samplers, or a generator's first argument."""
    if torch_private.is_loader_iterator(iterator):
        requests = torch_private.requests_of(iterator)
        return [torch_private.dataset_of(iterator), requests, getattr(requests, "sampler", None)]
    if isinstance(iterator, types.GeneratorType) and iterator.gi_frame and iterator.gi_code.co_argcount:
        return [interpreter.read_variable(iterator.gi_frame, iterator.gi_code.co_varnames[0])]
    return []


def has_ended(iterator: Any) -> bool:
    if torch_private.is_loader_iterator(iterator):
        with contextlib.suppress(TypeError):  # A stream has no length.
            return bool(torch_private.batches_yielded(iterator) >= len(iterator))
        return torch_private.stream_has_ended(iterator)
    return isinstance(iterator, types.GeneratorType) and iterator.gi_frame is None


class HalfRead(Kind):
    """An iterator whose place cannot be kept. It does no harm for as long as it has not moved."""

    must_be_built = True

    def members(self, value: Any, view: View) -> Members:
        """While it is idle, its inner iterators count only towards its place, so a restore cannot move them alone."""
        return {(index,): inner for index, inner in enumerate(inner_iterators(value) if is_waiting(value) else ())}

    def place(self, value: Any, view: View) -> Hashable | None:
        if not is_waiting(value):
            return place_of(value)
        return interpreter.fields_of(value), None if isinstance(value, _HOLD_NOTHING) else view.step


class Ended(Kind):
    is_immutable = can_be_made = True

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return iter(())


class Ranges(Kind):
    """An iterator over a range. Its end is a separate member, so that a call which asks for more epochs gets them."""

    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        _, (numbers,), taken = value.__reduce__()
        left = numbers[taken or 0 :]
        return {"next": left.start, "stop": left.stop, "step": left.step}

    def write(self, value: Any, members: Members, view: View) -> None:
        interpreter.swap_fields(value, self.make(None, self.members(value, view) | members, view))

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return iter(range(members["next"], members["stop"], members["step"]))


class Counts(Ranges):
    def members(self, value: Any, view: View) -> Members:
        [statement] = parse_python(f"[{repr(value).removeprefix('count(')[:-1]}]").body
        assert isinstance(statement, ast.Expr)
        numbers = ast.literal_eval(statement.value)
        return dict(zip(("next", "step"), [*numbers, 1], strict=False))

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return itertools.count(members["next"], members["step"])


class Sequences(Kind):
    can_be_made = is_whole = True

    def members(self, value: Any, view: View) -> Members:
        function, (source,), *index = value.__reduce__()
        return {"reversed": function is reversed, ".source": source, "index": index[0]} if index else {}

    def write(self, value: Any, members: Members, view: View) -> None:
        if not members:
            collections.deque(value, 0)
        elif type(moved := self.make(None, members, view)) is type(value):
            interpreter.swap_fields(value, moved)

    def make(self, cls: Any, members: Members, view: View) -> Any:
        if not members:
            return iter(())
        made: Any = (reversed if members["reversed"] else iter)(members[".source"])
        made.__setstate__(members["index"])
        return made


class Forward(Kind):
    """An iterator over a dict or a set. It can only be moved forward."""

    must_be_built = True

    def members(self, value: Any, view: View) -> Members:
        return {"left": operator.length_hint(value)}

    def write(self, value: Any, members: Members, view: View) -> None:
        collections.deque(itertools.islice(value, max(0, operator.length_hint(value) - members["left"])), 0)


class Wrappers(Kind):
    """`enumerate`, `zip`, `map` and `filter`."""

    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        arguments = value.__reduce__()[1]
        if type(value) is enumerate:
            return {(0,): arguments[0], "count": arguments[1]}
        return {(index,): argument for index, argument in enumerate(arguments)}

    def place(self, value: Any, view: View) -> Hashable | None:
        """A `zip` that waits for its second iterator already holds the item of its first, out of sight."""
        drawn = [inner for inner in drawn_ahead(value) if id(inner) not in view.given]
        return tuple(map(place_of, drawn)) or None

    def write(self, value: Any, members: Members, view: View) -> None:
        if "count" in members:
            interpreter.set_count(value, members["count"])

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return EMPTY if any(member is EMPTY for member in members.values()) else cls(*members.values())


def drawn_ahead(wrapper: Any) -> Iterator[Any]:
    inner = inner_iterators(wrapper)
    return itertools.takewhile(lambda iterator: not is_waiting(iterator), inner if any(map(is_waiting, inner)) else ())


class GeneratorFrames(Kind):
    """A generator is kept as a frame is, if a resume can bring it to the same line.

    That holds for one between the code and the loop's iterator, and for one with a single `yield`.
    """

    must_be_built = True

    def keeps(self, value: Any) -> bool:
        flow = interpreter.flow_of(value.gi_code)
        has_one_stop = flow.count("YIELD_VALUE") == 1 and not flow.count("SEND")
        return bool(value.gi_running or has_one_stop or not self._has_begun(value) or self._is_bar(value))

    def members(self, value: Any, view: View) -> Members:
        found = self.all_members(value.gi_frame)
        if self._is_bar(value):
            return {key: member for key, member in found.items() if isinstance(key, int) and is_iterator(member)}
        return found | {"has_begun": self._has_begun(value)}

    def all_members(self, frame: types.FrameType) -> Members:
        flow, offset = interpreter.flow_of(frame.f_code), interpreter.offset_of(frame)
        found: Members = {f" {name}": interpreter.read_variable(frame, name) for name in sorted(flow.live(offset))}
        found |= {index: interpreter.read_slot(frame, index) for index in range(flow.slots(offset))}
        return {key: member for key, member in found.items() if member is not EMPTY}

    def begin(self, value: Any) -> None:
        """Takes a generator to its `yield`."""
        if not self._has_begun(value):
            next(value, None)

    def write(self, value: Any, members: Members, view: View) -> None:
        live = self.all_members(value.gi_frame)
        for key, member in members.items():
            if isinstance(key, int) and key in live and member is not EMPTY:
                if not (value.gi_running and interpreter.is_being_read(value.gi_frame, key)):
                    interpreter.write_slot(value.gi_frame, key, member)
            elif isinstance(key, str) and key[0] == " " and member is not EMPTY:
                interpreter.write_variable(value.gi_frame, key[1:], member)

    def _has_begun(self, value: Any) -> bool:
        return inspect.getgeneratorstate(value) != inspect.GEN_CREATED

    def _is_bar(self, value: Any) -> bool:
        return str(value.gi_frame.f_globals.get("__name__")).partition(".")[0] in PROGRESS_BARS


class Readers(Kind):
    """A file that is open for reading. The file is this process's own, but where it stands is part of the position."""

    def members(self, value: Any, view: View) -> Members:
        return {"position": value.tell()}

    def write(self, value: Any, members: Members, view: View) -> None:
        value.seek(members["position"])

    def keeps(self, value: Any) -> bool:
        return _tell(value) is not None


def _tell(file: Any) -> int | None:
    with contextlib.suppress(OSError):  # A file of text does not tell while a `for` reads it.
        return int(file.tell())
    return None


HALF_READ, ENDED, RANGE, COUNT = HalfRead("half-read"), Ended("ended"), Ranges("range"), Counts("count")
SEQUENCE, FORWARD, WRAPPER = Sequences("sequence"), Forward("forward"), Wrappers("wrapper")
GENERATOR, READER = GeneratorFrames("generator"), Readers("reader")

BUILT_IN: dict[type, Kind] = {
    type(iter(range(0))): RANGE,
    itertools.count: COUNT,
    **dict.fromkeys((type(iter([])), type(iter(())), type(reversed([])), type(iter("a")), reversed), SEQUENCE),
    **dict.fromkeys(map(type, map(iter, ({}, {}.values(), {}.items(), set()))), FORWARD),
    **dict.fromkeys((enumerate, zip, map, filter), WRAPPER),
}
