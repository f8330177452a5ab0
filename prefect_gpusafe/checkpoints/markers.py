"""Finds and deletes the checkpoints in a folder by their markers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..common.metrics import Value
from ..errors import StorageError
from . import storage
from .format import FORMAT, MARKER_NAME, UNREADABLE, File, Marker, RankSave, decode, is_key_folder, smallest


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
    def order(self) -> tuple[float, int, int]:
        """Within its folder, a checkpoint that was saved later has a higher order."""
        first = self.markers[0]
        among_runs = (first.order or first.created) if is_key_folder(self.uri.rpartition("/")[0]) else 0
        return among_runs, first.part.generation, first.part.sequence

    @property
    def fit_id(self) -> int:
        return self.markers[0].part.fit_id

    @property
    def resumable(self) -> bool:
        return self.markers[0].part.resumable

    @property
    def serves_a_retry(self) -> bool:
        """The end of a loop serves only a later call if a retry could not pass over the loop, as after a `return`."""
        return self.resumable and not (self.markers[0].part.position or {}).get("must_be_redone")

    @property
    def first(self) -> RankSave:
        """Rank 0's part, which speaks for the checkpoint."""
        return self.markers[0].part

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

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
        """Merges the ranks' metrics. Where several gave the same name, the lowest rank's value counts."""
        return {name: value for marker in self.markers[::-1] for name, value in marker.part.metrics.items()}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files().values())

    def files(self) -> dict[str, File]:
        return {name: file for marker in self.markers for name, file in marker.files.items()}

    def clash(self) -> str | None:
        """Returns a name that several ranks wrote, unless checksums from before the merge show equal content."""
        seen: dict[str, File | None] = {}
        for marker in self.markers:
            small = set(smallest(marker.files))
            for name, file in marker.files.items():
                proved = file if name in small and file.crc32 is not None else None
                if name in seen and (proved is None or proved != seen[name]):
                    return name
                seen[name] = proved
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
        except UNREADABLE:
            unreadable.append(f"{folder}/{name}")
    stored = [StoredCheckpoint.of(group) for name, group in markers.items() if name not in unknown_format.values()]
    return Listing(
        sorted(stored, key=lambda checkpoint: checkpoint.order, reverse=True), unreadable, list(unknown_format)
    )


def refuse_unknown_format(markers: Sequence[str]) -> None:
    if markers:
        raise StorageError(
            f"{markers[0]} is in a checkpoint format that this release does not know (it reads version "
            f"{FORMAT}). Upgrade prefect-gpusafe, or use another checkpoint_key. Nothing was changed."
        )


def find(uri: str) -> StoredCheckpoint:
    folder, _, name = uri.rpartition("/")
    listing = scan(folder, only=name)
    refuse_unknown_format(listing.unknown_format)
    if not listing.stored:
        raise StorageError(
            f"There is no checkpoint at {uri}. It was pruned (see keep_checkpoints), or this machine "
            "does not share that storage."
        )
    return listing.stored[0]
