"""Callbacks for training frameworks. They run in the ranks, and each needs its extra."""

from ..rank.context import current_rank


def resume_path(name: str = "") -> str | None:
    """Returns the folder of the checkpoint that this attempt resumes from, or a file in it, or None."""
    last = current_rank().latest_checkpoint()
    return str(last.path / name) if last else None
