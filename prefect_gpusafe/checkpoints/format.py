"""The names and markers of the stored format, which docs/formats.md defines. Pure."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal
from urllib.parse import quote

from ..common.metrics import Value
from ..errors import StorageError

FORMAT = 1
SMALL_BYTES = 32 << 20  # this much of a rank's files is checksummed at once, before they are merged with others'
MARKER_NAME = re.compile(r"(\d+-[0-9a-f]{12}(?:-\w+)*)\.rank-\d+\.json")
UNREADABLE = (ValueError, KeyError, TypeError, AttributeError)  # what `decode` raises
PRUNED = "pruned"  # This file in a key's folder says that its last checkpoint was deleted on purpose.

# How another number of ranks would go on from a checkpoint: with each sample once, from the last whole step of the new
# size, or with samples lost.
Resize = Literal["exact", "rounded", "lossy"]


@dataclass(frozen=True)
class RankSave:
    """What one rank adds to a checkpoint."""

    uri: str
    step: int
    rank: int
    writers: int
    generation: int  # It orders attempts: a later one has a higher generation.
    sequence: int  # It orders the saves within one attempt.
    metrics: dict[str, Value]
    fit_id: int = 0  # It is 0 for a save outside any fit. A marker calls it `line`.
    call: dict[str, str] = field(default_factory=dict)  # a short digest of each argument, by name
    parameters: dict[str, Value] = field(default_factory=dict)  # the arguments that are numbers or short text
    resumable: bool = True  # A loop's save is not, until a safe boundary has found the state unchanged since.
    # A loop goes on from there. For this field and the one above, only rank 0's part counts.
    position: dict[str, Any] | None = None
    label: dict[str, Any] | None = None  # It tells the fit from others. See rank/fit_labels.py.
    flow_run_id: str | None = None
    turn: Sequence[int] = ()  # Under a key: the flow run's try, and the call's number among that try's under the key.
    is_timed: bool = False  # The code has not asked for this save.

    @property
    def resize(self) -> Resize:
        return (self.position or {}).get("resize", "exact")  # type: ignore[no-any-return]

    @property
    def age_order(self) -> tuple[int, int]:
        """Orders the saves of one task run. A later save has a higher value."""
        return self.generation, self.sequence

    @property
    def marker_uri(self) -> str:
        return f"{self.uri}.rank-{self.rank}.json"


@dataclass(frozen=True)
class File:
    size: int
    crc32: int | None


@dataclass(frozen=True)
class Marker:
    """A rank's word that all of its files are stored."""

    part: RankSave
    created: float
    files: dict[str, File]
    order: float | None = None  # Under a key, it is higher than that of every checkpoint that was saved before.

    @property
    def uri(self) -> str:
        return self.part.marker_uri


def checkpoint_name(step: int, token: str, sharded: bool, repeat: int) -> str:
    """`repeat` counts the saves of this step and kind within the attempt, from 1."""
    name = f"{step:08}-{token}"
    if sharded:
        name += "-sharded"
    return name if repeat == 1 else f"{name}-{repeat}"


def stays_inside(name: str) -> bool:
    """Checks a file's name that comes from a storage: joined to a folder, it must name a file below that folder."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def smallest(files: Mapping[str, File], budget: int = SMALL_BYTES) -> list[str]:
    """Returns the names of the smallest files, up to `budget` bytes in all."""
    names = []
    for name in sorted(files, key=lambda name: (files[name].size, name)):
        budget -= files[name].size
        if budget >= 0:
            names.append(name)
    return names


def slug(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "task"


def key_folder(key: str) -> str:
    """Returns the folder of a checkpoint_key. Spaces around the key do not count."""
    key = key.strip()
    name = quote(key, safe="").replace(".", "%2E") if not key.strip(".") else quote(key, safe="")
    if len(name) > 200:
        raise StorageError("The checkpoint_key is too long: the limit is 200 bytes when percent-encoded.")
    return f"keys/{name}"


def is_key_folder(folder: str) -> bool:
    """Returns whether the folder is that of a checkpoint_key, which several runs may use."""
    return folder.split("/")[-2:-1] == ["keys"]


def encode(marker: Marker) -> bytes:
    fields = asdict(marker.part) | {"created": marker.created, "order": marker.order}
    fields |= {"metrics": _encoded(marker.part.metrics), "parameters": _encoded(marker.part.parameters)}
    fields["line"] = fields.pop("fit_id")
    del fields["uri"]  # Without it, a task's folder can be moved.
    files = {name: asdict(file) for name, file in marker.files.items()}
    return json.dumps({"format": FORMAT, **fields, "files": files}, indent=1, allow_nan=False).encode()


def decode(content: bytes, uri: str) -> Marker | None:
    """Returns None for a marker of an unknown format version."""
    fields = json.loads(content)
    if fields["format"] != FORMAT:
        return None
    if not all(map(stays_inside, fields["files"])):
        raise ValueError("a file outside the checkpoint")
    metrics, parameters = _decoded(fields["metrics"]), _decoded(fields.get("parameters", {}))
    step, rank, writers, generation, sequence = (
        int(fields[name]) for name in ("step", "rank", "writers", "generation", "sequence")
    )
    files = {name: File(file["size"], file["crc32"]) for name, file in fields["files"].items()}
    fit_id, call, order = int(fields.get("line", 0)), dict(fields.get("call", {})), fields.get("order")
    part = RankSave(uri, step, rank, writers, generation, sequence, metrics, fit_id, call, parameters)
    part = replace(part, resumable=bool(fields.get("resumable", True)), position=fields.get("position"))
    part = replace(part, label=fields.get("label"), is_timed=bool(fields.get("is_timed")))
    part = replace(part, flow_run_id=fields.get("flow_run_id"), turn=tuple(fields.get("turn", ())))
    return Marker(part, float(fields["created"]), files, None if order is None else float(order))


def _encoded(values: Mapping[str, Value]) -> dict[str, object]:
    """Encodes NaN and infinity, which JSON lacks."""
    return {
        name: {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def _decoded(values: Mapping[str, Any]) -> dict[str, Value]:
    return {name: float(value["float"]) if isinstance(value, dict) else value for name, value in values.items()}
