"""Reads from the source which variables the set-up computes from the given state.

A resume restores that state before the set-up runs. So such a variable comes out otherwise than in the first attempt.
"""

import ast
import functools
import linecache
import re
from collections.abc import Callable, Iterator
from types import FrameType

from .walking import Node, Path, Walk, name_of_path


class Derived:
    """Tells whether a path of the walk leads to, or into, such a variable."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._names = walk, set[str]()
        given = {*walk.view.given, *walk.view.optimized}
        self._holders = {node for node in walk.nodes if id(node.value) in given}  # and then all that leads to those
        held_by: dict[Node, list[Node]] = {}
        for node in walk.nodes:
            for member in (member for member in node.members.values() if type(member) is Node):
                held_by.setdefault(member, []).append(node)
        work = list(self._holders)
        while work:
            work += (new := set(held_by.get(work.pop(), ())) - self._holders)
            self._holders |= new

    def __contains__(self, path: Path) -> bool:
        return self._is_within_one(name_of_path(path))

    def read(self, frame: FrameType, depth: int, first_line: int) -> None:
        """Follows a function's statements from this line to the one that is running."""
        keys = ("frame", depth, frame.f_code.co_qualname), ("module", frame.f_globals.get("__name__"))
        scopes = [self._walk.scopes[key] for key in keys if key in self._walk.scopes]
        try:
            module = _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        except SyntaxError:  # The file has been edited since its import.
            return
        lines = range(first_line, frame.f_lineno + 1)
        self._follow(module, lines, lambda name: any(self._holds_state(scope, name) for scope in scopes), False)

    def _follow(self, node: ast.AST, lines: range, holds_state: Callable[[str], bool], is_derived: bool) -> None:
        """What a statement sets is derived if the statement reads the state, or if a condition above it does."""
        children = list(ast.iter_child_nodes(node))
        if getattr(node, "lineno", 0) in lines and not isinstance(node, ast.With):
            names = [name for child in children if isinstance(child, ast.expr) for name in _names_in(child)]
            is_derived |= any(holds_state(name) or self._is_within_one(name) for name, is_set in names if not is_set)
            self._names |= {name for name, is_set in names if is_set and is_derived}
        for child in (child for child in children if not isinstance(child, ast.expr)):
            if getattr(child, "lineno", 0) < lines.stop and getattr(child, "end_lineno", lines.start) >= lines.start:
                self._follow(child, lines, holds_state, is_derived)

    def _holds_state(self, scope: Node, name: str) -> bool:
        """An attribute that the walk does not know, such as a method, counts as its whole object."""
        first, *attributes = name.partition("[")[0].split(".")
        found = scope.members.get(f" {first}")
        for attribute in attributes:
            found = found.members.get(f".{attribute}", found) if type(found) is Node else None
        return type(found) is Node and found in self._holders

    def _is_within_one(self, name: str) -> bool:
        return any(name[: end.start()] in self._names for end in re.finditer(r"[.\[]|$", name))


_parsed = functools.lru_cache(maxsize=8)(ast.parse)  # Each inner fit asks again.


def _names_in(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yields each variable in an expression, with its attributes and constant keys, and whether it is being set."""
    base = node
    while isinstance(base, ast.Attribute) or (isinstance(base, ast.Subscript) and isinstance(base.slice, ast.Constant)):
        base = base.value
    if isinstance(base, ast.Name) and isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        yield ast.unparse(node), isinstance(node.ctx, ast.Store)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_in(child)
