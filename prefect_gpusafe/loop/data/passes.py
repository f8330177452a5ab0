"""Makes all ranks' passes over their own loaders together, and takes such a pass up after a restart.

A resume comes to its batch in the first of these ways that the loader allows, and checks that it is in the right place:

1. It skips the sampler's requests, and loads nothing.
2. It gives the loader its own state of a few batches before, and reads on from there.
3. It reads through the pass from its start.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...errors import GPUSafeError, plural
from ...proofs.changes import facts_of
from ...proofs.digests import digest_of, settled
from ...proofs.samples import Fetch, are_same_samples
from ...rank import with_ray
from ...rank.context import RankContext
from ...state.adapters.loaders import LoaderAdapter
from ...state.random_state import Seeds
from ..state import State
from . import parts
from .interference import LoaderInterference
from .reader import END, Reader
from .record import PassKey, PassRecord
from .tap import Rest, SharedOrder, Skip
from .uneven import NO_BATCH, ReadAhead, Surplus, Uneven

ANCHOR_STEPS = 4
ANCHOR_BYTES_PER_STEP = 64 << 10  # A loader with a larger state is asked for it less often.
OTHER_SAMPLES = (
    "so this epoch would repeat some samples and leave out others. The data must stay the same, and its order must "
    "follow from seeds and the epoch: sort what comes from a set or a listing."
)


@dataclass(frozen=True)
class _Agreed:
    """What holds for all ranks' loaders."""

    shortest: int | None  # None if one of them has no length
    longest: int
    share_an_order: bool
    can_skip: bool
    know_their_samples: bool  # The saved pass has counted the samples that it took.

    def combine(self, other: "_Agreed") -> "_Agreed":
        return _Agreed(
            None if self.shortest is None or other.shortest is None else min(self.shortest, other.shortest),
            max(self.longest, other.longest),
            self.share_an_order and other.share_an_order,
            self.can_skip and other.can_skip,
            self.know_their_samples and other.know_their_samples,
        )


class Pass:
    """One iteration over a loader of the user's. Its constructor and `load` are collective."""

    def __init__(
        self, loader: Iterable[Any], place: PassKey, epoch: int, uneven: Uneven, state: State, context: RankContext
    ) -> None:
        """`epoch` is what the loader's `set_epoch` gets."""
        self._reader = reader = Reader(loader)
        self._place, self._epoch = place, epoch
        self._data, self._context, self._peers = state.data, context, context.peers
        self._state, self._surplus = state, Surplus(uneven, context)
        part_ids = set(map(id, reader.parts))
        self._given = [
            adapter
            for adapter in state.adapters.values()
            if isinstance(adapter, LoaderAdapter) and id(adapter.part) in part_ids
        ]
        last = self._data.last_pass
        self._saved = last if last and last.place == place else None
        order = None if reader.sampled is None else SharedOrder.of(reader.sampled, context.world_size)
        knows_its_samples = bool(self._saved and self._saved.taken_samples is not None)
        facts = _Agreed(reader.length, reader.length or 0, bool(order), reader.can_skip, knows_its_samples)
        self._agreed = self._peers.reduce(facts, _Agreed.combine)
        self._order = order if self._agreed.share_an_order else None
        self._has_loaded_a_state = False
        self._read_by_all = 0  # the batches that every rank has read ahead
        self._on_caught_up: Callable[[bool], None] = lambda reads_ahead: None
        self.interference = LoaderInterference(reader, state)
        inner = next(filter(parts.is_torch_loader, reader.parts), None)
        self.facts = facts_of(inner) or ({} if reader.length is None else {"the loader's length": reader.length})
        self.can_resize = False  # Another number of ranks could go on from here, and see each sample once.
        self.is_uneven = False  # Some ranks have no batch in this step.
        self.fetching = reader.fetching
        self.fetch: Fetch | None = None

    def count(self, start: int) -> int | None:
        """Returns the steps that are left after `start`, if that is known."""
        return self._count(start, self._agreed.longest if self._may_keep else self._agreed.shortest or 0)

    @property
    def _may_keep(self) -> bool:
        return self._surplus.may_keep(trains=bool(self._state.optimizers) or self._data.has_trained)

    def _count(self, start: int, length: int) -> int | None:
        saved, shortest = self._saved if start else None, self._agreed.shortest
        if saved and saved.has_ended and saved.length == shortest:
            return 0
        if saved and (rest := self._rest(saved)):
            return rest.order.split.count(rest.order.length, rest.taken_samples)
        return None if shortest is None else max(0, length - (self._to_skip(saved) if saved else start))

    def load(self, start: int, caught_up: Callable[[bool], None]) -> Iterator[tuple[Any, int]]:
        reader = self._reader
        left = self._count(start, self._agreed.shortest or 0)  # Every rank has this many batches.
        self._on_caught_up = caught_up
        if start and self.count(start) == 0 and (not self._saved or self._saved.has_ended):
            return
        try:
            record, batches = self._noting_shards(self._begin, start)
            batches, ends = ReadAhead(batches) if reader.is_of_ray_data else batches, self._ends(record)
            for steps in itertools.count(start + 1):
                has_state = reader.stateful is not None and steps > start + 1
                loader_state = reader.loader_state() if has_state and self._needs_anchor(record) else None
                batch = self._noting_shards(next, batches, END)
                if steps == 1 and reader.undo_a_late_epoch():
                    self._differs(
                        "The loader had begun to read before loop.batches() got it, so its sampler's epoch is not "
                        "set, and each epoch would have the same order. Call sampler.set_epoch(epoch) before that."
                    )
                if not self._goes_on(record, batch is not END, left, batches):
                    break
                had_ended = record.sampler_has_ended
                self._note_batch(record, batch, loader_state, next(ends))
                self.interference.note_batch(record, sampler_ends=record.sampler_has_ended != had_ended)
                left = left and left - 1
                self._surplus.note_step()
                yield NO_BATCH if batch is END else batch, steps
                self.interference.note_step(record)
            self._data.last_pass, record.has_ended = record, True
        finally:
            self._data.reads_a_shard = False
            self._forget_loaded_states()

    def _noting_shards(self, read: Callable[..., Any], *args: Any) -> Any:
        """Calls `read`, and notes whether that began a pass over a Ray Data shard, which any wrapper may hide."""
        passes_before, with_ray.is_read_by_loop = with_ray.passes, True
        try:
            return read(*args)
        finally:
            with_ray.is_read_by_loop = False
            self._data.reads_a_shard |= with_ray.passes > passes_before

    # Beginning a pass, and taking one up

    def _begin(self, start: int) -> tuple[PassRecord, Iterator[Any]]:
        reader, saved, ranks, length = self._reader, self._saved, self._context.world_size, self._agreed.shortest
        self._prepare()
        global_batch = self._order.split.batch_size if self._order else None
        if not (saved and start):  # If steps were made, the code that saved them had another iterator here.
            carried = list(map(parts.state_of, reader.carriers))
            record = PassRecord(self._place, (*Seeds.draw(),), carried, ranks, length, start, global_batch=global_batch)
            record.taken_samples = 0 if self._order and not start else None
            return record, self._read_unchecked(
                record, may_be_used_up=self._data.was_restored and bool(carried) and not start
            )
        record = replace(saved, ranks=ranks, length=length, global_batch=global_batch, has_ended=False)
        self._put_back_carriers(record)
        if rest := self._rest(saved):
            record.is_split_anew, record.anchor = True, None
            return record, self._read_by_sampler(record, rest)
        if saved.ranks != ranks:
            record = replace(
                record, taken=self._to_skip(saved), anchor=None, taken_samples=None, first_samples=[], own_end=None
            )
            self._differs(
                f"The gang went from {saved.ranks} ranks to {ranks} after {saved.taken:,} "
                f"{plural('batch', saved.taken)} of an epoch, and the loop cannot tell how this loader is split. The "
                f"samples of up to {saved.taken * saved.ranks:,} batches could come twice in this epoch, and as many "
                f"not at all. Resume with {saved.ranks} ranks, or give the loader a DistributedSampler."
            )
            return record, self._read_unchecked(record)
        return record, self._read_by_sampler(record, None) if self._agreed.can_skip else self._read_to_anchor(record)

    def _caught_up(self) -> None:
        self._on_caught_up(self._reader.reads_on_a_thread)
        self.interference.begin()

    def _prepare(self) -> None:
        reader = self._reader
        for adapter in self._given:
            self._has_loaded_a_state |= adapter.leave_to_passes()
        self._forget_loaded_states()
        reader.set_epoch(self._epoch, code_sets_epoch=self._data.code_sets_epoch)
        if self._order and reader.sampled is not None:  # The order is a copy of the sampler, which must have its epoch.
            self._order = SharedOrder.of(reader.sampled, self._context.world_size)
        self._data.layout_2.restore_carriers(reader.carriers, reader.length)

    def _rest(self, saved: PassRecord) -> Rest | None:
        """Returns the samples that are left, if they must be split anew and can be."""
        if not (self._order and self._agreed.know_their_samples):
            return None
        is_as_before = (saved.ranks, saved.global_batch) == (self._context.world_size, self._order.split.batch_size)
        return None if is_as_before and not saved.is_split_anew else Rest(self._order, saved.taken_samples or 0)

    def _to_skip(self, saved: PassRecord) -> int:
        """Returns the number of batches to skip.

        After a resize, that is as large a share of this rank's batches as was taken of the old ones.
        """
        if saved.ranks == self._context.world_size:
            return saved.taken
        if saved.length and self._agreed.shortest:
            return saved.taken * self._agreed.shortest // saved.length
        return saved.taken * saved.ranks // self._context.world_size

    def _read_by_sampler(self, record: PassRecord, rest: Rest | None) -> Iterator[Any]:
        skip = Skip(record.taken, record.drawn, record.sampler_has_ended, rest, self._caught_up)
        batches = self._reader.read(record, skip)
        first = list(itertools.islice(batches, 1))
        self._compare(set(record.first_samples) <= set(self._reader.first_samples) or record.own_end is not None)
        return itertools.chain(first, batches)

    def _read_to_anchor(self, record: PassRecord) -> Iterator[Any]:
        reader = self._reader
        if self._peers.all(record.loader_state is not None and reader.stateful is not None):
            batches, is_same, self._has_loaded_a_state = reader.read(record, from_anchor=True), False, True
            with contextlib.suppress(Exception):  # The state may not fit, as with another number of workers.
                is_same = self._read_taken(batches, record, record.anchor or 0, exactly=True)
            if self._peers.all(is_same):
                self._caught_up()
                return batches
            self._context.channel.say_once(
                "The loader's own state does not give the batches that it gave before: it may lack a shuffle buffer "
                f"or random numbers. So the resume reads through the epoch's first {record.taken:,} batches."
            )
            self._forget_loaded_states()
            self._put_back_carriers(record)
        self._compare(self._read_taken(batches := reader.read(record), record, 0))
        self._caught_up()
        return batches

    def _read_unchecked(self, record: PassRecord, *, may_be_used_up: bool = False) -> Iterator[Any]:
        skipped = record.taken if self._reader.can_skip else 0
        self._read_taken(batches := self._reader.read(record, Skip(skipped)), record, skipped)
        self._caught_up()
        first = list(itertools.islice(batches, 1))
        if may_be_used_up and not first:  # A state from the end of a pass has made the loader finish that pass.
            return self._reader.read(record)
        return itertools.chain(first, batches)

    def _read_taken(self, batches: Iterator[Any], record: PassRecord, begun_at: int, *, exactly: bool = False) -> bool:
        """Reads the batches that had been taken. Returns whether they are the same samples as then."""
        digests, anchor = list[Any](), record.anchor or 0
        for number in range(begun_at, record.taken if record.own_end is None else record.own_end):
            if (batch := next(batches, END)) is END:
                return False
            digests += [settled(digest_of(batch))] if anchor - ANCHOR_STEPS <= number <= anchor else ()
            self._context.channel.report(None, None, {})  # This is no stall.
        if record.anchor is None or not digests:
            return True
        then, now = settled(record.mark), digests.pop()
        return [*map(abs, then)] == [*map(abs, now)] if exactly else are_same_samples(then, now, digests)

    def _compare(self, is_same: bool) -> None:
        if not self._peers.all(is_same) and self._data.is_checked:
            self._differs(f"The loader gives other batches than before the restart, {OTHER_SAMPLES}")

    def _put_back_carriers(self, record: PassRecord) -> None:
        if len(record.carried) == len(self._reader.carriers):
            for carrier, state in zip(self._reader.carriers, record.carried, strict=True):
                parts.set_state(carrier, state)

    def _forget_loaded_states(self) -> None:
        if self._has_loaded_a_state:
            parts.forget_loaded_states(self._reader.parts)
        self._has_loaded_a_state = False

    # The steps

    def _ends(self, record: PassRecord) -> Iterator[int | None]:
        """Yields, for each step to come, the number of samples that all ranks will then have taken."""
        order, taken = self._order, record.taken_samples
        if order and taken is not None and record.is_split_anew:
            yield from (end for _, end in order.split.bounds(order.length, taken))
        elif order and taken is not None:
            size = order.split.batch_size
            yield from (min(end, order.length) for end in range(taken + size, order.length + size, size))
        yield from itertools.repeat(None)

    def _needs_anchor(self, record: PassRecord) -> bool:
        steps = max(ANCHOR_STEPS, len(record.loader_state or b"") // ANCHOR_BYTES_PER_STEP)
        is_due = record.anchor is None or record.taken >= record.anchor + steps
        return is_due and not (self._agreed.can_skip or record.is_split_anew or self._data.reads_a_shard)

    def _note_batch(
        self, record: PassRecord, batch: Any, loader_state: bytes | None, taken_samples: int | None
    ) -> None:
        reader = self._reader
        self.fetch = None if batch is END else reader.take_fetch()
        if batch is END:
            record.own_end = record.taken if record.own_end is None else record.own_end
        elif self._needs_anchor(record) and (loader_state or not record.loader_state or record.anchor is None):
            record.anchor, record.mark, record.loader_state = record.taken, digest_of(batch), loader_state
        record.taken += 1
        reader.note_sampler(record)
        is_counted = record.taken_samples is not None and reader.gives_each_batch(record.taken)
        record.taken_samples = taken_samples if is_counted else None
        if not (record.first_samples or record.is_split_anew):
            record.first_samples = reader.first_samples
        self._data.last_pass = record
        self.can_resize = bool(self._agreed.can_skip and is_counted and self._order and self._order.outlasts_a_resize)

    def _goes_on(self, record: PassRecord, has_batch: bool, left: int | None, batches: Iterator[Any]) -> bool:
        """Returns whether there is another step. A length is only a promise that saves the ranks from asking."""
        peers, length = self._peers, self._reader.length
        if left and not has_batch and peers.world_size > 1:
            raise GPUSafeError(
                f"The loader's length is {length}, but it ended {left} {plural('batch', left)} before that. The other "
                "ranks would wait for this one. Mend its __len__, or remove that."
            )
        self._data.has_trained |= self._state.gradients.updates > 0
        if left:
            return has_batch
        if self._read_by_all:
            self._read_by_all -= 1
            return True
        local = int(has_batch), len(batches.ready) if isinstance(batches, ReadAhead) else 0
        with_batch, self._read_by_all = peers.reduce(local, lambda a, b: (a[0] + b[0], min(a[1], b[1])))
        was_uneven, self.is_uneven = self.is_uneven, 0 < with_batch < peers.world_size
        if not self.is_uneven:
            return with_batch > 0
        if peers.all(self._may_keep):
            if not was_uneven:
                self._surplus.require_no_collectives()
            return True
        is_counted = length is not None and length > record.taken
        rest = itertools.chain([None], batches) if has_batch else 0
        self._surplus.drop(record.taken, length - record.taken if length and is_counted else rest)
        return False

    def _differs(self, text: str) -> None:
        self._context.note_difference(self._context.channel.step or 0, ("the batch",), text)
