"""Lists and prunes stored checkpoints."""

import json
import sys
from collections.abc import Sequence
from datetime import datetime

from rich.console import Console
from rich.table import Column, Table

from ..checkpoints import catalog
from ..checkpoints.leases import live_leases
from ..checkpoints.stored import StoredCheckpoint
from ..errors import plural
from ..metrics import format_metrics


def prunable(folder: str, keep: int, days: float, keep_best: tuple[str, str] | None) -> list[StoredCheckpoint]:
    if live_leases(folder):
        print(f"Leaving {folder} alone, as a run is using it.", file=sys.stderr)
        return []
    return catalog.prunable(folder, keep, days, keep_best)


def show(found: Sequence[StoredCheckpoint], root: str, as_json: bool, verb: str) -> None:
    rows = [
        {
            "saved": datetime.fromtimestamp(stored.created).astimezone().isoformat(" ", "seconds"),
            "step": stored.step,
            "bytes": stored.size,
            "metrics": stored.metrics,
            "parameters": stored.markers[0].part.parameters,
            "uri": stored.uri,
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
        metrics = format_metrics(stored.metrics)
        size = f"{stored.size / 1e6:,.2f}"
        table.add_row(str(row["saved"])[:16], str(stored.step), size, metrics, stored.uri.removeprefix(f"{root}/"))
    if rows:
        console.print(table)
    console.print(f"{verb} {len(rows)} {plural('checkpoint', len(rows))} in {root}")
