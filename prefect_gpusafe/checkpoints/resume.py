"""Chooses the checkpoint from which an attempt resumes."""

from collections.abc import Callable, Sequence

from .stored import StoredCheckpoint


def from_newest_whole(newest_first: Sequence[StoredCheckpoint], warn: Callable[[str], None]) -> list[StoredCheckpoint]:
    """The checkpoints from the newest whole one on. Each damaged one before it gets a warning."""
    for index, stored in enumerate(newest_first):
        if not (damage := stored.damage()):
            return list(newest_first[index:])
        warn(f"Passing over the damaged checkpoint {stored.uri}: {damage}.")
    return []
