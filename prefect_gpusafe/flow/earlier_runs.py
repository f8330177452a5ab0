"""Finds what earlier flow runs, and earlier tries of this one, have left in the storage and in Prefect's API."""

import logging
from datetime import UTC, datetime, timedelta
from typing import Literal, cast
from uuid import UUID

import httpx
import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType, TaskRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.states import Crashed

from ..checkpoints.catalog import find_folders, newest_first, prune
from ..checkpoints.checkpoint import Checkpoint, reference_to
from ..checkpoints.format import is_key_folder, slug
from ..errors import StorageError
from ..task.options import TaskOptions
from .artifacts.publisher import key_artifact
from .settings import Storage, choose_storage

_UNFINISHED = [StateType.PENDING, StateType.RUNNING, StateType.SCHEDULED]

logger = logging.getLogger("prefect.gpusafe")


def list_checkpoints(
    storage: Storage | None = None,
    *,
    task: str | None = None,
    flow_run_id: str | UUID | None = None,
    key: str | None = None,
) -> list[Checkpoint]:
    """Returns the whole checkpoints in a storage, newest first.

    Args:
        storage: A folder, a URL, a storage block or its slug. By default, that of the current flow's GPU tasks.
        task: Only those of the task with this name. Checkpoints under a key belong to no task.
        flow_run_id: Only those of this flow run.
        key: Only those under this checkpoint_key.

    Example:
        best = min(list_checkpoints(task="train"), key=lambda saved: saved.metrics["loss"])
    """
    folders = find_folders(choose_storage(storage), task, flow_run_id, key)
    return [reference_to(stored) for stored in newest_first(folders)]


def prune_checkpoints(
    storage: Storage | None = None,
    *,
    task: str | None = None,
    key: str | None = None,
    keep: int | None = None,
    keep_runs: int | None = None,
    keep_best: tuple[str, Literal["min", "max"]] | None = None,
    older_than: timedelta | float | None = None,
    dry_run: bool = False,
) -> list[Checkpoint]:
    """Deletes checkpoints that no run is using, with their ranks' output, and returns them.

    Args:
        storage, task, key: As for `list_checkpoints`.
        keep: So many of each call or key stay.
        keep_runs: Each task's newest flow runs stay, and all of the others goes. Keys are not touched by it.
        keep_best: A metric and "min" or "max". With `keep` or `older_than`, each call's best stays too.
        older_than: Only older ones go. A number counts days.
        dry_run: Deletes nothing, and returns what would go.

    Example:
        prune_checkpoints(task="train", keep_runs=3)
    """
    days = older_than / timedelta(days=1) if isinstance(older_than, timedelta) else older_than
    limits = {"keep": keep, "keep_runs": keep_runs, "older_than": days}
    if all(value is None for value in limits.values()):
        raise ValueError("prune_checkpoints() needs keep, keep_runs or older_than.")
    for name, value in limits.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value}.")
    if isinstance(storage, str) and not storage.strip():
        raise ValueError("The storage is empty, as an unset variable would be. To prune the flow's, leave it out.")
    best = TaskOptions(keep_best=keep_best).keep_best
    pruned = prune(
        choose_storage(storage),
        (task, None, key),
        keep=keep,
        keep_runs=keep_runs,
        keep_best=best,
        days=days,
        dry_run=dry_run,
    )
    return [reference_to(stored) for stored in pruned.checkpoints]


def had_checkpoints(task_name: str, folder: str) -> bool:
    """Returns whether Prefect's records show a save in this folder: by any run under a key, or by an earlier try."""
    context, retry = TaskRunContext.get(), _retry()
    assert context
    read = cast(SyncPrefectClient, context.client).read_artifacts
    try:
        of_key = filters.ArtifactFilter(key=filters.ArtifactFilterKey(any_=[key_artifact(folder)]))
        if is_key_folder(folder) and read(artifact_filter=of_key, limit=1):
            return True
        if not retry:
            return False
        wanted = filters.ArtifactFilter(
            key=filters.ArtifactFilterKey(any_=[f"{slug(task_name)}-checkpoints"]),
            flow_run_id=filters.ArtifactFilterFlowRunId(any_=[retry[1].id]),
        )
        # The folder ends a block of code, in which a long line is wrapped. It may have been in another storage.
        ending, offset = "/".join(folder.split("/")[-2:]) + "```", 0
        while page := read(artifact_filter=wanted, offset=offset):
            if any(ending in "".join(str(artifact.data).split()) for artifact in page):
                return True
            offset += len(page)
    except httpx.HTTPError as error:
        raise StorageError(
            f"{folder} holds no checkpoint, and Prefect's API does not say whether it had any: {error!r}. Check the "
            "API, and run the task again.",
            retryable=True,
        ) from error
    return False


def crash_abandoned_task_runs() -> None:
    """A process that is killed leaves its task runs as they were, and Prefect never ends them."""
    if not (retry := _retry()):
        return
    client, run = retry
    started = datetime.fromtimestamp(psutil.Process().create_time(), UTC)
    unfinished = filters.TaskRunFilter(
        flow_run_id=filters.TaskRunFilterFlowRunId(any_=[run.id]),
        state=filters.TaskRunFilterState(type=filters.TaskRunFilterStateType(any_=_UNFINISHED)),
        subflow_runs=filters.TaskRunFilterSubFlowRuns(exists_=False),  # Those follow their subflows, which go on.
    )
    found: list[TaskRun] = []
    try:
        while page := client.read_task_runs(task_run_filter=unfinished, offset=len(found)):
            found += page
        for task_run in found:
            if task_run.state and task_run.state.timestamp < started and not task_run.state.state_details.deferred:
                client.set_task_run_state(task_run.id, Crashed(message="Its flow's process died."), force=True)
    except httpx.HTTPError as error:
        logger.warning("The task runs of an earlier try were not marked as Crashed: %r", error)


def _retry() -> tuple[SyncPrefectClient, FlowRun] | None:
    """Returns the client and the flow run, or None in a flow run's first try and outside its own process."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.run_count > 1) or context.detached:
        return None
    return cast(SyncPrefectClient, context.client), context.flow_run
