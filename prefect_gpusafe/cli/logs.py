"""Prints a rank's whole output from the storage."""

import json
import sys
from collections.abc import Collection

from ..checkpoints import rank_output
from ..errors import GPUSafeError, StorageError


def whole_id(typed: str, known: Collection[str]) -> str | None:
    """The one id that begins with what was typed, which may also be the address of a page in Prefect's UI."""
    start = typed.strip().partition("?")[0].rstrip("/").rpartition("/")[2].lower()
    matches = sorted(one for one in known if start and one.startswith(start))
    if len(matches) > 1:
        raise GPUSafeError(f"Several task runs begin with {start!r}. Give more of the id: {', '.join(matches[:5])}")
    return next(iter(matches), None)


def show(root: str, typed: str, attempt: int | None, rank: int, as_json: bool) -> None:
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
    sys.stdout.buffer.writelines(piece.encode() for piece in rank_output.read(folder))


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
