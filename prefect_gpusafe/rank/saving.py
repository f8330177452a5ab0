"""Saves a rank's checkpoints: at once to a disk, or by way of the node's checkpoint service to an object store."""

import contextlib
import functools
import operator
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint, storage, writing
from ..checkpoints.format import Part, checkpoint_name
from ..errors import StorageError
from ..messages import Saved, Staged
from ..metrics import Value, snapshot
from ..redaction import Redactor
from . import gpu_work
from .channel import Channel
from .later import LaterCommits, as_future, wait_for
from .lines import Lines
from .shards import refuse_distributed_files, refusing_dtensors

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
    parameters: dict[str, Value] = field(default_factory=dict)
    _saves: Counter[tuple[int, bool]] = field(default_factory=Counter)
    _sequence: int = 0
    _with_service: list[Path] = field(default_factory=list)
    _futures: list[Any] | None = None  # of the save under way
    _later: LaterCommits = field(default_factory=LaterCommits)

    @contextlib.contextmanager
    def save(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None, line: int = 0) -> Iterator[Path]:
        part = self.next_part(step, sharded, metrics, line)
        counts = sharded or self.rank == 0
        direct = counts and storage.is_local(self.folder)
        name = f"{part.uri.rpartition('/')[2]}.staging-{self.rank}"
        staged = Path(self.folder, name) if direct else self.scratch / "staging" / name
        drops_shards = not sharded and self.world_size > 1
        gpu_work.finish()
        with self.channel.busy(), contextlib.ExitStack() as cleanup:
            self._later.wait(BACKLOG - 1)
            self._wait_for_service(BACKLOG - 1)
            cleanup.callback(shutil.rmtree, staged, ignore_errors=True)
            with writing.explained(staged, ours=True):
                staged.mkdir(parents=True)
            futures: list[Any] = []
            self._futures = futures
            try:
                with (
                    writing.explained(staged, ours=False),
                    refusing_dtensors() if drops_shards else contextlib.nullcontext(),
                ):
                    yield staged
            finally:
                self._futures = None
            owned = cleanup.pop_all()

            def commit() -> None:
                with owned:
                    for future in futures:
                        wait_for(future)
                    gpu_work.raise_if_aborted()  # The block may have gathered shards.
                    if drops_shards:
                        refuse_distributed_files(staged)
                    if counts and self._commit(part, staged):
                        owned.pop_all()

            if futures:
                self._later.submit(part.step, commit, if_failed=self.note_saved(part))
            else:
                self._later.wait(0)
                commit()
                self._later.forget_failure()
                self.note_saved(part)

    def commit_after(self, future: Any) -> None:
        if self._futures is None:
            raise StorageError("Call commit_after() within a `with me.save_checkpoint(...)` block.")
        self._futures.append(as_future(future))

    def note_saved(self, part: Part) -> Callable[[], None]:
        """Makes it the latest checkpoint. Returns what undoes that."""
        checkpoint = Checkpoint(part.step, part.uri, part.metrics, self.redact.metrics(self.parameters))
        return self.lines.add(part.line, checkpoint, self._wait_until_committed)

    def finish(self) -> None:
        """Waits for the commits that are still to come, and raises if the last save has failed."""
        if self._later.used:
            with self.channel.busy():
                self._later.wait(0)
            self._later.raise_last_failure()

    def _wait_until_committed(self) -> None:
        self._later.wait(0)
        self._wait_for_service(0)

    @functools.cached_property
    def _writer(self) -> writing.Writer:
        return writing.Writer(self.folder)

    def _commit(self, part: Part, staged: Path) -> bool:
        """Returns whether the checkpoint service has taken over the folder."""
        if part.writers == 1 and not writing.files_in(staged):
            raise writing.empty_save(part.step)
        marker = None
        if storage.is_local(self.folder):
            with writing.explained(staged, ours=True):
                marker = self._writer.commit(part, staged, defer_checksums=self.channel.connected)
            self._wait_for_service(BACKLOG)
            # Behind an unfinished save, this one goes the same way, so that they are recorded in order.
            if not self._with_service and all(file.crc32 is not None for file in marker.files.values()):
                self.channel.send(Saved(marker))
                return False
        self._with_service.append(staged)
        self.channel.send(Staged(self.rank, part, str(staged), marker))
        return True

    def next_part(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None, line: int) -> Part:
        if (step := operator.index(step)) < 0:
            raise ValueError(f"A checkpoint's step must be 0 or more, not {step}.")
        # Ranks derive the name without talking. Some may skip unsharded saves, so those are counted apart.
        self._saves[step, sharded] += 1
        self._sequence += 1
        name = checkpoint_name(step, self.token, sharded, self._saves[step, sharded])
        return Part(
            uri=f"{self.folder}/{name}",
            step=step,
            rank=self.rank,
            writers=self.world_size if sharded else 1,
            generation=self.generation,
            sequence=self._sequence,
            metrics=self.redact.metrics(snapshot(metrics), limit=sys.maxsize),
            line=line,
            call=self.call if self.rank == 0 else {},
            parameters=self.redact.metrics(self.parameters) if self.rank == 0 else {},
        )

    def _wait_for_service(self, unfinished: int) -> None:
        while True:
            for staged in [staged for staged in self._with_service if not staged.exists()]:
                with contextlib.suppress(ValueError):  # the thread that commits later may have removed it
                    self._with_service.remove(staged)
            if len(self._with_service) <= unfinished:
                return
            time.sleep(0.02)
