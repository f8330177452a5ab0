"""Keeps a loop's state: in snapshots on a schedule, and in the storage when that is due or asked for."""

import concurrent.futures
import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ..checkpoints import loop_files
from ..checkpoints.format import RankSave
from ..proofs.watching import Watcher
from ..protocol.messages import CommitSnapshot, Overdue
from ..rank import gpu_work
from ..rank.context import RankContext
from ..rank.fit import Fit
from ..rank.gpu_work import Span
from ..rank.modes import default_modes
from ..snapshots.replicating import WholeSnapshot
from ..snapshots.snapshotter import SHARED_BYTES, Events, Miss, NoRoom, PendingSnapshot, Snapshotter
from ..snapshots.staging import Staging, piece_size_for
from ..snapshots.timing import SyncReport, Timer
from ..state.captured import Captured
from ..state.checksums import checksums
from ..state.random_state import random_state_as_bytes
from .position import Position
from .state import State

T = TypeVar("T")


class Checkpointer:
    """Takes a loop's snapshots and saves. All ranks call each method together, except `is_due`."""

    _agreed: SyncReport  # at this boundary

    def __init__(self, state: State, fit: Fit, watcher: Watcher, measured: Mapping[str, Any]) -> None:
        """`measured` holds the measurements of the attempt that this one goes on from."""
        context, self._watcher = fit.context, watcher
        self._state, self._context, self._assignment, self._fit_id = state, context, context.assignment, fit.fit_id
        self._channel, self._peers = context.channel, context.peers
        self._snapshotter = _snapshotter(context) if context.assignment.memory else None
        self._timer = Timer(
            self._assignment.job.options.save_every_seconds or math.inf,
            self._assignment.attempt.seconds_between_failures,
            measured,
            on_gpu=self._peers.any(bool(gpu_work.local_gpus())),
        )
        self._timer.takes_snapshots, self.pace = bool(self._snapshotter), self._timer.pace
        self._jobs: list[PendingSnapshot] = []  # the snapshots that have not been seen to end
        self._unawaited: PendingSnapshot | None = None  # The next step of an optimizer must wait for it.
        self._miss: Miss | None = None
        self._has_missed = False
        self._screens = watcher.expects_all_finite  # Timed snapshots take the quick check for NaN.
        self._taken = self._piece_size = 0
        self._stored_uri: str | None = None

    def begin(self) -> None:
        """It is called just before the first step."""
        self._timer.begin()
        if self._snapshotter:
            self._snapshotter.map_earlier_memory()

    def is_due(self) -> bool:
        """Returns, after each step, whether the ranks are to synchronize now."""
        self._timer.note_step()
        if self._timer.has_become_overdue():
            self._channel.send(Overdue(self._context.rank))
        # For a shard, nothing better is sound, so nobody could act on a warning.
        if not self._state.data.reads_a_shard and (at_risk := self._timer.take_seconds_at_risk()):
            self._warn_of_risk(at_risk)
        return self._timer.is_sync_due

    def reduce_with_report(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Reduces a value over the ranks, and in the same exchange agrees on all that `synchronize` needs."""
        value, self._agreed = self._peers.reduce(
            (value, self._local_report()), lambda a, b: (combine(a[0], b[0]), SyncReport._make(map(max, a[1], b[1])))
        )
        return value

    def synchronize(self, position: Position) -> None:
        """Takes a snapshot or saves if that is due, and fixes the next synchronization.

        It comes after `reduce_with_report`, at the same boundary.
        """
        agreed, self._has_missed = self._agreed, False
        with self._channel.stopwatch.timing("saving"):
            if agreed.has_no_room:
                self.wait()
            if agreed.frozen_has_changed:
                self._state.check_frozen()
            if agreed.is_not_finite or not self._snapshotter:
                self._watcher.require_finite()
                self._screens = False  # What the screen has found is harmless.
            self._timer.learn(agreed)
            if self._timer.wants_save(agreed):
                self.save(self._state.settled_capture(), position, position.step, None, is_timed=True)
                agreed = agreed._replace(since_snapshot=0, since_stored=0)
            elif self._timer.wants_snapshot(agreed):
                self._take_timed(position)
                agreed = agreed._replace(since_snapshot=0)
        self._timer.plan_next_sync(agreed)

    def save(
        self,
        captured: Captured,
        position: Position | None,
        step: int,
        metrics: Mapping[str, Any] | None,
        *,
        is_timed: bool,
    ) -> RankSave:
        """Saves a capture for which the GPUs have settled.

        Without a position, it cannot be resumed from until `set_resume_position` gives it one.
        """
        part = replace(self._next_part(position, step, metrics), is_timed=is_timed)
        with self._channel.busy():
            job = self._take(captured, part, must_count=True)
            whole = job and self._result(job)
            if isinstance(whole, WholeSnapshot):
                self._store(whole)
            else:
                self._watcher.require_finite()
                self._write_to_storage(captured, part)
        self._timer.note_stored()
        if position:
            self._note_kept()
        return part

    def snapshot_now(self, position: Position) -> None:
        """Takes a snapshot whatever the schedule says, and waits until it counts."""
        part = self._next_part(position, position.step, None)
        if job := self._take(self._state.settled_capture(), part, must_count=True):
            self._result(job)
        self._note_kept()

    def set_resume_position(self, part: RankSave, position: Position) -> None:
        """Records the position at which a resume from this save goes on. The state must not have changed since."""
        part = replace(part, resumable=True, position=position.to_json())
        self._note_kept()
        if self._snapshotter:
            self.wait()
            self._wait_for(setting := self._snapshotter.set_resume_position(part))
            setting.result()
        if self._context.rank == 0:
            self._context.saver.commits.commit_position(part)
        self._peers.barrier()  # A rank that failed in the next step would end rank 0 before it had sent the position.

    def store_newest(self) -> None:
        """Stores this loop's newest snapshot, before another loop takes the memory or the task ends."""
        self.wait()
        newest = self._snapshotter and self._snapshotter.newest
        if newest and (newest.part.fit_id, newest.part.generation) == (
            self._fit_id,
            self._context.assignment.attempt.generation,
        ):
            self._store(newest)

    def wait(self) -> None:
        while self._jobs:
            self._result(self._jobs[0])
        self._unawaited = None

    def _local_report(self) -> SyncReport:
        has_missed, snapshotter = self._collect_finished(), self._snapshotter
        is_storing = bool(snapshotter and snapshotter.memory.pinned())
        return self._timer.report()._replace(
            is_storing=is_storing,
            is_blocked=bool(snapshotter and snapshotter.is_reserving) or (is_storing and self._miss is Miss.STORING),
            has_missed=has_missed,
            frozen_has_changed=has_missed and self._miss is Miss.FROZEN_CHANGED,
            is_not_finite=has_missed and self._miss is Miss.NOT_FINITE,
            has_no_room=any(job.done.done() and isinstance(job.done.exception(), NoRoom) for job in self._jobs),
        )

    def _take_timed(self, position: Position) -> None:
        self.wait_for_copies()  # No optimizer may have stepped since the last one.
        with self.pace.pause(is_last=not self._state.optimizers):
            for earlier in self._jobs[:-1]:  # The host may be far ahead, and each snapshot holds some device memory.
                self._wait_for(earlier.done)
            job = self._take(self._state.capture(), self._next_part(position, position.step, None), must_count=False)
        self._watcher.note_kept()
        self._unawaited = job if self._state.optimizers else None
        self._timer.note_snapshot_begun()

    def _take(self, captured: Captured, part: RankSave, *, must_count: bool) -> PendingSnapshot | None:
        """Starts a snapshot. When this returns, the training may go on until an optimizer's step."""
        if not (snapshotter := self._snapshotter):
            return None
        self._taken += 1
        if self._taken.bit_count() == 1:  # A state may grow, but to agree on its size holds all ranks up.
            total = self._peers.reduce(sum(tensor.nbytes for tensor in captured.tensors.values()), max)
            self._piece_size = piece_size_for(total, self._assignment.info.local_world_size)
        early = snapshotter.changes_early if self._state.optimizers else captured.tensors.keys()
        finite_check = None if self._screens and not must_count else self._watcher.start_finite_check
        with default_modes():
            staging = Staging(captured, self._piece_size, early, finite_check)
        self._jobs.append(job := snapshotter.take(staging, self._pickle_tree(captured), part, must_count=must_count))
        if must_count or staging.early or not staging.is_on_gpu:
            job.is_awaited.set()
        if staging.early:
            _make_streams_wait(self._wait_for(job.queued)[0])
        elif not staging.is_on_gpu:
            self._wait_for(job.done)
        return job

    def wait_for_copies(self) -> None:
        """Makes the GPU wait for the last snapshot's copies, before an optimizer changes what they read.

        The host waits only until the copies are queued, and the GPU has a whole pass to do meanwhile.
        """
        job, self._unawaited = self._unawaited, None
        if job and not gpu_work.is_capturing():
            span = Span(on_gpu=gpu_work.can_time())
            with self.pace.pause(is_last=True):
                job.is_awaited.set()
                _make_streams_wait(job.queued.result()[1])
            self._channel.stopwatch.add("saving", span)

    def _wait_for(self, future: concurrent.futures.Future[Any]) -> Any:
        with self._channel.waiting_for_peers():
            concurrent.futures.wait([future])
        return None if future.exception() else future.result()

    def _collect_finished(self) -> bool:
        """Returns whether the last snapshot that has ended since the last synchronization was a miss.

        It decides nothing, since ranks see a snapshot end at different steps.
        """
        while self._jobs and self._jobs[0].done.done():
            if isinstance(self._jobs[0].done.exception(), NoRoom):
                break
            result = self._result(self._jobs[0])
            self._has_missed = isinstance(result, Miss) and result is not Miss.NO_DEVICE_MEMORY
        return self._has_missed

    def _result(self, job: PendingSnapshot) -> WholeSnapshot | Miss | None:
        self._wait_for(job.done)
        self._jobs.remove(job)
        try:
            result = job.done.result()
        except NoRoom as reason:
            self._give_up_snapshots(str(reason))
            return None
        if self._snapshotter and not self._snapshotter.is_registered:
            self._channel.say_once(
                "CUDA could not register the snapshot memory, so snapshots are slower. Raise `ulimit -l`."
            )
        if self._snapshotter and self._snapshotter.replicator.lacks_room:
            self._warn(
                "The nodes have too little memory to hold each other's snapshots, so a lost node loses up to "
                "save_every_seconds of work. Lower that, or give the nodes more memory."
            )
        self._miss = result if isinstance(result, Miss) else None
        if isinstance(result, WholeSnapshot) and result.part.resumable:
            self._timer.note_snapshot_whole(result.taken_at)
            self._context.channel.snapshot_at = result.taken_at
        return result

    def _note_kept(self) -> None:
        self._watcher.note_kept()
        self._timer.note_snapshot_begun()
        self._timer.note_snapshot_whole(time.monotonic())

    def _store(self, whole: WholeSnapshot) -> None:
        assert self._snapshotter
        if whole.part.uri != self._stored_uri:
            memory, part, self._stored_uri = self._snapshotter.memory, whole.part, whole.part.uri
            files = memory.files(whole.slot, self._assignment.info.local_rank)
            self._context.saver.commits.submit(CommitSnapshot(part.rank, part, memory.pin(whole.slot), files))
            self._context.saver.note_saved(part)

    def _give_up_snapshots(self, reason: str) -> None:
        self._snapshotter, self._timer.takes_snapshots = None, False
        self._warn(
            f"There is too little memory for snapshots: {reason}. The loop saves to the storage only, so a failure "
            "loses up to save_every_seconds of work."
        )

    def _warn_of_risk(self, at_risk: float) -> None:
        if self._state.gradients.are_pending:
            reason = "gradients are pending, and the loop resumes only after an optimizer's step"
        else:
            reason = self._miss.value if self._miss else "the last one has not ended"
        self._warn(
            f"Far more work is at risk than planned: a failure now would lose {at_risk:.0f} s, where the loop aims at "
            f"{self._timer.planned_seconds:.1f} s. No snapshot has counted in that time, as {reason}."
        )

    def _warn(self, text: str) -> None:
        if self._context.rank == 0:
            self._channel.warn_once(text)

    def _next_part(self, position: Position | None, step: int, metrics: Mapping[str, Any] | None) -> RankSave:
        part = self._context.saver.next_part(step, True, metrics, self._fit_id)
        return replace(part, resumable=bool(position), position=position.to_json() if position else None, is_timed=True)

    def _pickle_tree(self, captured: Captured) -> Callable[[], bytes]:
        pace = self._timer.measurements | {"is_built_finite": self._watcher.expects_all_finite}
        more = {"layout": loop_files.LAYOUT, "world_size": self._context.world_size, "pace": pace}
        more["circumstances"] = vars(self._state.circumstances)
        return captured.pickle_tree(**more, random=random_state_as_bytes())

    @default_modes()
    def _write_to_storage(self, captured: Captured, part: RankSave) -> None:
        """Writes this rank's files to the storage directly, where there is no snapshot memory."""
        rank, tensors, common = self._context.rank, captured.tensors, set()
        if self._context.world_size > 1:
            large = {key: tensor for key, tensor in tensors.items() if tensor.nbytes >= SHARED_BYTES}
            found = zip(large.items(), checksums(list(large.values())), strict=True)
            contents = {(key, str(tensor.dtype), tuple(tensor.shape), checksum) for (key, tensor), checksum in found}
            common = {key for key, *_ in self._peers.reduce(contents, set.intersection)}
        with self._context.saver.save_part(part) as folder:
            compact = {key: _compact(tensor) for key, tensor in tensors.items()}
            tree = self._pickle_tree(captured)()
            loop_files.write_rank(folder, rank, self._context.world_size, tree, compact, common)


@functools.cache
def _snapshotter(context: RankContext) -> Snapshotter:
    assignment = context.assignment
    assert assignment.memory
    return Snapshotter(
        assignment.memory, assignment.info, context.peers.for_another_thread(), context.known.newest_in_memory
    )


def _make_streams_wait(events: Events) -> None:
    for gpu, event in events:
        torch.cuda.current_stream(gpu).wait_event(event)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a view, since torch.save would write all of its storage."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.to("cpu", copy=True)
