"""Commits one rank's part of a checkpoint: the files first, and then the marker."""

import os
import shutil
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

from . import storage
from .format import File, Marker, Part, encode

CHECKSUM_BYTES = 32 << 20  # of each rank's files, smallest first: more would slow every save and resume


def commit(part: Part, staged: Path) -> Marker:
    """Stores the files of a local folder, which is on the same disk if the storage is local, then the marker."""
    files, budget = {}, CHECKSUM_BYTES
    for size, name, path in sorted((path.stat().st_size, name, path) for name, path in files_in(staged).items()):
        budget -= size
        checksum = zlib.crc32(path.read_bytes()) if budget >= 0 else None
        files[name] = File(size, checksum)
    if storage.is_local(part.uri):
        _move_in(staged, files, Path(part.uri))
    else:
        for name in files:
            storage.upload(f"{part.uri}/{name}", staged / name)
    marker = Marker(part, time.time(), files)
    storage.write(marker.uri, encode(marker))
    return marker


def files_in(folder: Path) -> dict[str, Path]:
    paths = (Path(top, name) for top, _, names in os.walk(folder, followlinks=True) for name in names)
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _move_in(staged: Path, names: Iterable[str], final: Path) -> None:
    final.mkdir(parents=True, exist_ok=True)
    folders = {final}
    for name in names:
        file = staged / name
        if file.resolve() != staged.resolve() / name:  # what a link points to is not ours to move or trust
            file = Path(shutil.copy(file, f"{staged}.linked"))
        storage.sync(file)
        (final / name).parent.mkdir(parents=True, exist_ok=True)
        file.replace(final / name)
        folders |= {final / parent for parent in Path(name).parents}
    for folder in folders:
        storage.sync(folder)
