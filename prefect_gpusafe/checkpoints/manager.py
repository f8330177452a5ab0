"""The checkpoints of one task run, as its controller knows them: where to resume, and what to prune.

Another live run may share the folder through a checkpoint_key. So a run counts as its own only what it
found at its start or wrote itself, and prunes nothing while another run's lease is fresh.
"""

import contextlib
import math
import os
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..errors import StorageError
from ..timeouts import TIMEOUTS
from . import damage, storage
from .checkpoint import Checkpoint, reference_to
from .format import Marker, Part, is_key_folder
from .leases import Lease, live_leases
from .resume import from_newest_whole
from .retention import surplus
from .stored import StoredCheckpoint, refuse_unknown_format, scan
from .writing import empty_save

SHRINK_WARNING = 0.5  # of the size of the checkpoint before


@dataclass(frozen=True)
class AttemptCheckpoints:
    token: str  # in the name of each checkpoint that the attempt saves
    generation: int
    offered: dict[int, Checkpoint]  # the newest whole one of each line, newest first
    snapshot: str | None = None  # the URI of the one among them that the nodes' memory holds
    passed_over: tuple[tuple[str, str], ...] = ()  # the URI and the reason, of each that is new

    @property
    def resume(self) -> Checkpoint | None:
        return next(iter(self.offered.values()), None)


class CheckpointManager:
    def __init__(
        self,
        folder: str,
        warn: Callable[[str], None],
        *,
        keep_last: int | None = None,
        keep_best: tuple[str, str] | None = None,
        has_saved: bool = False,
    ) -> None:
        """`has_saved` says that an earlier try of the flow run left checkpoints in the folder."""
        self.folder, self._warn, self.has_saved = folder, warn, has_saved
        self._keep_last, self._keep_best = keep_last, keep_best
        if has_saved and not storage.names(folder):  # before the lease makes the folder anew
            raise self._vanished()
        self.lease = Lease(folder)
        self._tokens: list[str] = []
        self._inherited: set[str] | None = None
        self._whole: dict[str, StoredCheckpoint] = {}
        self._verified: set[str] = set()
        self._parts: defaultdict[str, list[Marker]] = defaultdict(list)
        self._generation = 0
        self._failing: str | None = None  # the checkpoint that the next attempt is to pass over, if it can
        self._passed_over: set[str] = set()
        self._protected: set[str] = set()  # from pruning: those passed over, and those taken instead
        self._late_saves = False
        self._sizes: dict[int, int] = {}  # of each line's newest
        self._warned_of_size = False
        self._lock = threading.Lock()  # for _whole
        self._pruning = threading.Lock()
        self._deleting = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._maintain, name="gpusafe-prune", daemon=True)
        self._thread.start()

    def begin_attempt(self, verify: damage.Check = damage.full, snapshot: Part | None = None) -> AttemptCheckpoints:
        """A new token and generation, and the newest checkpoints that pass `verify`.

        `snapshot` is whole in the nodes' memory. It is offered instead, unless its line has a newer checkpoint.
        """
        if snapshot and self._has_newer(snapshot):
            snapshot = None
        self._late_saves, passed_over = False, []
        with self._deleting:
            listing = scan(self.folder)
            refuse_unknown_format(listing.unknown_format)
            for marker in listing.unreadable:
                self._warn(f"Passing over a damaged checkpoint: {marker} cannot be read.")
            if self._inherited is None:
                self._inherited = {stored.uri for stored in listing.stored}
            ours = self._newest_first(one for one in listing.stored if one.complete and self._is_ours(one))
            if self.has_saved and not (ours or listing.unreadable or snapshot):
                raise self._vanished()
            passed_over += self._choose_other(ours, snapshot, verify)
            if snapshot and snapshot.uri in self._passed_over:
                snapshot = None
            ours = [one for one in ours if one.uri not in self._passed_over]
            usable, damaged = from_newest_whole(ours, verify, {snapshot.line} if snapshot else set())
            for uri, problem in damaged:
                self._warn(f"Passing over the damaged checkpoint {uri}: {problem}.")
            passed_over += damaged
            with self._lock:
                self._whole = {stored.uri: stored for stored in usable}
            # The clock sets attempts apart that left nothing to count from, and the count outlasts a wrong clock.
            seen = [self._generation, *(stored.markers[0].part.generation for stored in listing.stored)]
            self._generation = max(max(seen) + 1, time.time_ns() // 1_000_000)
        newest: dict[int, StoredCheckpoint] = {}
        for stored in usable:
            newest.setdefault(stored.line, stored)
        self.has_saved = self.has_saved or bool(usable)
        self._verified |= {one.uri for one in newest.values() if not (snapshot and one.line == snapshot.line)}
        self._sizes, self._warned_of_size = {line: stored.size for line, stored in newest.items()}, False
        self._tokens.append(secrets.token_hex(6))
        offered = {line: reference_to(stored) for line, stored in newest.items()}
        if snapshot:
            offered.pop(snapshot.line, None)
            offered = {
                snapshot.line: Checkpoint(snapshot.step, snapshot.uri, snapshot.metrics, snapshot.parameters),
                **offered,
            }
        in_memory = snapshot.uri if snapshot else None
        return AttemptCheckpoints(self._tokens[-1], self._generation, offered, in_memory, tuple(passed_over))

    def pass_over(self, uri: str) -> None:
        """The next attempt gets the whole checkpoint before this one, if there is one."""
        self._failing = uri

    def expect_late_saves(self) -> None:
        """A node that has lost its agent stores its last snapshot by itself, so what is unfinished must stay."""
        self._late_saves = True

    def lacks(self, snapshot: Part) -> bool:
        """Whether the storage has neither this snapshot nor anything newer of its line."""
        return not self._has_newer(snapshot) and all(stored.uri != snapshot.uri for stored in self.kept())

    def record(self, marker: Marker) -> None:
        uri = marker.part.uri
        self._parts[uri].append(marker)
        if len(self._parts[uri]) < marker.part.writers:
            return
        stored = StoredCheckpoint.of(self._parts.pop(uri))
        if name := stored.clash():
            raise StorageError(
                f"Several ranks wrote {name!r} into the sharded checkpoint of step {stored.step}, where "
                "their files are merged. Put the rank in the file's name, or leave sharded out."
            )
        if not stored.files():
            raise empty_save(stored.step)
        self._compare_size(stored)
        if not storage.is_local(uri):  # an object store checks each upload itself
            self._verified.add(uri)
        with self._lock:
            self._whole[uri] = stored
        self.has_saved = True
        self._wake.set()

    def kept(self) -> list[StoredCheckpoint]:
        """Newest first."""
        with self._lock:
            return self._newest_first(self._whole.values())

    def prune(self) -> None:
        """A thread does this after each save."""
        with self._pruning:
            if self._keep_last or self._keep_best:
                self._prune()

    def close(self, seconds: float | None) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(seconds)

    def _choose_other(
        self, ours: list[StoredCheckpoint], snapshot: Part | None, verify: damage.Check
    ) -> list[tuple[str, str]]:
        """Where the oldest has failed too, the checkpoints are not the cause, and the newest counts again."""
        uri, self._failing = self._failing, None
        failing = snapshot if snapshot and snapshot.uri == uri else next((one for one in ours if one.uri == uri), None)
        if not failing:
            return []
        left = [one for one in ours if one.line == failing.line and one.uri not in (*self._passed_over, uri)]
        older, _ = from_newest_whole([one for one in left if one.step < failing.step], verify, set())
        if not older:
            if self._passed_over:
                self._warn("The older checkpoints fail as well, so the next attempt gets the newest again.")
            self._passed_over.clear()
            return []
        self._passed_over |= {failing.uri, *(one.uri for one in left if one.step >= failing.step)}
        self._protected |= self._passed_over | {older[0].uri}
        reason = "every attempt has failed on it before any progress"
        self._warn(
            f"Passing over the checkpoint of step {failing.step} for that of step {older[0].step}: {reason}. "
            f"Neither is deleted. It is {failing.uri}."
        )
        return [(failing.uri, reason)]

    def _newest_first(self, checkpoints: Iterable[StoredCheckpoint]) -> list[StoredCheckpoint]:
        """This run's own go by their attempts, so that a late save by a survivor of an old one does not lead."""
        return sorted(
            checkpoints,
            key=lambda one: (math.inf, *one.order[1:]) if self._wrote(one.name) else one.order,
            reverse=True,
        )

    def _has_newer(self, snapshot: Part) -> bool:
        own = (one for one in self.kept() if one.line == snapshot.line and self._wrote(one.name))
        return any(one.order[1:] > (snapshot.generation, snapshot.sequence) for one in own)

    def _is_ours(self, stored: StoredCheckpoint) -> bool:
        return stored.uri in (self._inherited or ()) or self._wrote(stored.name)

    def _wrote(self, name: str) -> bool:
        return any(f"-{token}" in name for token in self._tokens)

    def _vanished(self) -> StorageError:
        return StorageError(
            f"This run has saved checkpoints in {self.folder}, but none is there now, so it does not start again "
            "from nothing. Check that the storage is still mounted. To start afresh, begin a new flow run.",
            retryable=True,
        )

    def _compare_size(self, stored: StoredCheckpoint) -> None:
        before, self._sizes[stored.line] = self._sizes.get(stored.line, 0), stored.size
        if stored.size < before * SHRINK_WARNING and not self._warned_of_size:
            self._warned_of_size = True
            self._warn(
                f"The checkpoint of step {stored.step} has {stored.size:,} bytes, far smaller than the {before:,} "
                "of the one before it. Check that every file is written and closed within the save."
            )

    def _maintain(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(TIMEOUTS.lease_renewal)  # after which another run may have ended
            self._wake.clear()
            closing = self._closing
            with self._warning_of_errors():
                self.prune()
        with self._warning_of_errors():
            if not self._late_saves:
                self._sweep()
        with self._warning_of_errors():
            self.lease.release()
        if storage.is_local(self.folder) and not (is_key_folder(self.folder) or self._late_saves):
            with contextlib.suppress(OSError):  # only if it is empty
                os.rmdir(self.folder)

    @contextlib.contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, OSError) as error:
            self._warn(f"Old checkpoints were not pruned: {error}")

    def _prune(self) -> None:
        generation, kept = self._generation, self.kept()
        if not surplus(kept, self._keep_last, self._keep_best) or self._used_by_another_run():
            return
        # Verifying takes long, so a new attempt may begin meanwhile. What it has found then counts instead.
        unwanted = surplus(kept, self._keep_last, self._keep_best, self._is_good)
        with self._deleting:
            for stored in unwanted if generation == self._generation else ():
                if stored.uri not in self._protected:
                    stored.delete()
                    self._forget(stored)

    def _is_good(self, stored: StoredCheckpoint) -> bool:
        check = damage.quick if stored.uri in self._verified else damage.full
        if problem := check(stored):
            self._warn(f"The checkpoint {stored.uri} is damaged, so the one before it is kept: {problem}.")
            self._forget(stored)
            return False
        self._verified.add(stored.uri)
        return True

    def _forget(self, stored: StoredCheckpoint) -> None:
        self._verified.discard(stored.uri)
        with self._lock:
            self._whole.pop(stored.uri, None)

    def _used_by_another_run(self) -> bool:
        return is_key_folder(self.folder) and any(lease != self.lease.uri for lease in live_leases(self.folder))

    def _sweep(self) -> None:
        """Removes the saves of this run that were cut short or empty."""
        names = [name for name in storage.names(self.folder) if self._wrote(name)]
        known = {stored.name for stored in self.kept()}
        for name in {name.partition(".rank-")[0] for name in names} - known:
            if not any(stored.complete and stored.files() for stored in scan(self.folder, only=name).stored):
                for marker in (other for other in names if other.startswith(f"{name}.rank-")):
                    storage.remove(f"{self.folder}/{marker}")
                storage.remove_tree(f"{self.folder}/{name}")
