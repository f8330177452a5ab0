"""The reference to a checkpoint that users hold."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..common.metrics import Value
from .markers import StoredCheckpoint
from .opening import local_folder


@dataclass(frozen=True)
class Checkpoint:
    """A whole checkpoint. It is only a reference, so it is cheap to return from a task and pass on.

    Attributes:
        step: The step at which it was saved.
        uri: Its folder in the storage.
        metrics: Those that were given to the save.
        parameters: The arguments of the call that saved it, if they are numbers, booleans or short text.
        created: When it was saved, or None where that is unknown.
        flow_run_id: That of the flow run that saved it, or None.

    Example:
        model.load_state_dict(checkpoint.state_dict("model"))
    """

    __module__ = "prefect_gpusafe.checkpoints"  # stored results, cache keys and calls' digests hold this name

    step: int
    uri: str
    metrics: dict[str, Value] = field(default_factory=dict, compare=False)
    parameters: dict[str, Value] = field(default_factory=dict, compare=False, repr=False)
    created: datetime | None = field(default=None, compare=False, repr=False)
    flow_run_id: str | None = field(default=None, compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"parameters": {}, "created": None, "flow_run_id": None} | state)

    @property
    def path(self) -> Path:
        """A local folder with the files, to read only. On first use they are verified, and downloaded if remote."""
        return local_folder(self.uri)

    def state_dict(self, name: str, *, allow: Iterable[Callable[..., Any]] = ()) -> Any:
        """One part of a loop's state, whole and on CPU. Of a part that differs by rank, it gives rank 0's.

        It runs no code from the checkpoint. A part that holds more than tensors, arrays and built-in values needs the
        classes of its objects in `allow`.
        """
        from .loop_files import LoopCheckpoint

        return LoopCheckpoint.in_folder(self.path, allow).state_dict(name)

    def export(self, name: str, folder: str | os.PathLike[str], *, max_shard_bytes: float = 1e9) -> Path:
        """Writes one module of a loop's state as safetensors, as `from_pretrained` reads them. Returns the folder.

        It holds one shard in memory at a time, however the training was sharded.

        Example:
            config.save_pretrained(checkpoint.export("model", "release"))
        """
        from .export import export

        return export(self.path, name, folder, max_shard_bytes)


def reference_to(stored: StoredCheckpoint) -> Checkpoint:
    part, created = stored.markers[0].part, datetime.fromtimestamp(stored.created, UTC)
    return Checkpoint(stored.step, stored.uri, stored.metrics, part.parameters, created, part.flow_run_id)
