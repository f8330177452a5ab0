"""Compares a checkpoint's files with its markers. Each function says why it is not whole, or gives None."""

import os
from collections.abc import Callable, Iterable

from . import storage
from .format import smallest
from .markers import StoredCheckpoint

Check = Callable[[StoredCheckpoint], str | None]

QUICK_BYTES = 1 << 20
QUICK_FILES = 16


def by_sizes(stored: StoredCheckpoint) -> str | None:
    """Reads no file."""
    if not stored.complete:
        return "not every rank finished saving it"
    if name := stored.clash():
        return f"several ranks wrote {name!r}"
    sizes = storage.sizes(stored.uri)
    for name, file in stored.files().items():
        if name not in sizes:
            return f"{name!r} is missing"
        if sizes[name] != file.size:
            return f"{name!r} has {sizes[name]} bytes, not {file.size}"
    return None


def by_checksums(stored: StoredCheckpoint, names: Iterable[str], copy: str | None = None) -> str | None:
    """Reads these files, in the storage or in the folder `copy`. One with a null checksum passes."""
    files = stored.files()
    for name in names:
        if files[name].crc32 is not None and storage.checksum(f"{copy or stored.uri}/{name}") != files[name].crc32:
            return f"{name!r} fails its checksum"
    return None


def quick(stored: StoredCheckpoint) -> str | None:
    """Reads the smallest files, and on a disk those that were modified after they had been committed."""
    small = smallest(stored.files(), QUICK_BYTES)[:QUICK_FILES]
    return by_sizes(stored) or by_checksums(stored, sorted({*small, *_modified(stored)}))


def full(stored: StoredCheckpoint) -> str | None:
    return by_sizes(stored) or by_checksums(stored, stored.files())


def _modified(stored: StoredCheckpoint) -> list[str]:
    if not storage.is_local(stored.uri):
        return []
    try:
        committed = max(os.stat(marker.uri).st_mtime_ns for marker in stored.markers)
        return [name for name in stored.files() if os.stat(f"{stored.uri}/{name}").st_mtime_ns >= committed]
    except FileNotFoundError:  # it is being pruned
        return list(stored.files())
