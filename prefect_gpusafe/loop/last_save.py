"""Knows what the storage holds of a loop, so that one state is not written twice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..checkpoints.format import RankSave
from ..rank.fit import Fit
from .checkpointer import Checkpointer
from .position import Position
from .state import Fingerprint, State


@dataclass(frozen=True)
class _Stored:
    fingerprint: Fingerprint
    position: Position | None  # None until a boundary has said where a resume from it goes on
    part: RankSave | None = None  # None for the checkpoint that was restored
    metrics: Mapping[str, Any] | None = None


class LastSave:
    """The newest save, for as long as no step has begun since. All ranks call each method together."""

    def __init__(self, state: State, fit: Fit, checkpointer: Checkpointer) -> None:
        self._state, self._fit, self._context, self._checkpointer = state, fit, fit.context, checkpointer
        self._stored: _Stored | None = None

    @property
    def lacks_a_position(self) -> bool:
        return self._stored is not None and self._stored.position is None

    def forget(self) -> None:
        self._stored = None

    def note_restored(self, fingerprint: Fingerprint, position: Position) -> None:
        self._stored = _Stored(fingerprint, position)

    def save(
        self, step: int, position: Position | None, metrics: Mapping[str, Any] | None, *, is_timed: bool = False
    ) -> None:
        captured = self._state.settled_capture()
        with self._context.channel.stopwatch.timing("saving"):
            fingerprint = self._state.fingerprint(captured)
        self._stored = _Stored(
            fingerprint,
            position,
            self._checkpointer.save(captured, position, step, metrics, is_timed=is_timed),
            metrics,
        )

    def save_if_changed(self, position: Position, *, is_timed: bool = False) -> bool:
        """Makes this boundary one that the storage can resume from. Returns whether the given state had changed.

        At the end of the block, the variables of the last boundary will do: a retry runs the rest of the block again.
        """
        stored, metrics, has_changed = self._stored, None, False
        if stored:
            with self._context.channel.stopwatch.timing("saving"):
                now = self._state.fingerprint(self._state.settled_capture())
            is_same_state = now.is_same_but_for_variables(stored.fingerprint)
            ends_there = position.ended_by and stored.position == position.before_the_end()
            local = (now == stored.fingerprint or (is_same_state and ends_there)), is_same_state
            is_same, is_same_state, has_same_weights = self._context.peers.reduce(
                (*map(bool, local), now.has_same_weights(stored.fingerprint)), lambda a, b: tuple(map(min, a, b))
            )
            if is_same and not (stored.part and stored.part.is_timed and not is_timed):
                if stored.part:
                    self._checkpointer.set_resume_position(stored.part, position)
                self._stored = replace(stored, position=position)
                self._fit.note_saved()
                return False
            metrics, has_changed = stored.metrics if has_same_weights else None, not is_same_state
        self.save(position.step, position, metrics, is_timed=is_timed and not stored)
        self._fit.note_saved()
        return has_changed
