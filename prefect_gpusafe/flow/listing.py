"""Lists the checkpoints of earlier runs, by default in the storage of the current flow."""

import os
from uuid import UUID

from ..checkpoints.catalog import find_folders, newest_first
from ..checkpoints.checkpoint import Checkpoint, reference_to
from ..settings import choose_storage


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
    return [reference_to(stored) for stored in newest_first(folders)]
