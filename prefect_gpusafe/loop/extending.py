"""Finds where a later call goes on with a training that had ended, since its code now asks for more.

The last checkpoint includes all that the block did after its last update: the rest of that pass, a test, an export.
A later call goes on as if that had not run yet, as far as the checkpoint allows.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from ..errors import StorageError
from ..rank.interpreter import call_after_each_pass
from .position import Cursor, Position
from .variables.breaks import Ends
from .variables.legs import Leg, Stored
from .variables.replay import Replay
from .variables.route import Route
from .variables.scopes import running_frames
from .variables.weight_changes import WeightChecksums


class Extension:
    """It lasts as long as the replay. Checkpoints before layout 3 have no route, and so no `replay`."""

    def __init__(
        self, cursor: Cursor, route: Route, replay: Replay | None, restore_final_state: Callable[[], None]
    ) -> None:
        assert cursor.target
        self._cursor, self._keeper, self._weights, self._replay = cursor, route.keeper, route.weights, replay
        self._restore_final_state = restore_final_state
        self._final_weights: WeightChecksums | None = None  # as they were last restored
        self._may_go_on = bool(cursor.target.ended_by) and not cursor.stays_ended
        self._saved_lines: dict[tuple[int, ...], object] = {}  # for the lines of each iterator that was passed over
        self._has_ended_last_pass = False
        self._tracing = contextlib.ExitStack()
        self.is_past_the_end = False  # The code has come past the last iterator that had trained.

    def stop_tracing(self) -> None:
        self._tracing.close()

    def is_one_more_pass(self, saved: Stored) -> bool:
        """Returns whether the code is back at an iterator that it has passed over, where it had gone on to another.

        The steps of what had followed then no longer count. It raises if those have trained.
        """
        lines = tuple(frame.f_lineno for frame in running_frames(self._keeper.holder))
        if self._cursor.stays_ended or self._saved_lines.setdefault(lines, saved.get("lines")) == saved.get("lines"):
            return False
        if not (self.is_past_the_end and self._replay):
            raise _finished_phase(f"comes to the iterator in line {lines[0]} more often than the checkpoint's did")
        self._cursor.go_back_to(replace(self._cursor.position, step=self._replay.step))
        return True

    def takes_up(self, saved: Stored | None, is_used_up: Callable[[Position], bool]) -> bool:
        """Makes the end of an earlier iterator the position, if that has more to give.

        It raises where the training has gone on beyond it, since the further steps would be left out.
        """
        if not (saved and saved.get("used_up_at")) or is_used_up(end := Position.from_json(saved["used_up_at"])):
            return False
        if self.was_last_to_train(saved):
            self._cursor.go_back_to(end)
            return True
        if self._cursor.is_same_program or self._cursor.stays_ended:
            return False
        raise _finished_phase(f"asks the iterator in line {self._keeper.holder.f_lineno} for more than it had given")

    def was_capped(self, saved: Stored | None) -> bool:
        """Returns whether an iterator's `break` ends only a pass. Its condition says so, or a pass before as long."""
        if ends := (saved or {}).get("break_ends"):
            return bool(ends == Ends.PASS)
        before, steps = (saved or {}).get("steps", (0, 0))
        return bool(before == steps > 1)

    def was_last_to_train(self, saved: Stored | None) -> bool:
        return bool(self._may_go_on and self._replay and self._replay.has_no_update_after(saved))

    def go_past(self, leg: Leg, *, is_last: bool) -> None:
        """Lets the code keep what it does on the way to a new iterator, such as setting that epoch's rate.

        The last checkpoint includes the rest of the pass that the code is in. So it is restored where that pass ends.
        """
        self.is_past_the_end, holder = self._may_go_on, self._keeper.holder
        self._final_weights = self._weights.checksums()
        for frame in running_frames(holder) if self._may_go_on else ():
            end_pass = functools.partial(self._end_pass, leg if is_last and frame is holder else None)
            self._tracing.callback(call_after_each_pass(frame, self._keeper.entry if frame is holder else -1, end_pass))

    @property
    def changes_weights_twice(self) -> bool:
        """Whether the lines after the last iterator had changed the weights, and the way to a new one has again."""
        if not (self._replay and (had_changed := self._replay.changed_by_rest) and self._final_weights):
            return False
        return bool(had_changed & self._weights.checksums().changes_since(self._final_weights))

    def _end_pass(self, last: Leg | None, is_outermost: bool) -> None:
        """`last` is the last leg, where the loop lies in the function with the `with` block."""
        with self._replay.keeping_modes_and_random_state() if self._replay else contextlib.nullcontext():
            self._restore_final_state()
        self._final_weights = self._weights.checksums()
        if self._replay:
            if last and is_outermost and not self._has_ended_last_pass:
                self._has_ended_last_pass = True
                self._replay.end_last_pass(last)
            self._replay.restore_old_tensors()


def _finished_phase(request: str) -> StorageError:
    return StorageError(
        f"This call {request}, but the training has gone on beyond it. Nothing was overwritten. Keep the length of "
        "that phase, use another checkpoint_key, or pass the checkpoint as an argument for a warm start."
    )
