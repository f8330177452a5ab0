"""Chooses the checkpoints to keep. Pure."""

import math
from collections.abc import Sequence

from .stored import StoredCheckpoint


def best(checkpoints: Sequence[StoredCheckpoint], metric: str, mode: str) -> StoredCheckpoint | None:
    """The first of those with the lowest ("min") or highest ("max") value. Text and NaN never win."""
    sign = {"min": 1, "max": -1}[mode]
    scores = [(one.metrics.get(metric), one) for one in checkpoints]
    ranked = [(sign * score, one) for score, one in scores if isinstance(score, int | float) and not math.isnan(score)]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def surplus(
    newest_first: Sequence[StoredCheckpoint], last: int | None, keep_best: tuple[str, str] | None
) -> list[StoredCheckpoint]:
    """What may go. With `keep_best` alone, the newest stays too, since a retry resumes from it."""
    if last is None and keep_best is None:
        return []
    winner = best(newest_first, *keep_best) if keep_best else None
    return [one for one in newest_first[1 if last is None else last :] if one is not winner]
