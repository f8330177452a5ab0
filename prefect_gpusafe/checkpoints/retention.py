"""Chooses the checkpoints to keep. Pure."""

import math
from collections.abc import Callable, Sequence

from .stored import StoredCheckpoint


def best(checkpoints: Sequence[StoredCheckpoint], metric: str, mode: str) -> StoredCheckpoint | None:
    """The first of those with the lowest ("min") or highest ("max") value. Text and NaN never win."""
    sign = {"min": 1, "max": -1}[mode]
    scores = [(one.metrics.get(metric), one) for one in checkpoints]
    ranked = [(sign * score, one) for score, one in scores if isinstance(score, int | float) and not math.isnan(score)]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def surplus(
    newest_first: Sequence[StoredCheckpoint],
    last: int | None,
    keep_best: tuple[str, str] | None,
    is_good: Callable[[StoredCheckpoint], bool] = lambda stored: True,
) -> list[StoredCheckpoint]:
    """What may go, line by line. With `keep_best` alone the newest stays, and with it the newest resumable one.

    Nothing goes in favour of a checkpoint that fails `is_good`. That one stays, and does not count.
    """
    if last is None and keep_best is None:
        return []
    unwanted = []
    for line in {one.line for one in newest_first}:
        candidates = [one for one in newest_first if one.line == line]
        unwanted += _surplus_of_line(candidates, 1 if last is None else last, keep_best, is_good)
    return unwanted


def _surplus_of_line(
    candidates: list[StoredCheckpoint],
    last: int,
    keep_best: tuple[str, str] | None,
    is_good: Callable[[StoredCheckpoint], bool],
) -> list[StoredCheckpoint]:
    good = set()
    while True:
        winner = best(candidates, *keep_best) if keep_best else None
        resumable = next((one for one in candidates if one.resumable), None) if last else None
        unwanted = [one for one in candidates[last:] if one is not winner and one is not resumable]
        unchecked = [one for one in (*candidates[:last], winner, resumable) if one and one.uri not in good]
        if not (unwanted and unchecked):
            return unwanted
        if is_good(unchecked[0]):
            good.add(unchecked[0].uri)
        else:
            candidates.remove(unchecked[0])
