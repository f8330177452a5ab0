"""Runs ordinary tasks on Ray as prefect-ray does, but under a given run id and with no GPU in sight.

It also gets their last logs and states to the API before an embedded Ray ends their workers. Prefect sends
them in the background, and flushing after every task would double a small task's cost. So a worker flushes once it
falls idle, and until then leaves a file that the flow process waits for.
"""

import contextlib
import contextvars
import copyreg
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from uuid import UUID

import psutil
import ray
from prefect import Task
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import FlowRunContext, serialize_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.states import Running
from prefect.utilities.annotations import allow_failure, opaque, quote, unmapped
from prefect.utilities.engine import collect_task_run_inputs_sync, emit_task_run_state_change_event
from prefect_ray.context import RemoteOptionsContext
from prefect_ray.task_runners import PrefectRayFuture, RayTaskRunner

from ..checkpoints import storage
from ..checkpoints.format import slug
from ..checkpoints.writing import WorkingCopy
from ..cluster.connection import EMBEDDED_VARIABLE, Connection
from ..cluster.project import import_paths
from ..common.host import KnownFolder, process_scratch
from ..common.timeouts import TIMEOUTS, polling
from ..devices.gpu import NO_GPUS
from ..protocol.assignment import WORKING_FILES
from . import futures
from .settings import Storage, given_storage, is_block, resolve_storage

IDLE_SECONDS = 0.5
LOG_BACKLOG = 5000

_timer: threading.Timer | None = None

logger = logging.getLogger("prefect.gpusafe")


@contextlib.contextmanager
def delivered_later(folder: str) -> Iterator[None]:
    """Surrounds a task on a worker, and has its logs flushed once the worker falls idle."""
    global _timer
    if _timer:
        _timer.cancel()
    try:
        yield
    finally:
        pending = Path(folder, f"undelivered-{os.getpid()}")
        pending.touch()
        _timer = threading.Timer(IDLE_SECONDS, _deliver, [pending])
        _timer.daemon = True
        _timer.start()


def _deliver(pending: Path) -> None:
    EventsWorker.drain_all(timeout=TIMEOUTS.deliver_logs)
    APILogWorker.drain_all(timeout=TIMEOUTS.deliver_logs)
    if _timer is threading.current_thread():  # Otherwise another task has ended meanwhile.
        pending.unlink(missing_ok=True)


def logs_are_backed_up() -> bool:
    """Prefect's queue of logs has no bound, and only a private way to ask its length."""
    workers = list(APILogWorker._instances.values())  # type: ignore[misc]
    return any(worker._queue.qsize() > LOG_BACKLOG for worker in workers)


def wait_for_workers(folder: str) -> None:
    """Waits in the flow process until the workers have flushed their logs."""
    workers = {pending: int(pending.name.partition("-")[2]) for pending in Path(folder).glob("undelivered-*")}
    for _ in polling(TIMEOUTS.deliver_logs, interval=0.02):
        if not any(pending.exists() and psutil.pid_exists(worker) for pending, worker in workers.items()):
            return


# These are tuples that take their one item as the argument, so by default each pickling wraps it once more.
for _kind in (allow_failure, opaque, quote, unmapped):
    copyreg.pickle(_kind, lambda annotation: (type(annotation), (annotation.unwrap(),)))


@contextlib.contextmanager
def _lasting_files(project: KnownFolder | None, url: Callable[[], str] | None) -> Iterator[None]:
    """Works in the project itself where that is on this machine. Elsewhere it stores what the task has written."""
    if project and project.is_here:
        os.chdir(project.path)
    elif url:
        working_copy = WorkingCopy()
        yield
        if stored := working_copy.store_changes(url):
            logger.warning("%s", stored)
        return
    yield


def _run_on_worker(
    *upstream: Any,
    scratch: str | None,
    known: storage.Credentials,
    project: KnownFolder | None,
    files_url: Callable[[], str] | None,
    **arguments: Any,
) -> Any:
    """The second result tells whether the worker has lasted, and is cheap to fetch."""
    storage.CREDENTIALS.update(known)
    with delivered_later(scratch) if scratch else contextlib.nullcontext(), _lasting_files(project, files_url):
        return RayTaskRunner._run_prefect_task(*upstream, **arguments), None


def _files_url(storage_given: Storage, flow_run_id: object, task_name: str, run_id: UUID) -> str:
    return f"{resolve_storage(storage_given)}/{flow_run_id}/{slug(task_name)}-{run_id}/{WORKING_FILES}"


_run: Any = _run_on_worker
_run_task: Any = ray.remote(_run)


def submit(
    runner: RayTaskRunner[Any],
    task: Task[Any, Any],
    run_id: UUID,
    parameters: dict[str, Any],
    wait_for: Any,
    dependencies: Any,
    connection: Connection,
) -> PrefectRayFuture[Any]:
    embedded = connection.embedded
    inputs = {name: collect_task_run_inputs_sync(value) for name, value in parameters.items()}
    assets = {"task": task, "task_run_id": run_id, "task_inputs": inputs, "copy_to_child_ctx": True}
    parameters, upstream = runner._exchange_prefect_for_ray_futures(parameters)
    upstream += [future.wrapped_future for future in futures.within(wait_for)]  # type: ignore[attr-defined]

    retries = 0 if task.retry_condition_fn else task.retries  # Ray could not ask the condition
    options: dict[str, Any] = {"name": task.name, "max_retries": retries}
    if connection.in_ray_task:  # the tasks that wait for this one may hold every CPU
        options["num_cpus"] = 0
    options |= RemoteOptionsContext.get().current_remote_options | {"num_returns": 2}
    variables = {"PYTHONPATH": os.pathsep.join(map(str, import_paths())), EMBEDDED_VARIABLE: "1"} if embedded else {}
    if not options.get("num_gpus"):
        # As a runtime_env, the mask holds from the worker's start, and no task with a GPU gets that worker.
        variables |= NO_GPUS
    runtime_env = options.get("runtime_env") or {}
    options["runtime_env"] = {**runtime_env, "env_vars": variables | runtime_env.get("env_vars", {})}
    if options.get("num_gpus") or "max_calls" in options:  # Ray reads max_calls only when a function is declared
        remote: Any = ray.remote(**options)(_run)
    else:
        remote = _run_task.options(**options)
    with _sharing_the_api(embedded):
        context = serialize_context(asset_ctx_kwargs=assets)
    files_url = None
    if connection.project.root or "working_dir" in runtime_env:  # A block is read only if there is a file to store.
        given, flow_run = given_storage(None), getattr(FlowRunContext.get(), "flow_run", None)
        given = given if is_block(given) else resolve_storage(given)
        files_url = functools.partial(_files_url, given, flow_run.id if flow_run else run_id, task.name, run_id)
    state, lasted = remote.remote(
        *upstream,
        known=storage.CREDENTIALS,
        scratch=process_scratch() if embedded else None,
        project=connection.project.original(runtime_env),
        files_url=files_url,
        task=task,
        task_run_id=run_id,
        parameters=parameters,
        wait_for=wait_for,
        dependencies=dependencies,
        context=context,
    )
    in_flow = contextvars.copy_context()
    return futures.RayFuture(run_id, state, lasted, lambda end: in_flow.run(_report_crash, task, run_id, inputs, end))


def _report_crash(task: Task[Any, Any], run_id: UUID, inputs: dict[str, Any], state: State[Any]) -> None:
    """Says what the killed engine could not. The API may not even have heard that the run began."""
    flow_run = getattr(FlowRunContext.get(), "flow_run", None)
    if not flow_run:
        return
    run = TaskRun(
        id=run_id,
        name=f"{task.name}-{run_id.hex[:3]}",
        flow_run_id=flow_run.id,
        flow_run_run_count=flow_run.run_count,
        task_key=task.task_key,
        dynamic_key=str(run_id),
        tags=list(task.tags),
        task_inputs={name: list(sources) for name, sources in inputs.items()},
    ).model_copy(update={"end_time": state.timestamp})
    state.state_details.task_run_id, state.state_details.flow_run_id = run_id, flow_run.id
    emit_task_run_state_change_event(run, Running(), state)


def _sharing_the_api(embedded: bool) -> contextlib.AbstractContextManager[object]:
    """Lets the workers use the flow's temporary API server.

    With no API configured, every worker would spend seconds on starting a temporary server of its own.
    """
    context = FlowRunContext.get()
    if embedded and context and not get_current_settings().api.url:
        return temporary_settings({PREFECT_API_URL: str(context.client.api_url)})
    return contextlib.nullcontext()
