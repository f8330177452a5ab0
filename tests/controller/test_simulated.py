"""The controller keeps the promises under seeded schedules of faults, in simulated time."""

import contextlib
from collections import Counter

import pytest
from simulation import BLAMED, FAULTS, STEPS, Clock, World

from prefect_gpusafe import GPUSafeError
from prefect_gpusafe.common import timeouts
from prefect_gpusafe.controller import blame, controller, events, gang, policy, requests, waiter
from prefect_gpusafe.controller.training import Training
from prefect_gpusafe.controller.waiter import Stopped
from prefect_gpusafe.protocol.assignment import Job
from prefect_gpusafe.task.options import TaskOptions
from prefect_gpusafe.task.targets import FunctionTarget

TARGET = FunctionTarget.of("jobs:scale")
SHORT = {"stall_timeout_seconds": 3, "grace_seconds": 3, "placement_timeout_seconds": 2, "max_preemptions": 1}
OPTIONS = [TaskOptions(workers=workers, **SHORT) for workers in (1, 2, 4, (1, 3), (2, 8))]
LONGEST_ATTEMPT = 25


@pytest.fixture
def clock(monkeypatch, shorten):
    clock = Clock()
    for module in (controller, gang, requests, timeouts, waiter):
        monkeypatch.setattr(module, "time", clock)
    shorten(node_silence=2, first_answer=2, examination=2, collateral=1, device_probe=2, join_group=2)
    shorten(growth_check=0.2, checkpoint_whole=8, least_start=8)
    return clock


def check(seed, clock):
    """Returns what happened."""
    world, seen, result, began = World(seed, clock), [], None, clock.now
    options, retries = world.draw.choice(OPTIONS), world.draw.randrange(5)

    def sink(event):
        assert clock.now < began + LONGEST_ATTEMPT * 12, "the run does not end"
        if isinstance(event, events.AttemptEnded):
            run = world.runs[-1] if world.runs and world.runs[-1].attempt.number == len(seen) + 1 else None
            seen.append((event, run))

    training = Training(Job(target=TARGET, task_run_id="run"), options, pack_arguments=bytes, retries=retries)
    driven = controller.Controller(training, world, world.storage, [sink], world.requests)
    with contextlib.suppress(Stopped):
        for _ in range(retries + 1):
            with contextlib.suppress(GPUSafeError):
                result = driven.run()
                break
    driven.release()

    assert not world.nodes, "a reservation stays behind"
    assert clock.now - began < LONGEST_ATTEMPT * len(seen), "a wait has outlasted its deadline"
    for ended, run in seen:
        if ended.result == "succeeded":
            assert run.returned, "an interrupted run is a success"
            assert not run.interrupted or run.step == STEPS, "an interrupted run is a success"
        elif ended.result == "failed" and run and run.struck in BLAMED:
            assert ended.rank == run.victim, f"wrong blame: {ended.cause}"
    if result:
        assert result[0] == STEPS or world.requests.finish.is_set()
    elif not world.requests.is_cancelled():
        assert len(seen) > retries, "a retry was left"
    return [run.struck for _, run in seen if run] + [ended.result for ended, _ in seen]


@pytest.mark.parametrize(
    "seeds", [range(500), pytest.param(range(500, 10_000), marks=pytest.mark.long)], ids=["some", "the rest"]
)
def test_every_schedule_of_faults_ends_and_keeps_the_promises(seeds, clock):
    happened = Counter()
    for seed in seeds:
        try:
            happened.update(check(seed, clock))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert happened.keys() >= {"succeeded", "failed", "preempted", "resized", "stopped", *FAULTS[:-3]}


@pytest.mark.parametrize(
    ("owner", "name", "unsafe", "finding"),
    [
        (blame.RankStatus, "collateral", False, "wrong blame"),
        (gang.Gang, "rescuable", [], "replica"),
        (gang.Gang, "close", lambda self: None, "reservation"),
        (
            policy.Policy,
            "_after_interruption",
            lambda *a: policy.Decision(policy.Finish(), a[2], "succeeded"),
            "success",
        ),
    ],
)
def test_the_schedules_catch_a_controller_that_is_unsafe(owner, name, unsafe, finding, clock, monkeypatch):
    monkeypatch.setattr(owner, name, unsafe)
    with pytest.raises(AssertionError, match=finding):
        [check(seed, clock) for seed in range(300)]
