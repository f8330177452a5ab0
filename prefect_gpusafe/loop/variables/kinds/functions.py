"""The kinds of function, method and class."""

import functools
import inspect
import pickle
import types
from typing import Any

from ....rank.interpreter import EMPTY, read_cell
from ..values import dumps, imported, name_of
from .base import Kind, Members, View, set_item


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
        attributes = (
            (name, member) for name, member in vars(value).items() if name[:2] != "__" and name != "_abc_impl"
        )
        return {f".{name}": member for name, member in attributes if not hasattr(type(member), "__get__")}

    def write(self, value: Any, members: Members, view: View) -> None:
        for key, member in members.items():
            type.__delattr__(value, key[1:]) if member is EMPTY else type.__setattr__(value, key[1:], member)


class Functions(Kind):
    """A function of the user's, with the variables of its closure."""

    must_be_built = True

    def members(self, value: Any, view: View) -> Members:
        cells = zip(value.__code__.co_freevars, map(read_cell, value.__closure__ or ()), strict=True)
        found = {f" {name}": content for name, content in cells if content is not EMPTY and name != "__class__"}
        return found | {f".{name}": member for name, member in vars(value).items()} | {"defaults": value.__defaults__}

    def write(self, value: Any, members: Members, view: View) -> None:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if members.get(f" {name}", EMPTY) is not EMPTY:
                cell.cell_contents = members[f" {name}"]
        for key, member in members.items():
            if key[0] == ".":
                set_item(vars(value), key[1:], member)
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
        super().write(value, {key: member for key, member in members.items() if key != ".__kwdefaults__"}, view)

    def make(self, cls: Any, members: Members, view: View) -> Any:
        if members["code"] not in view.codes.by_name:
            return EMPTY
        code, variables = view.codes.by_name[members["code"]]
        cells = [view.cells[key] if key in view.cells else types.CellType() for key in pickle.loads(members["shared"])]
        return types.FunctionType(code, variables, None, None, tuple(cells))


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
        if any(member is EMPTY for member in members.values()):
            return EMPTY
        if ".func" in members:
            return functools.partial(members[".func"], *members[".args"], **members[".keywords"])
        owner = members[".__self__"]
        return getattr(owner, members["name"]) if "name" in members else types.MethodType(members[".__func__"], owner)
