"""Reads from the source which variables the code computes from the given state.

A resume restores that state before those lines run again. So such a variable comes out otherwise than it first did.
"""

import ast
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from .syntax import names_in, parsed
from .walking import Node, Walk, name_of_path


class Derived:
    """Tells by its name whether a value is such a variable, or lies within one. It errs towards yes."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._names = walk, set[str]()
        self._scopes: list[Node] = []  # those of the function that is being read
        given = {*walk.view.given, *walk.view.optimized}
        self._given = [node for node in walk.nodes if id(node.value) in given]
        self._holders = _leading_to(self._given, walk, lambda _: True)

    def __contains__(self, name: str) -> bool:
        return any(name[: end.start()] in self._names for end in re.finditer(r"[.\[]|$", name))

    def read(self, frame: FrameType, depth: int, first_line: int) -> None:
        """Follows a function's statements from this line to the one that is running."""
        keys = ("frame", depth, frame.f_code.co_qualname), ("module", frame.f_globals.get("__name__"))
        self._scopes = [self._walk.scopes[key] for key in keys if key in self._walk.scopes]
        if module := parsed(frame.f_code, frame.f_globals):
            self._follow(module, range(first_line, frame.f_lineno + 1), False)

    def _follow(self, node: ast.AST, lines: range, is_derived: bool) -> None:
        children = list(ast.iter_child_nodes(node))
        if getattr(node, "lineno", 0) in lines and not isinstance(node, ast.With):
            is_derived = self._note([child for child in children if isinstance(child, ast.expr)], is_derived)
        for child in (child for child in children if not isinstance(child, ast.expr)):
            if getattr(child, "lineno", 0) < lines.stop and getattr(child, "end_lineno", lines.start) >= lines.start:
                self._follow(child, lines, is_derived)

    def _note(self, statement: list[ast.expr], is_derived: bool) -> bool:
        """What a statement sets is derived if it reads the state, or if a condition above it does."""
        names = [name for part in statement for name in names_in(part)]
        is_derived |= any(self._reads_state(name) for name, is_set in names if not is_set)
        self._add(name for name, is_set in names if is_set and is_derived)
        return is_derived

    def _add(self, names: Iterable[str]) -> None:
        """A walk knows an object by its shortest path, so a method's `self.score` may be `trainer.score`."""
        for name in list(names):
            variable = re.split(r"[.\[]", name)[0]
            others = (name_of_path(node.path) + name.removeprefix(variable) for node, _ in self._look_up(variable))
            self._names |= {name, *others}

    def _reads_state(self, name: str) -> bool:
        """An attribute that the walk does not know, such as a method, counts as its whole object."""
        return name in self or any(node in self._holders for node, _ in self._look_up(name))

    def _look_up(self, name: str) -> Iterator[tuple[Node, str | None]]:
        """Yields the object that a name leads to, with the first attribute of it that the walk does not know."""
        first, *attributes = name.partition("[")[0].split(".")
        for scope in self._scopes:
            found, unknown = scope.members.get(f" {first}"), None
            for attribute in attributes:
                if type(found) is Node and f".{attribute}" not in found.members:
                    unknown = attribute
                    break
                found = found.members[f".{attribute}"] if type(found) is Node else None
            if type(found) is Node:
                yield found, unknown


class FromWeights(Derived):
    """Knows the results that statements compute from the weights themselves, such as a score. It errs towards no."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        weights = [node for node in self._given if isinstance(node.value, torch.nn.Module | torch.Tensor)]
        self._with_weights = _leading_to(weights, walk, lambda node: not _is_for_settings(node.value))

    def _note(self, statement: list[ast.expr], is_derived: bool) -> bool:
        """A statement also sets what it fills, as by `append`. An object that holds the state is no result."""
        match statement:
            case [ast.Tuple(elts=targets, ctx=ast.Store()), ast.Tuple(elts=values)] if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._note(list(pair), False)
                return False
        names = [name for part in statement for name in names_in(part)]
        if any(self._reads_state(name) for name, is_set in names if not is_set):
            changed = [name for name, is_set in names if is_set] + [
                name for part in statement for name in _filled(part)
            ]
            self._add(name for name in changed if not self._is_a_holder(name))
        return False

    def _is_a_holder(self, name: str) -> bool:
        """An item that is being set, as `self.scores["first"]`, is not its container."""
        found = self._look_up(name) if "[" not in name else ()
        return any(node in self._holders and not unknown for node, unknown in found)

    def _reads_state(self, name: str) -> bool:
        found = self._look_up(name)
        return name in self or any(node in self._with_weights and self._reaches(node, more) for node, more in found)

    def _reaches(self, node: Node, method: str | None, seen: frozenset[str] = frozenset()) -> bool:
        """Returns whether a method of an object with weights may use them, going by the attributes that it names."""
        function: Any = getattr(type(node.value), method or "", None)
        code = getattr(inspect.unwrap(getattr(function, "fget", function)), "__code__", None)
        if not code or node in self._given:
            return True
        names = set(_attributes_in(code)) - seen
        inner = (name for name in names if inspect.isfunction(getattr(type(node.value), name, None)))
        members = (node.members.get(f".{name}") for name in names)
        return any(type(member) is Node and member in self._with_weights for member in members) or any(
            self._reaches(node, name, seen | names) for name in inner
        )


def _leading_to(nodes: Iterable[Node], walk: Walk, passes: Callable[[Node], bool]) -> set[Node]:
    """Returns these nodes, and all that lead to one through nodes that pass."""
    held_by: dict[Node, list[Node]] = {}
    for node in filter(passes, walk.nodes):
        for member in (member for member in node.members.values() if type(member) is Node):
            held_by.setdefault(member, []).append(node)
    found = set(work := list(nodes))
    while work:
        work += (new := set(held_by.get(work.pop(), ())) - found)
        found |= new
    return found


def _is_for_settings(value: object) -> bool:
    """An optimizer, its group or a loader may lead to the weights, but the code reads a rate or a length from it."""
    return isinstance(value, torch.optim.Optimizer | DataLoader) or (isinstance(value, dict) and "params" in value)


def _filled(part: ast.expr) -> Iterator[str]:
    match part:
        case ast.Subscript(value=base, ctx=ast.Store()) if not isinstance(part.slice, ast.Constant):
            yield from (name for name, _ in itertools.islice(names_in(base), 1))
        case ast.Call(func=ast.Attribute(value=base, attr="append" | "extend" | "insert" | "update" | "add")):
            yield from (name for name, _ in itertools.islice(names_in(base), 1))


def _attributes_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _attributes_in(inner) if isinstance(inner, CodeType) else ()
