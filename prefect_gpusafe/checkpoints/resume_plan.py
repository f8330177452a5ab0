"""Chooses what an attempt resumes from: a snapshot in memory, a checkpoint in the storage, or that of `resume_from`.

`plan_resume` is pure. A `StartingPoint` reads the markers around the chosen checkpoint, and never changes them.
"""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import StorageError
from . import damage, storage
from .checkpoint import Checkpoint, reference_to
from .format import RankSave
from .markers import StoredCheckpoint, refuse_unknown_format, scan

ORIGIN_KEY = "resume_from"  # Each checkpoint that descends from a chosen one has this key in its marker's `call`.


@dataclass(frozen=True)
class Offer:
    """What one fit resumes from. A rank has no choice left to make."""

    checkpoint: Checkpoint
    part: RankSave  # rank 0's
    in_memory: bool = False  # The nodes hold it as a snapshot, which may not have reached the storage yet.
    is_chosen: bool = False  # by resume_from
    is_own: bool = False  # This task run has saved it.
    precedes_unfinished_fit: bool = False  # Another fit has saved since, and has nothing to go on from.

    @property
    def position(self) -> dict[str, Any] | None:
        """A loop goes on from there."""
        return self.part.position

    @property
    def progress(self) -> int:
        """Its step, or the epoch of a loop that has no steps."""
        return self.part.step or int((self.position or {}).get("epoch", 0))


@dataclass(frozen=True)
class ResumePlan:
    offers: dict[int, Offer]  # by fit, newest first
    usable: list[StoredCheckpoint]  # all that are neither passed over nor known to be damaged
    damaged: list[tuple[str, str]]  # the URI and the problem


def plan_resume(
    newest_first: Sequence[StoredCheckpoint],
    snapshots: Sequence[RankSave],
    verify: damage.Check,
    passed_over: Collection[str] = (),
    call_id: str | None = None,
) -> ResumePlan:
    """Each fit gets its newest candidate that is whole and resumable. `verify` reads only as many as that takes.

    A loop's end that must be redone is not offered to the call that reached it, or to one that goes on in a later fit.
    """
    plan = ResumePlan({}, [], [])
    unfinished: set[int] = set()  # the fits whose newest save is at no safe boundary
    for part, stored, in_memory in _candidates(newest_first, snapshots):
        if part.uri in passed_over:
            continue
        if part.fit_id and not part.resumable and part.fit_id not in plan.offers:
            unfinished.add(part.fit_id)
        position, precedes_one = part.position or {}, bool(unfinished - {part.fit_id})
        is_redone = position.get("must_be_redone") and (
            position["ended_by"] == call_id or precedes_one or has_unfinished_fit(plan.offers)
        )
        wanted = part.resumable and part.fit_id not in plan.offers and not is_redone
        problem = None
        if stored and not stored.files():
            problem = "it holds no file"
        elif stored and wanted and not in_memory:
            problem = damage.by_sizes(stored) or verify(stored)
        if problem:
            plan.damaged.append((part.uri, problem))
            continue
        if stored:
            plan.usable.append(stored)
        if wanted:
            checkpoint = (
                reference_to(stored)
                if stored
                else Checkpoint(part.step, part.uri, part.metrics, part.parameters, None, part.flow_run_id)
            )
            plan.offers[part.fit_id] = Offer(checkpoint, part, in_memory, precedes_unfinished_fit=precedes_one)
    return plan


def has_unfinished_fit(offers: Mapping[int, Offer]) -> bool:
    """Returns whether the offers are from a call that did not come to its end."""
    of_fits = (offer for fit_id, offer in offers.items() if fit_id)
    return any(offer.precedes_unfinished_fit or not (offer.position or {}).get("ended_by") for offer in of_fits)


def worth_storing(newest_first: Sequence[StoredCheckpoint], snapshots: Sequence[RankSave]) -> list[RankSave]:
    """Returns the snapshots that an attempt would resume from, and that the storage lacks. The oldest comes first."""
    lacking: dict[int, RankSave | None] = {}
    for part, stored, _ in _candidates(newest_first, snapshots):
        if part.resumable:
            lacking.setdefault(part.fit_id, None if stored else part)
    return [part for part in reversed(lacking.values()) if part]


def _candidates(
    newest_first: Sequence[StoredCheckpoint], snapshots: Sequence[RankSave]
) -> list[tuple[RankSave, StoredCheckpoint | None, bool]]:
    """Lists what could be resumed from, newest first.

    Each entry has rank 0's part, its stored checkpoint if any, and whether it is in memory.

    A snapshot's part counts before its marker, which may still lack the position.
    """
    in_memory = {part.uri: part for part in snapshots}
    candidates: list[tuple[RankSave, StoredCheckpoint | None, bool]] = []
    for stored in newest_first:
        snapshot = in_memory.pop(stored.uri, None)
        candidates.append(
            (snapshot if snapshot and snapshot.resumable else stored.markers[0].part, stored, bool(snapshot))
        )
    for snapshot in in_memory.values():
        older = (index for index, (part, _, _) in enumerate(candidates) if part.age_order < snapshot.age_order)
        candidates.insert(next(older, len(candidates)), (snapshot, None, True))
    return candidates


def locate_starting_point(given: str, root: str) -> str:
    """Returns the URI that `resume_from` names.

    A relative path may start at the storage, as `checkpoints list` shows it.
    """
    uri = storage.normalize(given)
    is_relative = storage.is_local(given) and not os.path.isabs(os.path.expanduser(given))
    return f"{root}/{given}" if is_relative and not os.path.exists(uri) else uri


def origin_mark(uri: str | None) -> dict[str, str]:
    """Returns the entry that marks a checkpoint's descendants.

    It is a digest of the name, which stays when the storage is moved.
    """
    return {ORIGIN_KEY: hashlib.sha256(os.fsencode(uri.rpartition("/")[2])).hexdigest()[:8]} if uri else {}


class StartingPoint:
    """The checkpoint that `resume_from` names, and those with which the fits before it or around it had been left."""

    def __init__(self, uri: str) -> None:
        folder, _, name = uri.rpartition("/")
        listing = scan(folder)
        refuse_unknown_format([marker for marker in listing.unknown_format if marker.startswith(f"{uri}.")])
        self._uri = uri
        self._chosen = chosen = next(
            (stored for stored in listing.stored if stored.name == name and stored.complete), None
        )
        self._earlier = [
            stored
            for stored in listing.stored
            if chosen and stored.complete and stored.order < chosen.order and stored.fit_id != chosen.fit_id
        ]
        self._names = [stored.name for stored in listing.stored if stored.complete and stored.resumable]

    def is_origin_of(self, stored: StoredCheckpoint) -> bool:
        return origin_mark(self._uri).items() <= stored.markers[0].part.call.items()

    @property
    def problem(self) -> str | None:
        """Says why no task can start from the checkpoint, as far as its markers show."""
        if not self._chosen:
            beside = f" The newest beside it are {', '.join(self._names[:3])}." if self._names else ""
            return (
                f"resume_from names {self._uri}, where there is no whole checkpoint.{beside} Give one that "
                "list_checkpoints() returns, or a folder that `prefect-gpusafe checkpoints list` shows."
            )
        if not self._chosen.resumable:
            return (
                f"resume_from names {self._uri}, from which the loop cannot go on: gradients were pending at that "
                "save, or the state changed again within its step. Choose another, or load its weights by hand."
            )
        return None

    def offers(self, fits_with_saves: Collection[int], verify: damage.Check) -> dict[int, Offer]:
        """Returns an offer for each fit in which the task has saved nothing of its own yet."""
        if not self._chosen:
            return {}
        plan = plan_resume(
            [stored for stored in (self._chosen, *self._earlier) if stored.fit_id not in fits_with_saves], (), verify
        )
        for uri, problem in plan.damaged:
            raise StorageError(f"resume_from needs {uri}, which is damaged: {problem}. Choose another checkpoint.")
        return {
            fit_id: replace(offer, is_chosen=offer.checkpoint.uri == self._chosen.uri)
            for fit_id, offer in plan.offers.items()
        }
