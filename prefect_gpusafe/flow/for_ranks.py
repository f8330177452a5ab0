"""Describes the present task run, so that the ranks' code can use Prefect as any task's does."""

import json
from typing import cast

from prefect.context import FlowRunContext, TaskRunContext
from prefect.settings import get_current_settings

from ..common.redaction import named_as_secrets, secrets_in

_SHARED_SETTINGS = ("PREFECT_API_", "PREFECT_CLIENT_", "PREFECT_CLOUD_", "PREFECT_UI_URL", "PREFECT_LOGGING_LEVEL")


def prefect_context(storage: str) -> str:
    """A retry changes the task run, so each attempt asks anew."""
    task, flow = cast(TaskRunContext, TaskRunContext.get()), FlowRunContext.get()
    described = {"task": task.task.name, "task_run": task.task_run.model_dump(mode="json", exclude={"state"})}
    flow_run = flow and flow.flow_run and flow.flow_run.model_dump(mode="json", exclude={"state"})
    return json.dumps(
        described | {"flow": flow and flow.flow and flow.flow.name, "flow_run": flow_run, "storage": storage}
    )


def prefect_secrets() -> list[str]:
    """Returns the secrets that the context brings."""
    if not (run := getattr(FlowRunContext.get(), "flow_run", None)):
        return []
    env = (run.job_variables or {}).get("env")
    texts = {name: value for name, value in env.items() if isinstance(value, str)} if isinstance(env, dict) else {}
    return [*secrets_in([run.parameters, run.job_variables]), *named_as_secrets(texts)]


def prefect_variables() -> dict[str, str]:
    """Returns how the flow reaches the API. That may be a temporary server, of which a rank must not start another."""
    variables = get_current_settings().to_environment_variables(exclude_unset=True)
    shared = {name: value for name, value in variables.items() if name.startswith(_SHARED_SETTINGS)}
    shared.pop("PREFECT_API_SSL_CERT_FILE", None)  # A path on this machine may lead nowhere on a node.
    return {"PREFECT_API_URL": str(cast(TaskRunContext, TaskRunContext.get()).client.api_url)} | shared
