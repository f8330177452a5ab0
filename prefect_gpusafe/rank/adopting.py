"""Copies the files that a framework has written into a save's folder, from one disk or from one for each node."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.writing import files_in
from ..errors import StorageError
from .context import RankContext

CLOCK_TICK_SECONDS = 0.02  # A file's times come from a coarser clock than time.time().


class Seen(NamedTuple):
    """A file as one rank sees it."""

    identity: tuple[int, ...]  # equal for ranks that see the very same file
    fresh: bool  # it was written in this attempt


def copy_local_share(source: Path, folder: Path, context: RankContext, *, skip: tuple[str, ...] = ()) -> None:
    """Copies this rank's share of the files, except names that start with `skip`. All ranks call it."""
    rank, began = context.rank, context.began
    context.peers.barrier()  # Until all ranks are here, some may still be writing.
    files = {source.name: source} if source.is_file() else files_in(source)
    seen = {name: _seen(file, began) for name, file in files.items() if not name.startswith(skip)}
    listings = context.peers.gather(seen)
    copiers = assign_copiers(listings)
    if not copiers:
        raise StorageError(
            f"No rank finds a new file in {source}. Adopt a checkpoint after the framework has saved it."
        )
    if rank == 0 and (stale := sorted(set().union(*listings) - copiers.keys())):
        context.channel.say_once(f"Leaving out older files in {source} on other nodes: {', '.join(stale)}")
    for name, copier in copiers.items():
        if copier == rank:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files[name], folder / name)
    context.peers.barrier()  # Until all have copied, the framework must not touch the source.


def assign_copiers(listings: Sequence[Mapping[str, Seen]]) -> dict[str, int]:
    """Returns the rank that copies each file, from what each rank sees. Pure.

    The lowest rank's fresh version counts. A file from before this attempt counts only as rank 0 sees it.
    """
    copiers = {}
    for index, name in enumerate(sorted(set().union(*listings))):
        versions = {rank: listing[name] for rank, listing in enumerate(listings) if name in listing}
        if chosen := next((seen for seen in versions.values() if seen.fresh), versions.get(0)):
            holders = [rank for rank, seen in versions.items() if seen.identity == chosen.identity]
            copiers[name] = holders[index % len(holders)]
    return copiers


def _seen(file: Path, began: float) -> Seen:
    stat = file.stat()
    return Seen((stat.st_ino, stat.st_size, stat.st_mtime_ns), stat.st_mtime > began - CLOCK_TICK_SECONDS)
