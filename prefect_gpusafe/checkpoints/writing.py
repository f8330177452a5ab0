"""Commits one rank's part of a checkpoint: the files first, and then the marker."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import StorageError
from . import storage
from .format import MARKER_NAME, UNREADABLE, File, Marker, RankSave, decode, encode, is_key_folder, smallest
from .markers import scan
from .storage import explain


class Writer:
    """Commits to one task's folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._seen: set[str] = set()  # the markers that `_highest_order` covers
        self._highest_order = 0.0

    def commit(self, part: RankSave, staged: Path, *, defer_checksums: bool = False, is_late: bool = False) -> Marker:
        """Stores the files of a local folder, which is on the same disk if the storage is local, then the marker.

        With `defer_checksums`, large files get theirs later, from `add_checksums`. With `is_late`, it is ordered
        before whatever later attempts have saved.
        """
        files = {name: File(path.stat().st_size, None) for name, path in files_in(staged).items()}
        for name in smallest(files) if defer_checksums else files:
            files[name] = replace(files[name], crc32=storage.checksum(str(staged / name)))
        if storage.is_local(part.uri):
            _move_in(staged, files, Path(part.uri))
        else:
            for name in files:
                storage.upload(f"{part.uri}/{name}", staged / name)
        ordered = part.rank == 0 and is_key_folder(self._folder)
        order = ((is_late and self._order_before_later_attempts(part)) or self._next_order()) if ordered else None
        marker = Marker(part, time.time(), files, order)
        storage.write(marker.uri, encode(marker))
        return marker

    def _order_before_later_attempts(self, part: RankSave) -> float | None:
        later = [stored for stored in scan(self._folder).stored if stored.markers[0].part.generation > part.generation]
        return min((stored.order[0] - 0.0001 for stored in later), default=None)

    def _next_order(self) -> float:
        """Returns the time, or just past the highest order in the folder if another machine's clock was ahead."""
        for name in set(storage.names(self._folder)) - self._seen:
            if MARKER_NAME.fullmatch(name) and name.endswith(".rank-0.json"):
                with contextlib.suppress(*UNREADABLE):
                    if other := decode(storage.read(f"{self._folder}/{name}") or b"", ""):
                        self._highest_order = max(self._highest_order, other.order or other.created)
            self._seen.add(name)
        return max(time.time(), self._highest_order + 0.001)


def add_checksums(marker: Marker) -> Marker:
    """Reads the stored files that have no checksum yet, and replaces the marker."""
    files = {
        name: replace(file, crc32=storage.checksum(f"{marker.part.uri}/{name}")) if file.crc32 is None else file
        for name, file in marker.files.items()
    }
    marker = replace(marker, files=files)
    # Otherwise the folder has been deleted, and must stay so.
    if all(file.crc32 is not None for file in files.values()):
        storage.write(marker.uri, encode(marker))
    return marker


def read_marker(part: RankSave) -> Marker | None:
    content = storage.read(part.marker_uri)
    return decode(content, part.uri) if content else None


def set_position(part: RankSave) -> bool:
    """Gives a stored marker this part's position. Returns whether there is one, since its save may have failed."""
    if not (marker := read_marker(part)):
        return False
    storage.write(marker.uri, encode(with_position(marker, part)))
    return True


def with_position(marker: Marker, part: RankSave) -> Marker:
    return replace(marker, part=replace(marker.part, resumable=part.resumable, position=part.position))


def empty_save(step: int) -> StorageError:
    return StorageError(
        f"The checkpoint of step {step} would hold no file, so it was not saved. Write into the folder that "
        "save_checkpoint yields, before the block ends. Only rank 0's folder counts, unless sharded=True."
    )


def files_in(folder: Path) -> dict[str, Path]:
    paths = (Path(top, name) for top, _, names in os.walk(folder, followlinks=True) for name in names)
    return {path.relative_to(folder).as_posix(): path for path in paths}


def stamps_in(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns the size and the time of each file. Others may be writing there meanwhile."""
    stamps = {}
    for name, file in files_in(folder).items():
        with contextlib.suppress(FileNotFoundError):
            stamps[name] = (stat := file.stat()).st_size, stat.st_mtime_ns
    return stamps


class WorkingCopy:
    """Ray's copy of the project, in which a process works. What is written there would go with the Ray job."""

    def __init__(self) -> None:
        self._folder = Path.cwd()
        self._before = stamps_in(self._folder)

    def store_changes(self, url: Callable[[], str]) -> str | None:
        """Stores the files that are new or changed. Returns a sentence about them, if there are any."""
        before, self._before = self._before, stamps_in(self._folder)
        written = [name for name, stamp in self._before.items() if before.get(name) != stamp]
        if not (written := sorted(name for name in written if "__pycache__/" not in name)):
            return None
        folder = url()
        for name in written:
            storage.upload(f"{folder}/{name}", self._folder / name)
        return (
            f"Files that were written under relative paths are not in the flow's folder: they were on another machine, "
            f"and are now in {folder}. There are {len(written):,}, such as {written[0]!r}. Write to a shared disk, and "
            "download data to an absolute path."
        )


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


@contextlib.contextmanager
def explained(staged: Path, *, ours: bool) -> Iterator[None]:
    """Names a failing disk. Of the user's own errors, only a full disk is the storage's fault."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and (ours or error.errno in (errno.ENOSPC, errno.EDQUOT)):
            raise explain(error, str(staged)) from error
        # torch.save reports a full disk as a RuntimeError about a position in the file.
        if staged.exists() and shutil.disk_usage(staged).free < 1 << 20:
            raise explain(OSError(errno.ENOSPC, str(error)), str(staged)) from error
        raise
