"""The checkpoints of one task run, as its controller knows them: where to resume, and what to prune.

Another live run may share the folder through a checkpoint_key. So a run counts as its own only what it
found at its start or wrote itself, and prunes nothing while another run's lease is fresh.
"""

import contextlib
import os
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import StorageError
from ..timeouts import TIMEOUTS
from . import storage
from .checkpoint import Checkpoint, reference_to
from .format import Marker
from .leases import Lease, live_leases
from .resume import from_newest_whole
from .retention import surplus
from .stored import StoredCheckpoint, refuse_unknown_format, scan


@dataclass(frozen=True)
class AttemptCheckpoints:
    token: str  # in the name of each checkpoint that the attempt saves
    generation: int
    resume: Checkpoint | None


class CheckpointManager:
    def __init__(
        self,
        folder: str,
        warn: Callable[[str], None],
        *,
        keep_last: int | None = None,
        keep_best: tuple[str, str] | None = None,
        shared: bool = False,
    ) -> None:
        """`shared` says that other runs may use the folder, as under a checkpoint_key."""
        self.folder, self._warn = folder, warn
        self._keep_last, self._keep_best, self._shared = keep_last, keep_best, shared
        self.lease = Lease(folder)
        self._tokens: list[str] = []
        self._inherited: set[str] | None = None
        self._whole: dict[str, StoredCheckpoint] = {}
        self._parts: defaultdict[str, list[Marker]] = defaultdict(list)
        self._generation = 0
        self._lock = threading.Lock()  # for _whole
        self._pruning = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._maintain, name="gpusafe-prune", daemon=True)
        self._thread.start()

    def begin_attempt(self) -> AttemptCheckpoints:
        """A new token and generation, and the newest whole checkpoint."""
        with self._pruning:
            listing = scan(self.folder)
            refuse_unknown_format(listing.unknown_format)
            for marker in listing.unreadable:
                self._warn(f"Passing over a damaged checkpoint: {marker} cannot be read.")
            if self._inherited is None:
                self._inherited = {stored.uri for stored in listing.stored}
            ours = from_newest_whole([s for s in listing.stored if s.complete and self._is_ours(s.uri)], self._warn)
            with self._lock:
                self._whole = {stored.uri: stored for stored in ours}
                self._parts.clear()
        # The clock sets attempts apart that left nothing to count from, and the count outlasts a wrong clock.
        seen = [self._generation, *(stored.order[0] for stored in listing.stored)]
        self._generation = max(max(seen) + 1, time.time_ns() // 1_000_000)
        self._tokens.append(secrets.token_hex(6))
        return AttemptCheckpoints(self._tokens[-1], self._generation, reference_to(ours[0]) if ours else None)

    def record(self, marker: Marker) -> None:
        uri = marker.part.uri
        self._parts[uri].append(marker)
        if len(self._parts[uri]) < marker.part.writers:
            return
        stored = StoredCheckpoint.of(self._parts.pop(uri))
        if name := stored.clash():
            raise StorageError(
                f"Several ranks wrote {name!r} into the sharded checkpoint of step {marker.part.step}, where "
                "their files are merged. Put the rank in the file's name, or leave sharded out."
            )
        with self._lock:
            self._whole[uri] = stored
        self._wake.set()

    def kept(self) -> list[StoredCheckpoint]:
        """Newest first."""
        with self._lock:
            return sorted(self._whole.values(), key=lambda stored: stored.order, reverse=True)

    def close(self, seconds: float | None) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(seconds)

    def _is_ours(self, uri: str) -> bool:
        return uri in (self._inherited or ()) or self._wrote(uri.rpartition("/")[2])

    def _wrote(self, name: str) -> bool:
        return any(f"-{token}" in name for token in self._tokens)

    def _maintain(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(TIMEOUTS.lease_renewal)
            self._wake.clear()
            closing = self._closing
            try:
                self.lease.renew_if_due()
                with self._pruning:
                    self._prune()
                if closing:
                    self._sweep()
            except (StorageError, OSError) as error:
                self._warn(f"Old checkpoints were not pruned: {error}")

    def _prune(self) -> None:
        if not (self._keep_last or self._keep_best):
            return
        if (unwanted := surplus(self.kept(), self._keep_last, self._keep_best)) and not self._used_by_another_run():
            for stored in unwanted:
                stored.delete()
                with self._lock:
                    del self._whole[stored.uri]

    def _used_by_another_run(self) -> bool:
        return self._shared and any(lease != self.lease.uri for lease in live_leases(self.folder))

    def _sweep(self) -> None:
        """Removes the lease, and the saves of this run that were cut short."""
        names = [name for name in storage.names(self.folder) if self._wrote(name)]
        known = {uri.rpartition("/")[2] for uri in self._whole}
        for name in {name.partition(".rank-")[0] for name in names} - known:
            if not any(stored.complete for stored in scan(self.folder, only=name).stored):
                for marker in (other for other in names if other.startswith(f"{name}.rank-")):
                    storage.remove(f"{self.folder}/{marker}")
                storage.remove_tree(f"{self.folder}/{name}")
        self.lease.release()
        if storage.is_local(self.folder) and not self._shared:
            with contextlib.suppress(OSError):  # only if it is empty
                os.rmdir(self.folder)
