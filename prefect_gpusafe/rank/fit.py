"""Decides what happens at each boundary of a fit. The loop and the frameworks' callbacks share it.

A fit is one loop, or one training by a framework. A boundary is a place between two steps at which it can go on later.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator

from .context import RankContext
from .fit_ids import Weights


class Decision(enum.IntEnum):
    """What happens at a boundary. Each member includes what those before it do."""

    GO_ON = enum.auto()
    SNAPSHOT = enum.auto()  # The ranks synchronize, and take a snapshot if the schedule has one due.
    SNAPSHOT_NOW = enum.auto()
    SAVE = enum.auto()
    STOP = enum.auto()  # The caller saves, and then calls `Fit.stop`.


class StopReason(enum.Enum):
    FINISH = enum.auto()  # stop() or the time budget. The code after the fit runs, and the task succeeds.
    INTERRUPT = enum.auto()  # A preemption, a cancellation or a resize. The process ends.


class FitState(enum.Enum):
    TRAINING = enum.auto()
    STOPPING = enum.auto()  # A stop is due, and waits for a safe boundary.
    STOPPED = enum.auto()  # It has stopped at a boundary.
    CUT_SHORT = enum.auto()  # A stop has ended work that its state rests on, so it must save nothing more.


class Fit:
    """The state of one fit between its boundaries. All ranks come to the same decision at the same boundary."""

    def __init__(self, context: RankContext, weights: Weights | None = None, *, takes_snapshots: bool = False) -> None:
        """`weights` is for a fit whose state has not been restored yet."""
        context.saver.require_lasting_storage()
        self.context, self._channel, self._known = context, context.channel, context.known
        # The code before this fit may have stopped by itself.
        self._known.cut_short |= context.peers.all(self._channel.told_to_stop)
        self.fit_id, label, is_stale = context.fit_ids.begin(weights)
        self.is_inner = "within" in label  # It has begun within a loop, after that one's first iterator.
        self._known.begin_fit(self.fit_id, is_stale=is_stale)
        if is_stale:
            self._channel.say_once("A fit starts afresh: the work that its last checkpoint rests on has changed since.")
        self._weights = weights
        self._state = FitState.TRAINING
        self._takes_snapshots = takes_snapshots
        self._wanted: set[Decision] = set()  # They wait for a safe boundary.

    @property
    def state(self) -> FitState:
        return FitState.CUT_SHORT if self._known.cut_short and self._state is not FitState.STOPPED else self._state

    @property
    def has_stopped(self) -> bool:
        return self.state in (FitState.STOPPED, FitState.CUT_SHORT)

    @property
    def stop_reason(self) -> StopReason | None:
        """The reason for the stop that is due, if any."""
        if self._channel.is_due("interrupt"):
            return StopReason.INTERRUPT
        return StopReason.FINISH if self._channel.is_due("finish") else None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Tells the controller that, within the block, this rank will save and stop when it is asked to."""
        with self._channel.saving_on_request(self.fit_id):
            self._channel.note_sigterm_first()
            yield

    def keep_soon(self, *, in_memory: bool = False) -> None:
        """Asks for a save at the next safe boundary, or for a snapshot if that is enough and the fit takes any."""
        self._wanted.add(Decision.SNAPSHOT_NOW if in_memory and self._takes_snapshots else Decision.SAVE)

    def note_saved(self) -> None:
        self._wanted.discard(Decision.SAVE)

    def decide(
        self,
        *,
        snapshot_is_due: bool = False,
        can_resize: Callable[[int], bool],
        is_safe: Callable[[], bool] = lambda: True,
    ) -> Decision:
        """Returns what to do at this boundary. A stop, save or snapshot that is due waits for a safe one.

        `is_safe` is called only when something is due, and may be collective. `can_resize` says whether the given
        number of ranks could go on from here, and see each sample once.
        """
        must_stop = self._channel.poll()
        if not must_stop and (room := self._channel.room) and can_resize(room) and is_safe():
            self._channel.take("resize")
            self._channel.offer_to_resize()
            must_stop = self._channel.poll()
        if must_stop:
            self._state = FitState.STOPPING
            self._wanted.add(Decision.STOP)
        if self._channel.take("save"):
            self._wanted.add(Decision.SAVE)
        if self._channel.take("snapshot") or snapshot_is_due:
            self._wanted.add(Decision.SNAPSHOT)
        if not (self._wanted and is_safe()):
            return Decision.GO_ON
        decision, self._wanted = max(self._wanted), set()
        return decision

    def stop(self) -> None:
        """Ends the fit after its last save.

        Every other fit of this rank, around this one or after it, is then cut short.
        """
        self._state, self._known.cut_short = FitState.STOPPED, True
        if self.stop_reason is StopReason.INTERRUPT:
            raise SystemExit("Interrupted, after a last checkpoint.")

    def end(self, step: int) -> None:
        self.context.fit_ids.end(self.fit_id, step, self._weights)

    def exit_if_ended_by_sigterm(self) -> None:
        """Exits if the user's own SIGTERM handler may have ended the training early, which must not pass for its end.

        All ranks call it.
        """
        if self.context.peers.any(self._channel.code_saw_sigterm):
            raise SystemExit("Interrupted.")
