"""What ranks and the controller exchange to prove a resume: digests of steps, and plans for rehearsals and for NaN."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# This many steps are digested after each snapshot, save and resume. A retry would do those again first.
DIGESTED_STEPS = 4

StepKey = tuple[int, int]  # a fit's id, and a step of that fit


class RandomDigests(NamedTuple):
    torch: int  # It covers the CPU and the rank's GPUs.
    python: int
    numpy: int


class StepDigest(NamedTuple):
    """What one rank saw of one step. The batch, the rates and the random state do not depend on rounding."""

    fit_id: int
    step: int
    rates: tuple[float, ...]
    random: RandomDigests
    batch: tuple[int, ...] = ()  # a checksum for each of its values
    request: int | None = None  # a digest of the batch's indices in its dataset, where those are known
    seed: int | None = None  # The batch was loaded under it.
    is_update: bool = True  # No gradients are pending after it.
    metrics: Mapping[str, float] = {}
    change: tuple[float, ...] = ()  # by how much the step moved a few of the weights
    # Only in a rehearsal, by the part's name:
    state: Mapping[str, tuple[float, ...]] = {}  # a sketch of its tensors
    plain: Mapping[str, int] = {}  # a digest of its other values

    @property
    def key(self) -> StepKey:
        return self.fit_id, self.step


@dataclass(frozen=True)
class RedoPlan:
    """The digests with which an attempt compares the steps that it does again. Each is under its rank and its step."""

    first: Mapping[tuple[int, StepKey], StepDigest] = field(default_factory=dict)
    # Those of a second run that differed. With them, this attempt measures the noise.
    second: Mapping[tuple[int, StepKey], StepDigest] = field(default_factory=dict)


class Disturbance(enum.Enum):
    PREEMPTION = "a preemption"
    KILL_AFTER_SNAPSHOT = "a kill"
    KILL_AFTER_SAVE = "a kill, from the storage"


@dataclass(frozen=True)
class RehearsalPlan:
    """What one attempt of a rehearsal does."""

    steps: int  # It ends after so many updates, or after the step `last` if that is known.
    last: StepKey | None = None
    # It seeds the process. A restart has no seed, and so gets new random numbers, as it would at night.
    seed: int | None = None
    start: str | None = None  # a folder in the storage, with the state from which all runs begin
    writes_start: bool = False
    disturbance: tuple[StepKey, Disturbance] | None = None


@dataclass(frozen=True)
class NanPlan:
    """What an attempt does about weights that are not finite."""

    checks: bool = True
    recheck_until: StepKey | None = None  # Up to there, each step is checked by itself.
    skipped: frozenset[StepKey] = frozenset()
    undone: frozenset[StepKey] = frozenset()  # The code leaves its loop in these, so they run without any effect.
