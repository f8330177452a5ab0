"""Checkpoints in a storage, for every process: the format, what to resume, retention and the catalog."""

from .checkpoint import Checkpoint

__all__ = ["Checkpoint"]
