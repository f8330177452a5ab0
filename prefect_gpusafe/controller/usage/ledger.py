"""Splits the reserved time into parts that add up to it.

Time in which the ranks run counts as training at first. It moves to another part when a rank says that it spent it
otherwise, or when a retry goes back to a checkpoint.
"""

from typing import NamedTuple

from ...protocol import messages
from ...protocol.messages import Event, Spent
from .. import events

PARTS = ("start", "training", "data", "saving", "redone", "recovery")
MOST_SAMPLES = 4000


class WorkSample(NamedTuple):
    """The work that had been done at a step. Each fit counts its steps anew."""

    fit_id: int
    step: int
    training: float
    data: float


class Ledger:
    def __init__(self, *, resumes_by_itself: bool) -> None:
        """With `resumes_by_itself`, an attempt that gets no checkpoint may still go on from files of its own."""
        self.seconds = dict.fromkeys(PARTS, 0.0)  # GPU seconds, or for a CPU gang, rank seconds
        self.on_gpu = self.has_loop = False
        self._resumes_by_itself = resumes_by_itself
        self._ranks, self._weight, self._time = 0, 0.0, 0.0
        self._part = self._overhead = "start"  # the second is what time outside the training counts as
        self._began: set[int] = set()
        self._returned: set[int] = set()
        self._spent: dict[int, Spent] = {}
        self._samples: list[WorkSample] = []
        self._succeeded = False
        self._saved: tuple[int, int] | None = None  # the fit and the step
        self._unopened: WorkSample | None = None  # the work that led to an offered checkpoint, until the ranks open it
        self._training_at_progress = 0.0

    @property
    def running(self) -> bool:
        return self._part == "training"

    def record(self, event: Event, now: float) -> None:
        if isinstance(event, messages.Saved) and self._returned and not self.running:  # the nodes were still storing
            self.seconds["saving"] += self._weight * (now - self._time)
        else:
            self.seconds[self._part] += self._weight * (now - self._time)
        self._time = now
        match event:
            case events.Reserved(ranks, gpus):
                self._ranks, self._weight, self.on_gpu = ranks, gpus or ranks, bool(gpus)
            case events.Released():
                self._weight = 0
            case events.Launching(_, offered, fit_id=fit_id):
                self._began, self._returned, self._spent = set(), set(), {}
                self._saved = (fit_id, offered.step) if offered else None
                self._go_back(self._saved)
                self._unopened = self._sample(fit_id, 0) if offered else None
            case messages.Began(rank):
                self._began.add(rank)
                self._part = "training" if len(self._began) == self._ranks else self._part
                self._training_at_progress = self.seconds["training"]
            case messages.Resumed():
                self._unopened = None
            case messages.Reports():
                self._training_at_progress = self.seconds["training"]
            case messages.Heartbeat():
                self._heartbeat(event)
            case messages.Saved(marker):
                self._saved = fit_id, step = marker.part.fit_id, marker.part.step
                # A loop's heartbeats have marked the step before its save arrives.
                is_sampled = fit_id and any(sample.fit_id == fit_id and sample.step >= step for sample in self._samples)
                if self.running and not is_sampled:
                    self._add_sample(fit_id, step)
            case messages.Returned(rank):
                self._returned.add(rank)
                self._part = self._overhead if len(self._returned) == self._ranks else self._part
            case events.AttemptEnded():
                self._end_attempt(event)

    def finish(self) -> None:
        """Closes the accounts. After a failure, the work after the last checkpoint is lost."""
        if not self._succeeded:
            self._go_back(self._saved)

    def _end_attempt(self, ended: events.AttemptEnded) -> None:
        self._succeeded = ended.result == "succeeded"
        if ended.stalled:
            self._move("training", "recovery", self.seconds["training"] - self._training_at_progress)
        if self._succeeded and self._unopened:  # it has trained from the start
            self._move("training", "redone", self._unopened.training)
            self._move("data", "redone", self._unopened.data)
        self._part = self._overhead = self._overhead if self._succeeded else "recovery"

    def _heartbeat(self, heartbeat: messages.Heartbeat) -> None:
        before, spent = self._spent.get(heartbeat.rank, Spent()), heartbeat.spent
        self._spent[heartbeat.rank], share = spent, self._weight / max(1, self._ranks)
        self._move("training", self._overhead, share * (spent.start - before.start))
        self._move("training", "data", share * (spent.data - before.data))
        self._move("training", "saving", share * (spent.saving - before.saving))
        if heartbeat.rank == 0 and heartbeat.step is not None:
            self.has_loop = True
            self._add_sample(heartbeat.fit_id, heartbeat.step - 1)

    def _move(self, source: str, target: str, seconds: float) -> None:
        seconds = max(0, min(seconds, self.seconds[source]))
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    def _sample(self, fit_id: int, step: int) -> WorkSample:
        return WorkSample(fit_id, step, self.seconds["training"], self.seconds["data"])

    def _add_sample(self, fit_id: int, step: int) -> None:
        if not self._samples or self._samples[-1][:2] != (fit_id, step):
            self._samples.append(self._sample(fit_id, step))
        if len(self._samples) > MOST_SAMPLES:  # a retry seldom goes back far
            self._samples[: MOST_SAMPLES // 2] = self._samples[: MOST_SAMPLES // 2 : 2]

    def _go_back(self, saved: tuple[int, int] | None) -> None:
        """Counts the work after this step of this fit as redone. With None, all work is redone."""
        if saved is None and self._resumes_by_itself:
            return
        kept = self._work_at(*saved) if saved else WorkSample(0, 0, 0, 0)
        self._samples = (
            [*(sample for sample in self._samples if sample.training < kept.training), kept] if saved else []
        )
        self._move("training", "redone", self.seconds["training"] - kept.training)
        self._move("data", "redone", self.seconds["data"] - kept.data)

    def _work_at(self, fit_id: int, step: int) -> WorkSample:
        """Estimates the work that had been done at a step, from the samples around it."""
        samples = self._samples
        of_fit = [index for index, sample in enumerate(samples) if sample.fit_id == fit_id]
        last = max((index for index in of_fit if samples[index].step <= step), default=None)
        if last is None:  # The fit had only just begun.
            nearest = samples[of_fit[0]] if of_fit else samples[-1] if samples else WorkSample(fit_id, step, 0, 0)
            return nearest._replace(fit_id=fit_id, step=step)
        before = samples[last]
        if before.step == step:
            return before
        after = next((samples[index] for index in of_fit if index > last), None)
        if after is None:  # The fit came to that step before the next one began.
            return (samples[last + 1] if samples[last + 1 :] else self._sample(fit_id, step))._replace(
                fit_id=fit_id, step=step
            )
        share = (step - before.step) / (after.step - before.step)
        return WorkSample(
            fit_id, step, *(old + share * (new - old) for old, new in zip(before[2:], after[2:], strict=True))
        )
