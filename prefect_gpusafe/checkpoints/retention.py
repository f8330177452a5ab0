"""Decides which checkpoints may be deleted: the options say which to keep, and a lease shields a live run's."""

import contextlib
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence

from ..common.timeouts import TIMEOUTS
from ..errors import StorageError
from . import storage
from .markers import StoredCheckpoint


def best(checkpoints: Sequence[StoredCheckpoint], metric: str, mode: str) -> StoredCheckpoint | None:
    """Returns the first checkpoint with the lowest ("min") or highest ("max") value. Text and NaN never win."""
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
    """Lists the checkpoints that may be deleted.

    With `keep_best` alone, each fit keeps its newest and its newest resumable one.

    Nothing goes in favour of a checkpoint that fails `is_good`. That one stays, and does not count.
    """
    if last is None and keep_best is None:
        return []
    unwanted = []
    for fit_id in {one.fit_id for one in newest_first}:
        candidates = [one for one in newest_first if one.fit_id == fit_id]
        unwanted += _surplus_of_fit(candidates, 1 if last is None else last, keep_best, is_good)
    return unwanted


def _surplus_of_fit(
    candidates: list[StoredCheckpoint],
    last: int,
    keep_best: tuple[str, str] | None,
    is_good: Callable[[StoredCheckpoint], bool],
) -> list[StoredCheckpoint]:
    good = set()
    while True:
        winner = best(candidates, *keep_best) if keep_best else None
        resumable = next((one for one in candidates if one.serves_a_retry), None) if last else None
        unwanted = [one for one in candidates[last:] if one is not winner and one is not resumable]
        unchecked = [one for one in (*candidates[:last], winner, resumable) if one and one.uri not in good]
        if not (unwanted and unchecked):
            return unwanted
        if is_good(unchecked[0]):
            good.add(unchecked[0].uri)
        else:
            candidates.remove(unchecked[0])


class Lease:
    """A thread renews it until it is released."""

    def __init__(self, folder: str) -> None:
        self._folder, self.uri = folder, f"{folder}/claim-{secrets.token_hex(6)}"
        self._write()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="gpusafe-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        storage.remove(self.uri)

    def _renew(self) -> None:
        while not self._released.wait(TIMEOUTS.lease_renewal):
            with contextlib.suppress(StorageError):  # the next renewal comes well before it lapses
                if storage.names(self._folder):  # writing would make a lost mount look like an empty folder
                    self._write()

    def _write(self) -> None:
        storage.write(self.uri, str(int(time.time() + TIMEOUTS.lease)).encode())


def live_leases(folder: str) -> list[str]:
    leases = [f"{folder}/{name}" for name in storage.names(folder) if re.fullmatch("claim-[0-9a-f]{12}", name)]
    return [lease for lease in leases if int(storage.read(lease) or 0) > time.time()]
