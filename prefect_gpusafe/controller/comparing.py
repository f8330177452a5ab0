"""Tells a bad resume from noise in a rehearsal, by comparing the digests of steps. Pure.

`compare` judges a rehearsal's disturbed run against several undisturbed ones. There a difference in rounding grows from
step to step. So a difference in a number counts only if it is far larger than that between the undisturbed runs, and
has come at once. What does not depend on rounding counts if the undisturbed runs agree on it.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import plural
from ..protocol.step_digests import StepDigest, StepKey

RunDigests = Mapping[StepKey, Mapping[int, StepDigest]]  # the digests of a run, in the order of the steps and by rank

MARGIN = 10  # by which a difference must exceed the noise, and the difference of the step before
# A difference below this share of an ordinary step's change may be rounding that the undisturbed runs did not show.
LEAST_SHARE = 1e-3
LOOK_AHEAD = 2  # The noise of so many later steps counts too, since one step is a small sample.

WEIGHTS = "the trained weights"
BATCH, RATE, RANDOM = "the batch", "the learning rate", "the random state"
OTHER_RANDOM = "the random state of Python or NumPy"
_CAUSES = {
    BATCH: "another batch. The data or its order depends on something that a restart does not bring back",
    RATE: "another learning rate. It follows a clock, or something that the loop does not keep",
    RANDOM: "other random numbers. The code seeds again, or draws numbers in only one of the runs",
    OTHER_RANDOM: "other random numbers",
    None: "state that the loop does not keep, such as a file, an ignored variable or something within a library",
}


@dataclass(frozen=True)
class Comparison:
    differences: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    could_be_noise: bool = False  # Only numbers differ, so more undisturbed runs could still explain that.
    lacks_a_step: bool = False  # That is the only difference.
    is_unproved: bool = False  # One of the doubts leaves a restart unjudged.


def compare(undisturbed: Sequence[RunDigests], disturbed: RunDigests, restarts: Mapping[StepKey, str]) -> Comparison:
    """`restarts` says of the first step after each restart what had ended the attempt before."""
    keys = [key for key in undisturbed[0] if key[1] and all(key in run for run in undisturbed)]
    ranks = (
        [_RankComparison(rank, keys, undisturbed, disturbed) for rank in sorted(undisturbed[0][keys[0]])]
        if keys
        else []
    )
    doubted = {doubt: index for rank in ranks for index, doubt in rank.doubts()}
    doubts, last_restart = list(doubted), max((keys.index(key) for key in restarts if key in keys), default=0)
    is_unproved = not restarts.keys() <= set(keys) or any(index <= last_restart for index in doubted.values())
    if len(keys) < len(undisturbed[0]) - 1:
        doubts.append("The undisturbed runs made different steps, so only those that all made were compared.")
    slight: list[str] = []
    for index, key in enumerate(keys):
        where = _where(keys, index, restarts)
        if key not in disturbed:
            lacking = f"{where}: the run with restarts never made it."
            if any(rank.is_noisy for rank in ranks):  # Noise may have made it stop early.
                return Comparison([], [*doubts, lacking], is_unproved=is_unproved or index <= last_restart)
            return Comparison([f"{lacking} Likely cause: {_CAUSES[None]}."], doubts, lacks_a_step=True)
        found = defaultdict(list)
        for of_rank in ranks:
            for part in of_rank.differing_parts(index):
                found[part].append(of_rank.rank)
        if found.keys() == {OTHER_RANDOM}:  # A library may draw from it once in each process.
            slight.append(f"{where}: {OTHER_RANDOM} differs, but so far nothing has followed from that.")
        elif found:
            return _first_difference(where, found, doubts)
    slight += [doubt for rank in ranks for doubt in rank.small_differences()]
    return Comparison([], doubts + slight[:1], is_unproved=is_unproved)


def _first_difference(where: str, ranks_by_part: dict[str, list[int]], doubts: list[str]) -> Comparison:
    """A part that does not depend on rounding is the likely cause of the others."""
    cause = next((part for part in _CAUSES if part in ranks_by_part), None)
    if any(part.startswith("the state of") for part in ranks_by_part):
        ranks_by_part.pop(WEIGHTS, None)
    sentences = [
        f"{where}: {part} {'differ' if part == WEIGHTS else 'differs'} on {_ranks(ranks)}. "
        f"Likely cause: {_CAUSES[part if part in _CAUSES else cause]}."
        for part, ranks in ranks_by_part.items()
    ]
    return Comparison(sentences, doubts, could_be_noise=cause is None)


class _RankComparison:
    def __init__(
        self, rank: int, keys: list[StepKey], undisturbed: Sequence[RunDigests], disturbed: RunDigests
    ) -> None:
        self.rank, self._keys = rank, keys
        self._undisturbed = [[run[key][rank] for key in keys] for run in undisturbed]
        self._disturbed = [disturbed[key].get(rank) if key in disturbed else None for key in keys]
        self._exact = [[_exact(digest) for digest in run] for run in self._undisturbed]
        self._numbers = [[_numbers(digest) for digest in run] for run in self._undisturbed]
        names = list(dict.fromkeys(name for numbers in self._numbers[0] for name in numbers))
        self._scale = {name: self._ordinary_change(name) for name in names}
        self._noise = {name: self._noise_shares(name) for name in names}

    @property
    def is_noisy(self) -> bool:
        return self._noise[WEIGHTS][-1] > 0

    def differing_parts(self, index: int) -> list[str]:
        if not (digest := self._disturbed[index]):
            return []
        # Once rounding differs, so may a value that the code computes from it, such as a best loss.
        rounding_differs = self._share(WEIGHTS, index) > 0 or self._noise[WEIGHTS][index] > 0
        parts = [
            name
            for name, value in _exact(digest).items()
            if value != self._exact[0][index].get(name, value) and self._repeats(name, index)
            if name in _CAUSES or not rounding_differs
        ]
        return list(dict.fromkeys([*parts, *(name for name in self._scale if self._exceeds_noise(name, index))]))

    def doubts(self) -> Iterable[tuple[int, str]]:
        """Yields each with the index of the first step that it concerns."""
        last = len(self._keys) - 1
        for name in (BATCH, RATE, RANDOM):
            if not self._repeats(name, last):
                index = next(index for index in range(last + 1) if not self._repeats(name, index))
                since = f"From step {self._keys[index][1]} on"
                yield index, f"{since}, {name} differs between two undisturbed runs, so it cannot be judged."
        too_noisy = (index for index, noise in enumerate(self._noise[WEIGHTS]) if MARGIN * noise >= 1)
        if (first := next(too_noisy, None)) is not None:
            yield (
                first,
                (
                    f"From step {self._keys[first][1]} on, the noise is too large to judge the weights: two "
                    f"undisturbed runs differ by {1 / MARGIN:.0%} of a step's change or more. Try "
                    "torch.use_deterministic_algorithms(True)."
                ),
            )

    def small_differences(self) -> Iterable[str]:
        for index, key in enumerate(self._keys):
            if (share := self._share(WEIGHTS, index)) and not self.is_noisy:
                yield (
                    f"From step {key[1]} on, the weights differ by {share:.1g} of a step's change. That may be "
                    "rounding, although the undisturbed runs agree exactly."
                )
                return

    def _repeats(self, name: str, index: int) -> bool:
        """Returns whether the undisturbed runs agree on this part, up to a little beyond that step."""
        ahead = range(min(len(self._keys), index + 1 + LOOK_AHEAD))
        return all(run[step].get(name) == self._exact[0][step].get(name) for run in self._exact for step in ahead)

    def _exceeds_noise(self, name: str, index: int) -> bool:
        of_weights, of_part = self._noise[WEIGHTS], self._noise[name]
        if name != WEIGHTS and (of_part[-1] > 1 / MARGIN or (of_part[-1] and not self.is_noisy)):
            return False  # It does not follow from the training alone, as a speed does not.
        before = max(self._share(name, index - 1), self._share(WEIGHTS, index - 1)) if index else 0
        return self._share(name, index) > max(LEAST_SHARE, MARGIN * max(of_part[index], of_weights[index], before))

    def _share(self, name: str, index: int) -> float:
        """Returns how far the disturbed run is from the nearest undisturbed one, in ordinary steps."""
        if not (digest := self._disturbed[index]):
            return 0
        disturbed = _numbers(digest).get(name)
        return min(_distance(disturbed, run[index].get(name)) for run in self._numbers) / self._scale[name]

    def _ordinary_change(self, name: str) -> float:
        values = [numbers[name] for numbers in self._numbers[0] if name in numbers]
        changes = [step for step in itertools.starmap(_distance, itertools.pairwise(values)) if 0 < step < math.inf]
        sizes = [size for value in values if (size := _distance(value, (0.0,) * len(value))) < math.inf]
        return statistics.fmean(changes) if changes else max(sizes, default=0) or 1

    def _noise_shares(self, name: str) -> list[float]:
        """Returns, for each step, the most by which two undisturbed runs differ up to a little beyond that step."""
        by_step = [
            max(_distance(a[index].get(name), b[index].get(name)) for a, b in itertools.combinations(self._numbers, 2))
            for index in range(len(self._keys))
        ]
        return [max(by_step[: index + 1 + LOOK_AHEAD]) / self._scale[name] for index in range(len(by_step))]


def _exact(digest: StepDigest) -> dict[str, object]:
    plain = {f"the state of {name}": value for name, value in digest.plain.items()}
    return {
        BATCH: digest.batch,
        RATE: digest.rates,
        RANDOM: digest.random.torch,
        OTHER_RANDOM: digest.random[1:],
        **plain,
    }


def _numbers(digest: StepDigest) -> dict[str, tuple[float, ...]]:
    state = {f"the state of {name}" if name else WEIGHTS: sketch for name, sketch in digest.state.items()}
    return state | {f"the metric {name!r}": (value,) for name, value in digest.metrics.items()}


def _distance(a: Sequence[float] | None, b: Sequence[float] | None) -> float:
    """A metric that only one of two runs has reported in a step, as by a clock, is no evidence."""
    if a is None or b is None or repr(a) == repr(b):
        return 0
    distance = math.dist(a, b) if len(a) == len(b) else math.inf
    return math.inf if math.isnan(distance) else distance


def _where(keys: list[StepKey], index: int, restarts: Mapping[StepKey, str]) -> str:
    fit = " of an inner fit" if keys[index][0] != keys[-1][0] and len({fit_id for fit_id, _ in keys}) > 1 else ""
    restart = next((key for key in reversed(keys[: index + 1]) if key in restarts), None)
    if not restart:
        return f"Step {keys[index][1]}{fit}, before any restart"
    when = "the first" if restart == keys[index] else f"{index - keys.index(restart) + 1} steps"
    return f"Step {keys[index][1]}{fit}, {when} after the restart from {restarts[restart]}"


def _ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"{plural('rank', len(ranks))} {shown}"
