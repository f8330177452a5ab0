"""Chooses the checkpoints from which an attempt resumes."""

from collections.abc import Sequence

from . import damage
from .stored import StoredCheckpoint


def from_newest_whole(
    newest_first: Sequence[StoredCheckpoint], verify: damage.Check, in_memory: set[int]
) -> tuple[list[StoredCheckpoint], list[tuple[str, str]]]:
    """Each line's checkpoints from its newest whole one on, and each damaged one before that, with its problem.

    The lines `in_memory` resume from a snapshot, so their checkpoints are not read.
    """
    usable: list[StoredCheckpoint] = []
    damaged = []
    lines = set(in_memory)
    for stored in newest_first:
        if not stored.files():
            problem: str | None = "it holds no file"
        elif stored.line in lines:
            problem = None
        else:
            problem = damage.by_sizes(stored) or verify(stored)
        if problem:
            damaged.append((stored.uri, problem))
        else:
            usable.append(stored)
            lines.add(stored.line)
    return usable, damaged
