"""Decides which checkpoints may be deleted: the options say which to keep, and a lease shields a live run's."""

import contextlib
import hashlib
import math
import re
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..common.timeouts import TIMEOUTS
from ..errors import StorageError
from . import storage
from .format import is_key_folder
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
    """A fit that keeps any checkpoint keeps its newest too, or it would seem unfinished."""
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


class Lease:
    """Says that a run uses a folder. A key's folder has one at a time. A thread renews it until it is released."""

    def __init__(self, folder: str, flow_try: tuple[str, int] | None = None) -> None:
        """`flow_try` is the flow run's id and its count of tries. The lease's name holds both."""
        flow_run_id, count = flow_try or (secrets.token_hex(), 0)
        self._of_flow_run = f"{folder}/claim-{hashlib.sha256(flow_run_id.encode()).hexdigest()[:6]}"
        self._of_try = f"{self._of_flow_run}{count % 256:02x}"
        self._folder, self.uri = folder, f"{self._of_try}{secrets.token_hex(2)}"
        self.is_held = self.is_lost = False
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="gpusafe-lease", daemon=True)

    def acquire(self) -> bool:
        """Returns whether it is held. Of two runs that ask at once, at least one sees the other, and steps back."""
        if self.is_held or self._others():
            return self.is_held
        self._write()
        if others := self._others():
            storage.remove(self.uri)
        else:
            self.is_held = True
            self._thread.start()
        return not others

    def release(self) -> None:
        self._released.set()
        if self.is_held:
            self._thread.join()
            storage.remove(self.uri)

    def _others(self) -> list[str]:
        """Lists the leases in the way. It removes that of another try of this flow run, which has died."""
        others = set(live_leases(self._folder)) - {self.uri} if is_key_folder(self._folder) else set()
        dead = {
            holder for holder in others if holder.startswith(self._of_flow_run) and not holder.startswith(self._of_try)
        }
        for lease in () if self.is_held else dead:
            storage.remove(lease)
        return list(others if self.is_held else others - dead)

    def _renew(self) -> None:
        while not (self._released.wait(TIMEOUTS.lease_renewal) or self.is_lost):
            with contextlib.suppress(StorageError):  # the next renewal comes well before it lapses
                self.is_lost = self.uri not in live_leases(self._folder) and bool(self._others())
                if not self.is_lost and storage.names(self._folder):  # writing would hide a lost mount
                    self._write()

    def _write(self) -> None:
        storage.write(self.uri, str(int(time.time() + TIMEOUTS.lease)).encode())


def live_leases(folder: str) -> list[str]:
    leases = [f"{folder}/{name}" for name in storage.names(folder) if re.fullmatch("claim-[0-9a-f]{12}", name)]
    return [lease for lease in leases if int(storage.read(lease) or 0) > time.time()]
