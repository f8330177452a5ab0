"""The scopes that hold variables: the frames from the `with` block down to an iterator, and the user's modules."""

import inspect
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ...rank import interpreter
from ...rank.interpreter import EMPTY, flow_of, offset_of
from .classifying import Classifier
from .kinds import Codes, Kind, Members, View


class Call(NamedTuple):
    """A frame, and the instruction at which it waits. It does not hold the frame, which would keep its variables."""

    frame_id: int
    code: CodeType
    offset: int

    @property
    def hands_items_on(self) -> bool:
        """Whether it is a wrapper's, which runs only while an item is being asked for."""
        return _hands_items_on(self.code)

    @property
    def may_hold_items(self) -> bool:
        """Whether it is a wrapper's that may give further items once its own iterator has ended."""
        if interpreter.is_generator(self.code):
            return flow_of(self.code).may_yield_after(self.offset)
        return self.hands_items_on


def _hands_items_on(code: CodeType) -> bool:
    return interpreter.is_generator(code) or code.co_name == "__next__"


SOURCE = ("source",)
Site = tuple[Call, ...]  # from the frame with the `with` block downwards


def holder_of_with(caller: FrameType) -> FrameType:
    """Returns the frame with the `with` block, looking past the context managers that only pass the loop on."""
    frame = caller
    while frame.f_back and (
        _is_contextlib(frame) or _is_contextlib(frame.f_back) or frame.f_code.co_name == "__enter__"
    ):
        if not (_is_contextlib(frame) or interpreter.is_generator(frame.f_code) or frame.f_code.co_name == "__enter__"):
            break  # It is a function that a context manager decorates.
        frame = frame.f_back
    return frame


def _is_contextlib(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "contextlib"


def running_frames(holder: FrameType) -> list[FrameType]:
    """Returns this thread's frames from `holder` down to the first of this package's. It is empty on another thread."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame and frame is not holder:
        frames = [] if str(frame.f_globals.get("__name__")).startswith("prefect_gpusafe.") else [*frames, frame]
        frame = frame.f_back
    return [holder, *reversed(frames)] if frame else []


def site_of(frames: list[FrameType]) -> Site:
    return tuple(Call(id(frame), frame.f_code, offset_of(frame)) for frame in frames)


def call_chain(site: Site) -> tuple[tuple[int, int], ...]:
    """Returns a key that is equal for all sites with the same chain of calls."""
    return tuple((id(call.code), call.offset) for call in site)


def hidden_state_problem(frames: list[FrameType]) -> str | None:
    """Says why something between the `with` block and the iterator may hold more than its variables show."""
    if not frames:
        return "the iterator is read on another thread, or outside the function with the `with` block"
    for frame, inner in zip(frames, [*frames[1:], None], strict=True):
        for_an_item = inner is None or _hands_items_on(inner.f_code)
        if not interpreter.waits_in_plain_sight(frame, for_an_item=for_an_item):
            return f"line {frame.f_lineno} of {frame.f_code.co_name} gathers the items otherwise than in a `for`"
    return None


@dataclass
class Scope:
    """A root of the walk. Its key finds it again in another process."""

    key: tuple[Any, ...]
    members: Members
    needed: Collection[Any]  # the keys of those that are sure to be read. The others only may be.
    holder: Any = None  # a frame, or a module's dict


def frame_scope(
    depth: int, frame: FrameType, offset: int, slots: range, also: Collection[str], *, has_ended: bool
) -> Scope:
    flow = flow_of(frame.f_code)
    names = sorted(flow.live(offset).union(also))
    members: Members = {f" {name}": interpreter.read_variable(frame, name) for name in names}
    members |= {index: interpreter.read_slot(frame, index) for index in slots}
    bound = {key: member for key, member in members.items() if member is not EMPTY}
    read = flow.needed(offset, has_ended=False) | flow.needed(offset, has_ended=has_ended)  # A later call may go on.
    needed = {*(f" {name}" for name in read), *slots}
    return Scope(("frame", depth, frame.f_code.co_qualname), bound, needed, frame)


def source_scope(source: Any) -> Scope:
    """Returns a scope for the loader that an iterator reads, since it may be in no variable."""
    return Scope(SOURCE, {" loader": source}, [" loader"])


class _Scopes(Kind):
    def members(self, value: Scope, view: View) -> Members:
        return value.members

    def write(self, value: Scope, members: Members, view: View) -> None:
        for key, member in members.items():
            if member is EMPTY or value.holder is None:
                continue
            if isinstance(value.holder, dict):
                value.holder[key[1:]] = member
            elif isinstance(key, str):
                interpreter.write_variable(value.holder, key[1:], member)
            elif key in value.members and not interpreter.is_being_read(value.holder, key):
                interpreter.write_slot(value.holder, key, member)


SCOPE = _Scopes("scope")


class Globals:
    """Finds the globals that the training's code may use. It follows names, from function to function."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._modules: dict[str, dict[str, Any]] = {}
        self._used: dict[str, set[str]] = {}  # by module
        self._named: set[str] = set()  # the modules that the code holds as objects, and so may use as `module.name`
        self._attributes: set[str] = set()
        self._seen: dict[int, Any] = {}
        self.codes = Codes()

    @property
    def size(self) -> int:
        """It grows with each global and each module that is found."""
        return sum(1 + len(scope.members) for scope in self.scopes())

    def uses_attribute(self, *names: str) -> bool:
        """Returns whether the code names any of these attributes, other than in a method of the same name."""
        return not self._attributes.isdisjoint(names)

    def scopes(self) -> Iterator[Scope]:
        for module, variables in sorted(self._modules.items()):
            names = self._used[module] | (self._attributes & variables.keys() if module in self._named else set())
            members = {f" {name}": variables[name] for name in sorted(names) if name in variables}
            yield Scope(("module", module), members, members.keys(), variables)

    def note_frame(self, frame: FrameType) -> None:
        self._note_code(frame.f_code, frame.f_globals, offset_of(frame))
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A script's functions share its variables.
            self._add(frame.f_globals)

    def note(self, value: Any) -> None:
        """Notes the code that comes with a function, a class, a module or an object."""
        if not isinstance(value, FunctionType | ModuleType | type):
            value = type(value)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._note_code(value.__code__, value.__globals__)
        elif isinstance(value, ModuleType) and self._classifier.is_users(value.__name__):
            self._named.add(self._add(vars(value)))
        elif isinstance(value, type):
            for cls in (base for base in value.__mro__ if self._classifier.is_users(str(base.__module__))):
                for method in vars(cls).values():
                    function = method.fget if isinstance(method, property) else getattr(method, "__func__", method)
                    if isinstance(function, FunctionType):
                        self.note(inspect.unwrap(function))

    def _note_code(self, code: CodeType, variables: dict[str, Any], offset: int = 0) -> None:
        if self._classifier.is_users(str(variables.get("__name__"))):
            self.codes.add_within(code, variables)
            names, attributes, inner = flow_of(code).names_ahead(offset)
            self._used[self._add(variables)] |= names
            self._attributes |= {name for name in attributes if not name.startswith("__") and name != code.co_name}
            for member in inner:
                self._note_code(member, variables)

    def _add(self, variables: dict[str, Any]) -> str:
        module = sys.intern(str(variables.get("__name__")))
        self._modules[module] = variables
        self._used.setdefault(module, set())
        return module
