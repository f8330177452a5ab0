"""Lists the checkpoints of earlier runs, by default in the storage of the current flow."""

from uuid import UUID

from ..checkpoints.catalog import find_folders, newest_first
from ..checkpoints.checkpoint import Checkpoint, reference_to
from ..settings import choose_storage
from ..storage_blocks import Storage


def list_checkpoints(
    storage: Storage | None = None,
    *,
    task: str | None = None,
    flow_run_id: str | UUID | None = None,
    key: str | None = None,
) -> list[Checkpoint]:
    """The whole checkpoints in a storage, newest first.

    Args:
        storage: A folder, a URL, a storage block or its slug. By default, that of the current flow's GPU tasks.
        task: Only those of the task with this name. Checkpoints under a key belong to no task.
        flow_run_id: Only those of this flow run.
        key: Only those under this checkpoint_key.

    Example:
        best = min(list_checkpoints(task="train"), key=lambda one: one.metrics["loss"])
    """
    folders = find_folders(choose_storage(storage), task, flow_run_id, key)
    return [reference_to(stored) for stored in newest_first(folders)]
