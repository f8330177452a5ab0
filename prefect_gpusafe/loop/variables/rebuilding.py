"""Puts a record back. An object that the code has built again is changed in place, and any other is made."""

import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, cast

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from ...checkpoints.loop_files import find_class
from ...common import torch_private
from ...errors import StorageError
from ...rank.interpreter import EMPTY
from ...state.settings.holders import with_new_base
from ...state.tensors import SavedTensor
from ..clocks import Clocks
from . import iterators, kinds
from .deriving import FromWeights
from .kinds import KINDS, Kind, Members
from .kinds.containers import Items
from .recording import AS_BEFORE, BUILT, CLOCK, NODE, PICKLE, RUN, SECRET, SET_UP, VALUE
from .scopes import SCOPE, SOURCE
from .values import Pickled, Run, is_same, is_value, name_of
from .walking import Baseline, Node, Origin, Path, Walk, member_name, version_of

_RATE, _BASE = ("lr",), ("initial_lr",)  # their keys among the members of an optimizer's group
# What a step leaves for the next one to wait for. All work that it stood for is done by the time of a resume.
_MADE_ANEW: dict[tuple[str, str], Callable[[], Any]] = {
    name_of(torch.cuda.Stream): torch.cuda.Stream,
    name_of(torch.cuda.Event): lambda: torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)),
}


@dataclass(frozen=True)
class Terms:
    """How this process differs from the one that made a record, which decides whose values win."""

    is_same_call: bool  # It has the same code, arguments and number of ranks. Otherwise its own settings count.
    is_new_rank: bool
    clocks: Clocks
    asks_about_resume: Callable[[], bool]  # The code may have set a number from the restored step, or from its attempt.
    has_built: bool = True  # The code has come the same way as before.


class Rebuilder:
    def __init__(self, stored: dict[str, Any], baseline: Baseline, set_once: Mapping[Path, Any], terms: Terms) -> None:
        self._entries: list[dict[str, Any]] = pickle.loads(stored["nodes"])
        self._tensors, self._baseline, self._terms = stored["tensors"], baseline, terms
        self._set_once = set_once
        self.filled: set[Origin] = set()  # the tensors of the baseline that the record has
        self._objects: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self.missing: list[str] = []  # the names of what matters, and could not be put back

    def restore(self, new_walk: Callable[[], Walk], spare: Callable[[Node], bool] = lambda node: False) -> None:
        self._walk, self._spare = new_walk(), spare
        if self._begin_generators():
            self._walk = new_walk()
        self._claimed.clear()
        for index in range(len(self._entries)):
            self._object(index)
        self._walk, recorded = new_walk(), set(map(id, self._objects.values()))
        for node in self._walk.nodes:
            if node.origin and node.kind is not SCOPE and id(node.value) not in recorded:
                self._write(node, {})
        self.missing += [
            entry["name"] or str(entry["scope"][-1])
            for index, entry in enumerate(self._entries)
            if self._has_not_taken(index)
        ]
        del self._walk, self._objects

    def count_as_trained(self, results: FromWeights) -> None:
        """Lets the saved fractions in these variables win over those that a replay has computed from later weights.

        A whole number there is more likely a length, and an array or a long list may have to fit this call's data.
        """
        for entry in self._entries:
            members, owner = entry.get("members", {}), entry["name"]
            for key, (tag, content) in members.items():
                if tag == BUILT and isinstance(content, float | np.floating) and member_name(owner, key) in results:
                    members[key] = VALUE, content
            if isinstance(KINDS[entry["kind"]], Items) and "items" not in members and owner in results:
                entry.pop("set_up", None)

    def restore_old_tensors(self) -> None:
        """Restores only the contents of the baseline's tensors."""
        for entry in self._entries:
            origin = self._baseline.find(entry["first"]) if "first" in entry and "tensor" in entry else None
            if origin and (live := origin.get()) is not None:
                self._fill(entry, live, origin)

    def _has_not_taken(self, index: int) -> bool:
        """Reads back an object's numbers, and what a scope's variables and slots hold."""
        entry = self._entries[index]
        node = (
            self._walk.scopes.get(entry["scope"])
            if "scope" in entry
            else self._walk.by_id.get(id(self._objects[index]))
        )
        if not (node and entry["needed"]) or self._spare(node) or entry.get("scope") == SOURCE:
            return False
        for key, (tag, content) in entry.get("members", {}).items():
            if key not in node.members or str(key).startswith("._"):
                continue
            if tag == VALUE and type(content) in (int, float) and repr(content) != repr(node.members[key]):
                return True
            is_object = tag == NODE and node.kind is SCOPE and self._objects[content] is not EMPTY
            if (
                is_object
                and isinstance(node.members[key], Node)
                and not _holds(node.members[key], self._objects[content])
            ):
                return True
        return False

    def _begin_generators(self) -> bool:
        begun = [entry for entry in self._entries if entry.get("members", {}).get("has_begun", (0, False))[1]]
        found = [node.value for node in map(self._twin, begun) if node and node.kind is iterators.GENERATOR]
        for generator in found:
            iterators.GENERATOR.begin(generator)
        return bool(found)

    def _twin(self, entry: dict[str, Any]) -> Node | None:
        """Returns what the code has built in the place of a recorded object."""
        if "scope" in entry:
            return self._walk.scopes.get(entry["scope"])
        if "first" in entry:
            origin = self._baseline.find(entry["first"])
            if not origin or (value := origin.get()) is None:
                return None
            node = self._walk.by_id.get(id(value))
            if not node:
                node = Node(value, origin.kind, None, None, False)
                node.origin = origin
        else:
            node = self._walk.find(entry["built"]) if "built" in entry else None
            if not node or id(node.value) in self._claimed or (_is_view(node.value) and entry["built"][0] != SOURCE):
                return None
            if node.origin and KINDS[entry["kind"]].can_be_made:  # Another variable may still hold that one.
                return None
            self._claimed.add(id(node.value))
        is_lazy = isinstance(node.value, LazyModuleMixin) or node.kind is kinds.TENSOR  # It changes its class.
        is_alike = name_of(type(node.value))[1] == entry["class"][1] or (is_lazy and node.kind.name == entry["kind"])
        return node if is_alike or node.kind is kinds.HANDLE else None

    def _object(self, index: int) -> Any:
        if index in self._objects:
            return self._objects[index]
        entry = self._entries[index]
        kind, twin = KINDS[entry["kind"]], self._twin(entry)
        if twin and (twin.origin or kind is SCOPE or not kind.is_immutable) and self._fits(entry, twin):
            self._objects[index] = twin.value
            self._fill(entry, twin.value, twin.origin)
            if twin.kind is not kinds.HANDLE:
                self._write(twin, entry)
        elif "first" not in entry and entry["class"] in _MADE_ANEW:
            self._objects[index] = _MADE_ANEW[entry["class"]]()
        elif ("first" in entry and not (kind is kinds.TENSOR and "tensor" in entry)) or not kind.can_be_made:
            self._objects[index] = EMPTY
            if entry["needed"] and kind not in (kinds.HANDLE, iterators.READER) and _has_content(entry, kind):
                self.missing.append(entry["name"] or str(entry["scope"][-1]))
        else:
            self._make(index, kind, twin)
        return self._objects[index]

    def _fits(self, entry: dict[str, Any], twin: Node) -> bool:
        if twin.kind is kinds.INNER_FUNCTION:
            return bool(entry.get("members", {}).get("code", (None, None))[1] == twin.members["code"])
        if twin.origin or entry["kind"] not in (kinds.TENSOR.name, kinds.ARRAY.name):
            return twin.kind.name == entry["kind"] or twin.origin is not None or isinstance(twin.value, dict)
        if "view" in entry or entry.get("has_graph"):
            return False
        if isinstance(twin.value, np.ndarray):
            members = {key: self._member(*stored) for key, stored in entry["members"].items()}
            saved = (
                members["values"]
                if "values" in members
                else np.broadcast_to(np.empty((), members["dtype"]), members["shape"])
            )
            return bool(
                (saved.shape, saved.dtype) == (twin.value.shape, twin.value.dtype) and twin.value.flags.writeable
            )
        saved = self._tensors.get(entry.get("tensor"))
        return isinstance(saved, SavedTensor) and saved.fits(twin.value) and twin.value.is_leaf

    def _make(self, index: int, kind: Kind, twin: Node | None) -> None:
        entry, view = self._entries[index], self._walk.view_of(Node(None, kind, None, None, False))
        cls = find_class(*entry["class"])
        from_members = kind.is_immutable or not isinstance(kind, kinds.Attributes | kinds.Tensors | kinds.Functions)
        self._objects[index] = EMPTY  # for a cycle through an immutable object
        recorded = entry.get("members", {})
        members = {key: self._member(*stored) for key, stored in recorded.items() if from_members or stored[0] != NODE}
        is_rebuilt = entry.get("set_up") and not self._terms.is_same_call
        if (
            twin
            and kind.is_immutable
            and (
                is_rebuilt
                or (
                    len(members) == len(twin.members)
                    and all(_holds(twin.members.get(key, EMPTY), member) for key, member in members.items())
                )
            )
        ):
            self._objects[index] = twin.value
            return
        if cls is None and isinstance(kind, kinds.Attributes):
            self.missing.append(entry["name"])
            return
        made = self._objects[index] = (
            self._new_tensor(entry, cls) if kind is kinds.TENSOR else kind.make(cls, members, view)
        )
        if made is EMPTY and kind is kinds.INNER_FUNCTION and entry["needed"]:
            self.missing.append(entry["name"])
        if made is not EMPTY and not kind.is_immutable:
            members |= {key: self._member(*stored) for key, stored in recorded.items() if key not in members}
            members = {
                key: None if member is EMPTY and not kind.is_whole else member for key, member in members.items()
            }
            kind.write(made, members, view)
            if kind is kinds.ARRAY:
                self._fill(entry, made, None, is_new=True)

    def _new_tensor(self, entry: dict[str, Any], cls: Any) -> Any:
        if "view" in entry:
            viewed, layout = self._object(entry["view"][0]), entry["view"][1]
            made = viewed if viewed is EMPTY else viewed.detach().as_strided(*layout) if layout else viewed.detach()
        else:
            made = self._tensors.get(entry.get("tensor"), EMPTY)
        if isinstance(made, SavedTensor):
            made = made.new(like=self._object(entry["like"]) if "like" in entry else None)
        if made is not EMPTY and entry.get("has_graph"):
            with torch.enable_grad():
                return _WithoutItsGraph.apply(made.requires_grad_(), entry["name"])
        return torch.nn.Parameter(made, False) if made is not EMPTY and cls is torch.nn.Parameter else made

    def _fill(self, entry: dict[str, Any], live: Any, origin: Origin | None, *, is_new: bool = False) -> None:
        if "tensor" in entry and origin:
            self.filled.add(origin)
        may_be_new = not (self._terms.is_same_call or is_new or (origin and origin.is_copy_of_state))
        if "tensor" not in entry or (entry.get("set_up") and may_be_new):
            return
        saved = self._tensors[entry["tensor"]]
        if isinstance(live, np.ndarray):
            live[...] = saved.new().numpy().view(live.dtype).reshape(live.shape)
        elif isinstance(saved, SavedTensor) and saved.fits(live):
            saved.copy_to(live)
        else:
            live.data = saved.new() if isinstance(saved, SavedTensor) else saved
        if origin and entry.get("set_up"):
            origin.version, origin.sums = version_of(live) if origin.version else (), None
        elif origin:
            origin.version = None

    def _write(self, node: Node, entry: dict[str, Any]) -> None:
        """Makes an object as the entry says, and in all else as it is in the baseline."""
        kind, recorded = node.kind, entry.get("members", {})
        if entry.get("set_up") and not self._terms.is_same_call:
            return
        if kind.is_immutable or self._spare(node) or (kind is kinds.RANDOM and self._terms.is_new_rank):
            for member in recorded.values():
                self._member(*member)
            return
        if entry.get("kind", kind.name) != kind.name and isinstance(node.value, dict):
            self._write_as_another_kind(node, entry)
            return
        wanted = self._reverted(node, recorded)
        if kind.is_whole and "members" in entry:
            wanted = {key: member for key, member in wanted.items() if kind.stands_alone(key) and key not in recorded}
        wanted |= dict.fromkeys(entry.get("removed", ()) if not kind.is_whole else (), EMPTY)
        for key, (tag, content) in recorded.items():
            live = node.members.get(key, EMPTY)
            value = EMPTY if tag == AS_BEFORE or self._stays(tag, content, live) else self._member(tag, content)
            if value is not EMPTY:
                wanted[key] = value
            elif not kind.stands_alone(key):  # Leaving an item out would move those after it.
                wanted[key] = live.value if isinstance(live, Node) else live
        wanted |= _rate_from_a_new_base(node, recorded, wanted)
        # A variable may be both a frame's and a closure's, so what the walk has read of it may be out of date.
        differing = {
            key: member
            for key, member in wanted.items()
            if key == "state" or str(key)[0] == " " or not _holds(node.members.get(key, EMPTY), member)
        }
        is_all_known = "members" in entry or self._has_another_length(node)
        if kind.is_whole and (differing or (is_all_known and len(wanted) != len(node.members))):
            kind.write(node.value, wanted, self._walk.view)
        elif differing and not kind.is_whole:
            kind.write(node.value, differing, self._walk.view)

    def _write_as_another_kind(self, node: Node, entry: dict[str, Any]) -> None:
        """Restores a dict whose kind has changed.

        A dict changes its kind when it grows long, or gets an object as a key.
        """
        kind, origin = KINDS[entry["kind"]], node.origin
        is_a_change = origin and origin.kind is kind and not (kind.is_whole and "members" in entry)
        wanted = {key: _first_value(member) for key, member in origin.members.items()} if origin and is_a_change else {}
        wanted = {key: member for key, member in wanted.items() if key not in entry.get("removed", ())}
        for key, (tag, content) in entry.get("members", {}).items():
            if not (kinds.ITEMS.stands_alone(key) and self._stays(tag, content, node.members.get(key, EMPTY))):
                wanted[key] = self._member(tag, content)
        node.value.clear()
        kind.write(node.value, wanted, self._walk.view)

    def _reverted(self, node: Node, recorded: Members) -> Members:
        """Returns the first values of the members that the replay has changed, and the training had not."""
        if not (node.origin and self._can_revert(node)):
            return {}
        was, changed = node.origin.members, node.origin.changed(node)
        if node.kind is SCOPE:
            keys = [key for key in changed if recorded.get(key, (None,))[0] == AS_BEFORE]
        elif node.kind.is_whole:
            keys = list(was) if changed or self._has_another_length(node) else []
        else:
            keys = [key for key in (*changed, *(was.keys() - node.members.keys())) if key not in recorded]
            keys = [key for key in keys if not self._is_left_alone(node, key)]
        keys = [key for key in keys if node.kind.is_whole or not self._is_set_once(node, key)]
        first = {key: _first_value(was.get(key, EMPTY)) for key in keys}
        return {key: member for key, member in first.items() if member is not None or was.get(key) is None}

    def _can_revert(self, node: Node) -> bool:
        return bool(node.origin and node.kind is node.origin.kind and self._terms.is_same_call)

    def _has_another_length(self, node: Node) -> bool:
        """Returns whether the replay has added items to a container of the baseline, or taken some out."""
        return bool(node.origin and self._can_revert(node) and len(node.origin.members) != len(node.members))

    def _is_set_once(self, node: Node, key: Any) -> bool:
        live = node.members.get(key, EMPTY)
        return is_same(self._set_once.get((*node.path, key), node), live) and self._stays(SET_UP, live, live)

    def _is_left_alone(self, node: Node, key: Any) -> bool:
        live = node.members.get(key)
        if isinstance(node.kind, kinds.Modules) and node.kind.is_managed(node.value, key, self._walk.view):
            return True
        is_own = isinstance(live, Node) and (
            live.kind is kinds.HANDLE or live.kind.must_be_built or live.kind is iterators.READER
        )
        return is_own or (key == "state" and node.kind is kinds.STATEFUL) or self._walk.ignores(node, key)

    def _stays(self, tag: str, saved: Any, live: Any) -> bool:
        """Returns whether the value that the code has built counts, and not the saved one."""
        if live is EMPTY or tag in (NODE, RUN, PICKLE, SECRET) or not self._terms.has_built:
            return False
        if tag == CLOCK:
            return self._terms.clocks.has_shown(live)
        if tag == SET_UP and (type(saved) is not int or self._terms.asks_about_resume()):
            return True
        if isinstance(saved, str | PurePath) and type(live) is type(saved) and self._terms.clocks.has_made(live):
            return tag != VALUE or not os.path.exists(saved)  # such as a temporary folder
        return tag != VALUE and not self._terms.is_same_call

    def _member(self, tag: str, content: Any) -> Any:
        if tag == SECRET:
            return EMPTY
        if tag == NODE:
            return self._object(content)
        if tag == RUN and isinstance(content, str):
            return list(self._tensors[content].new().unbind())
        return pickle.loads(content) if tag in (RUN, PICKLE) else content


class _WithoutItsGraph(torch.autograd.Function):
    """Gives a restored tensor a `grad_fn` that raises in a backward pass, so no gradient is lost in silence."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, name: str) -> torch.Tensor:
        context.variable = name
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise StorageError(
            f"A backward pass goes through `{context.variable}`, whose graph is from before the resume and could not "
            "be saved. Detach it at the end of each step, or make all steps that share a graph one step of the loop."
        )


def _rate_from_a_new_base(group: Node, recorded: Members, wanted: Members) -> Members:
    """Where the code has given an optimizer's schedule another base, the restored rate keeps only its decay so far."""
    (_, old), new = recorded.get(_BASE, (None, None)), group.members.get(_BASE)
    if _BASE in wanted or not all(type(rate) is float for rate in (old, new, wanted.get(_RATE))) or not old:
        return {}
    return {_RATE: with_new_base(wanted[_RATE], old, cast(float, new))}


def _has_content(entry: dict[str, Any], kind: Kind) -> bool:
    members = entry.get("members", {}).values()
    return kind.must_be_built or "tensor" in entry or any(tag not in (AS_BEFORE, BUILT, SET_UP) for tag, _ in members)


def _holds(member: Any, value: Any) -> bool:
    return member.value is value if isinstance(member, Node) else is_value(type(value)) and is_same(member, value)


def _first_value(was: Any) -> Any:
    """Returns None for what is gone."""
    if isinstance(was, Pickled):
        return pickle.loads(was.small) if was.small else None
    return was.get() if isinstance(was, Origin) else was.items if isinstance(was, Run) else was


def _is_view(value: Any) -> bool:
    """Returns whether it is a view. Writing to one would change its base, such as the dataset."""
    if isinstance(value, np.ndarray):
        return value.base is not None
    return isinstance(value, torch.Tensor) and torch_private.base_of(value) is not None
