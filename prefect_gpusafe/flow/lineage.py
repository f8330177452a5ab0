"""The checkpoints of one task run, as the flow process knows them: where to resume, and what to prune.

Another live run may share the folder through a checkpoint_key. So a run counts as its own only what it
found at its start or wrote itself, and prunes nothing while another run's lease is fresh.
"""

import contextlib
import logging
import os
import re
import secrets
import threading
import time
from collections import defaultdict

from .. import checkpoints, storage
from ..checkpoints import Checkpoint, Marker, StoredCheckpoint
from ..errors import StorageError
from ..options import TaskOptions
from .retention import surplus

LEASE_SECONDS = 300
RENEW_SECONDS = 60


class CheckpointManager:
    def __init__(self, folder: str, spec: TaskOptions, logger: logging.LoggerAdapter[logging.Logger]) -> None:
        self.folder, self._spec, self._logger = folder, spec, logger
        self.lease = f"{folder}/claim-{secrets.token_hex(6)}"
        self._tokens: list[str] = []
        self._inherited: set[str] | None = None
        self._whole: dict[str, StoredCheckpoint] = {}
        self._parts: defaultdict[str, list[Marker]] = defaultdict(list)
        self._generation = 0
        self._lock = threading.Lock()  # for _whole
        self._pruning = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._renew()
        self._thread = threading.Thread(target=self._tend, name="gpusafe-prune", daemon=True)
        self._thread.start()

    def begin_attempt(self) -> tuple[str, int, Checkpoint | None]:
        """A new token and generation, and the newest whole checkpoint."""
        with self._pruning:
            listing = checkpoints.scan(self.folder)
            checkpoints.refuse_unknown_format(listing.unknown_format)
            for marker in listing.unreadable:
                self._logger.warning("Passing over a damaged checkpoint: %s cannot be read.", marker)
            if self._inherited is None:
                self._inherited = {stored.checkpoint.uri for stored in listing.stored}
            ours = [s for s in listing.stored if s.complete and self._is_ours(s.checkpoint.uri)]
            while ours and (damage := ours[0].damage()):
                self._logger.warning("Passing over the damaged checkpoint %s: %s.", ours.pop(0).checkpoint.uri, damage)
            with self._lock:
                self._whole = {stored.checkpoint.uri: stored for stored in ours}
                self._parts.clear()
        # The clock sets attempts apart that left nothing to count from, and the count outlasts a wrong clock.
        seen = [self._generation, *(stored.order[0] for stored in listing.stored)]
        self._generation = max(max(seen) + 1, time.time_ns() // 1_000_000)
        self._tokens.append(secrets.token_hex(6))
        return self._tokens[-1], self._generation, ours[0].checkpoint if ours else None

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

    def _renew(self) -> None:
        storage.write(self.lease, str(int(time.time() + LEASE_SECONDS)).encode())
        self._renewed = time.monotonic()

    def _tend(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(RENEW_SECONDS)
            self._wake.clear()
            closing = self._closing
            try:
                if time.monotonic() > self._renewed + RENEW_SECONDS / 2:
                    self._renew()
                with self._pruning:
                    self._prune()
                if closing:
                    self._sweep()
            except (StorageError, OSError) as error:
                self._logger.warning("Old checkpoints were not pruned: %s", error)

    def _prune(self) -> None:
        spec = self._spec
        if not (spec.keep_checkpoints or spec.keep_best):
            return
        kept = {stored.checkpoint: stored for stored in self.kept()}
        if (doomed := surplus(list(kept), spec.keep_checkpoints, spec.keep_best)) and not self._shared():
            for checkpoint in doomed:
                kept[checkpoint].delete()
                with self._lock:
                    del self._whole[checkpoint.uri]

    def _shared(self) -> bool:
        return bool(self._spec.checkpoint_key) and any(lease != self.lease for lease in live_leases(self.folder))

    def _sweep(self) -> None:
        """Removes the lease, and the saves of this run that were cut short."""
        names = [name for name in storage.names(self.folder) if self._wrote(name)]
        known = {uri.rpartition("/")[2] for uri in self._whole}
        for name in {name.partition(".rank-")[0] for name in names} - known:
            if not any(stored.complete for stored in checkpoints.scan(self.folder, only=name).stored):
                for marker in (other for other in names if other.startswith(f"{name}.rank-")):
                    storage.remove(f"{self.folder}/{marker}")
                storage.remove_tree(f"{self.folder}/{name}")
        storage.remove(self.lease)
        if storage.is_local(self.folder) and not self._spec.checkpoint_key:
            with contextlib.suppress(OSError):  # only if it is empty
                os.rmdir(self.folder)


def live_leases(folder: str) -> list[str]:
    leases = [f"{folder}/{name}" for name in storage.names(folder) if re.fullmatch("claim-[0-9a-f]{12}", name)]
    return [lease for lease in leases if int(storage.read(lease) or 0) > time.time()]
