"""Keeps the marks of recent steps, so that the ranks of a later attempt can compare those that they do again. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..checkpoints.resume_plan import Offer
from ..protocol.messages import Event, Marked, NotFinite, ResumeDiffers, StepAgrees
from ..protocol.step_marks import MARKED_STEPS, RedoPlan, StepKey, StepMark
from . import events

KEPT_MARKS, LEAST_KEPT_PER_RANK = 4096, 16


class _Lineage(NamedTuple):
    """The checkpoints whose state an attempt has had: those that it was offered, and those that it has saved."""

    token: str
    offered: frozenset[str]

    def includes(self, uri: str) -> bool:
        return uri in self.offered or f"-{self.token}" in uri


class RedoneSteps:
    def __init__(self) -> None:
        self._ranks, self._lineage = 1, _Lineage("", frozenset())
        self._marks: defaultdict[int, dict[StepKey, tuple[StepMark, _Lineage]]] = defaultdict(dict)  # the oldest first
        self._plan, self._redone = RedoPlan(), dict[tuple[int, StepKey], StepMark]()
        self._agreed: set[tuple[int, StepKey]] = set()
        self._has_verdict = self._measures_noise = False

    def plan(self, token: str, offers: Mapping[int, Offer]) -> RedoPlan:
        """Begins an attempt. It gets the marks of the steps that followed its checkpoints."""
        first = {
            (rank, key): mark
            for fit_id, offer in offers.items()
            if offer.is_own
            for key in ((fit_id, offer.progress + ahead) for ahead in range(1, MARKED_STEPS + 1))
            for rank, marks in self._marks.items()
            for mark, lineage in ([marks[key]] if key in marks else ())
            if lineage.includes(offer.checkpoint.uri)
        }
        self._plan = RedoPlan(self._plan.first, self._redone) if self._measures_noise else RedoPlan(first)
        self._lineage = _Lineage(token, frozenset(offer.checkpoint.uri for offer in offers.values()))
        self._redone, self._agreed, self._has_verdict, self._measures_noise = {}, set(), False, False
        return self._plan

    def record(self, event: Event) -> Iterator[Event]:
        match event:
            case events.Reserved(ranks) if ranks != self._ranks:  # Another number of ranks trains something else.
                self._ranks, self._marks, self._measures_noise = ranks, defaultdict(dict), False
            case NotFinite():  # A step may be skipped now, or the hardware was at fault.
                self._marks = defaultdict(dict)
            case ResumeDiffers(verdict=verdict):
                self._has_verdict = True
                self._measures_noise |= verdict == "noise"
            case Marked(rank, mark):
                marks = self._marks[rank]
                marks.pop(mark.key, None)
                marks[mark.key] = mark, self._lineage
                if len(marks) > max(LEAST_KEPT_PER_RANK, KEPT_MARKS // self._ranks):
                    del marks[next(iter(marks))]
                if (rank, mark.key) in self._plan.first:
                    self._redone[rank, mark.key] = mark
            case StepAgrees(rank, key) if not self._has_verdict:
                self._agreed.add((rank, key))
                if all(other != key for _, other in self._plan.first.keys() - self._agreed):
                    self._has_verdict = True  # Every rank that had finished this step before has now done it again.
                    yield events.ResumeAgrees(key[1])
