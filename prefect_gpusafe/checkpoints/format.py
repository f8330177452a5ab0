"""The names and markers of the stored format, which docs/checkpoints.md defines. Pure."""

import json
import math
import re
from dataclasses import asdict, dataclass
from urllib.parse import quote

from ..errors import StorageError
from ..metrics import Value

FORMAT = 1
MARKER_NAME = re.compile(r"(\d+-[0-9a-f]{12}(?:-\w+)*)\.rank-\d+\.json")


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


def checkpoint_name(step: int, token: str, sharded: bool, repeat: int) -> str:
    """`repeat` counts the saves of this step and kind within the attempt, from 1."""
    name = f"{step:08}-{token}"
    if sharded:
        name += "-sharded"
    return name if repeat == 1 else f"{name}-{repeat}"


def slug(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "task"


def key_folder(key: str) -> str:
    name = quote(key, safe="").replace(".", "%2E") if not key.strip(".") else quote(key, safe="")
    if len(name) > 200:
        raise StorageError("The checkpoint_key is too long: the limit is 200 bytes when percent-encoded.")
    return f"keys/{name}"


def encode(marker: Marker) -> bytes:
    metrics = {
        name: {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in marker.part.metrics.items()
    }
    fields = asdict(marker.part) | {"created": marker.created, "metrics": metrics}
    del fields["uri"]  # so that a task's folder can be moved
    files = {name: asdict(file) for name, file in marker.files.items()}
    return json.dumps({"format": FORMAT, **fields, "files": files}, indent=1, allow_nan=False).encode()


def decode(content: bytes, uri: str) -> Marker | None:
    """None for a marker of an unknown format version."""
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
