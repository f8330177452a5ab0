"""Finds the checkpoints of earlier runs, for warm starts and for the command line."""

import logging
import os
import re
from uuid import UUID

from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from .. import checkpoints
from .. import storage as storages
from ..checkpoints import Checkpoint, StoredCheckpoint
from ..errors import StorageError
from .identity import key_folder, slug
from .settings import Settings

_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

logger = logging.getLogger("prefect.gpusafe")


def list_checkpoints(
    storage: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    flow_run_id: str | UUID | None = None,
    key: str | None = None,
) -> list[Checkpoint]:
    """The whole checkpoints in a storage, newest first.

    Args:
        storage: By default, the one that the current flow's GPU tasks use.
        task: Only those of the task with this name. Checkpoints under a key belong to no task.
        flow_run_id: Only those of this flow run.
        key: Only those under this checkpoint_key.
    """
    folders = find_folders(choose_storage(storage), task, flow_run_id, key)
    return [stored.checkpoint for stored in newest_first(folders)]


def choose_storage(given: str | os.PathLike[str] | None) -> str:
    of_runner = getattr(getattr(FlowRunContext.get(), "task_runner", None), "storage", None)
    return storages.normalize(given or of_runner or Settings().storage or get_current_settings().home / "gpusafe")


def find_folders(root: str, task: str | None, flow_run_id: str | UUID | None, key: str | None) -> list[str]:
    if key is not None:
        if task or flow_run_id:
            raise StorageError("Checkpoints under a key belong to no task or flow run. Give the key alone.")
        return [f"{root}/{key_folder(key)}"]
    tops = _UUID if task else f"{_UUID}|keys"
    runs = [str(flow_run_id).strip().lower()] if flow_run_id else storages.names(root)
    calls = rf"{slug(task)}(-[0-9a-f]{{16}}-\d+|-{_UUID})?" if task else ".*"
    return [
        f"{root}/{run}/{call}"
        for run in runs
        if re.fullmatch(tops, run)
        for call in storages.names(f"{root}/{run}")
        if re.fullmatch(calls, call)
    ]


def newest_first(folders: list[str]) -> list[StoredCheckpoint]:
    """The whole checkpoints in these folders."""
    whole = []
    for listing in map(checkpoints.scan, folders):
        for marker in listing.unknown_format:
            logger.warning("Leaving out %s, whose format this release does not know.", marker)
        whole += [stored for stored in listing.stored if not stored.damage(checksums=False)]
    return sorted(whole, key=lambda stored: stored.order, reverse=True)
