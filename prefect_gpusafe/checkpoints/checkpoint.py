"""The reference to a checkpoint that users hold."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..metrics import Value
from .opening import local_folder
from .stored import StoredCheckpoint


@dataclass(frozen=True)
class Checkpoint:
    """A whole checkpoint. It is only a reference, so it is cheap to return from a task and pass on."""

    __module__ = "prefect_gpusafe.checkpoints"  # stored results, cache keys and calls' digests hold this name

    step: int
    uri: str
    metrics: dict[str, Value] = field(default_factory=dict, compare=False)

    @property
    def path(self) -> Path:
        """A local folder with the files, to read only. On first use they are verified, and downloaded if remote."""
        return local_folder(self.uri)

    def state_dict(self, name: str) -> Any:
        """One part of a loop's state, whole and on CPU. Of a part that differs by rank, it gives rank 0's."""
        from .loop_files import LoopCheckpoint

        return LoopCheckpoint(self.path).state_dict(name)


def reference_to(stored: StoredCheckpoint) -> Checkpoint:
    return Checkpoint(stored.step, stored.uri, stored.metrics)
