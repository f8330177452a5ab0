"""GPU tasks: Prefect tasks that hold only a reference to their code."""

import copy
import hashlib
import inspect
import os
from collections.abc import Callable
from typing import Any, NoReturn

from prefect import Task
from prefect.context import FlowRunContext
from prefect.utilities.callables import get_call_parameters
from prefect.utilities.visualization import get_task_viz_tracker

from ..errors import GPUSafeError, suggestion
from ..options import TaskOptions
from ..targets import FunctionTarget, ScriptTarget, TaskTarget
from .call import Call, not_here
from .runner import GPUSafeTaskRunner
from .scripts import ScriptCall

_PREFECT_OPTIONS = [name for name in inspect.signature(Task.__init__).parameters if name not in ("self", "fn")]


def gpu_task(target: str | os.PathLike[str] | Callable[..., Any], **options: Any) -> "GPUTask":
    """A Prefect task that runs `target` once on each rank, and gives rank 0's result.

    The target is "package.module:function", "package.module.function", "path/file.py:function" or an
    importable function. The options are those of `prefect.task`, and `workers`, `gpus_per_worker` and
    the others in docs/reference.md.
    """
    function = target.fn if isinstance(target, Task) else target
    task = GPUTask(FunctionTarget.of(function), options)
    task._target_function = function if callable(function) else None
    return task


def gpu_script(script: str | os.PathLike[str], **options: Any) -> "GPUTask":
    """A Prefect task that runs a file or a module on each rank, as torchrun would.

    The call's arguments are the script's argv. The result is a `ScriptResult`. The options are those
    of `gpu_task`, but for `preload`, `backend` and `collective_timeout_seconds`: a script gets a new
    Python, and makes its own group.
    """
    return ScriptTask(ScriptTarget.of(script), options)


class GPUTask(Task[..., Any]):
    _call_type = Call
    _target_function: Callable[..., Any] | None = None  # for a rank that finds this task under the target's name

    def __init__(self, target: TaskTarget, options: dict[str, Any]) -> None:
        for name in options.keys() - TaskOptions.model_fields.keys() - set(_PREFECT_OPTIONS):
            near = suggestion(name, [*TaskOptions.model_fields, *_PREFECT_OPTIONS])
            raise TypeError(f"A GPU task has no option {name!r}.{near} See docs/reference.md for them all.")
        if not target.has_folder and (options.get("cwd") or options.get("resume_args")):
            raise TypeError("cwd and resume_args are for gpu_script. A function has its arguments, and current_rank().")
        self.target, self._options = target, options
        self.spec = TaskOptions(**{name: value for name, value in options.items() if name in TaskOptions.model_fields})
        given = {name: value for name, value in options.items() if name in _PREFECT_OPTIONS}
        given["name"] = given.get("name") or target.short_name
        given["description"] = given.get("description") or f"Runs `{target}` on each rank."
        super().__init__(not_here, **given)
        self.__name__ = self.__qualname__ = target.short_name
        self.task_key = f"{target.short_name}-{hashlib.sha256(str(target).encode()).hexdigest()[:8]}"
        self.source_code = str(target)

    def with_options(self, **options: Any) -> "GPUTask":
        """A copy with other options, Prefect's or this package's."""
        hooks = {  # these include the ones that were added by decorator
            f"on_{event}": list(getattr(self, f"on_{event}_hooks"))
            for event in ("completion", "failure", "running", "rollback", "commit")
        }
        prefects = inspect.signature(Task.with_options).parameters  # for some of which None means "as before"
        changes = {k: v for k, v in options.items() if v is not None or k not in prefects or prefects[k].default}
        task = type(self)(self.target, self._options | hooks | changes)
        task._target_function = self._target_function
        return task

    def __getstate__(self) -> dict[str, Any]:
        # Ordinary tasks take the flow, and so its GPU tasks, to Ray workers, which must not import the target.
        return self.__dict__ | {"_target_function": None}

    def __call__(self, /, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any) -> Any:
        task, parameters = self._bind(args, kwargs)
        if get_task_viz_tracker():
            return Task.__call__(task, **parameters)
        parameters = get_call_parameters(task.fn, (), parameters)
        runner = getattr(FlowRunContext.get(), "task_runner", None)
        if isinstance(runner, GPUSafeTaskRunner):
            return runner.call(task, parameters, wait_for, return_state)
        with GPUSafeTaskRunner() as runner:
            return runner.call(task, parameters, wait_for, return_state)

    def submit(self, /, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any) -> Any:
        self._require_runner("submit")
        task, parameters = self._bind(args, kwargs)
        return Task.submit(task, return_state=return_state, wait_for=wait_for, **parameters)

    def map(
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

    def apply_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        not_here()

    def serve(self) -> NoReturn:
        not_here()

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["GPUTask", dict[str, Any]]:
        """A copy for one call, with that call's signature and with the source as it is now."""
        task = copy.copy(self)
        task.fn = call = self._call_type(self.target, self.spec, args, kwargs)
        task.source_code = repr((str(self.target), call.source.digest, self.spec.identity()))
        if self.spec.time_budget_seconds:  # a result that it cut short is no answer to a call with more time
            task.source_code += f" within {self.spec.time_budget_seconds} s"
        return task, call.parameters

    def _require_runner(self, method: str) -> None:
        context = FlowRunContext.get()
        if not (context and isinstance(context.task_runner, GPUSafeTaskRunner)):
            found = f"this flow has a {type(context.task_runner).__name__}" if context else "this is outside a flow"
            raise GPUSafeError(
                f"{self.name}.{method}() needs @flow(task_runner=GPUSafeTaskRunner()), which subflows do not "
                f"inherit, but {found}. Set that runner, or call the task directly."
            )


class ScriptTask(GPUTask):
    _call_type = ScriptCall

    def __init__(self, target: TaskTarget, options: dict[str, Any]) -> None:
        if options.get("backend") or "collective_timeout_seconds" in options:
            raise TypeError("A script makes its own process group, so set the backend and its timeout there.")
        if options.get("preload"):
            raise TypeError("A script gets a new Python, which preload cannot reach. Leave it out, or use gpu_task.")
        super().__init__(target, options)
