"""The whole checkpoints of one task run, and the thread that deletes those that are no longer wanted."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator

from ..common.timeouts import TIMEOUTS
from ..errors import StorageError
from . import damage, storage
from .format import RankSave, is_key_folder
from .lease import Lease
from .markers import StoredCheckpoint, scan
from .retention import surplus
from .writing import with_position


class KeptCheckpoints:
    def __init__(
        self,
        lease: Lease,
        keep_last: int | None,
        keep_best: tuple[str, str] | None,
        is_of_this_run: Callable[[str], bool],
        warn: Callable[[str], None],
    ) -> None:
        """`is_of_this_run` is given a checkpoint's name. The lease is released after the last deletion."""
        self._lease, self._folder, self._is_of_this_run, self._warn = lease, lease.folder, is_of_this_run, warn
        self._keep_last, self._keep_best = keep_last, keep_best
        self.verified: set[str] = set()  # the URIs of those whose checksums need not be read again
        self.protected: set[str] = set()  # the URIs of those that were passed over, and of those taken instead
        self.expects_late_saves = False  # What is unfinished must then stay.
        self._whole: dict[str, StoredCheckpoint] = {}
        self._listings = 0  # how often `reset` has replaced them
        self._lock = threading.Lock()  # It guards _whole.
        self._pruning = threading.Lock()
        self.deleting = threading.Lock()  # Nothing is deleted while another thread holds it.
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._maintain, name="gpusafe-prune", daemon=True)
        self._thread.start()

    def newest_first(self) -> list[StoredCheckpoint]:
        with self._lock:
            return self.sort(self._whole.values())

    def sort(self, checkpoints: Iterable[StoredCheckpoint]) -> list[StoredCheckpoint]:
        """Puts the newest first. This run's go by their attempts, so that an old attempt's late save does not lead."""
        return sorted(
            checkpoints,
            key=lambda stored: (math.inf, *stored.order[1:]) if self._is_of_this_run(stored.name) else stored.order,
            reverse=True,
        )

    def reset(self, found: Iterable[StoredCheckpoint]) -> None:
        """Takes those that a new attempt has found in the storage. The caller holds `deleting`."""
        with self._lock:
            self._whole = {stored.uri: stored for stored in found}
        self._listings += 1

    def add(self, stored: StoredCheckpoint) -> None:
        if not storage.is_local(stored.uri):  # An object store checks each upload itself.
            self.verified.add(stored.uri)
        with self._lock:
            self._whole[stored.uri] = stored
        self._wake.set()

    def set_position(self, part: RankSave) -> None:
        with self._lock:
            if stored := self._whole.get(part.uri):
                self._whole[part.uri] = StoredCheckpoint((with_position(stored.markers[0], part), *stored.markers[1:]))
        self._wake.set()

    def prune(self) -> None:
        """The thread does this after each save."""
        with self._pruning:
            listings, kept = self._listings, self.newest_first()
            if not surplus(kept, self._keep_last, self._keep_best) or self._lease.is_lost:
                return
            # Verifying takes long, so a new attempt may begin meanwhile. What it has found then counts instead.
            unwanted = surplus(kept, self._keep_last, self._keep_best, self._is_good)
            with self.deleting:
                for stored in unwanted if listings == self._listings else ():
                    if stored.uri not in self.protected:
                        stored.delete()
                        self._forget(stored)

    def close(self, seconds: float | None) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(seconds)

    def _maintain(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(TIMEOUTS.lease_renewal)  # It also wakes without a save, since another run may have ended.
            self._wake.clear()
            closing = self._closing
            with self._warning_of_errors():
                self.prune()
        with self._warning_of_errors():
            if not self.expects_late_saves:
                self._sweep()
        with self._warning_of_errors():
            self._lease.release()
        if storage.is_local(self._folder) and not (is_key_folder(self._folder) or self.expects_late_saves):
            with contextlib.suppress(OSError):  # The folder goes only if it is empty.
                os.rmdir(self._folder)

    @contextlib.contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, OSError) as error:
            self._warn(f"Old checkpoints were not pruned: {error}")

    def _is_good(self, stored: StoredCheckpoint) -> bool:
        check = damage.quick if stored.uri in self.verified else damage.full
        if problem := check(stored):
            self._warn(f"The checkpoint {stored.uri} is damaged, so the one before it is kept: {problem}.")
            self._forget(stored)
            return False
        self.verified.add(stored.uri)
        return True

    def _forget(self, stored: StoredCheckpoint) -> None:
        self.verified.discard(stored.uri)
        with self._lock:
            self._whole.pop(stored.uri, None)

    def _sweep(self) -> None:
        """Removes the saves of this run that were cut short or empty."""
        names = [name for name in storage.names(self._folder) if self._is_of_this_run(name)]
        known = {stored.name for stored in self.newest_first()}
        for name in {name.partition(".rank-")[0] for name in names} - known:
            if not any(stored.complete and stored.files() for stored in scan(self._folder, only=name).stored):
                for marker in (other for other in names if other.startswith(f"{name}.rank-")):
                    storage.remove(f"{self._folder}/{marker}")
                storage.remove_tree(f"{self._folder}/{name}")
