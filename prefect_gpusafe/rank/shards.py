"""Refuses an unsharded save that would keep only rank 0's shard of a tensor."""

import contextlib
import copyreg
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import StorageError

_REMEDY = "but only rank 0's folder counts, so the other shards would be lost. Pass sharded=True to save_checkpoint"


@contextlib.contextmanager
def refusing_dtensors() -> Iterator[None]:
    """Around the user's block."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor:
        copyreg.pickle(dtensor, _reduce_if_whole)
    try:
        yield
    finally:
        if dtensor:
            copyreg.dispatch_table.pop(dtensor, None)


def refuse_distributed_files(folder: Path) -> None:
    if any(not (file.parent / ".metadata").exists() for file in folder.rglob("*.distcp")):
        raise StorageError(f"torch.distributed.checkpoint wrote a file on each rank, {_REMEDY}.")


def _reduce_if_whole(tensor: Any) -> Any:
    if not all(placement.is_replicate() for placement in tensor.placements):
        raise StorageError(
            f"A sharded DTensor is being saved, {_REMEDY} and put the rank in the file's name, "
            "or save the tensor's full_tensor()."
        )
    return tensor.__reduce_ex__(2)
