"""How to look into each kind of object that a variable may hold, how to change one in place, and how to make one.

An object has *members*, each under a key: ".name" for an attribute, `(key,)` for an item, and a word for anything else.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import pickle
import random
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from ...random_state import random_state_kept
from ..data import parts
from ..interpreter import EMPTY, read_cell
from ..tensors import is_dense, is_dtensor
from .values import LONG, SMALL_BYTES, Pickled, Run, by_class, dumps, imported, is_value, name_of

Members = dict[Any, Any]

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_HOOK_TABLES = {"_forward_pre_hooks": "register_forward_pre_hook", "_forward_hooks": "register_forward_hook"}
_HOOKING = ("torch.", "deepspeed.", "accelerate.", "transformers.", "peft.", "prefect_gpusafe.")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class Codes:
    """The code of the user's inner functions, each under a name that finds it again in another process."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # by the code's id
        self.by_name: dict[str, tuple[types.CodeType, dict[str, Any]]] = {}  # with its globals

    def add_within(self, outer: types.CodeType, variables: dict[str, Any], prefix: str = "") -> None:
        prefix = prefix or f"{variables.get('__name__')}:{outer.co_qualname}"
        for number, code in enumerate(one for one in outer.co_consts if isinstance(one, types.CodeType)):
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
    """An object of this kind belongs to its process, as an open file does. It is neither kept nor judged."""

    is_whole = False  # Its members are saved and written all together.
    is_immutable = False  # It is made from its members, and never written.
    can_be_made = False  # A resume can make one that the code has not built.
    must_be_built = False  # Without the one that the code builds, a resume would go wrong.

    def __init__(self, name: str) -> None:
        self.name = name
        KINDS[name] = self

    def members(self, value: Any, view: View) -> Members:
        return {}

    def tensor(self, value: Any, view: View) -> torch.Tensor | None:
        """Returns the content that takes the snapshot's path."""
        return None

    def place(self, value: Any, view: View) -> Hashable | None:
        """Stands for what cannot be kept of the object. It changes when that does."""
        return None

    def write(self, value: Any, members: Members, view: View) -> None:
        """Sets these members. One whose value is EMPTY is removed."""

    def make(self, cls: Any, members: Members, view: View) -> Any:
        """An immutable kind gets all members. Any other gets the plain ones, and is written to afterwards."""
        return EMPTY


KINDS: dict[str, Kind] = {}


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
                    return {f".{name}": one for name, one in state.items()}
        hides = self.only_public and not view.is_new
        return {f".{name}": one for name, one in _attributes(value) if not (hides and name[0] == "_")}

    def write(self, value: Any, members: Members, view: View) -> None:
        attributes = {key[1:]: one for key, one in members.items() if isinstance(key, str) and key[0] == "."}
        if view.is_new and hasattr(type(value), "__setstate__") and not _slots_of(type(value)):
            value.__setstate__(attributes)
            return
        for name, one in attributes.items():
            if self.only_public and name[0] == "_" and not view.is_new:
                continue
            if slot := _slots_of(type(value)).get(name):
                slot.__delete__(value) if one is EMPTY else slot.__set__(value, one)
            else:
                _set_item(vars(value), name, one)

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return next(one for one in cls.__mro__ if isinstance(one.__new__, types.BuiltinMethodType)).__new__(cls)


@by_class
def _slots_of(cls: type) -> dict[str, Any]:
    members = (pair for one in cls.__mro__ for pair in vars(one).items() if not pair[0].startswith("__"))
    return {name: one for name, one in members if isinstance(one, types.MemberDescriptorType)}


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """It calls no `__getattr__` of the user's."""
    found: list[tuple[str, Any]] = []
    with contextlib.suppress(AttributeError):
        if (attributes := object.__getattribute__(value, "__dict__")) is not value:
            found += attributes.items()
    for name, slot in _slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found


def _set_item(mapping: Any, key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    base.pop(mapping, key, None) if value is EMPTY else base.__setitem__(mapping, key, value)


class Modules(Attributes):
    def members(self, value: Any, view: View) -> Members:
        if view.is_new:
            return super().members(value, view)
        attributes, hides = vars(value), self.only_public
        found: Members = {
            f".{name}": attributes[name]
            for name in attributes
            if name not in _MODULE_INTERNALS and not (hides and name[0] == "_")
        }
        for table in _MODULE_TABLES:
            for name, one in attributes[table].items():
                found[table, name] = one
        for table in _HOOK_TABLES:
            for number, key in enumerate(_own_hooks(attributes[table]) if attributes[table] else ()):
                found[table, number] = attributes[table][key]
        return found

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        hooks = {table: _own_hooks(vars(value).get(table, {})) for table in _HOOK_TABLES}
        for (table, name), one in ((key, one) for key, one in members.items() if isinstance(key, tuple)):
            if table not in hooks:
                _set_item(vars(value)[table], name, one)
            elif name < len(hooks[table]):
                _set_item(vars(value)[table], hooks[table][name], one)
            elif one is not EMPTY:
                getattr(value, _HOOK_TABLES[table])(one)

    @staticmethod
    def is_managed(module: Any, key: Any, view: View) -> bool:
        """Whether `resumable` keeps this entry, or FSDP swaps it. Either way it is not the code that changes it."""
        if not isinstance(key, tuple) or key[0] not in ("_parameters", "_buffers"):
            return False
        if key[0] == "_buffers":
            return id(module) in view.given and key[1] not in module._non_persistent_buffers_set
        return id(module) in view.given or is_dtensor(module._parameters.get(key[1]))


def _own_hooks(table: Mapping[int, Any]) -> list[int]:
    """Torch's own hooks come and go with a layer's first pass, or with FSDP's."""
    return [key for key, one in table.items() if not str(getattr(one, "__module__", "")).startswith(_HOOKING)]


class Stateful(Attributes):
    """A library's object that says through `state_dict` what matters."""

    def members(self, value: Any, view: View) -> Members:
        found = super().members(value, view)
        with contextlib.suppress(Exception):  # It may have no state yet, or need arguments.
            found |= {} if view.is_new else {"state": value.state_dict()}
        return found

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        if "state" in members:
            value.load_state_dict(members["state"])


class Loaders(Attributes):
    """A DataLoader with `persistent_workers` draws a seed only when it starts them. So a resume starts them at once."""

    def members(self, value: Any, view: View) -> Members:
        found = super().members(value, view)
        found.pop(".next_iter_state", None)  # Torchdata puts a restored state there.
        if view.is_new:
            return found | {"._iterator": None, "has_workers": vars(value).get("_iterator") is not None}
        return found | {"has_workers": value.persistent_workers and value._iterator is not None}

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        if members.get("has_workers") and value.persistent_workers and value._iterator is None:
            carriers = [(one, parts.state_of(one)) for one in parts.carriers(parts.parts_of(value))]
            with random_state_kept():
                value._iterator = value._get_iterator()
            for carrier, state in carriers:
                parts.set_state(carrier, state)


class Items(Attributes):
    """A list, a deque, a set, or a dict whose keys are objects. A dict gives its keys and values in turn."""

    is_whole = True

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
        return found | {(index,): one for index, one in enumerate(items)}

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        base, items = _base_of(type(value)), _items_among(members)
        base.clear(value)
        if isinstance(value, dict):
            for key, one in zip(items[::2], items[1::2], strict=False):
                _set_item(value, key, one)
        else:
            base.update(value, items) if base is set else base.extend(value, items)

    def make(self, cls: Any, members: Members, view: View) -> Any:
        made = _base_of(cls).__new__(cls)
        if "maxlen" in members:
            collections.deque.__init__(made, (), members["maxlen"])
        return made


def _items_among(members: Members) -> list[Any]:
    items: Iterable[Any] = members.get("items") or (one for key, one in members.items() if isinstance(key, tuple))
    return [one for one in items if one is not EMPTY]


@by_class
def _base_of(cls: type) -> Any:
    bases = collections.OrderedDict, dict, list, set, collections.deque, tuple, frozenset
    return next(base for base in bases if issubclass(cls, base))


class Tuples(Items):
    is_immutable = True

    def members(self, value: Any, view: View) -> Members:
        return {key: one for key, one in super().members(value, view).items() if key[0] != "."}

    def make(self, cls: Any, members: Members, view: View) -> Any:
        items = members.get("items") or [None if one is EMPTY else one for one in members.values()]
        return _base_of(cls).__new__(cls, items)


class Entries(Attributes):
    """A dict with plain keys. Only the entries that have changed are saved, so a changed setting beside them counts."""

    def members(self, value: Any, view: View) -> Members:
        found = {} if type(value) is dict else super().members(value, view)
        entries = dict(list(_base_of(type(value)).items(value)))
        return found | {(key,): one for key, one in entries.items()} | {"order": dumps([*entries], by_value=True)}

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        for key, one in members.items():
            if isinstance(key, tuple):
                _set_item(value, key[0], one)
        for key in pickle.loads(members["order"]) if "order" in members else ():
            if dict.__contains__(value, key):
                _set_item(value, key, _base_of(type(value)).pop(value, key))


class Generators(Kind):
    """A random generator."""

    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        source = value.device.type if isinstance(value, torch.Generator) else None
        source = type(value.bit_generator).__name__ if isinstance(value, np.random.Generator) else source
        return {"state": parts.state_of(value), "source": source}

    def write(self, value: Any, members: Members, view: View) -> None:
        if "state" in members:
            parts.set_state(value, members["state"])

    def make(self, cls: Any, members: Members, view: View) -> Any:
        if issubclass(cls, np.random.Generator):
            return cls(getattr(np.random, members["source"])())
        return cls(members["source"]) if issubclass(cls, torch.Generator) else cls()


class Tensors(Kind):
    """The gradients of the given optimizers are kept with those, and only as far as the code still needs them."""

    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        if id(value) in view.optimized or not value.is_leaf:
            return {}
        return {".requires_grad": value.requires_grad, ".grad": value.grad}

    def tensor(self, value: Any, view: View) -> torch.Tensor | None:
        if id(value) in view.given or nn.parameter.is_lazy(value) or value.is_meta:
            return None
        is_freed = is_dense(value) and value.numel() and not value.untyped_storage().nbytes()  # as FSDP leaves them
        return None if is_freed else value

    def write(self, value: Any, members: Members, view: View) -> None:
        for key, one in members.items():
            if value.is_leaf and one is not EMPTY and not value.is_inference():
                setattr(value, key[1:], one)


class Arrays(Kind):
    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        if value.nbytes <= SMALL_BYTES or value.dtype.hasobject:
            return {"values": Pickled.of(np.asarray(value))}
        return {"shape": torch.Size(value.shape), "dtype": value.dtype}

    def tensor(self, value: Any, view: View) -> torch.Tensor | None:
        if value.nbytes <= SMALL_BYTES or value.dtype.hasobject or not (value.flags.writeable or view.is_new):
            return None
        return torch.from_numpy(np.require(value, requirements=["C", "W", "E"]).reshape(-1).view(np.uint8))

    def write(self, value: Any, members: Members, view: View) -> None:
        if "values" in members and value.flags.writeable and value.shape == members["values"].shape:
            value[...] = members["values"]

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return members["values"].copy() if "values" in members else np.empty(members["shape"], members["dtype"])


class Named(Kind):
    """A library's function or class, or a module. A decorator's wrapper leads on to what it wraps."""

    is_immutable = can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        wrapped = None if inspect.ismodule(value) else inspect.getattr_static(value, "__wrapped__", None)
        module, name = name_of(value)
        return {"module": module, "name": name, "wrapped": wrapped}

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return imported(members["module"], members["name"]) or EMPTY


class Classes(Kind):
    """A class of the user's, which may hold a counter."""

    def members(self, value: Any, view: View) -> Members:
        attributes = ((name, one) for name, one in vars(value).items() if name[:2] != "__" and name != "_abc_impl")
        return {f".{name}": one for name, one in attributes if not hasattr(type(one), "__get__")}

    def write(self, value: Any, members: Members, view: View) -> None:
        for key, one in members.items():
            type.__delattr__(value, key[1:]) if one is EMPTY else type.__setattr__(value, key[1:], one)


class Functions(Kind):
    """A function of the user's, with the variables of its closure."""

    must_be_built = True

    def members(self, value: Any, view: View) -> Members:
        cells = zip(value.__code__.co_freevars, map(read_cell, value.__closure__ or ()), strict=True)
        found = {f" {name}": one for name, one in cells if one is not EMPTY and name != "__class__"}
        return found | {f".{name}": one for name, one in vars(value).items()} | {"defaults": value.__defaults__}

    def write(self, value: Any, members: Members, view: View) -> None:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if members.get(f" {name}", EMPTY) is not EMPTY:
                cell.cell_contents = members[f" {name}"]
        for key, one in members.items():
            if key[0] == ".":
                _set_item(vars(value), key[1:], one)
        value.__defaults__ = members.get("defaults", value.__defaults__)


class InnerFunctions(Functions):
    """A function that the training has made. A variable that it shares with a frame stays shared."""

    can_be_made, must_be_built = True, False

    def members(self, value: Any, view: View) -> Members:
        places = {id(cell): place for place, cell in view.cells.items()}
        shared = dumps([places.get(id(cell)) for cell in value.__closure__ or ()], by_value=True)
        own = {"code": view.codes.names[id(value.__code__)], "shared": shared, ".__kwdefaults__": value.__kwdefaults__}
        return super().members(value, view) | own

    def write(self, value: Any, members: Members, view: View) -> None:
        value.__kwdefaults__ = members.get(".__kwdefaults__", value.__kwdefaults__)
        super().write(value, {key: one for key, one in members.items() if key != ".__kwdefaults__"}, view)

    def make(self, cls: Any, members: Members, view: View) -> Any:
        if members["code"] not in view.codes.by_name:
            return EMPTY
        code, variables = view.codes.by_name[members["code"]]
        cells = [view.cells[one] if one in view.cells else types.CellType() for one in pickle.loads(members["shared"])]
        return types.FunctionType(code, variables, None, None, tuple(cells))


class StandIns(Kind):
    """What `loop.batches` has returned. It may be all that still leads to a loader, and to that one's generator."""

    must_be_built = True

    def members(self, value: Any, view: View) -> Members:
        return {"loader": value._loader} if not view.is_new or view.is_old(value._loader) else {}


class Bound(Kind):
    """A method of an object, or a `functools.partial`."""

    is_immutable = can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        if isinstance(value, functools.partial):
            return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
        is_python = isinstance(value, types.MethodType)
        return {".__self__": value.__self__} | (
            {".__func__": value.__func__} if is_python else {"name": value.__name__}
        )

    def make(self, cls: Any, members: Members, view: View) -> Any:
        if any(one is EMPTY for one in members.values()):
            return EMPTY
        if ".func" in members:
            return functools.partial(members[".func"], *members[".args"], **members[".keywords"])
        owner = members[".__self__"]
        return getattr(owner, members["name"]) if "name" in members else types.MethodType(members[".__func__"], owner)


HANDLE = Kind("handle")
OBJECT, LIBRARY_OBJECT = Attributes("object"), Attributes("library's object", only_public=True)
MODULE, LIBRARY_MODULE = Modules("module"), Modules("library's module", only_public=True)
STATEFUL, LOADER = Stateful("stateful", only_public=True), Loaders("loader", only_public=True)
ITEMS, TUPLE, ENTRIES = Items("items"), Tuples("tuple"), Entries("entries")
RANDOM, TENSOR, ARRAY = Generators("random generator"), Tensors("tensor"), Arrays("array")
NAMED, CLASS, FUNCTION, BOUND = Named("named"), Classes("class"), Functions("function"), Bound("bound")
INNER_FUNCTION, STAND_IN = InnerFunctions("inner function"), StandIns("stand-in")
RANDOM_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return len(mapping) <= LONG and all(map(is_value, set(map(type, dict.keys(mapping)))))
