"""Finds, checks and deletes the checkpoints in a folder, by their markers."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..errors import StorageError
from ..metrics import Value
from . import storage
from .format import FORMAT, MARKER_NAME, File, Marker, decode


@dataclass(frozen=True)
class StoredCheckpoint:
    """The markers that one checkpoint has, by rank."""

    markers: tuple[Marker, ...]

    @classmethod
    def of(cls, markers: Iterable[Marker]) -> "StoredCheckpoint":
        return cls(tuple(sorted(markers, key=lambda marker: marker.part.rank)))

    @property
    def complete(self) -> bool:
        return [marker.part.rank for marker in self.markers] == list(range(self.markers[0].part.writers))

    @property
    def order(self) -> tuple[int, int]:
        return self.markers[0].part.generation, self.markers[0].part.sequence

    @property
    def uri(self) -> str:
        return self.markers[0].part.uri

    @property
    def step(self) -> int:
        return self.markers[0].part.step

    @property
    def created(self) -> float:
        return self.markers[0].created

    @property
    def metrics(self) -> dict[str, Value]:
        """Where ranks gave the same name, the lowest rank's value."""
        return {name: value for marker in self.markers[::-1] for name, value in marker.part.metrics.items()}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files().values())

    def files(self) -> dict[str, File]:
        return {name: file for marker in self.markers for name, file in marker.files.items()}

    def clash(self) -> str | None:
        """A name that several ranks wrote, unless checksums show that all wrote the same."""
        seen: dict[str, File] = {}
        for marker in self.markers:
            for name, file in marker.files.items():
                if name in seen and (file != seen[name] or file.crc32 is None):
                    return name
                seen[name] = file
        return None

    def damage(self, *, checksums: bool = True) -> str | None:
        """Why this checkpoint is not whole, or None if it is."""
        if not self.complete:
            return "not every rank finished saving it"
        if name := self.clash():
            return f"several ranks wrote {name!r}"
        uri = self.uri
        sizes = storage.sizes(uri)
        for name, file in self.files().items():
            if name not in sizes:
                return f"{name!r} is missing"
            if sizes[name] != file.size:
                return f"{name!r} has {sizes[name]} bytes, not {file.size}"
            if checksums and file.crc32 and zlib.crc32(storage.read(f"{uri}/{name}") or b"") != file.crc32:
                return f"{name!r} fails its checksum"
        return None

    def delete(self) -> None:
        """Removes the markers first, so that no reader takes what is left for whole, then their files."""
        uri = self.uri
        for marker in self.markers:
            storage.remove(marker.uri)
        for name in self.files():
            storage.remove(f"{uri}/{name}")
        storage.remove_empty_folders(uri)


@dataclass(frozen=True)
class Listing:
    stored: list[StoredCheckpoint]  # newest first
    unreadable: list[str]  # markers that are not valid
    unknown_format: list[str]  # markers of an unknown format version


def scan(folder: str, only: str | None = None) -> Listing:
    """Reads the markers in a task's folder: all, or those of the checkpoint named `only`."""
    markers, unreadable, unknown_format = defaultdict(list), [], {}
    for name in storage.names(folder):
        match = MARKER_NAME.fullmatch(name)
        if not match or only not in (None, match[1]) or (content := storage.read(f"{folder}/{name}")) is None:
            continue
        try:
            if (marker := decode(content, f"{folder}/{match[1]}")) is None:
                unknown_format[f"{folder}/{name}"] = match[1]
            else:
                markers[match[1]].append(marker)
        except (ValueError, KeyError, TypeError, AttributeError):
            unreadable.append(f"{folder}/{name}")
    stored = [StoredCheckpoint.of(group) for name, group in markers.items() if name not in unknown_format.values()]
    return Listing(sorted(stored, key=lambda one: one.order, reverse=True), unreadable, list(unknown_format))


def refuse_unknown_format(markers: Sequence[str]) -> None:
    if markers:
        raise StorageError(
            f"{markers[0]} is in a checkpoint format that this release does not know (it reads version "
            f"{FORMAT}). Upgrade prefect-gpusafe, or use another checkpoint_key. Nothing was changed."
        )


def find_whole(uri: str) -> StoredCheckpoint:
    folder, _, name = uri.rpartition("/")
    listing = scan(folder, only=name)
    refuse_unknown_format(listing.unknown_format)
    if not listing.stored:
        raise StorageError(
            f"There is no checkpoint at {uri}. It was pruned (see keep_checkpoints), or this machine "
            "does not share that storage."
        )
    if damage := listing.stored[0].damage(checksums=False):
        raise StorageError(f"The checkpoint {uri} is not whole: {damage}. Open an earlier one.")
    return listing.stored[0]
