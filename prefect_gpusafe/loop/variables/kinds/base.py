"""What every kind of object offers, and the kind that has only attributes."""

import collections
import contextlib
import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ....rank.interpreter import EMPTY
from ..values import Run, by_class

Members = dict[Any, Any]


class Codes:
    """The code of the user's inner functions, each under a name that finds it again in another process."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # by the code's id
        self.by_name: dict[str, tuple[types.CodeType, dict[str, Any]]] = {}  # with its globals

    def add_within(self, outer: types.CodeType, variables: dict[str, Any], prefix: str = "") -> None:
        prefix = prefix or f"{variables.get('__name__')}:{outer.co_qualname}"
        for number, code in enumerate(constant for constant in outer.co_consts if isinstance(constant, types.CodeType)):
            if id(code) not in self.names:
                name = self.names[id(code)] = f"{prefix}/{number} {code.co_name}"
                self.by_name[name] = code, variables
                self.add_within(code, variables, name)


@dataclass
class View:
    """What a kind needs to know beside the object."""

    given: Mapping[int, Any]  # by id: the parts that were given to `resumable`, and the tensors that their state holds
    optimized: Mapping[int, Any]  # by id: the parameters of the given optimizers
    step: int = 0
    is_quick: bool = False
    is_new: bool = False  # The object was made after the first iterator began, so all of it may have to be made again.
    runs: dict[int, Run] = field(default_factory=dict)  # by id: the last look at each long container
    earlier_runs: dict[int, Run] = field(default_factory=dict)
    codes: Codes = field(default_factory=Codes)
    cells: Mapping[Any, types.CellType] = field(default_factory=dict)  # those of the frames, by scope and name
    is_old: Callable[[Any], bool] = lambda value: True  # whether an object is in the baseline


class Kind:
    """How the walk reads and restores one kind of object.

    This base class is for what belongs to its process, as an open file does. That is neither kept nor judged.
    """

    is_whole = False  # Its members are saved and written all together, but for those that `stands_alone` names.
    is_immutable = False  # It is made from its members, and never written.
    can_be_made = False  # A resume can make one that the code has not built.
    must_be_built = False  # Without the one that the code builds, a resume would go wrong.

    def __init__(self, name: str) -> None:
        self.name = name
        KINDS[name] = self

    def members(self, value: Any, view: View) -> Members:
        return {}

    def stands_alone(self, key: Any) -> bool:
        """Returns whether this member is saved only if it has changed, and may be written without the others."""
        return not self.is_whole

    def tensor(self, value: Any, view: View) -> torch.Tensor | None:
        """Returns the content that takes the snapshot's path."""
        return None

    def place(self, value: Any, view: View) -> Hashable | None:
        """Returns a value that changes whenever the part of the object that cannot be restored does."""
        return None

    def write(self, value: Any, members: Members, view: View) -> None:
        """Sets these members. One whose value is EMPTY is removed."""

    def make(self, cls: Any, members: Members, view: View) -> Any:
        """Creates an object.

        An immutable kind gets all members. Any other gets the plain ones, and `write` the rest.
        """
        return EMPTY


KINDS: dict[str, Kind] = {}


def is_attribute(key: Any) -> bool:
    return isinstance(key, str) and key[0] == "."


class Attributes(Kind):
    can_be_made = True

    def __init__(self, name: str, *, only_public: bool = False) -> None:
        """A library may hold its process's own state in private attributes, such as whether it has connected."""
        super().__init__(name)
        self.only_public = only_public

    def members(self, value: Any, view: View) -> Members:
        if view.is_new and hasattr(type(value), "__setstate__"):
            with contextlib.suppress(Exception):  # It may refuse to be pickled.
                if type(state := value.__getstate__()) is dict:
                    return {f".{name}": member for name, member in state.items()}
        hides = self.only_public and not view.is_new
        return {f".{name}": member for name, member in _attributes(value) if not (hides and name[0] == "_")}

    def write(self, value: Any, members: Members, view: View) -> None:
        attributes = {key[1:]: member for key, member in members.items() if is_attribute(key)}
        if view.is_new and hasattr(type(value), "__setstate__") and not _slots_of(type(value)):
            value.__setstate__(attributes)
            return
        for name, member in attributes.items():
            if self.only_public and name[0] == "_" and not view.is_new:
                continue
            if slot := _slots_of(type(value)).get(name):
                slot.__delete__(value) if member is EMPTY else slot.__set__(value, member)
            else:
                set_item(vars(value), name, member)

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return next(base for base in cls.__mro__ if isinstance(base.__new__, types.BuiltinMethodType)).__new__(cls)


@by_class
def _slots_of(cls: type) -> dict[str, Any]:
    members = (pair for base in cls.__mro__ for pair in vars(base).items() if not pair[0].startswith("__"))
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Returns an object's attributes, without calling any `__getattr__` of the user's."""
    found: list[tuple[str, Any]] = []
    with contextlib.suppress(AttributeError):
        if (attributes := object.__getattribute__(value, "__dict__")) is not value:
            found += attributes.items()
    for name, slot in _slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found


def set_item(mapping: Any, key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    base.pop(mapping, key, None) if value is EMPTY else base.__setitem__(mapping, key, value)
