"""Learns what it can about a target from its source text, in the flow process, without running any of it."""

import ast
import contextlib
import functools
import hashlib
import inspect
import symtable
from dataclasses import dataclass, replace
from inspect import Parameter
from pathlib import Path

from ..errors import PayloadError
from ..task.targets import ScriptTarget, TaskTarget, missing_guard


@dataclass(frozen=True)
class Source:
    file: Path | None = None
    digest: str | None = None
    signature: inspect.Signature | None = None
    exact: bool = False  # no decorator can have changed the signature
    problem: PayloadError | None = None
    imports_prefect: bool = False


class Computed:
    """A default that only running the module would give."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def read_source(target: TaskTarget) -> Source:
    try:
        file = target.locate()
    except PayloadError as problem:
        return Source(problem=problem)
    return _parse(target, file, file.read_bytes()) if file else Source()


@functools.lru_cache(maxsize=32)
def _parse(target: TaskTarget, file: Path, text: bytes) -> Source:
    digest = hashlib.sha256(text).hexdigest()
    if isinstance(target, ScriptTarget):
        return Source(file, digest)
    try:
        tree = ast.parse(text)
        symbols = symtable.symtable(ast.unparse(tree), str(file), "exec").get_symbols()
    except (SyntaxError, ValueError):  # the rank shows it with its traceback
        return Source(file, digest)
    bound = [symbol.get_name() for symbol in symbols if symbol.is_local() or symbol.is_declared_global()]
    name = target.function.partition(".")[0]
    words = ast.dump(tree)
    if name not in bound and not any(trick in words for trick in ("name='*'", "__getattr__", "globals", "exec")):
        return Source(file, digest, problem=target.missing_function(name, bound))
    source = Source(file, digest, imports_prefect=any(map(_imports_prefect, tree.body)))
    if target.flow_module == "__main__" and not _may_have_guard(tree, words):
        return replace(source, problem=missing_guard(file))
    named = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    named = [node for node in named if node.name == target.function]
    if not (definitions := [node for node in named if node in tree.body]):
        return source
    rebound = f"Name(id={name!r}, ctx=Store())" in words or len(named) > 1
    decorated = not all(map(_is_gpu_task, definitions[-1].decorator_list))
    return replace(source, signature=_signature(definitions[-1].args), exact=not (decorated or rebound))


def _imports_prefect(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom) and statement.module == "prefect_gpusafe":
        return any(alias.name in ("gpu_task", "gpu_script", "GPUSafeTaskRunner") for alias in statement.names)
    if isinstance(statement, ast.ImportFrom):
        return (statement.module or "").partition(".")[0] == "prefect"
    return isinstance(statement, ast.Import) and any(alias.name == "prefect" for alias in statement.names)


def _may_have_guard(tree: ast.Module, words: str) -> bool:
    """A running script without any would run again on import. Where this is in doubt, the rank finds out."""
    return "'__main__'" in words or any(isinstance(statement, ast.If) for statement in tree.body)


def _is_gpu_task(decorator: ast.expr) -> bool:
    return ast.unparse(getattr(decorator, "func", decorator)).rpartition(".")[2] == "gpu_task"


def _signature(arguments: ast.arguments) -> inspect.Signature:
    positional = [(arg, Parameter.POSITIONAL_ONLY) for arg in arguments.posonlyargs]
    either = [(arg, Parameter.POSITIONAL_OR_KEYWORD) for arg in arguments.args]
    defaults = [None] * (len(positional) + len(either) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        Parameter(arg.arg, kind, default=_default(default))
        for (arg, kind), default in zip([*positional, *either], defaults, strict=True)
    ]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    for arg, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(Parameter(arg.arg, Parameter.KEYWORD_ONLY, default=_default(default)))
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)


def _default(node: ast.expr | None) -> object:
    if node is None:
        return Parameter.empty
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return Computed(ast.unparse(node))
