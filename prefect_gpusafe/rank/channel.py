"""A rank's connection to its launcher. A thread does the talking, so that the training loop never waits."""

import contextlib
import select
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import NoReturn

from ..common.metrics import Report, Share, Value
from ..errors import GPUSafeError
from ..protocol.messages import (
    Ack,
    ActAt,
    Action,
    Busy,
    CheckFailed,
    Collectives,
    DumpCollectives,
    Event,
    FlightRecord,
    Heartbeat,
    Notice,
    Profile,
    RankCommand,
    ReadyToResize,
    Reports,
    ShowStacks,
    StacksShown,
    Terminated,
)
from ..protocol.wire import Wire
from . import gpu_work
from .inspecting import Profiler, stacks_of_threads
from .stopwatch import Activity, Stopwatch

FLUSH_SECONDS = 0.25
HEARTBEAT_SECONDS = 0.5
REPORT_BACKLOG = 1000


class Channel:
    """A rank's connection to its launcher.

    With no wire, as in a plain Python run, it says nothing and never asks to stop.
    """

    def __init__(self, rank: int, wire: Wire | None, *, finishing: bool = False) -> None:
        self.rank, self._wire = rank, wire
        self._reports: deque[Report] = deque(maxlen=REPORT_BACKLOG)
        self._reported = self._accounted = 0
        self._sending = threading.RLock()
        self._agreement = threading.Condition()
        self._polls = self._busy = 0
        self.calls = 0  # the code's calls of should_stop()
        self._asked: set[Action] = set()
        self._actions = [ActAt("finish", 0)] if finishing else []
        self._fits = 0  # This many fits are under way, which save when they are asked to.
        self.preempted = False  # SIGTERM has come, and the ranks may not have agreed on a step yet
        self._preemption_is_known = False  # The controller has been told of it.
        self.defers_finish = False  # The ranks first recheck the steps that have led to NaN.
        self.told_to_stop = False  # should_stop() has been true
        self.peer_exchanges = 0  # the exchanges through `Peers`, which no process group counts
        self.gathering = False  # A fit is waiting for the other ranks.
        self.step: int | None = None  # the step of the loop that is under way
        self._fit_id = 0  # the id of that loop
        self.snapshot_at: float | None = None  # the monotonic time of the newest whole snapshot
        self.stopwatch, self.profiler = Stopwatch(), Profiler(rank, self.send)
        if wire:
            threading.Thread(target=self._serve, args=(wire,), name="gpusafe-channel", daemon=True).start()

    @property
    def connected(self) -> bool:
        return self._wire is not None

    @property
    def code_saw_sigterm(self) -> bool:
        return self.preempted and self._has_users_handler()

    def training_has_begun(self) -> None:
        self.stopwatch.training_has_begun(all_was_start=not self._reported)

    def report(self, step: int | None, total: int | None, metrics: Mapping[str, Value | Share]) -> None:
        self._reports.append((step, total, metrics))
        self._reported += 1

    def send(self, *events: Event) -> None:
        """Sends the waiting reports and then the events, before it returns."""
        if not self._wire:
            return
        with self._sending:
            if self.preempted and not self._preemption_is_known:  # the wakeup descriptor may have been taken
                self._preemption_is_known = True
                self._wire.send(Terminated(self.rank))
            reported = self._reported
            if items := [self._reports.popleft() for _ in range(len(self._reports))]:
                dropped = max(0, reported - self._accounted - len(items))
                self._accounted += len(items) + dropped
                self._wire.send(Reports(self.rank, items, dropped))
            for event in events:
                self._wire.send(event)

    def refuse(self, error: GPUSafeError) -> NoReturn:
        """Raises, and ends the attempt even if the user's code catches that."""
        self.send(CheckFailed(error))
        raise error

    @contextlib.contextmanager
    def busy(self, activity: Activity = "saving") -> Iterator[None]:
        self._busy += 1
        self.send(Busy(self.rank, True))
        try:
            with self.stopwatch.timing(activity):
                yield
        finally:
            self._busy -= 1
            self.send(Busy(self.rank, bool(self._busy)))

    def poll(self) -> bool:
        """Returns whether a loop or a fit is to stop. Each action becomes due at the same poll on all ranks."""
        with self._agreement:
            self._wait_for_answers()
            self._polls += 1
            return any(act.poll <= self._polls for act in self._stops())

    def should_stop(self) -> bool:
        """Returns whether the code must stop.

        The user's calls are counted apart, so that uneven ones cannot put the ranks' loops out of step.
        """
        with self._agreement:
            self._wait_for_answers()
            self.calls += 1
            self.told_to_stop = any(act.call <= self.calls for act in self._stops())
            return self.told_to_stop

    def is_due(self, action: Action) -> bool:
        """Returns whether this kind of stop is due, once `poll` or `should_stop` has been true."""
        with self._agreement:
            actions = [act for act in self._stops() if act.action == action]
            return any(act.poll <= self._polls or (self.told_to_stop and act.call <= self.calls) for act in actions)

    def take(self, action: Action) -> bool:
        """Returns whether the action is due, and marks it as done."""
        with self._agreement:
            due = [act for act in self._actions if act.action == action and act.poll <= self._polls]
            self._actions = [act for act in self._actions if act not in due]
        return bool(due)

    @property
    def room(self) -> int:
        """The number of ranks to which a resize is due, or 0."""
        with self._agreement:
            return max((act.ranks for act in self._actions if act.poll <= self._polls), default=0)

    def offer_to_resize(self) -> None:
        """The next poll waits until the controller has interrupted the ranks."""
        with self._agreement:
            if not any(act.action == "interrupt" for act in self._actions):
                self._asked.add("interrupt")
        self.send(ReadyToResize(self.rank))

    @contextlib.contextmanager
    def saving_on_request(self, fit_id: int) -> Iterator[None]:
        outer = self._fit_id, self.step
        self._fits, self.step, self._fit_id = self._fits + 1, None, fit_id
        try:
            yield
        finally:
            self._fits, self.step = self._fits - 1, None
            self._fit_id, self.step = outer

    @contextlib.contextmanager
    def waiting_for_peers(self) -> Iterator[None]:
        self.gathering = True
        try:
            yield
        finally:
            self.gathering = False

    def warn_once(self, text: str) -> None:
        """The log shows one warning for each topic, which is the text before the first colon."""
        if self._wire:
            self.send(Notice(self.rank, text))
        else:
            warnings.warn(text, stacklevel=1)

    def say_once(self, text: str) -> None:
        """Does what `warn_once` does, for a line that asks nobody to act."""
        self.send(Notice(self.rank, text, is_warning=False))

    def heartbeat(self) -> Heartbeat:
        counts = gpu_work.count_collectives()
        counts = counts and counts | {"loop": Collectives(self.peer_exchanges)}
        can_stop = bool(self.calls or self._fits)
        age = None if self.snapshot_at is None else time.monotonic() - self.snapshot_at
        return Heartbeat(
            self.rank, counts, can_stop, self.stopwatch.read(), self.step, self.gathering, self._fit_id, age
        )

    def _stops(self) -> list[ActAt]:
        kinds = ("interrupt",) if self.defers_finish else ("interrupt", "finish")
        return [act for act in self._actions if act.action in kinds]

    def _has_users_handler(self) -> bool:
        handler = signal.getsignal(signal.SIGTERM)
        return callable(handler) and handler != self.note_preemption

    def _wait_for_answers(self) -> None:
        # A rank that has told its counts goes no further until the controller has heard from all, and
        # has named ones that none has reached yet. The telling is the thread's work, so a rank that is
        # waiting for this one in a collective still answers.
        if self._asked or self.preempted:
            self._agreement.wait_for(self._has_answers)

    def _has_answers(self) -> bool:
        return not self._asked and (not self.preempted or any(act.action == "interrupt" for act in self._actions))

    def take_sigterm(self) -> None:
        """Makes SIGTERM a notice instead of the end, unless the user's code has made it something else."""
        if self._wire and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, self.note_preemption)

    def note_sigterm_first(self) -> None:
        """Puts this rank's own notice in front of a handler that the user's code has set."""
        theirs = signal.getsignal(signal.SIGTERM)
        if self._wire and callable(theirs) and theirs != self.note_preemption:

            def both(number: int, frame: FrameType | None) -> None:
                self.preempted = True
                theirs(number, frame)

            signal.signal(signal.SIGTERM, both)

    def note_preemption(self, *_: object) -> None:
        self.preempted = True

    def leave_to_parent(self) -> None:
        """Silences the copy that a forked child, such as a data loader's worker, inherits."""
        self._wire, self.preempted, self._agreement = None, False, threading.Condition()
        self._asked, self.profiler = set(), Profiler(self.rank, self.send)

    def _serve(self, wire: Wire) -> None:
        next_heartbeat = 0.0
        with contextlib.suppress(EOFError, OSError):  # the launcher is gone, and the reaper is on its way
            while True:
                if select.select([wire.socket], [], [], FLUSH_SECONDS)[0]:
                    for command in wire.receive():
                        self._handle(command)
                self.send()
                if time.monotonic() >= next_heartbeat:
                    self.send(self.heartbeat())
                    next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS

    def _handle(self, command: RankCommand) -> None:
        match command:
            case DumpCollectives():
                self.send(FlightRecord(self.rank, gpu_work.flight_record()))
            case ShowStacks(request):
                self.send(StacksShown(self.rank, request, stacks_of_threads()))
            case Profile():
                self.profiler.request(command, is_in_fit=bool(self._fits))
            case ActAt(action):
                with self._agreement:
                    self._asked.discard(action)
                    self._actions.append(command)
                    self._agreement.notify_all()
            case _:
                self._acknowledge(command.action)

    def _acknowledge(self, action: Action) -> None:
        with self._agreement:
            self._asked.add(action)
            self.preempted = self.preempted or action == "interrupt"
            listens = bool(self.calls or self._busy or self._fits or self._has_users_handler())
            self.send(Ack(self.rank, action, self._polls, self.calls, bool(self._fits), listens))
