"""The checkpoints that a rank knows: those that its attempt was offered, and those that it has saved since."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ..checkpoints import Checkpoint
from ..checkpoints.format import is_key_folder
from ..checkpoints.opening import local_folder
from ..checkpoints.resume_plan import ORIGIN_KEY, Offer
from ..common.timeouts import TIMEOUTS, polling
from ..errors import StorageError
from ..protocol.assignment import Job
from ..protocol.messages import Resumed, Reused
from .channel import Channel

# Who has saved a checkpoint, as the task run that is offered it sees that. A retry may have other arguments.
Origin = Literal["this run", "an earlier try", "the same call", "another call"]


class KnownCheckpoints:
    def __init__(self, channel: Channel, job: Job, offers: dict[int, Offer]) -> None:
        self._channel, self._job, self.offers = channel, job, dict(offers)
        self._offered = {fit_id: _Offered(offer, channel) for fit_id, offer in offers.items()}
        self._checkpoints: list[tuple[int, Checkpoint]] = list(reversed(self._offered.items()))  # the latest comes last
        self._only_read: set[int] = set()  # the fits that have restored their state, and were not asked to train
        self.has_trained = False  # This attempt has made a step.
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
    def newest_in_memory(self) -> str | None:
        return next((offer.checkpoint.uri for offer in self.offers.values() if offer.in_memory), None)

    def newest(self, fit_id: int) -> Checkpoint | None:
        return next((checkpoint for saved_by, checkpoint in reversed(self._checkpoints) if saved_by == fit_id), None)

    def unopened(self, fit_id: int) -> Checkpoint | None:
        offered = self._offered.get(fit_id)
        return offered if offered and not offered.opened else None

    def begin_fit(self, fit_id: int, *, is_stale: bool) -> None:
        if is_stale:
            del self.offers[fit_id], self._offered[fit_id]
            self._checkpoints = [known for known in self._checkpoints if known[0] != fit_id]
        if newest := self.newest(fit_id):
            self._checkpoints.append((fit_id, newest))

    def note_only_read(self, fit_id: int) -> None:
        self._only_read.add(fit_id)

    def origin(self, offer: Offer) -> Origin:
        job, part = self._job, offer.part
        if offer.is_own:
            return "this run"
        if part.turn and job.turn and part.flow_run_id == job.flow_run_id:
            if part.turn[0] < job.turn[0] and part.turn[1] >= job.turn[1]:
                return "an earlier try"
        elif part.uri.startswith(f"{job.checkpoint_folder}/") and not is_key_folder(job.checkpoint_folder):
            return "an earlier try"
        return "another call" if self._differences(offer) else "the same call"

    def require_chosen_is_opened(self) -> None:
        if self.chosen:
            raise StorageError(
                "The code has not opened the checkpoint that resume_from names, so it would not go on from there. "
                "Use me.resumable() or the framework's resume_path(), or load me.latest_checkpoint() first."
            )

    def judge_reuse(self) -> None:
        """At the target's end, it refuses a model that another call has trained, and this one has left as it was."""
        opened = (fit_id for fit_id in self.offers if self._offered[fit_id].opened and fit_id not in self._only_read)
        fit_id = next(opened, None)
        if fit_id is None or self.has_trained or self.cut_short or self._channel.told_to_stop:
            return
        offer = self.offers[fit_id]
        has_saved = isinstance(self.newest(0), _SavedHere)
        if offer.is_own or (not fit_id and (has_saved or "the target" in self._differences(offer))):
            return  # Code without a fit may have trained, or may be there to evaluate.
        if self.origin(offer) == "another call":
            raise StorageError(
                f"This call has trained nothing: the checkpoint of step {offer.checkpoint.step} already has all the "
                f"steps that it asks for, but its call differs in {', '.join(self._differences(offer))}. Use "
                "another checkpoint_key, ask for more steps, or pass the checkpoint as an argument for a warm start."
            )
        if is_key_folder(offer.part.uri.rpartition("/")[0]) and not offer.is_chosen:
            self._channel.send(Reused(self._channel.rank))

    def add(self, fit_id: int, checkpoint: Checkpoint, wait_until_committed: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that removes the checkpoint again."""
        added = fit_id, _SavedHere(checkpoint, self._channel, wait_until_committed)
        self._checkpoints.append(added)
        return lambda: self._checkpoints.remove(added)

    def _differences(self, offer: Offer) -> list[str]:
        """Names what makes this call another than the one that saved. An older marker may not say."""
        then, now = offer.part.call, self._job.call
        names = (then.keys() | now.keys()) - {"workers", ORIGIN_KEY} if then.keys() - {ORIGIN_KEY} else ()
        return sorted(name for name in names if then.get(name) != now.get(name))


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
    """A checkpoint that the attempt was offered. Asking where its files are counts as resuming from it."""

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
    """A checkpoint that this attempt has saved, which may still be on its way to the storage."""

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
