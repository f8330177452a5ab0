"""Reads the source of the user's functions, and the variables in an expression."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ...common.parsing import parse_python


def parsed(code: CodeType, module_globals: dict[str, Any] | None) -> ast.Module | None:
    """Returns None where the file has been edited since its import, and no longer parses."""
    return _parsed("".join(linecache.getlines(code.co_filename, module_globals)))


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module | None:
    try:
        return parse_python(source)
    except SyntaxError:
        return None


def names_in(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yields each variable in an expression, with its attributes and constant keys, and whether it is being set."""
    base = node
    while isinstance(base, ast.Attribute) or (isinstance(base, ast.Subscript) and isinstance(base.slice, ast.Constant)):
        base = base.value
    if isinstance(base, ast.Name) and isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        yield ast.unparse(node), isinstance(node.ctx, ast.Store)
    else:
        for child in ast.iter_child_nodes(node):
            yield from names_in(child)
