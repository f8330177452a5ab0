"""Follows the variables to every object that they lead to, and remembers how those were before the training."""

import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...common import torch_private
from ...rank.modes import default_modes
from ...state.checksums import checksums
from ...state.tensors import dense_parts, is_dense
from . import kinds
from .classifying import Classifier
from .kinds import Kind, Members, View
from .scopes import SCOPE, Scope
from .values import Pickled, Run, is_same, is_value

Path = tuple[Any, ...]  # a scope's key, and then the key of each member on the way

MAPPED_BYTES = 64 << 20
_ADDED = "set up"  # The path of an object that was added to the baseline later begins with this.


class Node:
    """An object as one walk has found it."""

    __slots__ = ("is_needed", "key", "kind", "members", "origin", "parent", "value")

    def __init__(self, value: Any, kind: Kind, parent: "Node | None", key: Any, is_needed: bool) -> None:
        self.value, self.kind, self.parent, self.key, self.is_needed = value, kind, parent, key, is_needed
        self.members: Members = {}  # Each is a node or a value.
        self.origin: Origin | None = None

    def lineage(self) -> Iterator["Node"]:
        """Yields this node, and those that lead to it."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    @property
    def path(self) -> Path:
        return tuple(node.key for node in self.lineage())[::-1]


def name_of_path(path: Path) -> str:
    """Spells a path as the code would."""
    if len(path) > 1 and isinstance(path[1], int):
        return functools.reduce(member_name, path[2:], f"a value that {path[0][-1]} is working on")
    return functools.reduce(member_name, path[1:], "")


def member_name(owner: str, key: Any) -> str:
    if isinstance(key, tuple):
        spelled = f"[{key[0]!r}]" if len(key) == 1 else f".{key[1]}"
    else:
        spelled = key.replace(" ", ".") if isinstance(key, str) and key[0] in " ." else ""
    return owner + spelled if owner else spelled.removeprefix(".")


@dataclass(eq=False, slots=True)
class Origin:
    """An object as it was when it came into the baseline. A resume finds its twin by the path."""

    path: Path
    kind: Kind
    members: Members  # Each is an origin or a value.
    get: Callable[[], Any]  # It gives None once the object is gone. An origin keeps nothing alive that allows that.
    place: Hashable | None = None
    version: Hashable | None = None  # of its tensor, or None once that is known to have changed
    sums: list[tuple[int, ...]] | None = None
    is_saved: bool = False  # Its tensor may have come from the state, which a resume restores first. So it is saved.
    is_copy_of_state: bool = False  # The set-up of a resume has made it with the values of a restored tensor.

    def changed(self, node: Node) -> Members:
        """Returns the node's members that are not as they were."""
        was = self.members
        if node.kind is not self.kind:
            return node.members
        found = {key: member for key, member in node.members.items() if key not in was or not _is_as(member, was[key])}
        return node.members if self.kind.is_whole and (found or len(was) != len(node.members)) else found

    def still_has(self, key: Any, member: Any) -> bool:
        return key in self.members and _is_as(member, self.members[key])


_YOUNG = Origin((), kinds.ITEMS, {}, lambda: None)  # It stands for a member that is not in the baseline.


def _is_as(member: Any, was: Any) -> bool:
    if type(member) is not Node:
        return is_same(member, was)
    return type(was) is Origin and (member.origin is was or member.kind is was.kind is kinds.HANDLE)


def version_of(tensor: torch.Tensor) -> Hashable:
    """Returns a value that changes with the tensor, except at a write through `.data`, which only checksums show."""
    versions = [0 if part.is_inference() else torch_private.version_of(part) for part in (tensor, *dense_parts(tensor))]
    return *versions, *((part.data_ptr(), part.shape) for part in dense_parts(tensor))


def _is_mapped(value: Any) -> bool:
    """Returns whether a large tensor may lie in a file. A checksum would read all of it, so its version must do."""
    is_large = isinstance(value, torch.Tensor) and is_dense(value) and value.is_cpu and value.nbytes > MAPPED_BYTES
    return is_large and not value.untyped_storage().resizable()


class Baseline:
    """The objects that the code builds again by itself, so that only their changes are kept.

    They are those that existed when the block was entered, and some that it has made before its first iterator.
    """

    def __init__(self) -> None:
        self.scopes: dict[Any, Origin] = {}
        self._by_id: dict[int, Origin] = {}
        self._added: dict[Path, Origin] = {}
        self._held: set[int] = set()

    def origin_of(self, value: Any) -> Origin | None:
        origin = self._by_id.get(id(value))
        return origin if origin and origin.get() is value else None

    def find(self, path: Path) -> Origin | None:
        if path[0] == _ADDED:
            return self._added.get(path)
        found: Any = self.scopes.get(path[0])
        for key in path[1:]:
            found = found.members.get(key) if isinstance(found, Origin) else None
        return found if isinstance(found, Origin) else None

    def add(self, nodes: list[Node], view: View) -> None:
        """Adds nodes: at first all of one walk's, and later some of another's."""
        is_first = not self.scopes
        for node in nodes:
            node.origin = self._origin(node, node.path if is_first else (_ADDED, *node.path), view)
        for node in nodes:
            assert node.origin
            node.origin.members = {key: self._link(member) for key, member in node.members.items()}
            if not is_first:
                self._added[node.origin.path] = node.origin

    def _link(self, member: Any) -> Any:
        return (member.origin or self.origin_of(member.value) or _YOUNG) if type(member) is Node else member

    @default_modes()
    def check_tensors(self, view: View) -> None:
        """Notes which tensors have changed, or at the first call their checksums. It waits for the GPUs."""
        alive = (
            (origin, value)
            for origin in self._by_id.values()
            if origin.version is not None
            if (value := origin.get()) is not None
        )
        tensors = [
            (origin, dense_parts(origin.kind.tensor(value, view))) for origin, value in alive if not _is_mapped(value)
        ]
        found = iter(checksums([part for _, parts in tensors for part in parts]))
        for origin, parts in tensors:
            sums = [next(found) for _ in parts]
            if origin.sums is None:
                origin.sums = sums
            elif origin.sums != sums:
                origin.version = None

    def release(self, walk: "Walk") -> None:
        """Lets go of the containers that the code has let go of, since they may hold much memory."""
        for key in self._held - walk.by_id.keys():
            origin = self._by_id.pop(key)
            origin.get, origin.members = lambda: None, {}
        self._held &= walk.by_id.keys()

    def _origin(self, node: Node, path: Path, view: View) -> Origin:
        value, tensor = node.value, node.kind.tensor(node.value, view)
        origin = Origin(path, node.kind, {}, lambda: None, node.kind.place(value, view))
        origin.version = None if tensor is None else version_of(tensor) if tensor is value else ()
        if node.kind is SCOPE:
            self.scopes[node.key] = origin
        else:
            try:
                origin.get = weakref.ref(value)
            except TypeError:
                origin.get = lambda: value
                self._held.add(id(value))
            self._by_id[id(value)] = origin
        return origin


class Walk:
    """All objects that some scopes lead to. It holds them, so it must not outlast a boundary."""

    def __init__(
        self,
        scopes: Iterable[Scope],
        classifier: Classifier,
        view: View,
        baseline: Baseline | None,
        ignored: Collection[str],
    ) -> None:
        """Without a baseline, this walk is to become it."""
        self.view, self._classifier, self._baseline = view, classifier, baseline
        self._views = {False: view, True: replace(view, is_new=True)}
        self.by_id: dict[int, Node] = {}
        self.scopes = {scope.key: Node(scope, SCOPE, None, scope.key, True) for scope in scopes}
        self.nodes = list(self.scopes.values())
        self._ignored_keys, self._ignored = _resolve(ignored, self.nodes)
        self._queue: deque[Node] = deque()
        for node in self.nodes:
            node.origin = baseline.scopes.get(node.key) if baseline else None
        for is_needed in (True, False):
            for node in self.scopes.values():
                members = node.value.members.items()
                self._add(node, [pair for pair in members if (pair[0] in node.value.needed) == is_needed], is_needed)
            while self._queue:
                self._expand(self._queue.popleft())

    def __del__(self) -> None:
        """The nodes form cycles, which would keep activations and iterators alive until a garbage collection."""
        for node in self.nodes:
            node.members.clear()

    def view_of(self, node: Node) -> View:
        return self._views[self._baseline is not None and node.origin is None]

    def find(self, path: Path) -> Node | None:
        found: Any = self.scopes.get(path[0])
        for key in path[1:]:
            found = found.members.get(key) if isinstance(found, Node) else None
        return found if isinstance(found, Node) else None

    def ignores(self, node: Node, key: Any) -> bool:
        return key in self._ignored_keys.get(id(node.value), ())

    def tensors(self) -> Iterator[tuple[Node, torch.Tensor]]:
        for node in self.nodes:
            has_content = node.kind is kinds.TENSOR or node.kind is kinds.ARRAY
            if has_content and (tensor := node.kind.tensor(node.value, self.view_of(node))) is not None:
                yield node, tensor

    def _expand(self, node: Node) -> None:
        self._add(node, node.kind.members(node.value, self.view_of(node)).items(), node.is_needed)

    def _add(self, node: Node, members: Iterable[tuple[Any, Any]], is_needed: bool) -> None:
        ignored = self._ignored_keys.get(id(node.value), ())
        for key, value in members:
            if key in ignored:
                continue
            if is_value(type(value)):
                node.members[key] = value
            else:
                node.members[key] = self.by_id.get(id(value)) or self._node(value, node, key, is_needed)

    def _node(self, value: Any, parent: Node, key: Any, is_needed: bool) -> Node | Pickled:
        origin = self._baseline.origin_of(value) if self._baseline else None
        view = self._views[self._baseline is not None and origin is None]
        kind = kinds.HANDLE if id(value) in self._ignored else self._classifier.kind_of(value, view)
        if kind is None:
            with contextlib.suppress(Exception):  # A class may refuse in any way.
                return Pickled.of(value)
            self._classifier.cannot_be_pickled(type(value))
        node = self.by_id[id(value)] = Node(value, kind or kinds.HANDLE, parent, key, is_needed)
        node.origin = origin
        self.nodes.append(node)
        if id(value) not in view.optimized:  # Those are most of a model's objects, and the state keeps all of each.
            self._queue.append(node)
        return node


def _resolve(names: Collection[str], scopes: list[Node]) -> tuple[dict[int, set[str]], dict[int, Any]]:
    """Returns the keys that are ignored, by the id of their object, and the objects that they hold, by id."""
    keys: dict[int, set[str]] = {}
    objects = {}
    for name, node in itertools.product(names, scopes):
        first, *attributes = name.split(".")
        if f" {first}" in node.value.members:
            owner, key, value = node.value, f" {first}", node.value.members[f" {first}"]
            for attribute in attributes:
                owner, key, value = value, f".{attribute}", getattr(value, attribute, None)
            keys.setdefault(id(owner), set()).add(key)
            objects[id(value)] = value
    return keys, objects


class Identities:
    """Tells objects apart over time, without keeping them alive. The id of one that has gone may be used again."""

    def __init__(self) -> None:
        self._numbers: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._next = itertools.count()

    def of(self, value: Any) -> Hashable:
        key, numbers = id(value), self._numbers
        if key not in numbers:
            try:
                numbers[key] = weakref.ref(value, lambda _: numbers.pop(key, None)), next(self._next)
            except TypeError:
                return key, id(type(value))
        return numbers[key][1]


def is_run_of_tensors(value: Any) -> bool:
    return type(value) is Run and value.holds_tensors
