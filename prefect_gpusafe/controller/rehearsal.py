"""Runs a task's first steps undisturbed and with restarts, each run through a controller of its own."""

import contextlib
import itertools
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..checkpoints import storage
from ..checkpoints.manager import CheckpointManager
from ..common.timeouts import TIMEOUTS
from ..errors import GPUSafeError, PayloadError
from ..protocol.messages import Began, Event, ResumeDiffers, StepDigested
from ..protocol.step_digests import Disturbance, RehearsalPlan, StepDigest, StepKey
from .comparing import Comparison, compare
from .controller import Controller
from .events import Sink
from .requests import Requests
from .training import Training
from .transport import Cluster

LEAST_STEPS = 4
MOST_UNDISTURBED_RUNS = 4
# Where each restart falls. With 20 steps they are prime numbers, which no counter of the code's is likely to divide.
RESTARTS = {Disturbance.PREEMPTION: 0.15, Disturbance.KILL_AFTER_SNAPSHOT: 0.35, Disturbance.KILL_AFTER_SAVE: 0.65}


@dataclass(frozen=True)
class Rehearsal:
    """What `task.rehearse()` has found.

    Attributes:
        differences: A sentence for each part that differs after a restart, at the first step at which any does.
        doubts: A sentence for each thing that could not be judged, as where a GPU's kernels are too noisy.
        steps, restarts: How many optimizer updates were compared, and how many restarts the disturbed run had.
        is_unproved: Whether a restart did not take place, or a doubt leaves one unjudged.
    """

    __module__ = "prefect_gpusafe"  # A flow may return it, and stored results hold this name.

    differences: list[str]
    doubts: list[str]
    steps: int
    restarts: int
    is_unproved: bool = False

    @property
    def same(self) -> bool:
        """Whether each kind of restart was shown to make no difference."""
        return not (self.differences or self.is_unproved)

    def __bool__(self) -> bool:
        return self.same

    def __str__(self) -> str:
        verdict = "trains the same as" if self.same else "was not shown to train the same as"
        verdict = "trains differently than" if self.differences else verdict
        head = f"With {self.restarts} restarts in {self.steps} steps, the task {verdict} it does undisturbed."
        return "\n".join([head, *self.differences, *self.doubts])


@dataclass
class _Run:
    """A sink that gathers one run's digests. Of a step that is done again, the later digest counts."""

    plans: Iterator[RehearsalPlan]  # a plan for each of its attempts
    digests: dict[StepKey, dict[int, StepDigest]] = field(default_factory=lambda: defaultdict(dict))
    restarts: dict[StepKey, str] = field(default_factory=dict)  # by the first step after each
    planned: Disturbance | None = None  # the disturbance of the attempt under way
    restart: Disturbance | None = None  # the last one so far
    failure: str | None = None  # a sentence about an error after a restart
    happened: set[Disturbance] = field(default_factory=set)  # those that a step has followed
    findings: list[str] = field(default_factory=list)  # the differences that the ranks have found by themselves
    has_stepped: bool = False  # The attempt under way has made a step.
    deadline: float = math.inf  # The first step must come by then.

    @property
    def steps(self) -> list[StepKey]:
        """Those that end with an optimizer's update, after which alone a restart can come."""
        return [
            key
            for key, digests in self.digests.items()
            if key[1] and all(digest.is_update for digest in digests.values())
        ]

    def next_plan(self) -> RehearsalPlan:
        plan = next(self.plans)
        self.restart, self.has_stepped = self.planned or self.restart, False
        self.planned = plan.disturbance[1] if plan.disturbance else None
        return plan

    def __call__(self, event: Event) -> None:
        if isinstance(event, Began):
            self.deadline = min(self.deadline, time.monotonic() + TIMEOUTS.first_rehearsed_step)
        if not self.digests and time.monotonic() > self.deadline:
            self.deadline = math.inf
            raise _saw_no_step(f" within {TIMEOUTS.first_rehearsed_step:g} s")
        if isinstance(event, ResumeDiffers) and event.verdict == "wrong":
            self.findings.append(event.text)
        if isinstance(event, StepDigested):
            self.digests[event.digest.key][event.rank] = event.digest
            if self.restart and not self.has_stepped:
                self.restarts[event.digest.key] = self.restart.value
                self.happened.add(self.restart)
            self.has_stepped = True


class Director:
    def __init__(
        self,
        training: Training,
        cluster: Callable[[], Cluster],
        folder: str,
        sinks: Sequence[Sink],
        requests: Requests,
        steps: int,
    ) -> None:
        """`folder` is a new one in the storage, which is removed again."""
        if not isinstance(steps, int) or steps < LEAST_STEPS:
            raise ValueError(
                f"A rehearsal needs room for its restarts: give steps={LEAST_STEPS} or more, not {steps!r}."
            )
        self._training, self._cluster, self._folder = _for_rehearsal(training), cluster, folder
        self._sinks, self._requests = sinks, requests
        self._plan = RehearsalPlan(steps, seed=secrets.randbelow(2**31))

    def rehearse(self) -> Rehearsal:
        try:
            undisturbed = [self._undisturbed(), self._undisturbed()]
            if not _begin_alike(*undisturbed):
                self._plan = replace(self._plan, start=f"{self._folder}/start")
                undisturbed = [self._undisturbed(writes_start=True), self._undisturbed()]
            disturbed = self._disturbed(undisturbed[0].steps)
            while True:
                found = compare([run.digests for run in undisturbed], disturbed.digests, disturbed.restarts)
                if not found.could_be_noise or len(undisturbed) == MOST_UNDISTURBED_RUNS:
                    return _summed_up(found, undisturbed[0], disturbed)
                undisturbed.append(self._undisturbed())
        finally:
            storage.remove_tree(self._folder)

    def _undisturbed(self, *, writes_start: bool = False) -> _Run:
        run = _Run(itertools.repeat(replace(self._plan, writes_start=writes_start)))
        with self._checkpoints() as checkpoints, self._controller(checkpoints, run) as controller:
            controller.run()
        if not run.steps:
            raise _saw_no_step()
        return run

    def _disturbed(self, steps: list[StepKey]) -> _Run:
        run = _Run(_disturbed_attempts(replace(self._plan, last=steps[-1]), steps))
        with self._checkpoints() as checkpoints:
            for has_moved in (False, True):  # A new controller has new launchers, which hold no snapshot.
                with self._controller(checkpoints, run, has_moved=has_moved) as controller:
                    while (kill := _until_a_kill(controller, run)) is Disturbance.KILL_AFTER_SNAPSHOT:
                        pass
                if not kill:
                    break
        return run

    @contextlib.contextmanager
    def _checkpoints(self) -> Iterator[CheckpointManager]:
        checkpoints = CheckpointManager(f"{self._folder}/{secrets.token_hex(4)}", lambda _: None, keep_last=1)
        try:
            yield checkpoints
        finally:
            checkpoints.close(None)
            storage.remove_tree(checkpoints.folder)

    @contextlib.contextmanager
    def _controller(
        self, checkpoints: CheckpointManager, run: _Run, *, has_moved: bool = False
    ) -> Iterator[Controller]:
        """The order of a set of strings is the same in all runs, until a restart has a new Python, as after a move."""
        options = self._training.options
        env = {"PYTHONHASHSEED": (self._plan.seed or 0) + 1 + has_moved} | options.env
        training = replace(self._training, options=options.model_copy(update={"env": env}), rehearsal=run.next_plan)
        controller = Controller(training, self._cluster(), checkpoints, [run, *self._sinks], self._requests)
        try:
            yield controller
        finally:
            controller.release()


def _saw_no_step(when: str = "") -> PayloadError:
    return PayloadError(
        f"The rehearsal saw no step{when}. It needs the loop of me.resumable(), or a Trainer or a Lightning fit with "
        "the integration option or this package's callback."
    )


def _for_rehearsal(training: Training) -> Training:
    options = training.options
    changes = {"workers": options.least_workers, "max_preemptions": options.max_preemptions + 1, "on_nan": "ignore"}
    changes |= {"on_difference": "continue"}
    changes |= dict.fromkeys(["checkpoint_key", "time_budget_seconds", "save_every_seconds", "keep_best"])
    return replace(training, options=options.model_copy(update=changes), retries=len(RESTARTS))


def _until_a_kill(controller: Controller, run: _Run) -> Disturbance | None:
    """Runs attempts, and returns the planned kill that has ended one. None means that the run has ended."""
    try:
        controller.run()
    except GPUSafeError as error:
        if run.planned not in (None, Disturbance.PREEMPTION) and "SIGKILL" in str(error):
            return run.planned
        if not run.restart:
            raise
        run.failure = (
            f"Step {list(run.digests)[-1][1] + 1}: after the restart from {run.restart.value}, the run failed. {error}"
        )
    return None


def _disturbed_attempts(plan: RehearsalPlan, steps: list[StepKey]) -> Iterator[RehearsalPlan]:
    """A kill comes one step after its snapshot. A step must lie between two restarts, and one after the last."""
    index = -1
    for disturbance, share in RESTARTS.items():
        index = max(index + 1, round(share * len(steps)) - 1)
        if index < len(steps) - 1:
            yield replace(plan, disturbance=(steps[index], disturbance))
            plan = replace(plan, seed=None)
    while True:
        yield plan


def _begin_alike(first: _Run, second: _Run) -> bool:
    start = next(iter(first.digests))
    return first.digests[start] == second.digests.get(start)


def _summed_up(found: Comparison, undisturbed: _Run, disturbed: _Run) -> Rehearsal:
    failure = disturbed.failure
    differences = [] if failure and found.lacks_a_step else found.differences
    doubts, missing = list(found.doubts), [kind.value for kind in Disturbance if kind not in disturbed.happened]
    differences = (differences + ([failure] if failure else [])) or disturbed.findings[:1]
    if missing and not differences:
        doubts.append(
            f"No restart came after {' or '.join(missing)}, so nothing was proved of that. Give more steps, so that "
            "they reach a boundary that the loop can resume from."
        )
    is_unproved = found.is_unproved or bool(missing)
    return Rehearsal(differences, doubts, len(undisturbed.steps), len(disturbed.happened), is_unproved)
