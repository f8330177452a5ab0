"""The checkpoints of one task run, as its controller knows them: what was saved, and where to resume.

Under a checkpoint_key, it begins once it has the folder's lease, and inherits what earlier runs have left there.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ..errors import StorageError, suggestion
from . import damage, storage
from .checkpoint import Checkpoint
from .dropped_files import DroppedFiles
from .format import MARKER_NAME, PRUNED, Marker, RankSave, is_key_folder
from .kept import KeptCheckpoints
from .lease import Lease
from .markers import StoredCheckpoint, refuse_unknown_format, scan
from .resume_plan import Offer, ResumePlan, StartingPoint, plan_resume, worth_storing
from .retention import has_metric
from .writing import empty_save, with_position

SHRINK_WARNING = 0.5  # A checkpoint gets a warning below this share of the size of the one before it.
_AFRESH = "To start afresh, use another key, or run `prefect-gpusafe checkpoints prune --key KEY --keep 0`."


@dataclass(frozen=True)
class AttemptCheckpoints:
    token: str  # It is in the name of each checkpoint that the attempt saves.
    generation: int
    offered: dict[int, Offer]  # by fit, newest first
    passed_over: tuple[tuple[str, str], ...] = ()  # the URI and the reason, of each that is new

    @property
    def resume(self) -> Checkpoint | None:
        return next((offer.checkpoint for offer in self.offered.values()), None)


class CheckpointManager:
    def __init__(
        self,
        folder: str,
        warn: Callable[[str], None],
        *,
        keep_last: int | None = None,
        keep_best: tuple[str, str] | None = None,
        had_checkpoints: Callable[[], bool] = lambda: False,
        resume_from: str | None = None,
        flow_try: tuple[str, int] | None = None,
    ) -> None:
        """`had_checkpoints` asks Prefect's records whether any were saved in the folder before."""
        self.folder, self._warn, self.has_saved = folder, warn, False
        self._keep_best = keep_best
        names = storage.names(folder)  # This check comes first, since the lease makes the folder anew.
        self._was_pruned = PRUNED in names
        self._goes_on_from_key = is_key_folder(folder) and not resume_from
        if not (self._was_pruned or any(map(MARKER_NAME.fullmatch, names))) and had_checkpoints():
            raise self._vanished()
        self._start = StartingPoint(resume_from) if resume_from else None
        if self._start and self._start.problem:
            if not any(stored.complete and self._start.is_origin_of(stored) for stored in scan(folder).stored):
                raise StorageError(self._start.problem)
            warn(f"The checkpoint that resume_from names is gone, so only those saved since count: {resume_from}")
        self.lease = Lease(folder, flow_try)
        self.lease.acquire()
        self._dropped = DroppedFiles()
        self._metrics: set[str] = set()  # the names of the numbers that any checkpoint has had
        self._tokens: list[str] = []
        self._inherited: set[str] | None = None
        self._parts: defaultdict[str, dict[int, Marker]] = defaultdict(dict)
        self._generation = 0
        self._failing: str | None = None  # the checkpoint that the next attempt is to pass over, if it can
        self._passed_over: set[str] = set()
        self._sizes: dict[int, int] = {}  # the size of each fit's newest checkpoint
        self._warned_of_size = False
        self._kept = KeptCheckpoints(self.lease, keep_last, keep_best, self._wrote, warn)

    def begin_attempt(
        self,
        verify: damage.Check = damage.full,
        snapshots: Sequence[RankSave] = (),
        call_id: str | None = None,
        ranks: int | None = None,
    ) -> AttemptCheckpoints:
        """Makes a new token and generation, and chooses what to resume from.

        The `snapshots` are whole in the nodes' memory. With `ranks`, it goes back to where that many lose no sample.
        """
        self._kept.expects_late_saves, self._dropped, passed_over = False, DroppedFiles(), []
        with self._kept.deleting:
            listing = scan(self.folder)
            refuse_unknown_format(listing.unknown_format)
            for marker in listing.unreadable:
                self._warn(f"Passing over a damaged checkpoint: {marker} cannot be read.")
            if self._inherited is None:
                self._inherited = {stored.uri for stored in listing.stored if self._may_inherit(stored)}
            ours = self._kept.sort(stored for stored in listing.stored if stored.complete and self._is_ours(stored))
            if self.has_saved and not (ours or listing.unreadable or snapshots):
                raise self._vanished()
            passed_over += self._choose_other(ours, snapshots, verify)
            plan = plan_resume(ours, snapshots, verify, self._passed_over | self._lossy_for(ranks, ours), call_id)
            self._refuse_total_damage(plan, ours, listing.unreadable)
            for uri, problem in plan.damaged:
                self._warn(f"Passing over the damaged checkpoint {uri}: {problem}.")
            passed_over += plan.damaged
            self._kept.reset(plan.usable)
            # The clock sets attempts apart that left nothing to count from, and the count outlasts a wrong clock.
            seen = [self._generation, *(stored.markers[0].part.generation for stored in listing.stored)]
            self._generation = max(max(seen) + 1, time.time_ns() // 1_000_000)
        self.has_saved = self.has_saved or bool(plan.usable)
        self._metrics |= {name for stored in plan.usable for name in stored.metrics if has_metric(stored, name)}
        self._kept.verified |= {offer.checkpoint.uri for offer in plan.offers.values() if not offer.in_memory}
        self._sizes, self._warned_of_size = {stored.fit_id: stored.size for stored in reversed(plan.usable)}, False
        self._tokens.append(secrets.token_hex(6))
        own = {fit_id: replace(offer, is_own=self._wrote(offer.part.uri)) for fit_id, offer in plan.offers.items()}
        offers = self._with_start(own, verify)
        return AttemptCheckpoints(self._tokens[-1], self._generation, offers, tuple(passed_over))

    def ranks_to_keep(self) -> int | None:
        """Returns the number of ranks that alone can go on exactly from the newest checkpoint, if that is so."""
        newest = next(
            (stored.first for stored in scan(self.folder).stored if stored.complete and stored.resumable), None
        )
        return newest.writers if newest and newest.resize != "exact" else None

    def pass_over(self, uri: str) -> None:
        """The next attempt gets the whole checkpoint before this one, if there is one."""
        self._failing = uri

    def expect_late_saves(self) -> None:
        """A node that has lost its agent stores its last snapshot by itself, so what is unfinished must stay."""
        self._kept.expects_late_saves = True

    def lacking(self, snapshots: Sequence[RankSave]) -> list[RankSave]:
        return worth_storing(self.kept(), snapshots)

    def offers(self, snapshots: Sequence[RankSave]) -> dict[int, Offer]:
        """Returns what each fit would resume from, as far as that is known without reading a file."""
        from_this_run = plan_resume(self.kept(), snapshots, lambda _: None, self._passed_over).offers
        return self._with_start(from_this_run, lambda _: None)

    def record(self, marker: Marker) -> None:
        uri = marker.part.uri
        if self.lease.is_lost:
            raise StorageError(
                f"Another run has taken over {self.folder}, while this one was frozen or could not reach the storage. "
                "One's work would be lost, so this one ends. Run it again."
            )
        self._dropped.note_marker(marker)
        self._parts[uri][marker.part.rank] = marker  # A service that was started again may repeat one.
        if len(self._parts[uri]) < marker.part.writers:
            return
        stored = StoredCheckpoint.of(self._parts.pop(uri).values())
        if name := stored.clash():
            raise StorageError(
                f"Several ranks wrote {name!r} into the sharded checkpoint of step {stored.step}, where "
                "their files are merged. Put the rank in the file's name, or leave sharded out."
            )
        if not stored.files():
            raise empty_save(stored.step)
        self._compare_size(stored)
        self._kept.add(stored)
        self._metrics |= {name for name in stored.metrics if has_metric(stored, name)}
        if self._was_pruned:
            self._was_pruned = False
            storage.remove(f"{self.folder}/{PRUNED}")
        self.has_saved = True

    def record_dropped(self, part: RankSave, names: Iterable[str]) -> None:
        self._dropped.note_dropped(part, names)

    def require_all_kept(self, *, was_cut_short: bool) -> None:
        """Raises at a task's end if a rank's files, or the best checkpoint, could not be kept."""
        self._dropped.require_none()
        if self._keep_best and (metric := self._keep_best[0]) not in self._metrics and not was_cut_short:
            had = f"They had {', '.join(map(repr, sorted(self._metrics)[:10]))}." if self._metrics else "They had none."
            raise StorageError(
                f"keep_best names the metric {metric!r}, which no save had. {had}{suggestion(metric, self._metrics)} "
                f"Correct the name, or save with metrics={{{metric!r}: ...}}. No checkpoint with a metric was deleted."
            )

    def record_position(self, part: RankSave) -> None:
        """Rank 0's marker has been replaced. Other ranks' markers may still be missing."""
        if first := self._parts.get(part.uri, {}).get(0):
            self._parts[part.uri][0] = with_position(first, part)
        self._kept.set_position(part)

    def kept(self) -> list[StoredCheckpoint]:
        """Returns the whole checkpoints of this run, newest first."""
        return self._kept.newest_first()

    def close(self, seconds: float | None) -> None:
        self._kept.close(seconds)

    def _choose_other(
        self, ours: list[StoredCheckpoint], snapshots: Sequence[RankSave], verify: damage.Check
    ) -> list[tuple[str, str]]:
        """Passes over the checkpoint on which every attempt has failed, and returns it with the reason.

        Where the oldest has failed too, the checkpoints are not the cause, and the newest counts again.
        """
        uri, self._failing = self._failing, None
        parts = [*snapshots, *(stored.markers[0].part for stored in ours)]
        failing = next((part for part in parts if part.uri == uri), None)
        if not failing:
            return []
        no_older = {part.uri for part in parts if part.fit_id == failing.fit_id and part.step >= failing.step}
        of_same_fit = [stored for stored in ours if stored.fit_id == failing.fit_id]
        offer = plan_resume(of_same_fit, (), verify, self._passed_over | no_older).offers.get(failing.fit_id)
        if not offer:
            if self._passed_over:
                self._warn("The older checkpoints fail as well, so the next attempt gets the newest again.")
            self._passed_over.clear()
            return []
        older = offer.checkpoint
        # A snapshot from just before it would most likely fail too.
        self._passed_over |= no_older | {part.uri for part in snapshots if part.fit_id == failing.fit_id} - {older.uri}
        self._kept.protected |= self._passed_over | {older.uri}
        reason = "every attempt has failed on it before any progress"
        self._warn(
            f"Passing over the checkpoint of step {failing.step} for that of step {older.step}: {reason}. "
            f"Neither is deleted. It is {failing.uri}."
        )
        return [(failing.uri, reason)]

    def _lossy_for(self, ranks: int | None, ours: list[StoredCheckpoint]) -> set[str]:
        """Returns the checkpoints from which that many ranks would lose samples. Other runs' work is not given up."""
        redoable = (stored.first for stored in ours if self._wrote(stored.name) or not is_key_folder(self.folder))
        lossy = [part for part in redoable if part.resize == "lossy" and ranks not in (None, part.writers)]
        if lossy and lossy[0].uri == ours[0].uri:
            self._warn(
                f"{ranks} ranks cannot go on within the epoch that {lossy[0].writers} have begun, since the loader has "
                "no DistributedSampler. So the training goes back to that epoch's start."
            )
        return {part.uri for part in lossy}

    def _refuse_total_damage(self, plan: ResumePlan, ours: list[StoredCheckpoint], unreadable: list[str]) -> None:
        """Raises if all that earlier runs left under a key is damaged, since this run cannot train that again."""
        if not self._goes_on_from_key or self._was_pruned:
            return
        inherited = {stored.uri: stored.fit_id for stored in ours if not self._wrote(stored.name) and stored.files()}
        lost = [f"{uri}: {why}" for uri, why in plan.damaged if uri in inherited and inherited[uri] not in plan.offers]
        lost += [f"{marker} cannot be read" for marker in unreadable if not (plan.offers or self._wrote(marker))]
        if lost:
            raise StorageError(f"Every checkpoint under this checkpoint_key is damaged, such as {lost[0]}. {_AFRESH}")

    def _with_start(self, from_this_run: dict[int, Offer], verify: damage.Check) -> dict[int, Offer]:
        return from_this_run | self._start.offers(from_this_run, verify) if self._start else from_this_run

    def _may_inherit(self, stored: StoredCheckpoint) -> bool:
        """Returns whether an earlier run's checkpoint counts. Those that resume_from has gone back from do not."""
        return not self._start or self._start.is_origin_of(stored)

    def _is_ours(self, stored: StoredCheckpoint) -> bool:
        return stored.uri in (self._inherited or ()) or self._wrote(stored.name)

    def _wrote(self, name: str) -> bool:
        return any(f"-{token}" in name for token in self._tokens)

    def _vanished(self) -> StorageError:
        if self._goes_on_from_key and not self.has_saved:
            return StorageError(
                f"An earlier run has saved checkpoints in {self.folder}, but none is there now. Check that the storage "
                f"is mounted, that this machine shares it, and that it outlives a container. {_AFRESH}",
                retryable=True,
            )
        return StorageError(
            f"This run has saved checkpoints in {self.folder}, but none is there now, so it does not start again "
            "from nothing. Check that the storage is still mounted, and that it outlives a container. To start afresh, "
            "begin a new flow run.",
            retryable=True,
        )

    def _compare_size(self, stored: StoredCheckpoint) -> None:
        before, self._sizes[stored.fit_id] = self._sizes.get(stored.fit_id, 0), stored.size
        if stored.size < before * SHRINK_WARNING and not self._warned_of_size:
            self._warned_of_size = True
            self._warn(
                f"The checkpoint of step {stored.step} has {stored.size:,} bytes, far smaller than the {before:,} "
                "of the one before it. Check that every file is written and closed within the save."
            )
