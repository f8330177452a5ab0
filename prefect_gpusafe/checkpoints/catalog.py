"""Finds and prunes the checkpoints of earlier runs, for warm starts and for the command line."""

import contextlib
import functools
import heapq
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

from ..errors import StorageError
from . import damage, rank_output, storage
from .format import PRUNED, is_key_folder, key_folder, slug
from .lease import live_leases
from .markers import StoredCheckpoint, scan
from .retention import surplus

_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_CALL = rf"(-[0-9a-f]{{16}}-\d+|-{_UUID})"  # what follows the task's name in a call's folder

logger = logging.getLogger("prefect.gpusafe")


def find_folders(root: str, task: str | None, flow_run_id: str | UUID | None, key: str | None) -> list[str]:
    runs, calls = _selection(task, flow_run_id, key)
    if key is not None:
        return [f"{root}/{key_folder(key)}"]
    return [
        f"{root}/{run}/{call}"
        for run in ([str(flow_run_id).strip().lower()] if flow_run_id else storage.names(root))
        if re.fullmatch(runs, run)
        for call in storage.names(f"{root}/{run}")
        if re.fullmatch(calls, call)
    ]


def _selection(task: str | None, flow_run_id: str | UUID | None, key: str | None) -> tuple[str, str]:
    """Returns regular expressions for the two names in the path of a call's folder."""
    for name, value in {"task": task, "flow run id": flow_run_id, "key": key}.items():
        if value is not None and not str(value).strip():
            raise StorageError(f"The {name} is empty, as an unset variable would be. To select all, leave it out.")
    if flow_run_id and not re.fullmatch(_UUID, str(flow_run_id).strip().lower()):
        raise StorageError(f"{flow_run_id!r} is no flow run's id. Give the whole id, and not the run's name.")
    if key is not None:
        if task or flow_run_id:
            raise StorageError("Checkpoints under a key belong to no task or flow run. Give the key alone.")
        return "keys", re.escape(key_folder(key).removeprefix("keys/"))
    runs = _UUID if task else f"{_UUID}|keys"
    if flow_run_id:
        runs = f"(?={re.escape(str(flow_run_id).strip().lower())}(/|$))({runs})"
    return runs, f"{slug(task)}{_CALL}?" if task else ".*"


class Pruned(NamedTuple):
    checkpoints: list[StoredCheckpoint]
    outputs: list[str]  # the folders with the output of task runs
    in_use: list[str]  # the folders that were left alone


def prune(
    root: str,
    selection: tuple[str | None, UUID | None, str | None],
    *,
    keep: int | None,
    keep_runs: int | None,
    keep_best: tuple[str, str] | None,
    days: float | None,
    dry_run: bool,
) -> Pruned:
    """The selection is a task, a flow run and a key, as for `find_folders`."""
    found, is_named = find_folders(root, *selection), selection[2] is not None
    if is_named and keep_runs is not None:
        raise StorageError("Checkpoints under a key belong to no flow run. Say how many of them to keep instead.")
    in_use = list(filter(live_leases, found))
    outdated = set() if keep_runs is None else _of_older_runs(found, keep_runs)
    unwanted = []
    for folder in (folder for folder in found if folder not in in_use):
        if folder in outdated:
            unwanted += [stored for stored in _complete(folder) if stored.created < time.time() - (days or 0) * 86400]
        elif keep is not None or keep_runs is None:
            unwanted += prunable(folder, keep or 0, days or 0, keep_best, is_named=is_named)
    if keep_runs is not None:  # The output of the runs that stay does too, also where they have no checkpoint.
        newest = max((stored.created for stored in unwanted if stored.uri.rpartition("/")[0] in outdated), default=0)
        days = max(days or 0, (time.time() - newest) / 86400)
    outputs = prunable_output(root, selection, days or 0, unwanted)
    if not dry_run:
        delete(unwanted)
        if is_named and not (in_use or keep):
            note_pruned(found[0])
        for output in outputs:
            rank_output.delete(output)
    return Pruned(unwanted, outputs, in_use)


def _of_older_runs(folders: Sequence[str], keep_runs: int) -> set[str]:
    """Returns the calls' folders beyond each task's newest flow runs. A run counts only with a good checkpoint."""
    by_task: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for folder in (folder for folder in folders if not is_key_folder(folder)):
        run, _, call = folder.rpartition("/")
        by_task[re.sub(f"{_CALL}$", "", call)][run].append(folder)
    older: set[str] = set()
    for runs in by_task.values():
        saved = sorted(((newest_first(calls), calls) for calls in runs.values()), key=_newest_time, reverse=True)
        kept = 0
        for checkpoints, calls in saved:
            if kept >= keep_runs:
                older.update(calls)
            elif any(not damage.full(stored) for stored in checkpoints):
                kept += 1
    return older


def _newest_time(run: tuple[list[StoredCheckpoint], list[str]]) -> float:
    return run[0][0].created if run[0] else 0


def prunable_output(
    root: str,
    selection: tuple[str | None, UUID | None, str | None],
    days: float,
    pruned: Sequence[StoredCheckpoint],
) -> list[str]:
    """Lists the output folders of the task runs that have ended, and have no checkpoint but the `pruned` ones.

    The selection is a task, a flow run and a key, as for `find_folders`.
    """
    runs, calls = _selection(*selection)
    gone, cutoff = {stored.uri for stored in pruned}, time.time() - days * 86400

    @functools.cache
    def remaining(call: str) -> list[str] | None:
        folder = f"{root}/{call}"
        return (
            None if live_leases(folder) else [stored.name for stored in scan(folder).stored if stored.uri not in gone]
        )

    def is_unwanted(origin: rank_output.About) -> bool:
        if origin.time >= cutoff or not re.fullmatch(f"({runs})/({calls})", origin.call):
            return False
        names = remaining(origin.call)
        return names is not None and not any(f"-{origin.token}" in name for name in names)

    folders = (rank_output.run_folder(root, run) for run in rank_output.task_runs(root))
    return [folder for folder in folders if (found := rank_output.origins(folder)) and all(map(is_unwanted, found))]


def newest_first(folders: list[str]) -> list[StoredCheckpoint]:
    """Returns the checkpoints in these folders that pass the quick check."""
    whole = ([stored for stored in _complete(folder) if not damage.quick(stored)] for folder in folders)
    return list(heapq.merge(*whole, key=lambda stored: stored.created, reverse=True))


def prunable(
    folder: str, keep: int, days: float, keep_best: tuple[str, str] | None, *, is_named: bool = False
) -> list[StoredCheckpoint]:
    """Reads the checkpoints that would stay in full, if anything would go in their favour.

    A key's newest checkpoint goes only if that key `is_named`.
    """

    def is_good(stored: StoredCheckpoint) -> bool:
        if problem := damage.full(stored):
            logger.warning("The damaged checkpoint %s does not count as kept: %s.", stored.uri, problem)
        return not problem

    found, cutoff = _complete(folder), time.time() - days * 86400
    if all(stored.created >= cutoff for stored in found):
        return []
    # The recent ones stay for their age, but may all be damaged.
    if any(stored.created >= cutoff for stored in found) or (is_key_folder(folder) and not is_named):
        keep = max(keep, 1)
    return [stored for stored in surplus(found, keep, keep_best, is_good) if stored.created < cutoff]


def _complete(folder: str) -> list[StoredCheckpoint]:
    listing = scan(folder)
    for marker in listing.unknown_format:
        logger.warning("Leaving out %s, whose format this release does not know.", marker)
    return [stored for stored in listing.stored if stored.complete and stored.files()]


def note_pruned(folder: str) -> None:
    """Lets a key that has no whole checkpoint left start afresh, which it would otherwise refuse."""
    if not newest_first([folder]):
        storage.write(f"{folder}/{PRUNED}", b"")


def delete(unwanted: Sequence[StoredCheckpoint]) -> None:
    for stored in unwanted:
        stored.delete()
        if storage.is_local(call := stored.uri.rpartition("/")[0]):
            with contextlib.suppress(OSError):  # each goes only if it is now empty
                os.rmdir(call)
                os.rmdir(os.path.dirname(call))
