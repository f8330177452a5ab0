"""The ranks of one attempt on a node: their rendezvous store, what they say, and how they are ended."""

import signal
import socket
import time
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

import psutil

from ..common.timeouts import TIMEOUTS, polling
from ..protocol import messages
from ..protocol.messages import Event
from . import processes
from .rank_process import RankProcess

IO_CHECK_SECONDS = 1
BUSY_CPU_SHARE = 0.05  # An idle rank's heartbeats take far less of a core.


class Ranks:
    def __init__(self, node: str, emit: Callable[[Event], None]) -> None:
        self._node, self._emit = node, emit
        self._ranks: list[RankProcess] = []
        self._reaped: set[int] = set()
        self._io_bytes, self._io_check_due = 0, 0.0
        self._cpu: dict[int, tuple[float, float]] = {}  # the time of the last look at each rank, and its CPU seconds
        self.unkillable = False

    def __iter__(self) -> Iterator[RankProcess]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def add(self, rank: RankProcess) -> None:
        self._ranks.append(rank)

    def tell(self, command: messages.Ask | messages.ActAt) -> None:
        for rank in self:
            if command == messages.Ask("interrupt"):
                rank.terminate()
            rank.tell(command)

    def inspect(self, command: messages.ShowStacks | messages.Profile) -> None:
        for rank in self:
            if isinstance(command, messages.ShowStacks):
                rank.show_stacks(command)
            elif rank.rank == command.rank:
                rank.tell(command)

    def reap(self) -> None:
        for pid, status in processes.reap():
            self._reaped.add(pid)
            for rank in self:
                if rank.pid == pid:
                    rank.exited(status)

    def take(self, keeper: int) -> list[Event]:
        """Returns the events that may wait for a poll. What the output keeper writes is no sign of progress."""
        taken, now = [event for rank in self for event in rank.take()], time.monotonic()
        if any(isinstance(event, messages.Reports) for event in taken):  # progress is plain without a search
            self._io_bytes, self._io_check_due = 0, now + IO_CHECK_SECONDS
        if self._ranks and now >= self._io_check_due:
            family = [process for process in psutil.Process().children(recursive=True) if process.pid != keeper]
            io_bytes = processes.io_bytes(family) - sum(rank.bytes_read for rank in self)
            if 0 < self._io_bytes < io_bytes:
                taken.append(messages.IoActivity(io_bytes - self._io_bytes))
            self._io_bytes, self._io_check_due = max(1, io_bytes), now + IO_CHECK_SECONDS
            taken += self._find_working(family, now)
        return taken

    def _find_working(self, family: list[psutil.Process], now: float) -> list[Event]:
        seconds = processes.cpu_seconds(family, [rank.pid for rank in self if rank.pid])
        before, self._cpu = self._cpu, {pid: (now, used) for pid, used in seconds.items()}
        busy = {
            pid for pid, (then, used) in before.items() if seconds.get(pid, 0) - used > BUSY_CPU_SHARE * (now - then)
        }
        return [messages.Worked(rank.rank) for rank in self if rank.pid in busy]

    def end(self, *, stacks: bool, spare: Collection[int]) -> None:
        """Kills every process below the launcher but those in `spare`."""
        self.reap()
        for rank in self:
            rank.drain()
            self._emit_all(rank.take())
        if stacks:
            for rank in self:
                rank.ask_for_stack()
            time.sleep(TIMEOUTS.stack_dump)
        for rank in self:
            rank.kill_unless_exiting()
        self._wait_for_exit_handlers()
        survivors = processes.kill_descendants(spare, TIMEOUTS.unkillable)
        processes.remove_shared_memory(self._reaped)
        for rank in self:
            rank.killed()
            self._emit_all(rank.take(final=True))
            if stack := rank.stack():
                self._emit(messages.Stack(rank.rank, stack))
            rank.close()
        if survivors:
            text = f"A process cannot be killed on {self._node}: {survivors[0]} is probably stuck in a driver"
            self._emit(messages.Notice(0, f"{text} or on a mount. The node may need a reboot."))
        self._ranks, self._reaped, self._io_bytes, self.unkillable = [], set(), 0, bool(survivors)

    def _wait_for_exit_handlers(self) -> None:
        for _ in polling(TIMEOUTS.failed_exit_handlers, interval=0.005):
            self.reap()
            if not (exiting := [rank for rank in self if rank.pid and rank.raised]):
                return
            for rank in exiting:
                rank.drain()

    def _emit_all(self, events: list[Event]) -> None:
        for event in events:
            self._emit(event)


def listen_for_rendezvous(host: str) -> socket.socket:
    """Left to bind for itself, TCPStore would listen on every interface, and race others for its port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def serve_rendezvous(listener: socket.socket) -> NoReturn:
    """Runs in a process of its own, so that the launcher stays free of threads."""
    from torch.distributed import TCPStore

    host, port = listener.getsockname()[:2]
    _store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    while True:
        signal.pause()
