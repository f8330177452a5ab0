"""An agent's hold on its launcher, which runs below a reaper."""

import contextlib
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from ..common.redaction import Redactor
from ..common.timeouts import TIMEOUTS
from ..protocol.messages import Command, Event, NodeLost, Poll, Setup
from ..protocol.wire import Wire

POLL_SECONDS = 1


class LauncherLink:
    def __init__(self, setup: Setup, env: dict[str, str], folder: str | None) -> None:
        """Starts both processes. The reaper ends everything below it when this process closes the link, or dies."""
        self.scratch = Path(setup.scratch)
        self._node, self._redact = setup.node, Redactor(setup.secrets)
        self._polling = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the link
        (self._liveness, far_liveness), (ours, far_wire) = socket.socketpair(), socket.socketpair()
        with far_liveness, far_wire:
            descriptors = far_liveness.fileno(), far_wire.fileno()
            subprocess.run(
                [sys.executable, "-Pm", f"{__package__}.reaper", *map(str, descriptors), self.scratch],
                env=env,
                cwd=folder,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self._wire = Wire(ours)
        self.send(setup)

    def send(self, command: Command) -> None:
        with contextlib.suppress(OSError):  # the next poll says why the launcher is gone
            self._wire.send(command)

    def poll(self) -> list[Event] | None:
        """Returns the launcher's next events, or None if it has not answered yet."""
        if not self._polling:
            self._polling = True
            self.send(Poll())
        try:
            while select.select([self._wire.socket], [], [], POLL_SECONDS)[0]:
                for events in self._wire.receive():
                    self._polling = False
                    return list(events)
        except EOFError:
            self.close()
            self._log.seek(0)
            return [NodeLost(self._node, self._redact(self._log.read().decode(errors="replace").strip(), 4000))]
        return None

    def close(self) -> None:
        """Returns when the reaper has killed everything below it, or has not managed that in time."""
        with contextlib.suppress(OSError):
            self._liveness.settimeout(TIMEOUTS.close_node)
            self._liveness.send(b".")
            self._liveness.recv(1)
