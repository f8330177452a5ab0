"""Lists and prunes stored checkpoints."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Sequence
from datetime import datetime

from rich.console import Console
from rich.table import Column, Table

from .. import storage
from ..checkpoints import StoredCheckpoint
from ..errors import plural
from ..flow.board import shown
from ..flow.catalog import newest_first
from ..flow.lineage import live_leases
from ..flow.retention import best


def prunable(folder: str, keep: int, days: float, keep_best: tuple[str, str] | None) -> list[StoredCheckpoint]:
    if live_leases(folder):
        print(f"Leaving {folder} alone, as a run is using it.", file=sys.stderr)
        return []
    found = newest_first([folder])
    winner = best([stored.checkpoint for stored in found], *keep_best) if keep_best else None
    return [s for s in found[keep:] if s.checkpoint != winner and s.markers[0].created < time.time() - days * 86400]


def delete(doomed: Sequence[StoredCheckpoint]) -> None:
    for stored in doomed:
        stored.delete()
        if storage.is_local(call := stored.checkpoint.uri.rpartition("/")[0]):
            with contextlib.suppress(OSError):  # each goes only if it is now empty
                os.rmdir(call)
                os.rmdir(os.path.dirname(call))


def show(found: Sequence[StoredCheckpoint], root: str, as_json: bool, verb: str) -> None:
    rows = [
        {
            "saved": datetime.fromtimestamp(stored.markers[0].created).astimezone().isoformat(" ", "seconds"),
            "step": stored.checkpoint.step,
            "bytes": stored.size,
            "metrics": stored.checkpoint.metrics,
            "uri": stored.checkpoint.uri,
        }
        for stored in found
    ]
    if as_json:  # which has no NaN or infinity, so they become text
        print(json.dumps(json.loads(json.dumps(rows), parse_constant=str), indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    table = Table(
        "Saved", "Step", "MB", Column("Metrics", overflow="fold"), Column("Folder", overflow="fold"), box=None
    )
    for row, stored in zip(rows, found, strict=True):
        one = stored.checkpoint
        metrics = ", ".join(f"{name}={shown(value)}" for name, value in one.metrics.items())
        size = f"{stored.size / 1e6:,.2f}"
        table.add_row(str(row["saved"])[:16], str(one.step), size, metrics, one.uri.removeprefix(f"{root}/"))
    if rows:
        console.print(table)
    console.print(f"{verb} {len(rows)} {plural('checkpoint', len(rows))} in {root}")
