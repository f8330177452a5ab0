"""Decides what follows when the trained weights are not finite. Pure."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ..checkpoints import Checkpoint
from ..errors import RankError, plural
from ..marks import NanPlan
from ..messages import NotFinite

OnNan = Literal["fail", "skip", "ignore"]

MOST_SKIPS = 5
MOST_REPLAYS = 3  # that did not show the fault again


@dataclass(frozen=True)
class NanHistory:
    plan: NanPlan = field(default_factory=NanPlan)
    skips: int = 0
    open_replays: int = 0  # They have not found the step that does it.
    passed_over: frozenset[str] = frozenset()


@dataclass(frozen=True)
class NanVerdict:
    """With an error the task ends. Otherwise the ranks start again, and that uses no retry."""

    history: NanHistory
    cause: str
    error: RankError | None = None
    pass_over: Checkpoint | None = None


def judge(found: NotFinite, on_nan: OnNan, history: NanHistory, newest: Checkpoint | None) -> NanVerdict:
    """`newest` is what the fit would resume from."""
    if found.was_restored and newest:
        return _of_a_restore(found, history, newest)
    last_good = (
        f"The last good checkpoint is of step {newest.step}: {newest.uri}." if newest else "None was saved before."
    )
    going_back = f"from step {newest.step}" if newest else "from its start"
    if found.steps is None:
        what = f"The weights were not finite by step {found.step}, first in {found.tensor}."
        if history.open_replays >= MOST_REPLAYS:
            hint = f"That has happened {MOST_REPLAYS} times before, and never again in a replay. Check the hardware."
            return _giving_up(history, f"{what} {hint} {last_good}")
        plan = replace(history.plan, replay_until=(found.line, found.step))
        cause = f"{what} The training is replayed {going_back}, and each step is checked."
        return NanVerdict(replace(history, plan=plan, open_replays=history.open_replays + 1), cause)

    what = f"Step {found.step} has made {found.tensor} NaN or infinite, and a replay has shown that again."
    keys = {(found.line, step) for step in found.steps}
    if on_nan == "fail":
        return _giving_up(history, f'{what} {last_good} With on_nan="skip", the task passes over such a batch.')
    if history.skips >= MOST_SKIPS or keys <= history.plan.skipped:
        count = f"{history.skips} {plural('time', history.skips)}"
        return _giving_up(history, f"{what} The task has passed over a batch {count}, so it gives up. {last_good}")
    first, last = found.steps[0], found.steps[-1]
    batches = f"the batch of step {last}" if first == last else f"the batches of steps {first} to {last}"
    plan = replace(history.plan, skipped=history.plan.skipped | keys)
    history = replace(history, plan=plan, skips=history.skips + 1, open_replays=max(0, history.open_replays - 1))
    return NanVerdict(history, f"{what} The training goes on {going_back}, and passes over {batches}.")


def _of_a_restore(found: NotFinite, history: NanHistory, restored: Checkpoint) -> NanVerdict:
    """It was saved by an older release, or under on_nan="ignore"."""
    what = f"In the checkpoint of step {restored.step}, {found.tensor} is not finite."
    if restored.uri in history.passed_over:
        return _giving_up(history, f"{what} No older one is finite. Start afresh, or use another checkpoint_key.")
    return NanVerdict(replace(history, passed_over=history.passed_over | {restored.uri}), what, pass_over=restored)


def _giving_up(history: NanHistory, text: str) -> NanVerdict:
    return NanVerdict(history, text, RankError(text, retryable=False))
