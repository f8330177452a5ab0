"""The checkpoints that a rank knows: those that its attempt was offered, and those that it has saved since.

Each fit of a task, which is a loop or a framework's training, has checkpoints of its own. The fits' ids count from 1,
in the order in which they begin. The id 0 stands for what is saved outside a fit. A fit within a loop's iterator has a
large id, which is a digest of its place in that loop, since a resume skips the steps before it.
"""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints import Checkpoint
from ..checkpoints.opening import local_folder
from ..checkpoints.resume_plan import Offer
from ..common.timeouts import TIMEOUTS, polling
from ..errors import StorageError
from ..protocol.messages import Resumed
from .channel import Channel


class _Enclosing(NamedTuple):
    """A loop that is under way."""

    fit_id: int
    place: Callable[[], object]  # It gives None before the loop's first iterator.
    hand_over: Callable[[], None]  # It is called before an inner fit takes the snapshot memory.


class KnownCheckpoints:
    def __init__(self, channel: Channel, offers: dict[int, Offer]) -> None:
        self._channel, self.offers = channel, offers
        self._offered = {fit_id: _Offered(offer, channel) for fit_id, offer in offers.items()}
        self._checkpoints: list[tuple[int, Checkpoint]] = list(reversed(self._offered.items()))  # the latest comes last
        self._enclosing: list[_Enclosing] = []
        self._begun: Counter[object] = Counter()  # fits, by the place at which they began
        self.cut_short = False  # A stop has ended a fit early.

    @property
    def latest(self) -> Checkpoint | None:
        return self._checkpoints[-1][1] if self._checkpoints else None

    @property
    def chosen(self) -> Checkpoint | None:
        """The checkpoint of resume_from, while the task has none of its own and the code has not opened it."""
        fit_id, newest = next(iter(self.offers.items()), (0, None))
        return self.unopened(fit_id) if newest and newest.is_chosen else None

    @property
    def any_fit_has_begun(self) -> bool:
        return bool(self._begun)

    @property
    def newest_in_memory(self) -> str | None:
        return next((offer.checkpoint.uri for offer in self.offers.values() if offer.in_memory), None)

    def newest(self, fit_id: int) -> Checkpoint | None:
        return next((checkpoint for saved_by, checkpoint in reversed(self._checkpoints) if saved_by == fit_id), None)

    def unopened(self, fit_id: int) -> Checkpoint | None:
        offered = self._offered.get(fit_id)
        return offered if offered and not offered.opened else None

    def next_fit_id(self) -> int:
        place = self._place()
        number = self._begun[place] + 1
        return number if place is None else int.from_bytes(hashlib.sha256(repr((place, number)).encode()).digest()[:6])

    def begin_fit(self) -> int:
        """Returns the id of the fit that begins."""
        if self._enclosing:
            self._enclosing[-1].hand_over()
        fit_id = self.next_fit_id()
        self._begun[self._place()] += 1
        if newest := self.newest(fit_id):
            self._checkpoints.append((fit_id, newest))
        return fit_id

    @contextlib.contextmanager
    def around(self, fit_id: int, place: Callable[[], object], hand_over: Callable[[], None]) -> Iterator[None]:
        """Fits that begin within it are within this loop."""
        self._enclosing.append(loop := _Enclosing(fit_id, place, hand_over))
        try:
            yield
        finally:
            self._enclosing.remove(loop)

    def add(self, fit_id: int, checkpoint: Checkpoint, wait_until_committed: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that removes the checkpoint again."""
        added = fit_id, _SavedHere(checkpoint, self._channel, wait_until_committed)
        self._checkpoints.append(added)
        return lambda: self._checkpoints.remove(added)

    def _place(self) -> object:
        places = ((loop.fit_id, loop.place()) for loop in reversed(self._enclosing))
        return next((place for place in places if place[1] is not None), None)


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

    def __init__(self, offer: Offer, channel: Channel) -> None:
        super().__init__(offer.checkpoint, channel)
        vars(self)["_in_memory"] = offer.in_memory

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


class _SavedHere(_Held):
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
    for _ in polling(TIMEOUTS.checkpoint_whole, interval=0.1):
        with contextlib.suppress(StorageError):
            return local_folder(uri, verified=verified)
    return local_folder(uri, verified=verified)  # This time the error is raised.
