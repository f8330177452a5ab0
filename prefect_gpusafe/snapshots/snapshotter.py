"""Takes a rank's snapshots, in a thread: it plans each with the other ranks, stages it, and commits its header.

A tensor that is the same on all ranks is held once on a node, and each of the node's ranks copies a share of it. A
tensor that an earlier snapshot holds is not copied again. Nothing that the newest whole snapshot holds is overwritten.

Both follow from checksums. But a large tensor on the host that had changed last time is planned as it was then, and its
checksum is taken from its copy, while the training goes on. The snapshot counts only if that bears the plan out.
"""

import concurrent.futures
import enum
import functools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from time import monotonic, sleep

import torch

from ..checkpoints import snapshots
from ..checkpoints.format import RankSave
from ..checkpoints.snapshots import SLOTS, Entry, Header, NodeMemory
from ..common.host import available_memory
from ..protocol.assignment import RankInfo
from ..rank import gpu_work
from ..rank.modes import default_modes
from ..rank.peers import Peers
from .arena import FREE_SHARE, Arena, allocate
from .replicating import Replicator, WholeSnapshot
from .staging import Staging, Transfer

SHARED_BYTES = 1024  # A smaller tensor is not worth sharing.
MOST_HELD = 3  # snapshots, besides those that are held for their replicas
INLINE_GROWTH = 16 << 20  # More memory than this is reserved in the background, and a timed snapshot is left out.
# The thread leaves the interpreter to the training for this long, so that a GPU that idles gets its next kernels first.
HEAD_START_SECONDS = 0.01

Events = list[tuple[int, torch.cuda.Event]]  # each with its GPU


class Miss(enum.Enum):
    """The reason why a snapshot does not count. All ranks have the same one, which is the first that applies."""

    RESERVING = "its memory is still being reserved"
    STORING = "earlier snapshots are still on their way to the storage"
    NOT_FINITE = "the weights are not finite"
    FROZEN_CHANGED = "a frozen weight, or a tensor in a variable, has changed for the first time"
    TORN = "the state changes while it is being copied"
    DIVERGED = "a tensor that was the same on all ranks has begun to differ"
    NO_DEVICE_MEMORY = "the GPU has no room for its buffer"


class NoRoom(Exception):
    """Raised on all ranks together."""


@dataclass(eq=False)
class PendingSnapshot:
    # The events after the early copies, and those after all copies.
    queued: Future[tuple[Events, Events]] = field(default_factory=Future)
    done: Future[WholeSnapshot | Miss] = field(default_factory=Future)
    is_awaited: threading.Event = field(default_factory=threading.Event)  # Setting it ends the training's head start.


class Snapshotter:
    """A rank has one for all its loops. `take` is collective."""

    def __init__(self, memory: NodeMemory, info: RankInfo, peers: Peers, resumed: str | None) -> None:
        """`resumed` is the URI of the snapshot that this attempt goes on from."""
        self.memory, self._info, self._peers = memory, info, peers
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "gpusafe-snapshot")
        self._reserver = concurrent.futures.ThreadPoolExecutor(1, "gpusafe-memory")
        self._reserving: Future[None] | None = None
        self.replicator = Replicator(memory, info, peers)
        self.changes_early: frozenset[str] = frozenset()  # the keys of the tensors that have torn a snapshot
        self._changing: dict[str, bool] = {}  # the keys that had changed last time, and whether each was shared
        self.newest: WholeSnapshot | None = None  # the newest snapshot that can be resumed from
        self._awaiting_position: WholeSnapshot | None = None  # a save that waits for its position
        if (slot := memory.find(resumed, info.local_rank)) is not None:
            header = snapshots.read_header(self._header_file(slot))
            assert header
            self.newest = WholeSnapshot(slot, header.part, header.entries)

    def map_earlier_memory(self) -> None:
        """Makes ready, in the background, what the attempt before had reserved. It would slow a restore down."""
        if self.newest and not self._reserving:
            sizes = {arena: arena.allocated for arena in self._arenas.values()}
            self._reserving = self._reserver.submit(_reserve, sizes, gpu_work.first_gpu())

    @property
    def is_reserving(self) -> bool:
        return self._reserving is not None and not self._reserving.done()

    @property
    def is_registered(self) -> bool:
        return all(arena.is_registered for arena in self._arenas.values())

    def take(self, staging: Staging, tree: Callable[[], bytes], part: RankSave, *, must_count: bool) -> PendingSnapshot:
        """Starts a snapshot in the thread.

        With `must_count` it waits for memory and a slot, and the caller leaves the state alone until it is done.
        """
        job, gpu = PendingSnapshot(), gpu_work.first_gpu()
        job.done = self._thread.submit(self._run, job, staging, lambda: Header(part, tree(), ()), must_count, gpu)
        return job

    def set_resume_position(self, part: RankSave) -> Future[None]:
        """Marks the last save as one that can be resumed from. No snapshot may be under way."""
        return self._thread.submit(self._set_resume_position, part)

    def _set_resume_position(self, part: RankSave) -> None:
        if self._awaiting_position and self._awaiting_position.part.uri == part.uri:
            self.newest, self._awaiting_position = replace(self._awaiting_position, part=part), None
            self.replicator.offer(self.newest)

    @functools.cached_property
    def _arenas(self) -> dict[bool, Arena]:
        """The rank's two arenas, by whether the node's ranks share the arena."""
        rank, ranks = self._info.local_rank, self._info.local_world_size
        return {True: Arena(self.memory.shared, rank, ranks), False: Arena(self.memory.local[rank])}

    def _run(
        self, job: PendingSnapshot, staging: Staging, header: Callable[[], Header], must_count: bool, gpu: int | None
    ) -> WholeSnapshot | Miss:
        try:
            job.is_awaited.wait(HEAD_START_SECONDS)
            gpu_work.set_up_thread(gpu)
            with default_modes():
                return self._take(job, staging, header(), must_count, gpu)
        finally:
            staging.release()
            if not job.queued.done():
                job.queued.set_result(([], []))

    def _take(
        self, job: PendingSnapshot, staging: Staging, header: Header, must_count: bool, gpu: int | None
    ) -> WholeSnapshot | Miss:
        began, changing, self._changing = monotonic(), {} if must_count else self._changing, {}
        unread = {index for index in staging.early_on_host if staging.keys[index] in changing}
        digests = staging.wait_for_digests(unread)
        gpu_work.raise_if_aborted()
        large = {
            digests[index]
            for index, bundle in enumerate(staging.bundles)
            if bundle.nbytes >= SHARED_BYTES and (index not in unread or changing[staging.keys[index]])
        }
        local = large, self.memory.pinned(), staging.is_not_finite, staging.frozen_has_changed
        common, pinned, is_not_finite, frozen_has_changed = self._peers.reduce(
            local, lambda a, b: (a[0] & b[0], a[1] | b[1], a[2] or b[2], a[3] or b[3])
        )
        if is_not_finite or frozen_has_changed:
            return Miss.NOT_FINITE if is_not_finite else Miss.FROZEN_CHANGED
        self._awaiting_position = None
        while isinstance(plan := self._plan(staging, digests, common, pinned, must_count, gpu), Miss):
            if not must_count:
                return plan
            sleep(0.02)
            pinned = self._peers.reduce(self.memory.pinned(), set.union)
        slot, held, new = plan

        torn, misses = set(), set()
        try:
            job.queued.set_result(staging.copy(list(self._transfers(staging, new))))
            if torn := staging.wait_for_torn():
                misses.add(Miss.TORN)
            elif not staging.copies_are_finite():
                misses.add(Miss.NOT_FINITE)
        except torch.OutOfMemoryError:
            misses.add(Miss.NO_DEVICE_MEMORY)
        for index, digest in () if misses else staging.read_copies().items():
            new[index] = replace(new[index], digest=digest, checksums=staging.checksums[index])
        shared = {new[index].digest for index in unread if new[index].shared}
        if shared and self._peers.reduce(shared, set.intersection) != shared:
            misses.add(Miss.DIVERGED)
        entries = (*held, *new.values())
        gpu_work.raise_if_aborted()
        if staging.frozen_on_host_has_changed():
            misses.add(Miss.FROZEN_CHANGED)
        if not misses:
            snapshots.write_header(self._header_file(slot), replace(header, entries=entries))
        torn, misses = self._peers.reduce((torn, misses), lambda a, b: (a[0] | b[0], a[1] | b[1]))
        self.changes_early |= torn
        if misses:
            return next(miss for miss in Miss if miss in misses)
        before = {next(iter(entry.shapes)): entry.digest for entry in (self.newest.entries if self.newest else ())}
        for key, entry in ((staging.keys[index], entry) for index, entry in new.items()):
            self._changing |= {key: entry.shared} if before.get(key, entry.digest) != entry.digest else {}
        whole = WholeSnapshot(slot, header.part, entries, staging.piece_size, began)
        if header.part.resumable:
            self.newest = whole
            self.replicator.offer(whole)
        else:
            self._awaiting_position = whole
        return whole

    def _plan(
        self,
        staging: Staging,
        digests: list[int],
        common: set[int],
        pinned: set[int],
        must_count: bool,
        gpu: int | None,
    ) -> tuple[int, tuple[Entry, ...], dict[int, Entry]] | Miss:
        """Returns a slot, and the bundles' places as `lay_out` does."""
        kept = pinned | ({self.newest.slot} if self.newest else set())
        if len(kept) >= MOST_HELD:
            return Miss.STORING
        for_replicas = {whole.slot for whole in self.replicator.held} - kept
        free = [slot for slot in SLOTS if slot not in kept | for_replicas]
        headers = [snapshots.read_header(self._header_file(slot)) for slot in pinned]
        held = [
            entry
            for snapshot in (self.newest, *headers, *self.replicator.held)
            if snapshot
            for entry in snapshot.entries
        ]
        found, new = lay_out(staging, digests, common, held)
        entries = (*found, *new.values())
        ends = {
            shared: max((entry.offset + entry.size for entry in entries if entry.shared == shared), default=0)
            for shared in (True, False)
        }
        if miss := self._reserve(ends, must_count, gpu, is_storing=len(kept | for_replicas) > bool(self.newest)):
            if miss is Miss.STORING and for_replicas:
                self.replicator.release()
            return miss
        for slot in free:  # A slot is whole only with all of its node's headers, so no rank waits for the others here.
            self.memory.erase(slot, self._info.local_rank)
        return free[0], found, new

    def _reserve(self, ends: dict[bool, int], must_count: bool, gpu: int | None, *, is_storing: bool) -> Miss | None:
        """Reserves the memory for a snapshot. All ranks call it, and none copies unless all have their memory."""
        node, problem, sizes = self._info.node_rank, None, {}
        try:
            if self._reserving and (must_count or self._reserving.done()):
                self._reserving.result()
            sizes = {self._arenas[shared]: self._arenas[shared].size_for(end) for shared, end in ends.items()}
        except OSError as error:
            problem = str(error)
        missing = sum(size - arena.size for arena, size in sizes.items())
        counted = [arena for arena in sizes if self._info.local_rank == 0 or arena is self._arenas[False]]
        growth = Counter({node: sum(max(0, sizes[arena] - arena.allocated) for arena in counted)})
        local = growth, {node: available_memory()} if growth[node] else {}, missing, self.is_reserving, problem
        growth, available, missing, is_reserving, problem = self._peers.reduce(
            local, lambda a, b: (a[0] + b[0], a[1] | b[1], max(a[2], b[2]), a[3] or b[3], a[4] or b[4])
        )
        if problem:
            raise NoRoom(problem)
        if is_reserving:
            return Miss.RESERVING
        for node, needed in (+growth).items():
            if needed > available[node] * FREE_SHARE:
                if is_storing:  # There was room for two snapshots, and this would be a third.
                    return Miss.STORING
                raise NoRoom(
                    f"they need {needed / 1e6:,.0f} MB more on a node that has "
                    f"{available[node] / 1e6:,.0f} MB available"
                )
        if not missing:
            return None
        self._reserving = self._reserver.submit(_reserve, sizes, gpu)
        if not must_count and missing > INLINE_GROWTH:
            return Miss.RESERVING
        return self._reserve(ends, True, gpu, is_storing=is_storing)

    def _transfers(self, staging: Staging, new: dict[int, Entry]) -> Iterator[Transfer]:
        for bundle, entry in new.items():
            arena = self._arenas[entry.shared]
            for index, piece in enumerate(staging.pieces[bundle]):
                if any(arena.runs(entry.offset + piece.start, piece.size)):
                    yield Transfer(bundle, index, arena, entry.offset + piece.start)

    def _header_file(self, slot: int) -> str:
        return self.memory.files(slot, self._info.local_rank).header


def lay_out(
    staging: Staging, digests: Sequence[int], common: Collection[int], held: list[Entry]
) -> tuple[tuple[Entry, ...], dict[int, Entry]]:
    """Returns the places that already hold a bundle, and those that must be filled by their bundle's index.

    All ranks give the shared bundles the same places. It has no effects.
    """
    bundles, sums = staging.bundles, staging.checksums
    known = {(entry.digest, entry.shared): entry for entry in sorted(held, key=lambda entry: entry.offset)}
    in_order = sorted(range(len(bundles)), key=staging.keys.__getitem__)
    entries, new = [], {}
    for shared in (True, False):
        indices = [index for index in in_order if (digests[index] in common) == shared]
        entries += [known[digests[index], shared] for index in indices if (digests[index], shared) in known]
        indices = [index for index in indices if (digests[index], shared) not in known]
        taken = [(entry.offset, entry.size) for entry in held if entry.shared == shared]
        for index, offset in zip(indices, allocate([bundles[index].nbytes for index in indices], taken), strict=True):
            bundle = bundles[index]
            new[index] = Entry(bundle.shapes, bundle.dtype, bundle.nbytes, offset, shared, digests[index], sums[index])
    return tuple(entries), new


def _reserve(sizes: dict[Arena, int], gpu: int | None) -> None:
    gpu_work.set_up_thread(gpu)
    for arena, size in sizes.items():
        arena.reserve(size, gpu)
