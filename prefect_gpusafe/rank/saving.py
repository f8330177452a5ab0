"""Names a rank's checkpoints, and gives each save a folder, which the commit queue then takes to the storage.

Files that a framework has written are copied into that folder, from one disk or from one for each node.
"""

import contextlib
import copyreg
import functools
import operator
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..checkpoints import Checkpoint, storage, writing
from ..checkpoints.format import RankSave, checkpoint_name
from ..checkpoints.writing import files_in
from ..common.metrics import Value, snapshot
from ..common.redaction import Redactor, inherited_secrets
from ..errors import GPUSafeError, StorageError
from ..protocol.assignment import Assignment
from ..protocol.messages import CheckFailed, Dropped, ResumeDiffers
from . import gpu_work
from .channel import Channel
from .commits import CommitQueue, as_future, wait_for
from .fit_ids import FitIds
from .known_checkpoints import KnownCheckpoints
from .peers import Peers
from .reports import Readbacks

_REMEDY = "but only rank 0's folder counts, so the other shards would be lost. Pass sharded=True to save_checkpoint"

CLOCK_TICK_SECONDS = 0.02  # a file's times come from a coarser clock than time.time()


class Saver:
    def __init__(self, assignment: Assignment, channel: Channel) -> None:
        self.assignment, self.channel = assignment, channel
        self.rank, self.world_size = assignment.info.rank, assignment.info.world_size
        self.folder = assignment.job.checkpoint_folder
        self.known = KnownCheckpoints(channel, assignment.job, assignment.attempt.offered)
        self.redact = Redactor(os.environ[name] for name in assignment.secret_variables)
        self.redact.add(inherited_secrets(dict(os.environ)))
        self.began = time.time()  # this attempt, on this node
        self.code: Path | None = None  # the target's file
        self.on_report: Callable[[Mapping[Any, Any]], None] | None = None  # A loop hears of its steps' metrics.
        self._saves: Counter[tuple[int, bool]] = Counter()
        self._sequence = 0
        self._futures: list[Any] | None = None  # They belong to the save that is under way.
        until = assignment.attempt.nan.replay_until
        offer = until and assignment.attempt.offered.get(until[0])
        channel.defers_finish = until is not None and not (offer and offer.progress >= until[1])

    @property
    def parameters(self) -> dict[str, Value]:
        return self.redact.metrics(self.assignment.job.parameters)

    @functools.cached_property
    def fit_ids(self) -> FitIds:
        return FitIds(self.known, self.peers, self.assignment.job.target)

    @functools.cached_property
    def commits(self) -> CommitQueue:
        return CommitQueue(self.channel, self.folder, self.assignment.scratch)

    @functools.cached_property
    def readbacks(self) -> Readbacks:
        return Readbacks()

    @functools.cached_property
    def peers(self) -> Peers:
        """The peers for the training's thread. Any other thread needs its own."""
        return Peers(self.rank, self.world_size, self.assignment.job.options.collective_timeout_seconds, self.channel)

    def refuse(self, error: GPUSafeError) -> NoReturn:
        """Raises, and ends the attempt even if the user's code catches that."""
        self.channel.send(CheckFailed(error))
        raise error

    def note_difference(self, step: int, parts: tuple[str, ...], text: str) -> None:
        """There is evidence of another training than an undisturbed one. `on_difference` says what follows."""
        self.channel.send(ResumeDiffers(self.rank, step, parts, text, "wrong"))
        if self.assignment.job.options.on_difference == "fail":
            self.refuse(StorageError(f'{text} With on_difference="continue", the task goes on all the same.'))

    def require_lasting_storage(self) -> None:
        if problem := self.assignment.job.storage_problem:
            self.refuse(StorageError(problem))

    @contextlib.contextmanager
    def save(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None) -> Iterator[Path]:
        """Saves outside any fit."""
        self.require_lasting_storage()
        if self.rank == 0 and self.known.unopened(0):
            self.known.require_chosen_is_opened()
        with self.save_part(self.next_part(step, sharded, metrics, 0)) as folder:
            yield folder

    @contextlib.contextmanager
    def save_part(self, part: RankSave) -> Iterator[Path]:
        counts = part.writers > 1 or self.rank == 0
        direct = counts and storage.is_local(self.folder)
        name = f"{part.uri.rpartition('/')[2]}.staging-{self.rank}"
        staged = Path(self.folder, name) if direct else self.assignment.scratch / "staging" / name
        drops_shards = part.writers < self.world_size
        gpu_work.finish()
        with self.channel.busy(), contextlib.ExitStack() as cleanup:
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
                        self.channel.send(Dropped(self.rank, part, names))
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
        return self.known.add(part.fit_id, checkpoint, self.commits.wait_until_done)

    def next_part(self, step: int, sharded: bool, metrics: Mapping[str, Any] | None, fit_id: int) -> RankSave:
        if (step := operator.index(step)) < 0:
            raise ValueError(f"A checkpoint's step must be 0 or more, not {step}.")
        # Ranks derive the name without talking. Some may skip unsharded saves, so those are counted apart.
        self._saves[step, sharded] += 1
        self._sequence += 1
        name = checkpoint_name(step, self.assignment.attempt.token, sharded, self._saves[step, sharded])
        return RankSave(
            uri=f"{self.folder}/{name}",
            step=step,
            rank=self.rank,
            writers=self.world_size if sharded else 1,
            generation=self.assignment.attempt.generation,
            sequence=self._sequence,
            metrics=self.redact.metrics(snapshot(metrics), limit=sys.maxsize),
            fit_id=fit_id,
            call=self.assignment.job.call if self.rank == 0 else {},
            parameters=self.parameters if self.rank == 0 else {},
            label=self.fit_ids.labels[fit_id] if fit_id and self.rank == 0 else None,
            flow_run_id=self.assignment.job.flow_run_id,
            turn=self.assignment.job.turn,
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
    if any(not (file.parent / ".metadata").exists() for file in folder.rglob("*.distcp")):
        raise StorageError(f"torch.distributed.checkpoint wrote a file on each rank, {_REMEDY}.")


def _reduce_if_whole(tensor: Any) -> Any:
    if not all(placement.is_replicate() for placement in tensor.placements):
        raise StorageError(
            f"A sharded DTensor is being saved, {_REMEDY} and put the rank in the file's name, "
            "or save the tensor's full_tensor()."
        )
    return tensor.__reduce_ex__(2)


class Seen(NamedTuple):
    """A file as one rank sees it."""

    identity: tuple[int, ...]  # equal for ranks that see the very same file
    fresh: bool  # it was written in this attempt


def copy_local_share(source: Path, folder: Path, saver: Saver, *, skip: tuple[str, ...] = ()) -> None:
    """Copies this rank's share of the files, except names that start with `skip`. All ranks call it."""
    rank, began = saver.rank, saver.began
    saver.peers.barrier()  # Until all ranks are here, some may still be writing.
    files = {source.name: source} if source.is_file() else files_in(source)
    seen = {name: _seen(file, began) for name, file in files.items() if not name.startswith(skip)}
    listings = saver.peers.gather(seen)
    copiers = assign_copiers(listings)
    if not copiers:
        raise StorageError(
            f"No rank finds a new file in {source}. Adopt a checkpoint after the framework has saved it."
        )
    if rank == 0 and (stale := sorted(set().union(*listings) - copiers.keys())):
        saver.channel.say_once(f"Leaving out older files in {source} on other nodes: {', '.join(stale)}")
    for name, copier in copiers.items():
        if copier == rank:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files[name], folder / name)
    saver.peers.barrier()  # Until all have copied, the framework must not touch the source.


def assign_copiers(listings: Sequence[Mapping[str, Seen]]) -> dict[str, int]:
    """Returns the rank that copies each file, from what each rank sees. Pure.

    The lowest rank's fresh version counts. A file from before this attempt counts only as rank 0 sees it.
    """
    copiers = {}
    for index, name in enumerate(sorted(set().union(*listings))):
        versions = {rank: listing[name] for rank, listing in enumerate(listings) if name in listing}
        if chosen := next((seen for seen in versions.values() if seen.fresh), versions.get(0)):
            holders = [rank for rank, seen in versions.items() if seen.identity == chosen.identity]
            copiers[name] = holders[index % len(holders)]
    return copiers


def _seen(file: Path, began: float) -> Seen:
    stat = file.stat()
    return Seen((stat.st_ino, stat.st_size, stat.st_mtime_ns), stat.st_mtime > began - CLOCK_TICK_SECONDS)
