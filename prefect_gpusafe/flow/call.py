"""One call of a GPU task, shaped like a function so that Prefect can map, name, link and cache it."""

import inspect
import keyword
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from inspect import Parameter
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy

from ..checkpoints.manager import CheckpointManager
from ..common.metrics import Value, snapshot
from ..common.redaction import named_as_secrets
from ..errors import GPUSafeError
from ..task.options import TaskOptions
from ..task.payload import Arguments, read_results
from ..task.targets import FunctionTarget, TaskTarget
from .source import Computed, Source, read_source

SHORT_TEXT = 200  # characters
_URL_WITH_SECRET = re.compile(r"://([^/]*@|.*\?)")  # a password, or a signature in its query

train: ContextVar[Callable[[Arguments], Any]] = ContextVar("train")  # set by the engine, for one task run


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
        named = dict(zip(self._positions, arguments[0], strict=True)) | arguments[1]
        numeric = snapshot({name: one for name, one in named.items() if isinstance(one, Real | numpy.bool_)})
        texts = {name: str.__str__(one) for name, one in named.items() if isinstance(one, str)}
        hidden = named_as_secrets(texts)
        short = {name: text for name, text in texts.items() if len(text) <= SHORT_TEXT and text not in hidden}
        return numeric | {name: text for name, text in short.items() if not _URL_WITH_SECRET.search(text)}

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
