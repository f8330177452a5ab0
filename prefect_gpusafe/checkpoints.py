"""The stored form of a checkpoint: ranks commit it, and any process finds, checks, opens or deletes it.

docs/checkpoints.md defines the format.
"""

import fcntl
import functools
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import storage
from .errors import StorageError
from .metrics import Value

FORMAT = 1
CHECKSUM_BYTES = 32 << 20  # of each rank's files, smallest first: more would slow every save and resume
SCRATCH_VARIABLE = "PREFECT_GPUSAFE_SCRATCH"
_MARKER_NAME = re.compile(r"(\d+-[0-9a-f]{12}(?:-\w+)*)\.rank-\d+\.json")


@dataclass(frozen=True)
class Checkpoint:
    """A whole checkpoint. It is only a reference, so it is cheap to return from a task and pass on."""

    step: int
    uri: str
    metrics: dict[str, Value] = field(default_factory=dict, compare=False)

    @property
    def path(self) -> Path:
        """A local folder with the files, to read only. Remote files are downloaded on first use."""
        if storage.is_local(self.uri):
            _whole(self.uri)
            return Path(self.uri)
        folder = download_folder(self.uri)
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank downloads for its node
            if not (folder / "done").exists():
                (folder / "files").mkdir(exist_ok=True)
                for name in _whole(self.uri).files():
                    storage.download(f"{self.uri}/{name}", folder / "files" / name)
                (folder / "done").touch()
        return folder / "files"


@dataclass(frozen=True)
class Part:
    """What one rank adds to a checkpoint."""

    uri: str
    step: int
    rank: int
    writers: int
    generation: int  # of the attempt: a later attempt's is higher
    sequence: int  # of this save within the attempt
    metrics: dict[str, Value]


@dataclass(frozen=True)
class File:
    size: int
    crc32: int | None


@dataclass(frozen=True)
class Marker:
    """A rank's word that all of its files are stored."""

    part: Part
    created: float
    files: dict[str, File]

    @property
    def uri(self) -> str:
        return f"{self.part.uri}.rank-{self.part.rank}.json"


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
    def checkpoint(self) -> Checkpoint:
        first = self.markers[0].part
        metrics = {name: value for marker in self.markers[::-1] for name, value in marker.part.metrics.items()}
        return Checkpoint(first.step, first.uri, metrics)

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
        uri = self.checkpoint.uri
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
        uri = self.checkpoint.uri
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
    storage.write(marker.uri, _encode(marker))
    return marker


def files_in(folder: Path) -> dict[str, Path]:
    paths = (Path(top, name) for top, _, names in os.walk(folder, followlinks=True) for name in names)
    return {path.relative_to(folder).as_posix(): path for path in paths}


def scan(folder: str, only: str | None = None) -> Listing:
    """Reads the markers in a task's folder: all, or those of the checkpoint named `only`."""
    markers, unreadable, unknown_format = defaultdict(list), [], {}
    for name in storage.names(folder):
        match = _MARKER_NAME.fullmatch(name)
        if not match or only not in (None, match[1]) or (content := storage.read(f"{folder}/{name}")) is None:
            continue
        try:
            if (marker := _decode(content, f"{folder}/{match[1]}")) is None:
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


def download_folder(uri: str) -> Path:
    return Path(process_scratch(), "downloads", hashlib.sha256(uri.encode()).hexdigest()[:16])


def process_scratch() -> str:
    """A private folder that gets removed: the node's in a gang, else one for the life of this process."""
    return os.environ.get(SCRATCH_VARIABLE) or _own_scratch().name


@functools.cache
def _own_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gpusafe-")


def _whole(uri: str) -> StoredCheckpoint:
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


def _encode(marker: Marker) -> bytes:
    metrics = {
        name: {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in marker.part.metrics.items()
    }
    fields = asdict(marker.part) | {"created": marker.created, "metrics": metrics}
    del fields["uri"]  # so that a task's folder can be moved
    files = {name: asdict(file) for name, file in marker.files.items()}
    return json.dumps({"format": FORMAT, **fields, "files": files}, indent=1, allow_nan=False).encode()


def _decode(content: bytes, uri: str) -> Marker | None:
    fields = json.loads(content)
    if fields["format"] != FORMAT:
        return None
    if any(name.startswith("/") or ".." in name.split("/") for name in fields["files"]):
        raise ValueError("a file outside the checkpoint")
    metrics = {k: float(v["float"]) if isinstance(v, dict) else v for k, v in fields["metrics"].items()}
    step, rank, writers, generation, sequence = (
        int(fields[name]) for name in ("step", "rank", "writers", "generation", "sequence")
    )
    files = {name: File(file["size"], file["crc32"]) for name, file in fields["files"].items()}
    return Marker(Part(uri, step, rank, writers, generation, sequence, metrics), fields["created"], files)
