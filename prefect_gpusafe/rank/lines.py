"""The checkpoints that a rank knows: those that its attempt was offered, and those that it has saved since.

Each fit of a task has a line of checkpoints of its own, numbered from 1 in the order in which the fits begin.
Line 0 holds what is saved outside a fit.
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
    def __init__(self, channel: Channel, offered: dict[int, Checkpoint]) -> None:
        self._channel = channel
        self._newest: dict[int, Checkpoint] = {line: _Offered(one, channel) for line, one in offered.items()}
        self.latest = next(iter(self._newest.values()), None)
        self.fits = 0  # that have begun

    def newest(self, line: int) -> Checkpoint | None:
        return self._newest.get(line)

    def begin_fit(self) -> int:
        """Returns its line."""
        self.fits += 1
        self.latest = self.newest(self.fits) or self.latest
        return self.fits

    def add(self, line: int, checkpoint: Checkpoint, wait_for_service: Callable[[], None]) -> None:
        self.latest = self._newest[line] = _Own(checkpoint, self._channel, wait_for_service)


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
        return Checkpoint, (self.step, self._plain.uri, self.metrics)


class _Offered(_Held):
    """It was verified before the ranks started. Asking where its files are counts as resuming from it."""

    @property
    def uri(self) -> str:
        if not vars(self).get("_opened"):
            vars(self)["_opened"] = True
            self._channel.send(Resumed(self._channel.rank, self.step))
        return self._plain.uri

    @property
    def path(self) -> Path:
        with self._channel.busy():
            return local_folder(self.uri, verified=True)


class _Own(_Held):
    """One of this attempt, which may still be on its way to the storage."""

    _wait_for_service: Callable[[], None]

    def __init__(self, plain: Checkpoint, channel: Channel, wait_for_service: Callable[[], None]) -> None:
        super().__init__(plain, channel)
        vars(self)["_wait_for_service"] = wait_for_service

    @property
    def path(self) -> Path:
        deadline = time.monotonic() + TIMEOUTS.checkpoint_whole
        with self._channel.busy():
            self._wait_for_service()
            while True:
                try:
                    return local_folder(self.uri, verified=True)
                except StorageError:
                    if time.monotonic() >= deadline:
                        raise
                time.sleep(0.2)
