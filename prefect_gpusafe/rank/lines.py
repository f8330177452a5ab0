"""The checkpoints that a rank knows: those that its attempt was offered, and those that it has saved since.

Each fit of a task, which is a loop or a framework's training, has a line of checkpoints of its own.
They are numbered from 1, in the order in which the fits begin. Line 0 holds what is saved outside a fit.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint
from ..checkpoints.opening import local_folder
from ..errors import StorageError
from ..messages import Resumed
from ..timeouts import TIMEOUTS
from .channel import Channel


class Lines:
    def __init__(self, channel: Channel, offered: dict[int, Checkpoint], in_memory: str | None = None) -> None:
        """The offered checkpoint at the URI `in_memory` may not have reached the storage yet."""
        self._channel = channel
        self._offered = {line: _Offered(one, channel, in_memory) for line, one in offered.items()}
        self._known: list[tuple[int, Checkpoint]] = list(reversed(self._offered.items()))  # the latest comes last
        self.fits = 0  # that have begun

    @property
    def latest(self) -> Checkpoint | None:
        return self._known[-1][1] if self._known else None

    def newest(self, line: int) -> Checkpoint | None:
        return next((checkpoint for own, checkpoint in reversed(self._known) if own == line), None)

    def unopened(self, line: int) -> Checkpoint | None:
        offered = self._offered.get(line)
        return offered if offered and not offered.opened else None

    def begin_fit(self) -> int:
        """Returns its line."""
        self.fits += 1
        if newest := self.newest(self.fits):
            self._known.append((self.fits, newest))
        return self.fits

    def add(self, line: int, checkpoint: Checkpoint, wait_until_committed: Callable[[], None]) -> Callable[[], None]:
        """Returns what takes it back."""
        added = line, _Own(checkpoint, self._channel, wait_until_committed)
        self._known.append(added)
        return lambda: self._known.remove(added)


class _Held(Checkpoint):
    """A checkpoint as a rank holds it. It leaves the rank as a plain one."""

    _plain: Checkpoint
    _channel: Channel

    def __init__(self, plain: Checkpoint, channel: Channel) -> None:
        vars(self).update(vars(plain), _plain=plain, _channel=channel)

    def __repr__(self) -> str:
        return repr(self._plain)

    def __eq__(self, other: object) -> bool:
        return self._plain == getattr(other, "_plain", other)

    def __hash__(self) -> int:
        return hash(self._plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.step, self._plain.uri, self.metrics, self.parameters)


class _Offered(_Held):
    """Asking where its files are counts as resuming from it."""

    opened = False
    _in_memory: bool

    def __init__(self, plain: Checkpoint, channel: Channel, in_memory: str | None) -> None:
        super().__init__(plain, channel)
        vars(self)["_in_memory"] = plain.uri == in_memory

    @property
    def uri(self) -> str:
        if not self.opened:
            vars(self)["opened"] = True
            self._channel.send(Resumed(self._channel.rank, self.step))
        return self._plain.uri

    @property
    def path(self) -> Path:
        with self._channel.busy("start"):
            return _when_whole(self.uri, verified=False) if self._in_memory else local_folder(self.uri, verified=True)


class _Own(_Held):
    """One of this attempt, which may still be on its way to the storage."""

    _wait_until_committed: Callable[[], None]

    def __init__(self, plain: Checkpoint, channel: Channel, wait_until_committed: Callable[[], None]) -> None:
        super().__init__(plain, channel)
        vars(self)["_wait_until_committed"] = wait_until_committed

    @property
    def path(self) -> Path:
        with self._channel.busy():
            self._wait_until_committed()
            return _when_whole(self.uri, verified=True)


def _when_whole(uri: str, *, verified: bool) -> Path:
    deadline = time.monotonic() + TIMEOUTS.checkpoint_whole
    while True:
        try:
            return local_folder(uri, verified=verified)
        except StorageError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.1)
