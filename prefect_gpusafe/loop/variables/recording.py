"""Writes down what a walk has found to differ from the baseline, and judges whether all of that can be kept.

docs/formats.md describes a record. It holds no object of the code's, so it may be kept while the training goes on.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...common.redaction import Redactor
from ...state.tensors import dense_parts, is_dense, is_dtensor, plain_view
from ..clocks import Clocks
from . import iterators, kinds
from .scopes import SCOPE
from .values import SMALL_BYTES, Pickled, Run, dumps, is_same, name_of
from .walking import Identities, Node, Origin, Path, Walk, is_run_of_tensors, name_of_path, version_of

CLONED_BYTES = 64 << 10  # A waypoint has its own copy of a tensor up to this size, and refers to a larger one.

# A member is a pair of one of these and its content.
NODE, VALUE, RUN, PICKLE, AS_BEFORE = "node", "value", "run", "pickle", "as before"
BUILT = "built"  # The code had set it on its way to the iterator, and it has not changed since.
SET_UP = "set up"  # It is a whole number, a flag or text that the code has set once, before its first iterator.
SECRET = "secret"  # It is text with one of the task's secrets in it, which is not saved.
CLOCK = "clock"  # It is a reading of one of the process's clocks.


@dataclass(frozen=True)
class Start:
    """What the code had built when an iterator began. A resume builds the same, and keeps what it can in place."""

    paths: dict[Hashable, Path]  # of the objects that are younger than the baseline, by their identity
    places: dict[Hashable, Hashable]  # of those that cannot be kept, but that a resume builds as they are now
    values: dict[
        Path, Any
    ]  # the plain members that are not the baseline's, the lengths of lists, and tensors' versions
    signature: frozenset[Hashable]  # Two starts with the same one differ only in what can be kept.
    settings: bytes | None = (
        None  # those of the optimizers and schedulers that the code has set since the last waypoint
    )


def unkept(walk: Walk) -> Iterator[tuple[Node, Hashable]]:
    """Yields each object that a resume would have to get from the code, and its place if that cannot be kept."""
    for node in walk.nodes:
        if node.kind.must_be_built or node.kind is iterators.WRAPPER:
            place = node.kind.place(node.value, walk.view)
            is_changed = place != node.origin.place if node.origin else node.kind.must_be_built or place is not None
            if is_changed:
                yield node, place


def start_of(walk: Walk, identities: Identities, spoiled: frozenset[Hashable]) -> Start:
    """Describes what the code has built by the start of an iterator.

    `spoiled` has what an earlier iterator has made or moved. A resume skips that work, so it does not count as built.
    """
    changes = {node: node.origin.changed(node) if node.origin else node.members for node in walk.nodes}
    paths = {node: node.path for node, members in changes.items() if members or not node.origin}
    values = {
        (*path, key): member
        for node, path in paths.items()
        for key, member in changes[node].items()
        if type(member) is not Node
    }
    values |= {
        path: len(node.members) for node, path in paths.items() if node.kind.is_whole or node.kind is kinds.ARRAY
    }
    values |= {
        paths[node]: version_of(tensor) for node, tensor in walk.tensors() if not node.origin and tensor is node.value
    }
    places = {node: place for node, place in unkept(walk) if identities.of(node.value) not in spoiled}
    return Start(
        {identities.of(node.value): path for node, path in paths.items() if not node.origin and node.kind is not SCOPE},
        {identities.of(node.value): place for node, place in places.items()},
        values,
        signature_of(walk, identities),
    )


def signature_of(
    walk: Walk, identities: Identities, counts: Callable[[Node], bool] = lambda node: True
) -> frozenset[Hashable]:
    """Returns the identity and the place of each object that cannot be restored.

    What a helper or a `for` makes for itself is left out, since a resume makes that again and then restores it.
    """

    def is_made_each_time(node: Node) -> bool:
        scope, key = node.path[:2]
        return (
            node.kind is kinds.STAND_IN
            or isinstance(key, int)
            or (scope[0] == "frame" and scope[1] > 0)
            or iterators.is_waiting(node.value)
        )

    found = [(node, place) for node, place in unkept(walk) if place is not None or not is_made_each_time(node)]
    found += [(node, None) for node in walk.nodes if node.kind is kinds.HANDLE and _is_new_file(node)]
    return frozenset((identities.of(node.value), place) for node, place in found if counts(node))


def _is_new_file(node: Node) -> bool:
    return node.origin is None and hasattr(type(node.value), "writelines") and not node.value.closed


def unrestorable(walk: Walk, start: Start, identities: Identities) -> Iterator[Node]:
    """Yields what has been made or moved since the iterator began, and cannot be kept."""
    for node, place in unkept(walk):
        identity = identities.of(node.value)
        if identity not in start.places or start.places[identity] != place:
            yield node


def matters(node: Node) -> bool:
    """Returns whether the code will read this object, and it is no library's private iterator."""
    is_private = str(node.key).startswith("._") and getattr(node.parent and node.parent.kind, "only_public", False)
    return node.is_needed and not is_private


@dataclass
class Record:
    nodes: list[dict[str, Any]] = field(default_factory=list)
    tensors: dict[str, Any] = field(default_factory=dict)  # A saved record has a SavedTensor for each.

    def drop_large_tensors(self) -> None:
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if tensor.nbytes <= CLONED_BYTES}
        for node in self.nodes:
            if node.get("tensor") not in self.tensors:
                node.pop("tensor", None)

    def stored(self) -> dict[str, Any]:
        """Returns the form that is saved.

        The nodes are bytes, so that a checkpoint opens without the user's classes.
        """
        tensors, nodes = dict(self.tensors), []
        for index, node in enumerate(self.nodes):
            members = dict(node.get("members", {}))
            for key, (tag, content) in members.items():
                if tag == RUN and is_run_of_tensors(content):
                    tensors[name := f"run {index}"] = torch.stack(content.items).detach()
                    members[key] = tag, name
                elif isinstance(content, Run | Pickled):
                    members[key] = tag, dumps(content.items) if isinstance(content, Run) else content.data
            nodes.append(node | {"members": members} if members else node)
        return {"nodes": dumps(nodes, by_value=True), "tensors": tensors}


class Recorder:
    def __init__(
        self,
        walk: Walk,
        start: Start,
        identities: Identities,
        clocks: Clocks,
        set_once: Mapping[Path, Any],
        redact: Redactor,
        *,
        is_waypoint: bool,
    ) -> None:
        """`set_once` has the whole numbers, flags and text that the block has set before its first iterator."""
        self._walk, self._start, self._identities, self._clocks = walk, start, identities, clocks
        self._set_once, self._is_waypoint = set_once, is_waypoint
        self._redact = redact
        self._indices: dict[Node, int] = {}
        self._todo: list[Node] = []
        self._tensors = dict(walk.tensors())
        self._storages: dict[Any, Node] | None = None
        self.record = Record()
        self.unchanged: list[tuple[Origin, torch.Tensor]] = []  # as far as their versions show

    def run(self) -> Record:
        for node in self._walk.nodes:
            if node.kind is SCOPE or (node.origin and self._has_changed(node, node.origin)):
                self._index(node)
        for node in self._todo:  # It grows meanwhile.
            self.record.nodes.append(self._entry(node))
        return self.record

    def _index(self, node: Node) -> int:
        if node not in self._indices:
            self._indices[node] = len(self._todo)
            self._todo.append(node)
        return self._indices[node]

    def _has_changed(self, node: Node, origin: Origin) -> bool:
        if node.kind is kinds.HANDLE or not (node.members or origin.members or node in self._tensors):
            return False
        if (tensor := self._tensors.get(node)) is not None:
            if tensor is node.value and origin.version != version_of(tensor):
                origin.version = None
            if origin.version is None or origin.is_saved:
                return True
            self.unchanged.append((origin, tensor))
        return bool(self._changes(node, origin) or self._removed(node, origin))

    def _changes(self, node: Node, origin: Origin) -> dict[Any, Any]:
        changed = origin.changed(node)
        if node.kind.is_whole:
            return {
                key: member
                for key, member in changed.items()
                if not (node.kind.stands_alone(key) and origin.still_has(key, member))
            }
        if isinstance(node.kind, kinds.Modules):
            view = self._walk.view
            return {key: member for key, member in changed.items() if not node.kind.is_managed(node.value, key, view)}
        return changed

    def _removed(self, node: Node, origin: Origin) -> list[Any]:
        if node.kind in (SCOPE, iterators.GENERATOR, kinds.HANDLE) or origin.members.keys() <= node.members.keys():
            return []
        return [key for key in origin.members if key not in node.members and not self._walk.ignores(node, key)]

    def _entry(self, node: Node) -> dict[str, Any]:
        origin, path = node.origin, node.path
        entry: dict[str, Any] = {"kind": node.kind.name, "name": name_of_path(path), "needed": node.is_needed}
        entry["class"] = name_of(type(node.value))
        if node.kind is SCOPE:
            entry["scope"] = node.key
        elif origin:
            entry["first"] = origin.path
        elif built := self._start.paths.get(self._identities.of(node.value), None if node.kind.can_be_made else path):
            entry["built"] = built
        if any(isinstance(ancestor.kind, kinds.Modules) for ancestor in node.lineage()):
            entry["in_module"] = True
        changed = self._changes(node, origin) if origin else node.members
        if (node.kind.is_whole or node.kind is kinds.ARRAY) and changed and self._is_as_built(node, path):
            entry["set_up"] = True
        members = {key: self._member(node, path, key, member) for key, member in changed.items()}
        if node.kind is SCOPE:
            members = dict.fromkeys(node.members, (AS_BEFORE, None)) | members
            entry["needed"] = [key for key in members if key in node.value.needed]
        elif origin and (removed := self._removed(node, origin)):
            entry["removed"] = removed
        if node in self._tensors and (not origin or origin.version is None or origin.is_saved):
            entry |= self._content(node, path, self._tensors[node])
        return entry | ({"members": members} if members or not origin or "removed" in entry else {})

    def _member(self, node: Node, path: Path, key: Any, value: Any) -> tuple[str, Any]:
        if type(value) is Node:
            return NODE, self._index(value)
        if isinstance(value, Run | Pickled):
            return RUN if isinstance(value, Run) else PICKLE, value
        if isinstance(value, str) and self._redact.finds_a_secret(value):
            return SECRET, None
        if self._clocks.has_shown(value):
            return CLOCK, value
        has_moved = not (node.kind.stands_alone(key) or self._is_a_list_of_same_length(node, path))
        first = node.origin.members.get(key, node) if node.origin and node.kind.is_whole else node
        if has_moved or not is_same(self._start.values.get((*path, key), first), value):
            return VALUE, value
        return SET_UP if is_same(self._set_once.get((*path, key), node), value) else BUILT, value

    def _is_a_list_of_same_length(self, node: Node, path: Path) -> bool:
        """Returns whether its items can be told apart by their index, so that an unchanged one may be a setting."""
        before = self._start.values.get(path, node.origin and len(node.origin.members))
        return isinstance(node.value, list) and before == len(node.members)

    def _is_as_built(self, node: Node, path: Path) -> bool:
        """Returns whether a list or the like holds what it held when the iterator began."""
        start, members = self._start, node.members.items()
        return start.values.get(path) == len(members) and all(
            member.origin or self._identities.of(member.value) in start.paths
            if type(member) is Node
            else is_same(start.values.get((*path, key), node), member)
            for key, member in members
        )

    def _content(self, node: Node, path: Path, tensor: torch.Tensor) -> dict[str, Any]:
        is_tensor = tensor is node.value
        entry: dict[str, Any] = {"has_graph": True} if tensor.grad_fn else {}
        if is_tensor and not node.origin and (viewed := self._viewed(tensor)):
            layout = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()) if is_dense(tensor) else None
            return entry | {"view": (self._index(viewed), layout)}
        if is_dtensor(tensor) and not node.origin:
            alike = (node for node in self._walk.nodes if node.origin and _is_sharded_alike(node.value, tensor))
            entry |= {"like": self._index(like)} if (like := next(alike, None)) else {}
        if node.origin and node.origin.version is not None:
            self.unchanged.append((node.origin, tensor))
            entry["set_up"] = True
        elif is_tensor and _is_in_a_dataset(node) and self._start.values.get(path) == version_of(tensor):
            entry["set_up"] = True
        size, content = sum(part.nbytes for part in dense_parts(tensor)), _without_graph(tensor)
        if self._is_waypoint and size <= (CLONED_BYTES if is_tensor else SMALL_BYTES):
            content = content.clone()
        elif self._is_waypoint and not (node.is_needed or node.origin):
            return entry  # It is likely an activation, which must not be kept alive.
        name = name_of_path(path)
        while name in self.record.tensors:
            name += "'"
        self.record.tensors[name] = content
        return entry | {"tensor": name}

    def _viewed(self, tensor: torch.Tensor) -> Node | None:
        """Returns the older tensor whose memory this one shares, as a batch may with its data."""
        if self._storages is None:
            older = (node for node in self._walk.nodes if node.kind is kinds.TENSOR and node.origin)
            self._storages = {storage_of(node.value): node for node in older}
        key = storage_of(tensor)
        node = self._storages.get(key) if key else None
        return node if node and (is_dense(tensor) or node.value.shape == tensor.shape) else None


def _is_in_a_dataset(node: Node) -> bool:
    return any(isinstance(ancestor.value, torch.utils.data.Dataset) for ancestor in node.lineage())


def _without_graph(tensor: torch.Tensor) -> torch.Tensor:
    """Detaches a tensor, and keeps its subclass."""
    return plain_view(tensor) if type(tensor) in (torch.Tensor, torch.nn.Parameter) else tensor.detach()


def storage_of(tensor: torch.Tensor) -> Hashable:
    parts = dense_parts(tensor)
    address = parts[0].untyped_storage().data_ptr() if parts else 0
    return (address, tensor.dtype, is_dense(tensor)) if address else None


def _is_sharded_alike(first: Any, second: Any) -> bool:
    return is_dtensor(first) and (first.shape, first.placements) == (second.shape, second.placements)
