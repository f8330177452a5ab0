"""Names the checkpoint folder of a call, so that the same call finds it again after any kind of retry."""

import threading

from prefect.context import FlowRunContext, TaskRunContext

from .. import payload
from ..checkpoints.format import key_folder, slug
from ..options import TaskOptions
from ..payload import Arguments
from ..targets import Target

_counting = threading.Lock()


def call_folder(name: str, target: Target, options: TaskOptions, arguments: Arguments) -> str:
    """Task run ids do not survive a flow retry, and a count alone would swap calls that come in another order."""
    args, kwargs = arguments
    digest = payload.fingerprint((name, str(target), options.identity(), args, sorted(kwargs.items())))[:16]
    if options.checkpoint_key:
        return key_folder(options.checkpoint_key)
    flow, task = FlowRunContext.get(), TaskRunContext.get()
    assert task
    if not (flow and flow.flow_run):
        return f"{task.task_run.id}/{slug(name)}"
    if flow.detached:  # on a Ray worker, where no count of the flow's calls is kept
        return f"{flow.flow_run.id}/{slug(name)}-{task.task_run.id}"
    with _counting:  # this mapping starts empty on every try of the flow
        count = flow.task_run_dynamic_keys[digest] = int(flow.task_run_dynamic_keys.get(digest, 0)) + 1
    return f"{flow.flow_run.id}/{slug(name)}-{digest}-{count}"
