"""Saves a rank's checkpoints: at once to a disk, or by way of the node's checkpoint service to an object store."""

import contextlib
import errno
import operator
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint, storage, writing
from ..checkpoints.format import Part, checkpoint_name
from ..errors import StorageError
from ..messages import Saved, Staged
from ..metrics import snapshot
from ..timeouts import TIMEOUTS
from .channel import Channel

UPLOAD_BACKLOG = 2


@dataclass(frozen=True)
class _Opened(Checkpoint):
    """A checkpoint as a rank holds it. One of this attempt may still be on its way to the storage."""

    channel: Channel = field(kw_only=True, repr=False)
    timeout: float = field(kw_only=True, repr=False)

    @property
    def path(self) -> Path:
        deadline = time.monotonic() + self.timeout
        with self.channel.busy():
            while True:
                try:
                    return super().path
                except StorageError:
                    if time.monotonic() >= deadline:
                        raise
                time.sleep(0.2)

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.step, self.uri, self.metrics)


@dataclass
class Saver:
    channel: Channel
    folder: str
    scratch: Path
    token: str
    generation: int
    rank: int
    world_size: int
    newest: Checkpoint | None
    _saves: Counter[tuple[int, bool]] = field(default_factory=Counter)
    _uploading: list[Path] = field(default_factory=list)

    def latest(self) -> Checkpoint | None:
        if not (newest := self.newest):
            return None
        timeout = TIMEOUTS.checkpoint_whole if self.token in newest.uri.rpartition("/")[2] else 0
        return _Opened(newest.step, newest.uri, newest.metrics, channel=self.channel, timeout=timeout)

    @contextlib.contextmanager
    def save(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None) -> Iterator[Path]:
        part = self._next_part(step, sharded, metrics)
        counts = sharded or self.rank == 0
        direct = counts and storage.is_local(self.folder)
        name = f"{part.uri.rpartition('/')[2]}.staging-{self.rank}"
        staged = Path(self.folder, name) if direct else self.scratch / "staging" / name
        with self.channel.busy(), contextlib.ExitStack() as cleanup:
            self._wait_for_uploads()
            cleanup.callback(shutil.rmtree, staged, ignore_errors=True)
            with _explained(staged, ours=True):
                staged.mkdir(parents=True)
            with _explained(staged, ours=False):
                yield staged
            if direct:
                with _explained(staged, ours=True):
                    marker = writing.commit(part, staged)
                self.channel.send(Saved(marker))
            elif counts:
                cleanup.pop_all()
                self._uploading.append(staged)
                self.channel.send(Staged(self.rank, part, str(staged)))
        self.newest = Checkpoint(part.step, part.uri, part.metrics)

    def _next_part(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None) -> Part:
        if (step := operator.index(step)) < 0:
            raise ValueError(f"A checkpoint's step must be 0 or more, not {step}.")
        # Ranks derive the name without talking. Some may skip unsharded saves, so those are counted apart.
        self._saves[step, sharded] += 1
        name = checkpoint_name(step, self.token, sharded, self._saves[step, sharded])
        writers = self.world_size if sharded else 1
        uri = f"{self.folder}/{name}"
        return Part(uri, step, self.rank, writers, self.generation, self._saves.total(), snapshot(metrics))

    def _wait_for_uploads(self) -> None:
        while True:
            self._uploading = [staged for staged in self._uploading if staged.exists()]
            if len(self._uploading) < UPLOAD_BACKLOG:
                return
            time.sleep(0.02)


@contextlib.contextmanager
def _explained(staged: Path, *, ours: bool) -> Iterator[None]:
    """Names a failing disk. Of the user's own errors, only a full disk is the storage's fault."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and (ours or error.errno in (errno.ENOSPC, errno.EDQUOT)):
            raise storage.explain(error, str(staged)) from error
        # torch.save reports a full disk as a RuntimeError about a position in the file.
        if staged.exists() and shutil.disk_usage(staged).free < 1 << 20:
            raise storage.explain(OSError(errno.ENOSPC, str(error)), str(staged)) from error
        raise
