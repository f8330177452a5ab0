"""Decides which checkpoints may be deleted, by the options that say which to keep."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from .markers import StoredCheckpoint

TIMED_SAVES = 8  # Without any option, this many of a fit's timed saves stay.


def has_metric(checkpoint: StoredCheckpoint, metric: str) -> bool:
    return isinstance(checkpoint.metrics.get(metric), int | float)


def best(checkpoints: Sequence[StoredCheckpoint], metric: str, mode: str) -> StoredCheckpoint | None:
    """Returns the first checkpoint with the lowest ("min") or highest ("max") value. Text and NaN never win."""
    sign = {"min": 1, "max": -1}[mode]
    scores = [(stored.metrics.get(metric), stored) for stored in checkpoints]
    ranked = [
        (sign * score, stored) for score, stored in scores if isinstance(score, int | float) and not math.isnan(score)
    ]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def surplus(
    newest_first: Sequence[StoredCheckpoint],
    last: int | None,
    keep_best: tuple[str, str] | None,
    is_good: Callable[[StoredCheckpoint], bool] = lambda stored: True,
) -> list[StoredCheckpoint]:
    """Lists the checkpoints that may be deleted.

    With `keep_best` alone, each fit keeps its newest and its newest resumable one. Its metric may be mistyped, so until
    a checkpoint has that, all with any metric stay. With neither option, only old timed saves go.

    The fits within a loop count as one, as far as that loop has been saved beyond them.

    Nothing goes in favour of a checkpoint that fails `is_good`. That one stays, and does not count.
    """
    series = _series_of_fits(newest_first)
    if last is None and keep_best is None:
        newest_first, last = [stored for stored in newest_first if stored.first.is_timed], TIMED_SAVES
    by_series: defaultdict[int, list[StoredCheckpoint]] = defaultdict(list)
    for checkpoint in newest_first:
        by_series[series[checkpoint.fit_id]].append(checkpoint)
    unwanted = []
    for key, candidates in by_series.items():
        found = _surplus_of_fit(candidates.copy(), 1 if last is None else last, keep_best, is_good)
        unwanted += found if key >= 0 else _sparing_ends(found, candidates)
    if keep_best and not any(has_metric(stored, keep_best[0]) for stored in newest_first):
        return [stored for stored in unwanted if not stored.metrics]
    return unwanted


def _series_of_fits(newest_first: Sequence[StoredCheckpoint]) -> dict[int, int]:
    """Gives each fit its own id, or the negative one of the loop around it, if that would not come to it again.

    A resume within an epoch runs the epoch's start again, so the last place before the loop's checkpoint is not past.
    """
    series: dict[int, int] = {}
    last_place: dict[int, str | None] = {}  # by loop, from its newest checkpoint on
    for stored in newest_first:
        loop, place = (stored.first.label or {}).get("within") or (0, None)
        if place and loop in last_place:
            last_place[loop] = last_place[loop] or place
        series.setdefault(stored.fit_id, -loop if place and last_place.get(loop, place) != place else stored.fit_id)
        if stored.serves_a_retry:
            last_place.setdefault(stored.fit_id, None)
    return series


def _sparing_ends(unwanted: list[StoredCheckpoint], candidates: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Spares the newest checkpoint of each fit that keeps any, or that fit would seem unfinished."""
    gone = {stored.uri for stored in unwanted}
    newest = {stored.fit_id: stored.uri for stored in reversed(candidates)}
    spared = {newest[stored.fit_id] for stored in candidates if stored.uri not in gone}
    return [stored for stored in unwanted if stored.uri not in spared]


def _surplus_of_fit(
    candidates: list[StoredCheckpoint],
    last: int,
    keep_best: tuple[str, str] | None,
    is_good: Callable[[StoredCheckpoint], bool],
) -> list[StoredCheckpoint]:
    good = set()
    while True:
        winner = best(candidates, *keep_best) if keep_best else None
        resumable = [stored for stored in candidates if stored.serves_a_retry] if last else []
        for_any_size = [stored for stored in resumable if stored.first.resize != "lossy"]
        kept = [*candidates[:last], *filter(None, [winner]), *resumable[:1], *for_any_size[:1]]
        unwanted = [stored for stored in candidates[last:] if all(stored is not other for other in kept[last:])]
        unchecked = [stored for stored in kept if stored.uri not in good]
        if not (unwanted and unchecked):
            return unwanted
        if is_good(unchecked[0]):
            good.add(unchecked[0].uri)
        else:
            candidates.remove(unchecked[0])
