"""The kinds of container."""

import collections
import itertools
import pickle
from collections.abc import Iterable
from typing import Any

from ....rank.interpreter import EMPTY
from ..values import LONG, Run, by_class, dumps, is_value
from .base import Attributes, Members, View, is_attribute, set_item

MOST_ENTRIES = 4096  # A longer dict is handled in one piece. This leaves room for any flattened configuration.


class Items(Attributes):
    """A list, a deque, a set, or a dict whose keys are objects. A dict gives its keys and values in turn."""

    is_whole = True

    def stands_alone(self, key: Any) -> bool:
        """An attribute of a subclass does, since it may be a setting, as of a replay buffer."""
        return is_attribute(key)

    def members(self, value: Any, view: View) -> Members:
        is_exact = type(value) in (list, dict, set, frozenset, tuple)
        found = {} if is_exact else super().members(value, view)
        base = _base_of(type(value))  # Each copy is one step, since another thread may be changing the container.
        if isinstance(value, dict):
            items = list(itertools.chain.from_iterable(list(base.items(value))))
        else:
            items = value if type(value) is list else list(base.__iter__(value))
        if isinstance(value, collections.deque):
            found["maxlen"] = value.maxlen
        if len(items) > LONG and (run := Run.of(items, view.earlier_runs.get(id(value)), is_quick=view.is_quick)):
            view.runs[id(value)] = run
            return found | {"items": run}
        return found | {(index,): item for index, item in enumerate(items)}

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        base, items = _base_of(type(value)), _items_among(members)
        base.clear(value)
        if isinstance(value, dict):
            for key, member in zip(items[::2], items[1::2], strict=False):
                set_item(value, key, member)
        else:
            base.update(value, items) if base is set else base.extend(value, items)

    def make(self, cls: Any, members: Members, view: View) -> Any:
        made = _base_of(cls).__new__(cls)
        if "maxlen" in members:
            collections.deque.__init__(made, (), members["maxlen"])
        return made


def _items_among(members: Members) -> list[Any]:
    items: Iterable[Any] = members.get("items") or (member for key, member in members.items() if isinstance(key, tuple))
    return [item for item in items if item is not EMPTY]


@by_class
def _base_of(cls: type) -> Any:
    bases = collections.OrderedDict, dict, list, set, collections.deque, tuple, frozenset
    return next(base for base in bases if issubclass(cls, base))


class Tuples(Items):
    is_immutable = True

    def members(self, value: Any, view: View) -> Members:
        return {key: member for key, member in super().members(value, view).items() if key[0] != "."}

    def make(self, cls: Any, members: Members, view: View) -> Any:
        items = members.get("items") or [None if member is EMPTY else member for member in members.values()]
        return _base_of(cls).__new__(cls, items)


class Entries(Attributes):
    """A dict with plain keys. Only the entries that have changed are saved, so a changed setting beside them counts."""

    def members(self, value: Any, view: View) -> Members:
        found = {} if type(value) is dict else super().members(value, view)
        entries = dict(list(_base_of(type(value)).items(value)))
        return found | {(key,): member for key, member in entries.items()} | {"order": dumps([*entries], by_value=True)}

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        for key, member in members.items():
            if isinstance(key, tuple):
                set_item(value, key[0], member)
        for key in pickle.loads(members["order"]) if "order" in members else ():
            if dict.__contains__(value, key):
                set_item(value, key, _base_of(type(value)).pop(value, key))


def has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return len(mapping) <= MOST_ENTRIES and all(map(is_value, set(map(type, dict.keys(mapping)))))
