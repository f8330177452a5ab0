"""Tells whether an attempt still moves: through the phases of its start, its training and its exit.

Nothing here has an effect or reads the clock.
"""

import math
from collections.abc import Sequence

from ..errors import DeviceError, GPUSafeError, RankError, plural
from ..protocol import messages
from ..protocol.messages import Event, Starting
from .blame import RankStatus

IO_BYTES_PER_SECOND = 50_000  # From this average rate on, I/O counts as a download.
EXIT_IO_BYTES = 1000  # between two looks, which are a second apart
SLOW_PHASE_FACTOR = 10  # start-up, checkpoints and downloads get this many stall timeouts


class StartUp:
    def __init__(self, device_seconds: float, group_seconds: float) -> None:
        self._device_seconds, self._group_seconds = device_seconds, group_seconds
        self._phases: dict[int, tuple[str, float]] = {}  # by rank, with the time at which it began
        self.hung_device: int | None = None  # the rank whose CUDA has not started in time

    def record(self, event: Starting, now: float) -> None:
        self._phases[event.rank] = event.phase, now

    def overdue(self, ranks: Sequence[RankStatus], now: float) -> GPUSafeError | None:
        starting = {rank: since for rank, (phase, since) in self._phases.items() if phase == "device"}
        joining = {rank: since for rank, (phase, since) in self._phases.items() if phase == "group"}
        for rank, since in starting.items():
            if now > since + self._device_seconds:
                self.hung_device = rank
                return DeviceError(
                    f"{ranks[rank].name}: CUDA has not started within {self._device_seconds:g} s. Look for Xid errors "
                    "in `dmesg`, and reset the GPU or reboot the node.",
                    retryable=True,
                )
        if starting or not joining or now <= min(joining.values()) + self._group_seconds:
            return None
        absent = [status.rank for status in ranks if status.rank not in self._phases]
        late = absent or sorted(joining)
        names = ", ".join(f"{rank} on {ranks[rank].node}" for rank in late[:8])
        more = f" and {len(late) - 8} more" if len(late) > 8 else ""
        return RankError(
            f"The process group was not ready within {self._group_seconds:g} s: {plural('rank', len(late))} {names}"
            f"{more} never joined it. Check that the nodes reach each other on any TCP port, and that "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME name the right interface. NCCL_DEBUG=INFO shows NCCL's choice.",
            rank=late[0] if len(late) == 1 else None,
        )


class ExitHandlers:
    """Follows the ranks once all have returned. A handler may go on for as long as it moves files or computes."""

    def __init__(self, now: float, idle_seconds: float, stall_seconds: float | None) -> None:
        self._began = self._moved_at = now
        self._idle_seconds, self._stall_seconds = idle_seconds, stall_seconds or math.inf

    def record(self, event: Event, now: float) -> None:
        """A hang may spin, and a forgotten thread may write for ever, so neither counts without end."""
        is_io = isinstance(event, messages.IoActivity) and event.size >= EXIT_IO_BYTES
        limit = self._stall_seconds * SLOW_PHASE_FACTOR if is_io else self._stall_seconds
        if (is_io or isinstance(event, messages.Worked)) and now < self._began + limit:
            self._moved_at = now

    def are_stuck(self, now: float) -> bool:
        return now > self._moved_at + self._idle_seconds


class Progress:
    def __init__(self, now: float, *, output_is_progress: bool) -> None:
        self._output_is_progress = output_is_progress
        self.reported = False
        self.moved_at = now
        self._io_bytes, self._io_at, self._excused_until = 0, now, now
        self._resumed: int | None = None
        self._advanced = False
        self._first: tuple[float, int] | None = None  # a time, and the step that was reported then
        self._last: tuple[float, int] | None = None
        self._total: int | None = None

    def record(self, event: Event, now: float) -> None:
        match event:
            case messages.Reports(_, items):
                self.reported = True
                self.moved(now)
                for step, total, _ in items:
                    self._advanced = self._advanced or step is None or step != self._resumed
                    self._total = total or self._total
                    if step is not None:
                        self._last = now, step
                self._first = self._first or self._last
            case messages.Output() if self._output_is_progress:
                self.reported = True
                self.moved(now)
            case messages.IoActivity(size):
                self._io_bytes, self._io_at = self._io_bytes + size, now
            case messages.Resumed(_, step):
                self._advanced = self._advanced and self._resumed is not None and step == self._resumed
                self._resumed = step
            case messages.Saved(marker):
                self._advanced = self._advanced or (self._resumed is not None and marker.part.step > self._resumed)
                self.moved(now)
            case messages.Began() | messages.Busy() | messages.Returned():
                self.moved(now)

    def moved(self, now: float) -> None:
        self.moved_at = self._excused_until = now
        self._io_bytes = 0

    def stalled(self, now: float, limit: float, longest_io: float) -> bool:
        """Reading and writing files puts a stall off, but after the first report for at most `longest_io`."""
        if now < self._excused_until + limit:
            return False
        if self._io_bytes < IO_BYTES_PER_SECOND * limit or (self.reported and now >= self.moved_at + longest_io):
            return True
        self._excused_until, self._io_bytes = self._io_at, 0
        return False

    @property
    def stuck_at(self) -> int | None:
        """The step of the checkpoint that the ranks have opened, unless they have got any further."""
        return None if self._advanced else self._resumed

    def seconds_left(self) -> float:
        """Estimates the rest of the training from the pace so far. Returns NaN if the reports do not tell."""
        if not (self._first and self._last and self._total and self._last[1] > self._first[1]):
            return math.nan
        (began, first_step), (now, step) = self._first, self._last
        return (self._total - step) * (now - began) / (step - first_step)
