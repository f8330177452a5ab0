"""Compares the steps that a resume does again with their first run, before anything that follows them is saved.

A redone step begins from the very state that the first one began from, so only rounding may differ, and that has had
few steps in which to grow. Where a number differs by more, the steps are done a third time, which measures the noise.
"""

import statistics
import threading
from collections.abc import Callable
from typing import Literal

from ..protocol.messages import ResumeDiffers
from ..protocol.step_digests import StepDigest, StepKey
from ..rank.context import RankContext
from .samples import Fetch, are_same_samples

# For the first redone steps in turn: the share of a weight's change that may be noise.
CHANGE_NOISE = (0.02, 0.1, 0.5)
RATE_NOISE = 0.01  # A rate that is noisy at all must differ by this share.
MARGIN = 10  # by which a difference must exceed the noise

BATCH, RATE, RANDOM, CHANGE = "the batch", "the learning rate", "the random state", "the change of the weights"
_CAUSES = {
    BATCH: "It has other samples. The data and its order must follow from seeds, and not from a set or a listing.",
    RATE: "It must follow from the step, or from what the loop keeps, and not from a clock.",
    CHANGE: "Something that it depends on is not kept, such as a file, an ignored variable or a library's state.",
}


class Redoing:
    def __init__(self, context: RankContext) -> None:
        self._context, self._plan = context, context.assignment.attempt.redo
        self._age = 0  # the steps since the resume
        self._has_other_random_numbers = self._is_wrong = False

    def has_first_run(self, key: StepKey) -> bool:
        return not self._is_wrong and (self._context.rank, key) in self._plan.first

    def judge(self, digest: StepDigest, fetch: Fetch | None) -> bool:
        """Returns whether the step agrees. The task may end here, or the attempt."""
        first, age = self._plan.first[self._context.rank, digest.key], self._age
        self._age += 1
        if not self._has_same_samples(first, digest, fetch):
            return self._wrong(BATCH, digest)
        if first.rates != digest.rates and not self._is_noise(
            RATE, digest, _rate_distance, RATE_NOISE * max(digest.rates, default=0)
        ):
            return self._wrong(RATE, digest)
        differs = age < len(CHANGE_NOISE) and _change_distance(first, digest) > CHANGE_NOISE[age]
        if (
            first.batch != digest.batch
            or first.random.torch != digest.random.torch
            or (differs and first.random != digest.random)
        ):
            self._has_other_random_numbers = True
            self._say(RANDOM, digest, "harmless", "It has drawn other random numbers, which does no harm.")
        if self._has_other_random_numbers:
            return False
        if differs and not self._is_noise(CHANGE, digest, _change_distance, 0):
            return self._wrong(CHANGE, digest)
        return not differs and first.rates == digest.rates

    def _has_same_samples(self, first: StepDigest, digest: StepDigest, fetch: Fetch | None) -> bool:
        if None not in (first.request, digest.request) and first.request != digest.request:
            return False
        others = [
            first.batch
            for (rank, key), first in self._plan.first.items()
            if rank == self._context.rank and key != digest.key
        ]
        has_its_seed = digest.seed is not None and first.seed == digest.seed
        return are_same_samples(
            first.batch, digest.batch, others, fetch.load_again(under_its_seed=has_its_seed) if fetch else None
        )

    def _is_noise(
        self, part: str, digest: StepDigest, distance: Callable[[StepDigest, StepDigest], float], least: float
    ) -> bool:
        """Without a measure of the noise, it waits for the attempt to be ended."""
        key = self._context.rank, digest.key
        if self._context.assignment.job.options.on_difference != "fail":
            return False
        if not self._plan.second:
            self._say(part, digest, "noise", "The steps are done once more, to measure the noise.")
            threading.Event().wait()
        first, second = self._plan.first[key], self._plan.second.get(key)
        if second:
            noise = distance(second, digest)
            if min(distance(first, digest), distance(first, second)) > max(MARGIN * noise, least if noise else 0):
                return False
        self._say(part, digest, "harmless", "That is within the noise from one run to the next.")
        return True

    def _wrong(self, part: str, digest: StepDigest) -> bool:
        self._is_wrong = True
        text = f"{self._head(part, digest)} {_CAUSES[part]} task.rehearse() shows more."
        self._context.note_difference(digest.step, (part,), text)
        return False

    def _say(self, part: str, digest: StepDigest, verdict: Literal["harmless", "noise"], more: str) -> None:
        self._context.channel.send(
            ResumeDiffers(self._context.rank, digest.step, (part,), f"{self._head(part, digest)} {more}", verdict)
        )

    def _head(self, part: str, digest: StepDigest) -> str:
        return (
            f"After the resume, step {digest.step} of rank {self._context.rank} differs from its first run in {part}."
        )


def _rate_distance(a: StepDigest, b: StepDigest) -> float:
    return max((abs(x - y) for x, y in zip(a.rates, b.rates, strict=False)), default=0)


def _change_distance(a: StepDigest, b: StepDigest) -> float:
    shares = [abs(x - y) / max(abs(x), abs(y)) for x, y in zip(a.change, b.change, strict=False) if x or y]
    return statistics.median(shares) if shares else 0
