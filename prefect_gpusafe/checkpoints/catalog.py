"""Finds and prunes the checkpoints of earlier runs, for warm starts and for the command line."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Sequence
from uuid import UUID

from ..errors import StorageError
from . import storage
from .format import key_folder, slug
from .retention import surplus
from .stored import StoredCheckpoint, scan

_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

logger = logging.getLogger("prefect.gpusafe")


def find_folders(root: str, task: str | None, flow_run_id: str | UUID | None, key: str | None) -> list[str]:
    if key is not None:
        if task or flow_run_id:
            raise StorageError("Checkpoints under a key belong to no task or flow run. Give the key alone.")
        return [f"{root}/{key_folder(key)}"]
    tops = _UUID if task else f"{_UUID}|keys"
    runs = [str(flow_run_id).strip().lower()] if flow_run_id else storage.names(root)
    calls = rf"{slug(task)}(-[0-9a-f]{{16}}-\d+|-{_UUID})?" if task else ".*"
    return [
        f"{root}/{run}/{call}"
        for run in runs
        if re.fullmatch(tops, run)
        for call in storage.names(f"{root}/{run}")
        if re.fullmatch(calls, call)
    ]


def newest_first(folders: list[str]) -> list[StoredCheckpoint]:
    """The whole checkpoints in these folders."""
    whole = []
    for listing in map(scan, folders):
        for marker in listing.unknown_format:
            logger.warning("Leaving out %s, whose format this release does not know.", marker)
        whole += [stored for stored in listing.stored if not stored.damage(checksums=False)]
    return sorted(whole, key=lambda stored: stored.order, reverse=True)


def prunable(folder: str, keep: int, days: float, keep_best: tuple[str, str] | None) -> list[StoredCheckpoint]:
    unwanted = surplus(newest_first([folder]), keep, keep_best)
    return [stored for stored in unwanted if stored.created < time.time() - days * 86400]


def delete(unwanted: Sequence[StoredCheckpoint]) -> None:
    for stored in unwanted:
        stored.delete()
        if storage.is_local(call := stored.uri.rpartition("/")[0]):
            with contextlib.suppress(OSError):  # each goes only if it is now empty
                os.rmdir(call)
                os.rmdir(os.path.dirname(call))
