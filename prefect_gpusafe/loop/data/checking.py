"""Checks a loop's data: that there is any, and that a resume within a pass finds the data that the pass began with."""

import pickle
from typing import Any

from torch.optim import Optimizer

from ...errors import GPUSafeError
from ...proofs.changes import DATASET_LENGTH, Changes
from ...proofs.digests import digest_of, settled
from ...proofs.samples import Fetch, are_same_samples
from ...rank.context import RankContext
from ...rank.interpreter import has_instances
from ..position import Cursor, Position
from ..state import State
from . import parts
from .passes import OTHER_SAMPLES
from .sources import Source

MOST_EMPTY_PASSES = 100  # A `while` that gets no batch from this many in a row would never end.


class DataCheck:
    def __init__(self, state: State, context: RankContext, changes: Changes) -> None:
        self._state, self._data, self._context, self._changes = state, state.data, context, changes
        self._has_a_batch = self._began_empty = False
        self._empty_passes = 0  # in a row

    def begin_pass(self, cursor: Cursor, source: Source) -> None:
        at, changes = cursor.position, self._changes
        facts = self._data.note_facts(at, source.facts, is_same_code=cursor.resumes_same_program)
        changes.note(facts)
        changes.say()
        self._data.is_checked = not changes.is_deliberate
        if not (at.taken and self._data.is_checked):
            return
        first = self._data.first_batch
        if DATASET_LENGTH in facts and not changes.is_resized:
            self._differs(at, "The dataset had {:,} samples, and has {:,} now".format(*facts[DATASET_LENGTH]))
        elif first and first["place"] == (at.epoch, at.iterator) and source.fetching is not None:
            loads = Fetch(*pickle.loads(first["request"]), source.fetching).load_again()  # type: ignore[call-arg]
            if not are_same_samples(settled(first["mark"]), next(loads), loads=loads):
                self._differs(at, "The dataset has other samples at the same indices than before the restart")

    def note_batch(self, at: Position, batch: Any, fetch: Fetch | None) -> None:
        self._has_a_batch, self._empty_passes = True, 0
        if fetch and at.step == at.first_step + 1 and fetch.digest is not None:
            request = parts.dumps((fetch.request, fetch.seed))
            self._data.first_batch = {"place": (at.epoch, at.iterator), "request": request, "mark": digest_of(batch)}

    def note_empty_pass(self, *, may_spin: bool) -> None:
        self._began_empty |= not self._has_a_batch
        self._empty_passes += 1
        if may_spin and self._empty_passes >= MOST_EMPTY_PASSES:
            self._refuse_empty_data()

    def require_training(self, *, is_stopped: bool) -> None:
        """Raises if the loop has made no update because its data was empty.

        A retry is exempt, since only empty passes may be left for it. So is code without an optimizer, which may well
        have no rows to score.
        """
        is_retry = self._changes.step and self._changes.origin in ("this run", "an earlier try")
        if not self._began_empty or self._state.gradients.updates or is_stopped or is_retry:
            return
        if self._state.optimizers or has_instances(Optimizer):
            self._refuse_empty_data()

    def _refuse_empty_data(self) -> None:
        self._context.channel.refuse(
            GPUSafeError(
                "The training has made no step, since loop.batches() found no batch on at least one rank. Check that "
                "the data is there, that each rank gets some, and that drop_last leaves a batch."
            )
        )

    def _differs(self, at: Position, finding: str) -> None:
        self._context.note_difference(at.step, ("the batch",), f"{finding}, {OTHER_SAMPLES}")
