"""Keeps a loop's state: in snapshots on a schedule, and in the storage when that is due or asked for."""

import math
import time
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ...checkpoints import loop_files
from ...checkpoints.format import Part
from ...checkpoints.snapshots import SLOTS
from ...messages import Overdue, StoreSnapshot
from .. import gpu_work
from ..modes import default_modes
from ..random_state import get_random_state
from ..saving import Saver
from ..setting import Setting
from .memory import NoRoom, SnapshotWriter, alike_on_all_ranks, host_chunks
from .peers import Peers
from .schedule import SHORTEST_SECONDS, Schedule
from .state import Captured, State


@dataclass(frozen=True)
class Position:
    """Where a resume goes on."""

    step: int = 0
    epoch: int = 0
    iterator: tuple[int, ...] = ()  # its number among the loop's, and for one within an epoch, its number there
    taken: int = 0  # from that iterator: steps, or samples
    ended_by: str | None = None  # the call that has left the loop


class Checkpointer:
    """All methods are collective."""

    def __init__(self, state: State, saver: Saver, setting: Setting, line: int) -> None:
        self._state, self._saver, self._setting, self._line = state, saver, setting, line
        self.peers = Peers(saver.channel, saver.world_size, setting.collective_timeout_seconds)
        self._memory = setting.memory
        self._writer = SnapshotWriter(self._memory, setting.info, self.peers) if self._memory else None
        self._schedule = Schedule(setting.seconds_between_failures)
        self._prepared = self._has_stored = False
        resumed = self._memory.find(setting.snapshot) if self._memory else None
        self._newest_slot = SLOTS[-1] if resumed is None else resumed
        self._met_at = self._snapshot_at = self._stored_at = time.monotonic()
        self._steps, self._cost = 0, 0.0
        self._overdue_at = math.inf

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def adopt_costs(self, costs: tuple[float, ...]) -> None:
        """Those of the last attempt's snapshots, so that none need be taken just to measure it."""
        self._schedule = replace(self._schedule, costs=costs)

    def begin(self) -> None:
        """Just before the first step, so that the set-up does not count as one."""
        self._met_at = self._snapshot_at = time.monotonic()

    def after_step(self, position: Position, *, meet_now: bool) -> None:
        self._steps += 1
        if meet_now or self._steps >= self._schedule.steps:
            with self._saver.channel.stopwatch.timing("saving"):
                self._meet(position)
        elif time.monotonic() > self._overdue_at:  # the steps have become much slower
            self._overdue_at = math.inf
            self._saver.channel.send(Overdue(self._saver.rank))

    def save(self, position: Position, metrics: Mapping[str, Any] | None) -> None:
        captured = self._state.capture()
        with self._saver.channel.busy():
            if not self._snapshot(captured, position, metrics, step_seconds=None):
                self._write_to_storage(captured, position, metrics)
        self._snapshot_at = self._stored_at = time.monotonic()

    def save_again(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        """Stores the last save's snapshot once more, with these metrics."""
        if self._writer and self._has_stored:
            self._store(self._newest_slot, self._saver.next_part(step, True, metrics, self._line))

    def _meet(self, position: Position) -> None:
        now = time.monotonic()
        own = now - self._met_at, now - self._snapshot_at, now - self._stored_at, self._cost, bool(self._pinned())
        elapsed, since_snapshot, since_stored, cost, storing = map(max, zip(*self.peers.gather(own), strict=True))
        if cost:
            self._schedule, self._cost = self._schedule.with_cost(cost), 0
        step_seconds, every = elapsed / self._steps, self._setting.save_every_seconds or math.inf
        due = self._writer and (not self._schedule.costs or self._schedule.is_due(since_snapshot, step_seconds))
        if due:
            gpu_work.finish()  # The kernels that are still queued are no part of the snapshot's cost.
        met = time.monotonic()
        if since_stored >= every and not storing:
            self.save(position, None)
            since_snapshot = since_stored = 0
        elif due and self._snapshot(self._state.capture(), position, None, step_seconds=step_seconds):
            self._snapshot_at, since_snapshot = time.monotonic(), 0
            self._cost = self._snapshot_at - met
        elif not self._prepared:
            self._prepare(self._state.capture(), wait_seconds=0)
        until_snapshot = self._schedule.interval - since_snapshot if self._writer else 5 * SHORTEST_SECONDS
        wait = min(until_snapshot, SHORTEST_SECONDS if storing and since_stored >= every else every - since_stored)
        self._schedule = self._schedule.meeting_in(wait, self._steps, step_seconds)
        self._steps, self._met_at = 0, time.monotonic()
        self._overdue_at = self._met_at + 1.5 * max(wait, step_seconds) + SHORTEST_SECONDS / 4

    def _snapshot(
        self, captured: Captured, position: Position, metrics: Mapping[str, Any] | None, *, step_seconds: float | None
    ) -> bool:
        """Without `step_seconds` it is to be stored, and waits for memory and a slot. Any other is left out instead."""
        store = step_seconds is None
        if self._writer and not all(self.peers.gather(self._writer.last_write_is_whole())):
            self._newest_slot = 1 - self._newest_slot
        if not (self._prepare(captured, wait_seconds=None if store else 0.005) and self._writer):
            return False
        while (slot := self._free_slot()) is None:
            if not store:
                return False
            time.sleep(0.01)
        part = self._saver.next_part(position.step, True, metrics, self._line)
        self._writer.write(slot, captured, self._tree(captured, position), part, step_seconds=step_seconds)
        self._newest_slot = slot
        if store:
            self._store(slot, part)
        return True

    def _prepare(self, captured: Captured, *, wait_seconds: float | None) -> bool:
        self._prepared = True
        try:
            return bool(self._writer and self._writer.prepare(captured, wait_seconds=wait_seconds))
        except NoRoom as reason:
            self._give_up_snapshots(str(reason))
            return False

    def _free_slot(self) -> int | None:
        """The older one, or the newer while the older is on its way to the storage. The other stays whole."""
        pinned = set().union(*self.peers.gather(self._pinned()))  # which also shows that all have finished the last
        return next((slot for slot in (1 - self._newest_slot, self._newest_slot) if slot not in pinned), None)

    def _pinned(self) -> set[int]:
        return self._memory.pinned() if self._memory else set()

    def _store(self, slot: int, part: Part) -> None:
        assert self._memory
        pin = self._memory.pin(slot, part)
        self.peers.gather(None)  # until all have compared, and have written their headers
        self._saver.channel.send(
            StoreSnapshot(part.rank, part, self._memory.slots[slot], self._setting.info.local_rank, pin)
        )
        self._saver.note_saved(part)
        self._has_stored = True

    def _give_up_snapshots(self, reason: str) -> None:
        self.close()
        self._writer = None
        if self._saver.rank == 0:
            self._saver.channel.warn_once(
                f"There is too little memory for snapshots: {reason}. The loop saves to the storage only, so a failure "
                "loses up to save_every_seconds of work."
            )

    def _tree(self, captured: Captured, position: Position) -> bytes:
        more = {"layout": loop_files.LAYOUT, "world_size": self._saver.world_size, "costs": self._schedule.costs}
        return captured.tree_bytes(**more, position=asdict(position), random=get_random_state())

    @default_modes()
    def _write_to_storage(self, captured: Captured, position: Position, metrics: Mapping[str, Any] | None) -> None:
        rank, tensors = self._saver.rank, captured.tensors
        common = alike_on_all_ranks(self.peers, captured)
        if self._saver.world_size > 1:
            checksums = self.peers.gather({(key, _checksum(tensors[key])) for key in common})
            common = {key for key, _ in set.intersection(*checksums)}
        with self._saver.save(position.step, True, metrics, self._line) as folder:
            own = {key: _compact(tensor) for key, tensor in tensors.items() if key not in common}
            loop_files.write_rank(folder, rank, self._tree(captured, position), own, dict.fromkeys(common, 0))
            if rank == 0:
                loop_files.write_shared(folder, rank, {key: _compact(tensors[key]) for key in sorted(common)})


def _checksum(tensor: torch.Tensor) -> int:
    crc32 = 0
    for _, chunk in host_chunks(tensor, 0, tensor.nbytes):
        crc32 = zlib.crc32(chunk.numpy().data, crc32)
    return crc32


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save would write all of a view's storage."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
