"""Names a rank's checkpoints, and gives each save a folder, which the commit queue then takes to the storage."""

import contextlib
import copyreg
import operator
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint, storage, writing
from ..checkpoints.format import RankSave, checkpoint_name
from ..checkpoints.writing import files_in
from ..common.metrics import Value, snapshot
from ..common.redaction import Redactor
from ..errors import StorageError
from ..protocol.assignment import Assignment
from ..protocol.messages import Dropped
from . import gpu_work
from .channel import Channel
from .commits import CommitQueue, as_future, wait_for
from .fit_labels import Label
from .known_checkpoints import KnownCheckpoints

_REMEDY = "but only rank 0's folder counts, so the other shards would be lost. Pass sharded=True to save_checkpoint"


class Saver:
    def __init__(
        self,
        assignment: Assignment,
        channel: Channel,
        known: KnownCheckpoints,
        labels: Mapping[int, Label],
        redact: Redactor,
    ) -> None:
        """`labels` has that of each fit that has begun."""
        self._assignment, self._channel, self._known = assignment, channel, known
        self._labels, self._redact = labels, redact
        self._rank, self._world_size = assignment.info.rank, assignment.info.world_size
        self._folder = assignment.job.checkpoint_folder
        self._saves: Counter[tuple[int, bool]] = Counter()
        self._sequence = 0
        self._futures: list[Any] | None = None  # They belong to the save that is under way.
        self.commits = CommitQueue(channel, self._folder, assignment.scratch)

    @property
    def parameters(self) -> dict[str, Value]:
        """The call's arguments, as a checkpoint records them."""
        return self._redact.metrics(self._assignment.job.parameters)

    def require_lasting_storage(self) -> None:
        if problem := self._assignment.job.storage_problem:
            self._channel.refuse(StorageError(problem))

    @contextlib.contextmanager
    def save(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None) -> Iterator[Path]:
        """Saves outside any fit."""
        self.require_lasting_storage()
        if self._rank == 0 and self._known.unopened(0):
            self._known.require_chosen_is_opened()
        with self.save_part(self.next_part(step, sharded, metrics, 0)) as folder:
            yield folder

    @contextlib.contextmanager
    def save_part(self, part: RankSave) -> Iterator[Path]:
        counts = part.writers > 1 or self._rank == 0
        direct = counts and storage.is_local(self._folder)
        name = f"{part.uri.rpartition('/')[2]}.staging-{self._rank}"
        staged = Path(self._folder, name) if direct else self._assignment.scratch / "staging" / name
        drops_shards = part.writers < self._world_size
        gpu_work.finish()
        with self._channel.busy(), contextlib.ExitStack() as cleanup:
            self.commits.wait_for_room()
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
                    if not counts and (names := tuple(files_in(staged))):
                        self._channel.send(Dropped(self._rank, part, names))
                    if counts and self.commits.commit_files(part, staged):
                        owned.pop_all()

            if futures:
                self.commits.run_later(part.step, commit, if_failed=self.note_saved(part))
            else:
                self.commits.run_now(commit)
                self.note_saved(part)

    def commit_after(self, future: Any) -> None:
        if self._futures is None:
            raise StorageError("Call commit_after() within a `with me.save_checkpoint(...)` block.")
        self._futures.append(as_future(future))

    def note_saved(self, part: RankSave) -> Callable[[], None]:
        """Makes it the latest checkpoint. Returns what undoes that."""
        checkpoint = Checkpoint(part.step, part.uri, part.metrics, self.parameters, datetime.now(UTC), part.flow_run_id)
        return self._known.add(part.fit_id, checkpoint, self.commits.wait_until_done)

    def next_part(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None, fit_id: int) -> RankSave:
        if (step := operator.index(step)) < 0:
            raise ValueError(f"A checkpoint's step must be 0 or more, not {step}.")
        # Ranks derive the name without talking. Some may skip unsharded saves, so those are counted apart.
        self._saves[step, sharded] += 1
        self._sequence += 1
        name = checkpoint_name(step, self._assignment.attempt.token, sharded, self._saves[step, sharded])
        return RankSave(
            uri=f"{self._folder}/{name}",
            step=step,
            rank=self._rank,
            writers=self._world_size if sharded else 1,
            generation=self._assignment.attempt.generation,
            sequence=self._sequence,
            metrics=self._redact.metrics(snapshot(metrics), limit=sys.maxsize),
            fit_id=fit_id,
            call=self._assignment.job.call if self._rank == 0 else {},
            parameters=self.parameters if self._rank == 0 else {},
            label=self._labels[fit_id] if fit_id and self._rank == 0 else None,
            flow_run_id=self._assignment.job.flow_run_id,
            turn=self._assignment.job.turn,
        )


@contextlib.contextmanager
def refusing_dtensors() -> Iterator[None]:
    """Refuses an unsharded save that would keep only rank 0's shard of a tensor."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor:
        copyreg.pickle(dtensor, _reduce_if_whole)
    try:
        yield
    finally:
        if dtensor:
            copyreg.dispatch_table.pop(dtensor, None)


def refuse_distributed_files(folder: Path) -> None:
    """Rank 0 refuses too, or a program that catches the other ranks' errors would keep its shard as a checkpoint."""
    if not all(map(_has_every_shard, {file.parent for file in folder.rglob("*.distcp")})):
        raise StorageError(f"torch.distributed.checkpoint wrote a file on each rank, {_REMEDY}.")


def _has_every_shard(folder: Path) -> bool:
    if not (folder / ".metadata").exists():
        return False
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    places = FileSystemReader(folder).read_metadata().storage_data.values()
    return all((folder / name).exists() for name in {place.relative_path for place in places})


def _reduce_if_whole(tensor: Any) -> Any:
    if not all(placement.is_replicate() for placement in tensor.placements):
        raise StorageError(
            f"A sharded DTensor is being saved, {_REMEDY} and put the rank in the file's name, "
            "or save the tensor's full_tensor()."
        )
    return tensor.__reduce_ex__(2)
