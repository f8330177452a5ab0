"""Gives a rank's code the context of its task run, once that code has imported Prefect and asks for one.

The run's logger writes to the rank's output, which the node and the flow redact and limit. So it needs no API.
"""

import contextlib
import functools
import json
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..common.redaction import share_secret
from .context import RankContext
from .importing import after_import

parameters: dict[str, Any] = {}  # the arguments of the target's call, by name


def provide_context(context: RankContext) -> None:
    if described := context.assignment.attempt.prefect_context:
        after_import("prefect.context", lambda: _fall_back_on(functools.partial(_contexts, described), context))
    after_import("prefect.main", _log_to_output)


def _fall_back_on(build: Callable[[], dict[type, Any]], context: RankContext) -> None:
    """A context variable would reach neither other threads nor the code that is importing Prefect now."""
    module, lock, built = sys.modules["prefect.context"], threading.RLock(), list[dict[type, Any]]()

    def get(kind: Any) -> Any:
        with lock:
            if not built:
                built.append({})  # Building one asks for the context too.
                built[0] = build()
        return kind.__var__.get(None) or built[0].get(kind)

    module.FlowRunContext.get = module.TaskRunContext.get = classmethod(get)
    _learn_secrets(context)
    after_import("prefect.client.schemas.actions", lambda: _hide_secrets(context, "client.schemas.actions", "Artifact"))
    after_import("prefect.events.schemas.events", lambda: _hide_secrets(context, "events.schemas.events", "Event"))


def _contexts(described: str) -> dict[type, Any]:
    import prefect.main
    from prefect.client.schemas.objects import FlowRun, TaskRun
    from prefect.context import FlowRunContext, TaskRunContext
    from prefect.results import ResultStore
    from prefect.task_runners import ThreadPoolTaskRunner

    run = json.loads(described)
    shared: dict[str, Any] = {"client": prefect.main.get_client(sync_client=True), "result_store": ResultStore()}
    task, task_run = prefect.main.Task(_elsewhere, name=run["task"]), TaskRun.model_validate(run["task_run"])
    contexts: dict[type, Any] = {TaskRunContext: TaskRunContext(task=task, task_run=task_run, parameters={}, **shared)}
    vars(contexts[TaskRunContext])["parameters"] = parameters
    if run["flow_run"]:
        flow_run, runner = FlowRun.model_validate(run["flow_run"]), ThreadPoolTaskRunner[Any]()
        # Entering it is refused while the target is imported. `list_checkpoints` takes the storage from it.
        vars(runner).update(_started=True, storage=run["storage"])
        flow = prefect.main.Flow(_elsewhere, name=run["flow"], version=flow_run.flow_version)
        contexts[FlowRunContext] = FlowRunContext(
            flow=flow, flow_run=flow_run, parameters=flow_run.parameters, task_runner=runner, detached=True, **shared
        )
    return contexts


def _elsewhere() -> None:
    """Stands for the function of the flow and of the task."""


def _log_to_output() -> None:
    from prefect.logging.handlers import APILogHandler

    root, output = logging.getLogger(), logging.StreamHandler()
    output.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    root.handlers = [handler for handler in root.handlers if not type(handler).__module__.startswith("prefect.")]
    root.setLevel(logging.INFO)
    for logger in list(root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger) and any(
            isinstance(handler, APILogHandler) for handler in logger.handlers
        ):
            logger.handlers, logger.propagate = [output], False
    for name in ("httpx", "websockets"):  # They would log each request to the API.
        logging.getLogger(name).setLevel(logging.getLogger(name).level or logging.WARNING)


def _learn_secrets(context: RankContext) -> None:
    """Every block holds its secrets in pydantic's types. Each is hidden from the moment that the code takes it out."""
    import pydantic

    def revealing(get: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def get_secret_value(secret: Any) -> Any:
            with contextlib.suppress(OSError):  # The task has ended, and its folder is gone.
                share_secret(get(secret), context.redact, context.assignment.scratch)
            return get(secret)

        return get_secret_value

    for kind in (pydantic.SecretStr, pydantic.Secret):
        kind.get_secret_value = revealing(kind.get_secret_value)  # type: ignore[assignment, method-assign]


def _hide_secrets(context: RankContext, module: str, stem: str) -> None:
    def hiding(construct: Callable[..., None]) -> Callable[..., None]:
        return lambda self, /, **fields: construct(self, **context.redact.within(fields))

    for name in (stem, f"{stem}Create", f"{stem}Update"):
        if model := vars(sys.modules[f"prefect.{module}"]).get(name):
            model.__init__ = hiding(model.__init__)
