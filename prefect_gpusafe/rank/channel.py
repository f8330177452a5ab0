"""A rank's line to its launcher. A thread does the talking, so that the training loop never waits."""

import contextlib
import select
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from types import FrameType

from ..messages import Busy, Event, Heartbeat, Preempt, Reports, StopAck, StopAt
from ..metrics import Report, Value
from ..wire import Wire

FLUSH_SECONDS = 0.25
HEARTBEAT_SECONDS = 0.5
REPORT_BACKLOG = 1000


class Channel:
    """With no wire, as in a plain Python run, it says nothing and never asks to stop."""

    def __init__(self, rank: int, wire: Wire | None) -> None:
        self.rank, self._wire = rank, wire
        self._reports: deque[Report] = deque(maxlen=REPORT_BACKLOG)
        self._reported = self._accounted = 0
        self._sending = threading.RLock()
        self._agreement = threading.Condition()
        self._calls = 0
        self._stop_at: int | None = None
        self.preempted = False
        if wire:
            threading.Thread(target=self._serve, args=(wire,), name="gpusafe-channel", daemon=True).start()

    @property
    def connected(self) -> bool:
        return self._wire is not None

    def report(self, step: int | None, total: int | None, metrics: dict[str, Value]) -> None:
        self._reports.append((step, total, metrics))
        self._reported += 1

    def send(self, *events: Event) -> None:
        """Sends the waiting reports and then the events, before it returns."""
        if not self._wire:
            return
        with self._sending:
            reported = self._reported
            if items := [self._reports.popleft() for _ in range(len(self._reports))]:
                dropped = max(0, reported - self._accounted - len(items))
                self._accounted += len(items) + dropped
                self._wire.send(Reports(self.rank, items, dropped))
            for event in events:
                self._wire.send(event)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.send(Busy(self.rank, True))
        try:
            yield
        finally:
            self.send(Busy(self.rank, False))

    def should_stop(self) -> bool:
        # A rank that has told its count of calls goes no further until the controller has heard
        # from all and has named a call that none has made yet. The telling is the thread's work, so a
        # rank that is waiting for this one in a collective still answers.
        with self._agreement:
            if self.preempted:
                self._agreement.wait_for(lambda: self._stop_at is not None)
            self._calls += 1
            return self._stop_at is not None and self._calls >= self._stop_at

    def take_sigterm(self) -> None:
        """Makes SIGTERM a notice instead of the end, unless the user's code has made it something else."""
        if self._wire and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # only the main thread may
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

    def _serve(self, wire: Wire) -> None:
        next_heartbeat = 0.0
        with contextlib.suppress(EOFError, OSError):  # the launcher is gone, and the reaper is on its way
            while True:
                if select.select([wire.socket], [], [], FLUSH_SECONDS)[0]:
                    for command in wire.receive():
                        self._handle(command)
                self.send()
                if time.monotonic() >= next_heartbeat:
                    self.send(Heartbeat(self.rank, collectives()))
                    next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS

    def _handle(self, command: Preempt | StopAt) -> None:
        with self._agreement:
            if isinstance(command, Preempt):
                self.preempted = True
                self.send(StopAck(self.rank, self._calls))
            else:
                self._stop_at = command.call
                self._agreement.notify_all()


def collectives() -> int | None:
    """How many collectives this rank has entered. Torch has only a private way to ask."""
    try:
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    except (KeyError, AttributeError, RuntimeError):  # no group yet or any more, or a backend that cannot count
        return None
