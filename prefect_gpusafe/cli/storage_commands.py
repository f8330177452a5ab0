"""Shows what a storage holds, for the commands `checkpoints` and `logs`."""

import json
import sys
from collections.abc import Collection, Sequence
from datetime import datetime

from rich.console import Console
from rich.table import Column, Table

from ..checkpoints import rank_output
from ..checkpoints.markers import StoredCheckpoint
from ..common.metrics import format_metrics
from ..common.text import printable
from ..errors import GPUSafeError, StorageError, plural


def show_checkpoints(found: Sequence[StoredCheckpoint], root: str, as_json: bool, verb: str) -> None:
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
    if as_json:  # JSON has no NaN or infinity, so those become text.
        print(json.dumps(json.loads(json.dumps(rows), parse_constant=str), indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    table = Table(
        "Saved", "Step", "MB", Column("Metrics", overflow="fold"), Column("Folder", overflow="fold"), box=None
    )
    for row, stored in zip(rows, found, strict=True):
        metrics, folder = printable(format_metrics(stored.metrics)), printable(stored.uri.removeprefix(f"{root}/"))
        size = f"{stored.size / 1e6:,.2f}"
        table.add_row(str(row["saved"])[:16], str(stored.step), size, metrics, folder)
    if rows:
        console.print(table)
    console.print(f"{verb} {len(rows)} {plural('checkpoint', len(rows))} in {printable(root)}")


def whole_id(typed: str, known: Collection[str]) -> str | None:
    """Returns the one id that begins with what was typed, which may also be the address of a page in Prefect's UI."""
    start = typed.strip().partition("?")[0].rstrip("/").rpartition("/")[2].lower()
    matches = sorted(candidate for candidate in known if start and candidate.startswith(start))
    if len(matches) > 1:
        raise GPUSafeError(f"Several task runs begin with {start!r}. Give more of the id: {', '.join(matches[:5])}")
    return next(iter(matches), None)


def show_output(root: str, typed: str, attempt: int | None, rank: int, as_json: bool) -> None:
    if not (task_run_id := whole_id(typed, rank_output.task_runs(root))):
        raise StorageError(
            f"{root} holds no output of a task run {typed!r}. Its ranks have printed nothing yet, it was pruned, or "
            "it used another storage, which --storage names."
        )
    run = rank_output.run_folder(root, task_run_id)
    attempts = rank_output.attempts(run)
    attempt = attempt or max(attempts, default=1)
    if attempt not in attempts:
        raise StorageError(f"Attempt {attempt} has printed nothing. Give --attempt one of these: {_listed(attempts)}.")
    if rank not in (ranks := rank_output.ranks(run, attempt)):
        raise StorageError(
            f"Rank {rank} has printed nothing in attempt {attempt}. Give --rank one of these: {_listed(ranks)}."
        )
    folder = rank_output.rank_folder(run, attempt, rank)
    if as_json:
        origin, text = rank_output.about(folder), "".join(rank_output.read(folder))
        fields = {"task_run_id": task_run_id, "attempt": attempt, "rank": rank, "node": origin and origin.node}
        print(json.dumps(fields | {"output": text}, indent=2))
        return
    if len(attempts) > 1:
        print(f"This is attempt {attempt}. Those with output are {_listed(attempts)}.", file=sys.stderr)
    sys.stdout.buffer.writelines(printable(piece).encode() for piece in rank_output.read(folder))


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
