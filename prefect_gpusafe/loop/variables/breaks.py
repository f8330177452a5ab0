"""Reads from the source what a `break` from an iterator is meant to end, so that a later call knows where to go on."""

import ast
import enum
import functools
from collections.abc import Iterable, Iterator

from .syntax import names_in


class Ends(enum.StrEnum):
    PASS = enum.auto()  # It caps each pass, as after `if index >= batches_per_epoch`.
    TRAINING = enum.auto()  # It caps the steps of all passes together, as after `if loop.step >= max_steps`.


class _Count(enum.Flag):
    """What an expression follows from. A setting follows from none of these."""

    OF_PASS = enum.auto()  # the items of this pass
    OF_EPOCHS = enum.auto()
    OF_TRAINING = enum.auto()
    OTHER = enum.auto()  # anything else that the steps change, such as a loss


@functools.lru_cache(maxsize=64)
def what_break_ends(module: ast.Module | None, line: int) -> Ends | None:
    """`line` is that of the `break`, or of its `for`. It returns None where the conditions do not say."""
    found = set()
    for path in _paths_to_breaks(module, line) if module else ():
        *outer, at = (n for n, node in enumerate(path) if isinstance(node, ast.For | ast.While | ast.FunctionDef))
        if isinstance(loop := path[at], ast.For) and line in (loop.lineno, getattr(path[-1], "lineno", None)):
            counts = _Counts(loop, path[outer[-1]] if outer else module or loop)
            tests = [node.test for node in path[at:] if isinstance(node, ast.If)]
            found.add(_verdict({counts.of(side) for test in tests for side in _sides(test)} - {_Count(0)}))
    return found.pop() if len(found) == 1 else None


def _verdict(sides: set[_Count]) -> Ends | None:
    if sides == {_Count.OF_TRAINING}:
        return Ends.TRAINING
    caps = ({_Count.OF_PASS}, {_Count.OF_PASS, _Count.OF_EPOCHS}, {_Count.OF_TRAINING, _Count.OF_EPOCHS})
    return Ends.PASS if sides in caps else None


class _Counts:
    def __init__(self, loop: ast.For, around: ast.AST) -> None:
        """`around` is the loop or the function that makes each pass."""
        assignments = [node for node in ast.walk(around) if isinstance(node, ast.Assign)]
        reset = _set_in(node for node in assignments if node.lineno < loop.lineno and _is_constant(node.value))
        self._kinds = dict.fromkeys(_set_in([around.target] if isinstance(around, ast.For) else []), _Count.OF_EPOCHS)
        self._kinds |= dict.fromkeys(_set_in([loop]), _Count.OTHER)
        self._kinds |= dict.fromkeys(_set_in([loop.target]), _Count.OTHER if _has_own_start(loop) else _Count.OF_PASS)
        for name in _set_in(node for node in ast.walk(loop) if isinstance(node, ast.AugAssign)):
            self._kinds[name] = _Count.OF_PASS if name in reset else _Count.OF_TRAINING
        for node in (node for node in loop.body if isinstance(node, ast.Assign)):  # as in `step = epoch * n + index`
            if not any(isinstance(inner, ast.Call) and ast.unparse(inner.func) != "len" for inner in ast.walk(node)):
                self._kinds |= dict.fromkeys(_set_in([node]), self.of(node.value))

    def of(self, expression: ast.expr) -> _Count:
        found = _Count(0)
        for name, _ in names_in(expression):
            found |= _Count.OF_TRAINING if name.endswith(".step") else self._kinds.get(name, _Count(0))
        if found == _Count.OF_PASS | _Count.OF_EPOCHS:
            found = _Count.OF_TRAINING
        is_periodic = any(isinstance(node, ast.Mod) for node in ast.walk(expression))
        return _Count.OF_PASS if is_periodic and found == _Count.OF_TRAINING else found


def _paths_to_breaks(node: ast.AST, line: int) -> Iterator[list[ast.AST]]:
    """Yields the nodes that lead to each `break` within the statement of this line."""
    if isinstance(node, ast.Break):
        yield [node]
    for child in ast.iter_child_nodes(node):
        if getattr(node, "lineno", 0) >= line or getattr(child, "lineno", 0) <= line <= getattr(
            child, "end_lineno", line
        ):
            yield from ([node, *path] for path in _paths_to_breaks(child, line))


def _sides(test: ast.expr) -> Iterator[ast.expr]:
    if isinstance(test, ast.BoolOp):
        yield from (side for part in test.values for side in _sides(part))
    else:
        yield from (test.left, *test.comparators) if isinstance(test, ast.Compare) else (test,)


def _set_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name, is_set in names_in(node) if is_set}


def _is_constant(value: ast.expr) -> bool:
    return all(map(_is_constant, value.elts)) if isinstance(value, ast.Tuple) else isinstance(value, ast.Constant)


def _has_own_start(loop: ast.For) -> bool:
    """Returns whether an `enumerate` counts on from a variable."""
    calls = (
        node for node in ast.walk(loop.iter) if isinstance(node, ast.Call) and ast.unparse(node.func) == "enumerate"
    )
    starts = (start for call in calls for start in (*call.args[1:], *(keyword.value for keyword in call.keywords)))
    return not all(map(_is_constant, starts))
