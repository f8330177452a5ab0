"""GPU tasks: Prefect tasks that hold only a reference to their code."""

import contextlib
import copy
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, ParamSpec, Protocol, TypeVar, Unpack, overload

from prefect import Task
from prefect.context import FlowRunContext
from prefect.utilities.callables import get_call_parameters
from prefect.utilities.visualization import get_task_viz_tracker

from ..controller.rehearsal import Rehearsal
from ..errors import GPUSafeError, suggestion
from ..task.options import TaskOptions
from ..task.targets import FunctionTarget, ScriptTarget, TaskTarget
from .call import Call, not_here
from .identity import next_turn
from .runner import GPUSafeTaskRunner
from .scripts import ScriptCall, ScriptResult
from .task_types import AllOptions, FunctionOptions, ScriptOptions, TaskSignatures

P = ParamSpec("P")
R = TypeVar("R")
_First = Literal["first"]
_All = Literal["all"]

_AS_DECORATOR = object()
_PREFECT_OPTIONS = [name for name in inspect.signature(Task.__init__).parameters if name not in ("self", "fn")]


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> "GPUTask[P, R]": ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> "GPUTask[P, R]": ...


class _DecoratorForAll(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> "GPUTask[P, list[R]]": ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> "GPUTask[P, list[R]]": ...


@overload
def gpu_task(*, results: _First = ..., **options: Unpack[FunctionOptions]) -> _Decorator: ...
@overload
def gpu_task(*, results: _All, **options: Unpack[FunctionOptions]) -> _DecoratorForAll: ...
@overload
def gpu_task(
    target: str | os.PathLike[str], *, results: _First | _All = ..., **options: Unpack[FunctionOptions]
) -> "GPUTask[..., Any]": ...
@overload
def gpu_task(
    target: Callable[P, Coroutine[Any, Any, R]], *, results: _First = ..., **options: Unpack[FunctionOptions]
) -> "GPUTask[P, R]": ...
@overload
def gpu_task(
    target: Callable[P, Coroutine[Any, Any, R]], *, results: _All, **options: Unpack[FunctionOptions]
) -> "GPUTask[P, list[R]]": ...
@overload
def gpu_task(
    target: Callable[P, R], *, results: _First = ..., **options: Unpack[FunctionOptions]
) -> "GPUTask[P, R]": ...
@overload
def gpu_task(target: Callable[P, R], *, results: _All, **options: Unpack[FunctionOptions]) -> "GPUTask[P, list[R]]": ...
def gpu_task(target: Any = _AS_DECORATOR, **options: Any) -> Any:
    """Makes a Prefect task that runs a function once on each rank, with its GPU set and its process group ready.

    Args:
        target: A function at the top level of a file, "package.module:function" or "path/file.py:function".
            Text keeps the function's imports out of the flow's process. Without a target, this is a decorator.
        workers: The number of ranks, or (least, most) for a gang that shrinks and grows.
        gpus_per_worker: A whole number, a fraction, 0 for CPU, or "auto".
        results: "first" gives rank 0's return value, and "all" a list of every rank's.
        time_budget_seconds: After this long the ranks save and stop, and their result is a success.
        checkpoint_key: A name under which later flow runs resume.
        options: Those of `prefect.task`, such as `retries`, and the others in docs/reference.md.

    Example:
        @gpu_task(workers=4, retries=3)
        def train(lr: float) -> float:
            me = current_rank()
            ...

        @flow(task_runner=GPUSafeTaskRunner())
        def retrain():
            return train.submit(lr=0.1).result()
    """
    if target is _AS_DECORATOR:
        return functools.partial(gpu_task, **options)
    if isinstance(target, GPUTask):
        return target.with_options(**options)
    function = target.fn if isinstance(target, Task) else target
    return GPUTask(FunctionTarget.of(function), options, function if callable(function) else not_here)


def gpu_script(script: str | os.PathLike[str], **options: Unpack[ScriptOptions]) -> "GPUTask[..., ScriptResult]":
    """Makes a Prefect task that runs a file or a module on each rank, as torchrun would.

    Args:
        script: "train.py" or "package.module". The call's arguments are its argv.
        integration: "huggingface" or "lightning" makes a script resume without any edit.
        cwd: Its working folder.
        resume_args: Added to its arguments when an earlier attempt has left files in `FOLDER`.
        options: Those of `gpu_task`, except `results`, `preload`, `backend` and `collective_timeout_seconds`.

    Example:
        finetune = gpu_script("run_clm.py", workers=8, retries=3, integration="huggingface")
        finetune.submit("--output_dir", FOLDER / "out")
    """
    return ScriptTask(ScriptTarget.of(script), dict(options))


class GPUTask(TaskSignatures[P, R]):
    """A Prefect task whose body runs on ranks. Get it from `gpu_task` or `gpu_script`."""

    _call_type = Call

    def __init__(self, target: TaskTarget, options: dict[str, Any], function: Callable[..., Any] = not_here) -> None:
        for name in options.keys() - TaskOptions.model_fields.keys() - set(_PREFECT_OPTIONS):
            near = suggestion(name, [*TaskOptions.model_fields, *_PREFECT_OPTIONS])
            raise TypeError(f"A GPU task has no option {name!r}.{near} See docs/reference.md for them all.")
        if not target.has_folder and (options.get("cwd") or options.get("resume_args")):
            raise TypeError("cwd and resume_args are for gpu_script. A function has its arguments, and current_rank().")
        self.target, self._options = target, options
        self.spec = TaskOptions(**{name: value for name, value in options.items() if name in TaskOptions.model_fields})
        given = {name: value for name, value in options.items() if name in _PREFECT_OPTIONS}
        given["name"] = given.get("name") or target.short_name
        given["description"] = given.get("description") or inspect.getdoc(function) or f"Runs `{target}` on each rank."
        super().__init__(not_here, **given)
        self.fn, self.__doc__ = function, given["description"]
        self.__name__ = self.__qualname__ = target.short_name
        self.task_key = f"{target.short_name}-{hashlib.sha256(str(target).encode()).hexdigest()[:8]}"
        self.source_code = str(target)

    @overload  # type: ignore[override]
    def with_options(self, **options: Unpack[AllOptions]) -> "GPUTask[P, R]": ...
    @overload
    def with_options(self, *, results: _First | _All, **options: Unpack[AllOptions]) -> "GPUTask[P, Any]": ...
    def with_options(self, **options: Any) -> Any:
        """Returns a copy with other options, Prefect's or this package's."""
        hooks = {  # these include the ones that were added by decorator
            f"on_{event}": list(getattr(self, f"on_{event}_hooks"))
            for event in ("completion", "failure", "running", "rollback", "commit")
        }
        prefects = inspect.signature(Task.with_options).parameters  # For some of these, None means "as before".
        changes = {k: v for k, v in options.items() if v is not None or k not in prefects or prefects[k].default}
        return type(self)(self.target, self._options | hooks | changes, self.fn)

    def rehearse(
        self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, *, steps: int = 20
    ) -> Rehearsal:
        """Runs the first steps of a call undisturbed and with real restarts, and compares them step by step.

        It works in a flow and outside one. It leaves no checkpoint, and does not run the code after the loop.

        Example:
            def test_it_survives_the_night():
                rehearsal = train.rehearse((0.001,), steps=20)
                assert rehearsal.same, rehearsal
        """
        if not isinstance(args, tuple | list):
            raise TypeError(f"rehearse() takes the call's arguments as a tuple. Write rehearse(({args!r:.40},)).")
        call = self._call_type(self.target, self.spec, tuple(args), dict(kwargs or {}))
        with _runner() as runner:
            return runner.rehearse(call, steps)

    def __getstate__(self) -> dict[str, Any]:
        # Ordinary tasks take the flow, and so its GPU tasks, to Ray workers, which must not import the target.
        return self.__dict__ if isinstance(self.fn, Call) else self.__dict__ | {"fn": not_here}

    def _call(self, /, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any) -> Any:
        task, parameters = self._bind(args, kwargs)
        if get_task_viz_tracker():
            return Task.__call__(task, **parameters)
        parameters = get_call_parameters(task.fn, (), parameters)
        with _runner() as runner:
            return runner.call(task, parameters, wait_for, return_state)

    def _submit(self, /, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any) -> Any:
        self._require_runner("submit")
        task, parameters = self._bind(args, kwargs)
        future = Task.submit(task, wait_for=wait_for, **parameters)
        if return_state:  # Prefect has deprecated its own option, which does the same.
            future.wait()
        return future.state if return_state else future

    def _map(
        self, /, *args: Any, return_state: bool = False, wait_for: Any = None, deferred: bool = False, **kwargs: Any
    ) -> Any:
        if deferred:
            not_here()
        self._require_runner("map")
        if self.spec.checkpoint_key:
            raise GPUSafeError(
                "Mapped calls would resume from each other under one checkpoint_key. Leave it out, or "
                "submit each call as task.with_options(checkpoint_key=...).submit(...)."
            )
        task, parameters = self._bind(args, kwargs)
        return Task.map(task, return_state=return_state, wait_for=wait_for, **parameters)

    if not TYPE_CHECKING:  # their types are in TaskSignatures
        __call__, submit, map = _call, _submit, _map

    def apply_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        not_here()

    def serve(self) -> NoReturn:
        not_here()

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Task[..., Any], dict[str, Any]]:
        """Returns a copy for one call, with that call's signature and with the source as it is now."""
        task: Task[..., Any] = copy.copy(self)
        task.fn = call = self._call_type(self.target, self.spec, args, kwargs)
        call.turn = next_turn(self.spec.checkpoint_key)  # A call that Prefect's cache answers counts too.
        task.source_code = repr((str(self.target), call.source.digest, self.spec.identity()))
        if self.spec.time_budget_seconds:  # a result that it cut short is no answer to a call with more time
            task.source_code += f" within {self.spec.time_budget_seconds} s"
        if self.spec.results == "all":
            task.source_code += " of all ranks"
        return task, call.parameters

    def _require_runner(self, method: str) -> None:
        context = FlowRunContext.get()
        if not (context and isinstance(context.task_runner, GPUSafeTaskRunner)):
            found = f"this flow has a {type(context.task_runner).__name__}" if context else "this is outside a flow"
            raise GPUSafeError(
                f"{self.name}.{method}() needs @flow(task_runner=GPUSafeTaskRunner()), which subflows do not "
                f"inherit, but {found}. Set that runner, or call the task directly."
            )


def _runner() -> contextlib.AbstractContextManager[GPUSafeTaskRunner]:
    """Returns the flow's runner, or else a new one for this call alone."""
    runner = getattr(FlowRunContext.get(), "task_runner", None)
    return contextlib.nullcontext(runner) if isinstance(runner, GPUSafeTaskRunner) else GPUSafeTaskRunner()


class ScriptTask(GPUTask[..., ScriptResult]):
    _call_type = ScriptCall

    def __init__(self, target: TaskTarget, options: dict[str, Any], function: Callable[..., Any] = not_here) -> None:
        if "results" in options:
            raise TypeError("A script returns nothing, so leave results out. Its ranks can write to FOLDER.")
        if options.get("backend") or "collective_timeout_seconds" in options:
            raise TypeError("A script makes its own process group, so set the backend and its timeout there.")
        if options.get("preload"):
            raise TypeError("A script gets a new Python, which preload cannot reach. Leave it out, or use gpu_task.")
        super().__init__(target, options)
