"""The reference to a checkpoint that users hold, and how it is opened."""

import fcntl
import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from ..metrics import Value
from ..scratch import process_scratch
from . import storage
from .stored import StoredCheckpoint, find_whole


@dataclass(frozen=True)
class Checkpoint:
    """A whole checkpoint. It is only a reference, so it is cheap to return from a task and pass on."""

    __module__ = "prefect_gpusafe.checkpoints"  # stored results, cache keys and calls' digests hold this name

    step: int
    uri: str
    metrics: dict[str, Value] = field(default_factory=dict, compare=False)

    @property
    def path(self) -> Path:
        """A local folder with the files, to read only. Remote files are downloaded on first use."""
        if storage.is_local(self.uri):
            find_whole(self.uri)
            return Path(self.uri)
        folder = download_folder(self.uri)
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank downloads for its node
            if not (folder / "done").exists():
                (folder / "files").mkdir(exist_ok=True)
                for name in find_whole(self.uri).files():
                    storage.download(f"{self.uri}/{name}", folder / "files" / name)
                (folder / "done").touch()
        return folder / "files"


def reference_to(stored: StoredCheckpoint) -> Checkpoint:
    return Checkpoint(stored.step, stored.uri, stored.metrics)


def download_folder(uri: str) -> Path:
    return Path(process_scratch(), "downloads", hashlib.sha256(uri.encode()).hexdigest()[:16])
