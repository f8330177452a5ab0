"""Saves a rank's checkpoints: at once to a disk, or by way of the node's checkpoint service to an object store."""

import contextlib
import errno
import functools
import operator
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint, storage, writing
from ..checkpoints.failures import explain
from ..checkpoints.format import Part, checkpoint_name
from ..messages import Saved, Staged
from ..metrics import snapshot
from ..redaction import Redactor
from .channel import Channel
from .lines import Lines
from .shards import refusing_shards

BACKLOG = 2  # of saves that the checkpoint service has not finished


@dataclass
class Saver:
    channel: Channel
    folder: str
    scratch: Path
    token: str
    generation: int
    rank: int
    world_size: int
    lines: Lines
    redact: Redactor = field(default_factory=lambda: Redactor(()))
    call: dict[str, str] = field(default_factory=dict)
    _saves: Counter[tuple[int, bool]] = field(default_factory=Counter)
    _with_service: list[Path] = field(default_factory=list)

    @contextlib.contextmanager
    def save(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None, line: int = 0) -> Iterator[Path]:
        part = self._next_part(step, sharded, metrics, line)
        counts = sharded or self.rank == 0
        direct = counts and storage.is_local(self.folder)
        name = f"{part.uri.rpartition('/')[2]}.staging-{self.rank}"
        staged = Path(self.folder, name) if direct else self.scratch / "staging" / name
        drops_shards = not sharded and self.world_size > 1
        with self.channel.busy(), contextlib.ExitStack() as cleanup:
            self._wait_for_service(BACKLOG - 1)
            cleanup.callback(shutil.rmtree, staged, ignore_errors=True)
            with _explained(staged, ours=True):
                staged.mkdir(parents=True)
            with _explained(staged, ours=False), refusing_shards(staged) if drops_shards else contextlib.nullcontext():
                yield staged
            if counts and self._commit(part, staged):
                cleanup.pop_all()
        saved = Checkpoint(part.step, part.uri, part.metrics)
        self.lines.add(line, saved, functools.partial(self._wait_for_service, 0))

    @functools.cached_property
    def _writer(self) -> writing.Writer:
        return writing.Writer(self.folder)

    def _commit(self, part: Part, staged: Path) -> bool:
        """Returns whether the checkpoint service has taken over the folder."""
        if part.writers == 1 and not writing.files_in(staged):
            raise writing.empty_save(part.step)
        marker = None
        if storage.is_local(self.folder):
            with _explained(staged, ours=True):
                marker = self._writer.commit(part, staged, defer_checksums=self.channel.connected)
            self._wait_for_service(BACKLOG)
            # Behind an unfinished save, this one goes the same way, so that they are recorded in order.
            if not self._with_service and all(file.crc32 is not None for file in marker.files.values()):
                self.channel.send(Saved(marker))
                return False
        self._with_service.append(staged)
        self.channel.send(Staged(self.rank, part, str(staged), marker))
        return True

    def _next_part(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None, line: int) -> Part:
        if (step := operator.index(step)) < 0:
            raise ValueError(f"A checkpoint's step must be 0 or more, not {step}.")
        # Ranks derive the name without talking. Some may skip unsharded saves, so those are counted apart.
        self._saves[step, sharded] += 1
        name = checkpoint_name(step, self.token, sharded, self._saves[step, sharded])
        return Part(
            uri=f"{self.folder}/{name}",
            step=step,
            rank=self.rank,
            writers=self.world_size if sharded else 1,
            generation=self.generation,
            sequence=self._saves.total(),
            metrics=self.redact.metrics(snapshot(metrics), limit=sys.maxsize),
            line=line,
            call=self.call if self.rank == 0 else {},
        )

    def _wait_for_service(self, unfinished: int) -> None:
        while True:
            self._with_service = [staged for staged in self._with_service if staged.exists()]
            if len(self._with_service) <= unfinished:
                return
            time.sleep(0.02)


@contextlib.contextmanager
def _explained(staged: Path, *, ours: bool) -> Iterator[None]:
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
