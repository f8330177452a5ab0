"""Follows an attempt's events, decides when it is over, and gives its outcome.

It has no effects, and is told the time. The policy says what follows from an outcome.
"""

import enum
import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..checkpoints import Checkpoint
from ..common.timeouts import Timeouts
from ..errors import GPUSafeError, RankError
from ..protocol import messages
from ..protocol.agreement import Agreements
from ..protocol.messages import Action, Command, Event, NotFinite
from .blame import RankStatus, blame_failure, blame_stall, failed_save, first_cause, waits
from .progress import SLOW_PHASE_FACTOR, ExitHandlers, Progress, StartUp

BUSY_GPU_PERCENT = 5


class Reason(enum.Enum):
    """The reason why the ranks were told to save and end."""

    SIGTERM = enum.auto()  # A rank received it, which is a preemption.
    DRAINING = enum.auto()  # Ray is taking a node away, which is a preemption too.
    CANCELLED = enum.auto()  # The task was cancelled or has timed out.
    GROWING = enum.auto()  # There is room for more ranks.
    SAVING = enum.auto()  # A save was asked for, and the code saves only when it stops.


@dataclass(frozen=True)
class Interruption:
    reason: Reason
    error: RankError
    node: str | None = None  # the name of the one on which a preemption's notice arrived first
    failed_save: str = ""  # what went wrong after the notice

    @property
    def is_preemption(self) -> bool:
        return self.reason in (Reason.SIGTERM, Reason.DRAINING)


@dataclass(frozen=True)
class Culprit:
    """The place at which a rank failed in a way that a faulty GPU or node could explain."""

    places: frozenset[str]  # its GPUs, or without any, its host
    name: str
    certain: bool = False  # none of the user's code had run


@dataclass(frozen=True)
class Outcome:
    error: Exception | None = None  # the first cause
    interruption: Interruption | None = None
    stacks: tuple[tuple[int, str], ...] = ()  # by rank
    suspects: frozenset[str] = frozenset()  # the ids of the hosts that were lost or preempted
    culprit: Culprit | None = None
    lost_capacity: bool = False  # a node or a GPU is gone, and the gang could go on without it, or on another
    advanced: bool = False  # The next attempt would resume from further on than any before it.
    stalled: bool = False
    disconnected: bool = False  # The connection to the cluster was lost.
    failed_resume: Checkpoint | None = None  # the ranks opened it, and failed before they got any further
    not_finite: NotFinite | None = None
    measures_noise: bool = False  # A redone step has differed, so the next attempt does it once more.
    exit_was_cut: bool = False  # All ranks had returned, but some were killed in their exit handlers.
    newest: Checkpoint | None = None  # the newest checkpoint of the fit whose weights are not finite
    result: bytes = field(default=b"", repr=False)

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.interruption is None


@dataclass(frozen=True)
class MonitorSettings:
    stall_seconds: float | None
    grace_seconds: float
    output_is_progress: bool
    timeouts: Timeouts
    collective_seconds: float = math.inf


class AttemptMonitor:
    def __init__(self, nodes: Sequence[str], settings: MonitorSettings, now: float) -> None:
        """`nodes` names the node of each rank."""
        self._settings, self._timeouts = settings, settings.timeouts
        self._ranks = [RankStatus(rank, node) for rank, node in enumerate(nodes)]
        self.progress = Progress(now, output_is_progress=settings.output_is_progress)
        group_seconds = min(self._timeouts.join_group + len(nodes) // 4, settings.collective_seconds)
        self._start_up = StartUp(self._timeouts.device_probe, group_seconds)
        self._can_stop: set[int] = set()
        self._heartbeat_at = [now] * len(nodes)
        self._gathering_at = [-math.inf] * len(nodes)
        self._began: set[int] = set()
        self._busy: set[int] = set()
        self._exit: ExitHandlers | None = None  # None until all ranks have returned
        self._measures_noise = False
        self._failed_check: GPUSafeError | None = None
        self._failed_start: GPUSafeError | None = None
        self._not_finite: messages.NotFinite | None = None
        self._lost: messages.NodeLost | None = None
        self._stalled_for: float | None = None
        self._interruption: Interruption | None = None
        self._grace_ends = math.inf
        self._cancelled = False
        self._agreements = Agreements(len(nodes))
        self._wanted: list[Action] = []  # These wait until every rank can be asked.
        self._alive: set[int] = set()
        self._stop_to_save = False
        self._room: int | None = None  # the number of ranks that there is room for, once a resize is asked for
        self.ignored: set[Action] = set()  # asked of ranks that were not looking for it
        self.saved_at = -math.inf  # the time of the last save
        self._over = False

    def record(self, event: Event, now: float) -> list[Command]:
        """Returns what every node must be told in consequence."""
        self.progress.record(event, now)
        if self._exit:
            self._exit.record(event, now)
        match event:
            case messages.Heartbeat(rank, collectives, can_stop, gathering=gathering):
                self._heartbeat_at[rank] = now
                self._gathering_at[rank] = now if gathering else -math.inf
                self._alive.add(rank)
                (self._can_stop.add if can_stop else self._can_stop.discard)(rank)
                if collectives not in (None, self._ranks[rank].collectives):
                    self._note(rank, collectives=collectives)
                    self.progress.moved(now)
            case messages.Starting():
                self._start_up.record(event, now)
            case messages.Began(rank):
                self._began.add(rank)
                self._alive.add(rank)
            case messages.Busy(rank, busy):
                self._busy = self._busy | {rank} if busy else self._busy - {rank}
            case messages.Returned(rank):
                self._note(rank, returned=True)
                if all(status.returned for status in self._ranks):
                    self._exit = ExitHandlers(now, self._timeouts.exit_handlers, self._settings.stall_seconds)
            case messages.Raised(rank):
                self._note(rank, raised=event, failed_at=now)
            case messages.Exited(rank, code):
                if code == -signal.SIGTERM:  # the user's code had put SIGTERM back to its default
                    self._terminated(rank, now)
                self._note(rank, exited=event, failed_at=self._ranks[rank].failed_at or now)
            case messages.Terminated(rank):
                self._terminated(rank, now)
            case messages.Draining(node):
                self._interrupt(Interruption(Reason.DRAINING, RankError(f"Ray is draining {node}."), node), now)
            case messages.Ack():
                self._agreements.record(event)
            case messages.Overdue():
                self._wanted.append("snapshot")
            case messages.Saved():
                self.saved_at = now
            case messages.ReadyToResize():
                self._stop_to_grow(now)
            case messages.Stack(rank, text):
                self._note(rank, stack=text)
            case messages.CheckFailed(error):
                self._failed_check = self._failed_check or error
            case messages.NotFinite():  # The code may catch the rank's error, so the attempt ends here.
                self._not_finite = self._not_finite or event
                self._failed_check = self._failed_check or RankError("The weights are not finite.")
            case messages.ResumeDiffers(verdict="noise"):
                self._measures_noise |= not self._failed_check
                self._failed_check = self._failed_check or RankError(event.text)
            case messages.Worked(rank) if not (self.progress.reported or rank in dict(waits(self._ranks))):
                self.progress.moved(now)  # Before the first report, work counts. A rank in a collective only spins.
            case messages.NodeLoad(gpus=gpus) if not (self.progress.reported or waits(self._ranks)):
                if any((reading.utilization or 0) >= BUSY_GPU_PERCENT for reading in gpus.values()):
                    self.progress.moved(now)
            case messages.NodeLost():
                self._lost = self._lost or event
        return self._commands(now)

    def request(self, action: Action, now: float, *, stop_to_save: bool = False) -> list[Command]:
        """Asks the ranks for an action.

        With `stop_to_save`, code that knows only should_stop() is restarted, which makes it save.
        """
        self._wanted.append(action)
        if action == "save":
            self._stop_to_save = stop_to_save
        return self._commands(now)

    def cancel(self, now: float, seconds_left: float) -> list[Command]:
        """Interrupts the ranks. They get their grace, or the time that is left if that is shorter."""
        self._cancelled = True
        self._interrupt(Interruption(Reason.CANCELLED, RankError("The task was cancelled or timed out.")), now)
        started = len(self._began) == len(self._ranks)
        self._grace_ends = min(self._grace_ends, now + seconds_left if started else -math.inf)
        return self._commands(now)

    @property
    def can_restart(self) -> bool:
        """Whether all ranks train, and would save if they were asked to stop."""
        disturbed = self._interruption or self._room or any(status.failed or status.returned for status in self._ranks)
        return len(self._can_stop) == len(self._ranks) and not disturbed

    def grow(self, size: int, now: float) -> list[Command]:
        """A fit says when its data allows that. Code that knows only should_stop() is stopped at once."""
        self._room = size
        return self.request("resize", now)

    def over(self, now: float) -> bool:
        self._over = self._is_over(now)
        return self._over

    @property
    def wants_stacks(self) -> bool:
        return not (
            self.all_returned or self._failed_check or self._lost or self._interruption or first_cause(self._ranks)
        )

    @property
    def hung_device(self) -> int | None:
        return self._start_up.hung_device

    def suspect_rank(self, error: Exception | None) -> int | None:
        """Returns the first cause, if its GPU or its node could be to blame."""
        rank = error.rank if isinstance(error, RankError) else self.hung_device
        if rank is None or self._interruption:
            return None
        status = self._ranks[rank]
        return rank if status.could_be_hardware or not (status.failed or status.returned) else None

    def stuck_at(self) -> int | None:
        """Returns the step of a checkpoint after whose opening the ranks failed by themselves, before any progress."""
        cause = first_cause(self._ranks)
        by_themselves = not cause.killed_from_outside if cause else self._stalled_for is not None
        return self.progress.stuck_at if by_themselves and not (self._interruption or self._failed_check) else None

    def outcome(self) -> Outcome:
        stacks = tuple((status.rank, status.stack) for status in self._ranks if status.stack)
        after_notice = str(self._failed_check or "") or failed_save(self._ranks)
        interruption = self._interruption and replace(self._interruption, failed_save=after_notice)
        stalled = self._stalled_for is not None and not first_cause(self._ranks)
        outcome = Outcome(self._error(), interruption, stacks, stalled=stalled, not_finite=self._not_finite)
        exit_was_cut = self.all_returned and not all(status.exited for status in self._ranks)
        outcome = replace(outcome, measures_noise=self._measures_noise, exit_was_cut=exit_was_cut)
        assert self.all_returned or not outcome.succeeded, "only every rank's word makes a success"
        return outcome

    @property
    def all_returned(self) -> bool:
        return self._exit is not None

    def _error(self) -> GPUSafeError | None:
        ranks = self._ranks
        if self._failed_check:
            return self._failed_check
        if self._failed_start:
            return self._failed_start
        if self._lost and not first_cause(ranks):
            return RankError(f"Lost {self._lost.node}: {self._lost.reason}")
        if self._stalled_for is not None and not first_cause(ranks):
            return blame_stall(ranks, self._stalled_for)
        return blame_failure(ranks) if any(status.failed for status in ranks) else None

    def _note(self, rank: int, **facts: Any) -> None:
        self._ranks[rank] = replace(self._ranks[rank], **facts)

    def _interrupt(self, interruption: Interruption, now: float) -> None:
        if not (self._interruption or self._over or self.all_returned or first_cause(self._ranks)):
            self._interruption, self._grace_ends = interruption, now + self._settings.grace_seconds
            self._wanted.insert(0, "interrupt")

    def _stop_to_grow(self, now: float) -> None:
        """Interrupts the ranks, so that the gang can grow.

        No machine is going, so the ranks get all the time that their step and their save need.
        """
        if not self._interruption:
            error = RankError(f"There is room for {self._room} ranks, so the {len(self._ranks)} were stopped to grow.")
            self._interrupt(Interruption(Reason.GROWING, error), now)
            self._grace_ends = now + max(self._settings.grace_seconds, self._timeouts.checkpoint_whole)

    def _terminated(self, rank: int, now: float) -> None:
        if not (status := self._ranks[rank]).returned:
            error = RankError(f"{status.name} received SIGTERM.", rank=rank)
            self._interrupt(Interruption(Reason.SIGTERM, error, status.node), now)

    def _commands(self, now: float) -> list[Command]:
        if not (self._wanted or self._agreements.any_open):
            return []
        commands: list[Command] = []
        gone = [status.rank for status in self._ranks if status.exited]
        for act, acks in self._agreements.settle(gone):
            commands.append(replace(act, ranks=self._room or 0) if act.action == "resize" else act)
            self._note_answers(act.action, acks, now)
        reachable = len(self._alive | set(gone)) == len(self._ranks)
        for action in [action for action in self._wanted if reachable or action == "interrupt"]:
            self._wanted.remove(action)
            commands += self._agreements.ask(action)
        return commands

    def _note_answers(self, action: Action, acks: Sequence[messages.Ack], now: float) -> None:
        if action == "interrupt" and self._cancelled and not any(ack.listens for ack in acks):
            self._grace_ends = -math.inf  # waiting would save nothing
        elif action == "resize":
            if any(ack.calls for ack in acks) and not all(ack.saves_on_request for ack in acks):
                self._stop_to_grow(now)
        elif not any(ack.calls or ack.saves_on_request for ack in acks):
            self.ignored.add(action)
        elif action == "save" and self._stop_to_save and not all(ack.saves_on_request for ack in acks):
            error = RankError("The ranks were stopped, so that they would save.")
            self._interrupt(Interruption(Reason.SAVING, error), now)

    def _is_over(self, now: float) -> bool:
        ranks = self._ranks
        if self._failed_check or self._lost or all(status.exited for status in ranks):
            return True
        if self._interruption:
            return now > self._grace_ends or self._last_save_cannot_end()
        if self._exit:
            return self._exit.are_stuck(now)
        if first_cause(ranks):
            return True
        if failures := [status.failed_at for status in ranks if status.failed and status.failed_at is not None]:
            return now > min(failures) + self._timeouts.collateral
        if len(self._began) < len(ranks) and (overdue := self._start_up.overdue(ranks, now)):
            self._failed_start = overdue
            return True
        longest_io = (self._settings.stall_seconds or 0) * SLOW_PHASE_FACTOR
        if (limit := self._stall_limit()) is None or not self.progress.stalled(now, limit, longest_io):
            return False
        self._stalled_for = now - self.progress.moved_at
        for status in ranks:
            self._note(
                status.rank,
                silent=not status.exited and now > self._heartbeat_at[status.rank] + self._timeouts.missed_heartbeat,
            )
        return True

    def _last_save_cannot_end(self) -> bool:
        """The rest of the grace is then better spent on storing the snapshot before it."""
        gone_at = min(
            (status.failed_at for status in self._ranks if status.exited and status.failed_at is not None),
            default=math.inf,
        )
        waiting_at = min(self._gathering_at[status.rank] for status in self._ranks if not status.exited)
        return waiting_at > gone_at + self._timeouts.gather_after_exit

    def _stall_limit(self) -> float | None:
        if self._settings.stall_seconds is None:
            return None
        if len(self._began) < len(self._ranks):
            return max(self._settings.stall_seconds * SLOW_PHASE_FACTOR, self._timeouts.least_start)
        if self._busy:
            return self._settings.stall_seconds * SLOW_PHASE_FACTOR
        return self._settings.stall_seconds
