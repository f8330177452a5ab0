"""Picks this rank's share of the files that a framework has written, on one disk or on one for each node."""

from pathlib import Path
from typing import TypeVar

from ..checkpoints.writing import files_in
from ..errors import StorageError

T = TypeVar("T")


def gather(value: T, world_size: int) -> list[T]:
    import torch.distributed as dist

    values = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def own_share(source: Path, rank: int, world_size: int) -> dict[str, Path]:
    """Collective. Each file goes to one of the ranks that see it, so none is stored twice or left out."""
    gather([], world_size)  # a barrier: until all ranks are here, some may still be writing
    seen = {source.name: source} if source.is_file() else files_in(source)
    listings = [set(names) for names in gather(list(seen), world_size)]
    if not any(listings):
        raise StorageError(f"No rank finds a file in {source}. Adopt a checkpoint after the framework has saved it.")
    share = {}
    for index, name in enumerate(sorted(set().union(*listings))):
        holders = [holder for holder, names in enumerate(listings) if name in names]
        if holders[index % len(holders)] == rank:
            share[name] = seen[name]
    return share
