"""Chooses what an attempt resumes from, among the snapshots in memory and the checkpoints in the storage. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from . import damage
from .checkpoint import Checkpoint, reference_to
from .format import Part
from .stored import StoredCheckpoint


@dataclass(frozen=True)
class Offer:
    """What one line of checkpoints resumes from. A rank has no choice left to make."""

    checkpoint: Checkpoint
    position: dict[str, Any] | None = None  # where a loop goes on
    in_memory: bool = False  # The nodes hold it as a snapshot, which may not have reached the storage yet.
    is_chosen: bool = False  # by resume_from


@dataclass(frozen=True)
class ResumePlan:
    offers: dict[int, Offer]  # by line, newest first
    usable: list[StoredCheckpoint]  # all that are neither passed over nor known to be damaged
    damaged: list[tuple[str, str]]  # the URI and the problem


def plan_resume(
    newest_first: Sequence[StoredCheckpoint],
    snapshots: Sequence[Part],
    verify: damage.Check,
    passed_over: Collection[str] = (),
) -> ResumePlan:
    """Each line gets its newest candidate that is whole and resumable. `verify` reads only as many as that takes."""
    plan = ResumePlan({}, [], [])
    for part, stored, in_memory in _candidates(newest_first, snapshots):
        if part.uri in passed_over:
            continue
        wanted = part.resumable and part.line not in plan.offers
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
                reference_to(stored) if stored else Checkpoint(part.step, part.uri, part.metrics, part.parameters)
            )
            plan.offers[part.line] = Offer(checkpoint, part.position, in_memory)
    return plan


def worth_storing(newest_first: Sequence[StoredCheckpoint], snapshots: Sequence[Part]) -> list[Part]:
    """The snapshots that an attempt would resume from, and that the storage lacks. The oldest comes first."""
    lacking: dict[int, Part | None] = {}
    for part, stored, _ in _candidates(newest_first, snapshots):
        if part.resumable:
            lacking.setdefault(part.line, None if stored else part)
    return [part for part in reversed(lacking.values()) if part]


def _candidates(
    newest_first: Sequence[StoredCheckpoint], snapshots: Sequence[Part]
) -> list[tuple[Part, StoredCheckpoint | None, bool]]:
    """Newest first: rank 0's part of each, its checkpoint if it is stored, and whether it is in memory.

    A snapshot's part counts before its marker, which may still lack the position.
    """
    in_memory = {part.uri: part for part in snapshots}
    candidates: list[tuple[Part, StoredCheckpoint | None, bool]] = []
    for stored in newest_first:
        snapshot = in_memory.pop(stored.uri, None)
        candidates.append(
            (snapshot if snapshot and snapshot.resumable else stored.markers[0].part, stored, bool(snapshot))
        )
    for snapshot in in_memory.values():
        older = (index for index, (part, _, _) in enumerate(candidates) if part.age_order < snapshot.age_order)
        candidates.insert(next(older, len(candidates)), (snapshot, None, True))
    return candidates
