"""Keeps the digests of recent steps, so that a later attempt can compare those that it does again. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..checkpoints.resume_plan import Offer
from ..protocol.messages import Event, NotFinite, ResumeDiffers, StepAgrees, StepDigested
from ..protocol.step_digests import DIGESTED_STEPS, RedoPlan, StepDigest, StepKey
from . import events

KEPT_DIGESTS, LEAST_KEPT_PER_RANK = 4096, 16


class _Lineage(NamedTuple):
    """The checkpoints whose state an attempt has had: those that it was offered, and those that it has saved."""

    token: str
    offered: frozenset[str]

    def includes(self, uri: str) -> bool:
        return uri in self.offered or f"-{self.token}" in uri


class RedoneSteps:
    def __init__(self) -> None:
        self._ranks, self._lineage = 1, _Lineage("", frozenset())
        # Each rank's are in the order of their age, the oldest first.
        self._digests: defaultdict[int, dict[StepKey, tuple[StepDigest, _Lineage]]] = defaultdict(dict)
        self._plan, self._redone = RedoPlan(), dict[tuple[int, StepKey], StepDigest]()
        self._agreed: set[tuple[int, StepKey]] = set()
        self._has_verdict = self._measures_noise = False

    def plan(self, token: str, offers: Mapping[int, Offer]) -> RedoPlan:
        """Begins an attempt. It gets the digests of the steps that followed its checkpoints."""
        first = {
            (rank, key): digest
            for fit_id, offer in offers.items()
            if offer.is_own
            for key in ((fit_id, offer.progress + ahead) for ahead in range(1, DIGESTED_STEPS + 1))
            for rank, digests in self._digests.items()
            for digest, lineage in ([digests[key]] if key in digests else ())
            if lineage.includes(offer.checkpoint.uri)
        }
        self._plan = RedoPlan(self._plan.first, self._redone) if self._measures_noise else RedoPlan(first)
        self._lineage = _Lineage(token, frozenset(offer.checkpoint.uri for offer in offers.values()))
        self._redone, self._agreed, self._has_verdict, self._measures_noise = {}, set(), False, False
        return self._plan

    def record(self, event: Event) -> Iterator[Event]:
        match event:
            case events.Reserved(ranks) if ranks != self._ranks:  # Another number of ranks trains something else.
                self._ranks, self._digests, self._measures_noise = ranks, defaultdict(dict), False
            case NotFinite():  # A step may be skipped now, or the hardware was at fault.
                self._digests = defaultdict(dict)
            case ResumeDiffers(verdict=verdict):
                self._has_verdict = True
                self._measures_noise |= verdict == "noise"
            case StepDigested(rank, digest):
                digests = self._digests[rank]
                digests.pop(digest.key, None)
                digests[digest.key] = digest, self._lineage
                if len(digests) > max(LEAST_KEPT_PER_RANK, KEPT_DIGESTS // self._ranks):
                    del digests[next(iter(digests))]
                if (rank, digest.key) in self._plan.first:
                    self._redone[rank, digest.key] = digest
            case StepAgrees(rank, key) if not self._has_verdict:
                self._agreed.add((rank, key))
                if all(other != key for _, other in self._plan.first.keys() - self._agreed):
                    self._has_verdict = True  # Every rank that had finished this step before has now done it again.
                    yield events.ResumeAgrees(key[1])
