"""One call of a GPU task, shaped like a function so that Prefect can map, name, link and cache it.

What it needs to know of the target is read from the source text, without running any of that.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import keyword
import re
import symtable
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from inspect import Parameter
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy

from ..checkpoints.manager import CheckpointManager
from ..common.metrics import Value, snapshot
from ..common.parsing import parse_python
from ..common.redaction import Redactor, named_as_secrets, secrets_in
from ..errors import GPUSafeError, PayloadError
from ..task.options import TaskOptions
from ..task.payload import Arguments, read_results
from ..task.targets import FunctionTarget, ScriptTarget, TaskTarget, missing_guard

SHORT_TEXT = 200  # characters
_URL_WITH_SECRET = re.compile(r"://([^/]*@|.*\?)")  # a password, or a signature in its query

train: ContextVar[Callable[[Arguments], Any]] = ContextVar("train")  # set by the engine, for one task run

_MODULES_OF_PREFECT = ("prefect.main", "prefect_gpusafe.flow.tasks")
_LOOP_MODULE = "prefect_gpusafe.loop.loop"


@dataclass(frozen=True)
class Source:
    file: Path | None = None
    digest: str | None = None
    signature: inspect.Signature | None = None
    exact: bool = False  # no decorator can have changed the signature
    problem: PayloadError | None = None
    uses: tuple[str, ...] = ()  # the modules of Prefect and of this package that each rank is sure to import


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
        tree = parse_python(text)
        symbols = symtable.symtable(ast.unparse(tree), str(file), "exec").get_symbols()
    except (SyntaxError, ValueError):  # the rank shows it with its traceback
        return Source(file, digest)
    bound = [symbol.get_name() for symbol in symbols if symbol.is_local() or symbol.is_declared_global()]
    name = target.function.partition(".")[0]
    words = ast.dump(tree)
    if name not in bound and not any(trick in words for trick in ("name='*'", "__getattr__", "globals", "exec")):
        return Source(file, digest, problem=target.missing_function(name, bound))
    uses = _MODULES_OF_PREFECT if any(map(_imports_prefect, tree.body)) else ()
    source = Source(file, digest, uses=(*uses, _LOOP_MODULE) if "attr='resumable'" in words else uses)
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


class Call:
    """Gives every argument a name of its own: under `*args`, Prefect would not map over it.

    `parameters` holds them by those names, and calling this object with the same names turns them
    back into what the user wrote.
    """

    def __init__(self, target: TaskTarget, options: TaskOptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.target, self.options = target, options
        self.source = source = self._read_source()
        declared = list(source.signature.parameters.values()) if source.signature else []
        positional = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.turn: tuple[int, ...] = ()  # its place among the calls under its checkpoint_key
        self.parameters: dict[str, Any] = {}
        self._keywords = {name: self._add(name, value) for name, value in kwargs.items()}
        names = positional + [f"arg_{index}" for index in range(len(positional), len(args))]
        self._positions = [self._add(name, value) for name, value in zip(names, args, strict=False)]
        defaults = {  # Only task_run_name="{lr}" needs these. The function applies its defaults itself.
            p.name: p.default
            for p in declared
            if p.default is not p.empty and not isinstance(p.default, Computed) and p.name not in self.parameters
        }
        self.__signature__ = inspect.Signature(
            [Parameter(name, Parameter.KEYWORD_ONLY) for name in self.parameters]
            + [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
        )

    def _read_source(self) -> Source:
        return read_source(self.target)

    def _add(self, name: str, value: object) -> str:
        if not name.isidentifier() or keyword.iskeyword(name):
            name = "arg"
        while name in self.parameters or name in ("self", "wait_for", "return_state", "deferred"):
            name += "_"
        self.parameters[name] = value
        return name

    def __call__(self, /, **parameters: Any) -> Any:
        return train.get()(self.arguments(parameters))

    def arguments(self, parameters: dict[str, Any]) -> Arguments:
        """Returns the arguments as the ranks get them."""
        args = tuple(parameters[name] for name in self._positions)
        return self._for_ranks((args, {name: parameters[alias] for name, alias in self._keywords.items()}))

    def labels(self, args: tuple[Any, ...]) -> list[str]:
        """Returns what to call each positional argument of the ranks, in a message."""
        return self._positions

    def check(self, arguments: Arguments, *, nodes_share_files: bool) -> None:
        """Refuses now what a rank would refuse after the wait for GPUs."""
        source = self.source
        if self.options.runtime_env:  # It may bring other code than the flow sees.
            return
        if source.problem and (source.file or nodes_share_files):
            raise source.problem
        if source.signature and source.exact:
            cast(FunctionTarget, self.target).check_call(source.signature, *arguments)

    def result(self, packed: bytes, checkpoints: CheckpointManager) -> Any:
        results = read_results(packed)
        return results if self.options.results == "all" else results[0]

    def plain_arguments(self, arguments: Arguments) -> dict[str, Value]:
        """Returns the arguments that a checkpoint records: numbers, booleans, and short text that is no secret."""
        named = self._named(arguments)
        numeric = snapshot({name: value for name, value in named.items() if isinstance(value, Real | numpy.bool_)})
        texts = {name: str.__str__(value) for name, value in named.items() if isinstance(value, str)}
        hidden = Redactor([*named_as_secrets(texts), *self.secrets(arguments)])
        short = {name: text for name, text in texts.items() if len(text) <= SHORT_TEXT}
        return numeric | {
            name: text
            for name, text in short.items()
            if not (hidden.finds_a_secret(text) or _URL_WITH_SECRET.search(text))
        }

    def secrets(self, arguments: Arguments) -> tuple[str, ...]:
        return tuple(secrets_in(self._named(arguments)))

    def _named(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self._positions, arguments[0], strict=True)) | arguments[1]

    def module_in_flow(self) -> str | None:
        """Returns the name under which this process has imported the target's file, if it has."""
        name = self.target.flow_module or self.target.module
        if self.target.flow_module:  # On a Ray worker, __main__ is another file.
            file = getattr(sys.modules.get(self.target.flow_module), "__file__", None)
            return name if file and Path(file).absolute() == self.source.file else None
        return name if name in sys.modules else None

    def _for_ranks(self, arguments: Arguments) -> Arguments:
        return arguments


def not_here(*args: Any, **kwargs: Any) -> NoReturn:
    raise GPUSafeError(
        "A GPU task runs its function on ranks, so .delay(), .serve() and the .fn of a text target cannot run it. "
        "Call the task or .submit() it. To test its target without Ray, import that function and call it."
    )
