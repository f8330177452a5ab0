"""Where the time went, who is slow, and what is worth a warning."""

import math
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from local import train, train_on_gpus
from processes import eventually
from sim import Machine, needs_sim
from tables import rows

from prefect_gpusafe.checkpoints import Checkpoint
from prefect_gpusafe.controller import events
from prefect_gpusafe.controller.usage.load import POINTS, RankLoad, Stragglers
from prefect_gpusafe.controller.usage.monitor import UsageMonitor, summary
from prefect_gpusafe.devices.gpu import Reading
from prefect_gpusafe.flow.artifacts.pages import RANK_ROWS, usage_page
from prefect_gpusafe.node import agent
from prefect_gpusafe.protocol.assignment import RankInfo
from prefect_gpusafe.protocol.messages import Began, Heartbeat, NodeLoad, Reports, Resumed, Returned, Spent


def follow(*timed):
    """Gives the monitor, and what it has found."""
    monitor = UsageMonitor()
    found = [emitted for now, event in timed for emitted in monitor.record(event, now)]
    monitor.finish()
    return monitor, found


def beat(step=None, rank=0, time=0, fit_id=0, **spent):
    return Heartbeat(rank, None, spent=Spent(**spent), step=step, fit_id=fit_id, time=time)


def running(ranks=1):
    placed = [events.PlacedRank(RankInfo(rank, gpus=((0, str(rank)),)), "", "node", (), "") for rank in range(ranks)]
    first = events.Reserved(ranks, ranks), events.Placed(placed), events.Launching(1, None), *map(Began, range(ranks))
    return [(0, event) for event in first]


def test_a_night_with_one_failure_is_split_into_its_parts():
    monitor, _ = follow(
        (0, events.Reserved(1, 2)),
        (4, events.Launching(1, None)),
        (5, Began(0)),
        (6, beat(1, start=1)),
        (66, beat(61, start=1, data=6, saving=3)),
        (76, beat(71, start=1, data=8, saving=3)),
        (76, events.AttemptEnded("failed")),
        (78, events.Launching(2, Checkpoint(60, "/x"))),
        (79, Began(0)),
        (80, Resumed(0, 60)),
        (80, beat(61, start=1)),
        (120, Returned(0)),
        (120, events.AttemptEnded("succeeded")),
        (120, events.Released()),
    )
    seconds = {"start": 6, "training": 51 + 40, "data": 6, "saving": 3, "redone": 10, "recovery": 4}
    assert monitor.usage().gpu_seconds == {part: pytest.approx(2 * spent) for part, spent in seconds.items()}
    assert summary(monitor) == [
        "Attempt 2 succeeded, after 1 failed attempt.",
        "It reserved 4.0 GPU minutes, and kept 76% as training.",
        "Nothing slowed it much.",
    ]


@pytest.mark.parametrize("first_fit_steps", [5, 1000])
def test_a_retry_in_a_second_fit_redoes_nothing_of_the_first(first_fit_steps):
    monitor, _ = follow(
        *running(),
        (0, beat(1, fit_id=1)),
        (100, beat(first_fit_steps, fit_id=1)),
        (100, beat(1, fit_id=2)),
        (130, beat(31, fit_id=2)),
        (130, events.AttemptEnded("failed")),
        (130, events.Launching(2, Checkpoint(20, "/x"), fit_id=2)),
        (130, Began(0)),
        (130, Resumed(0, 20)),
        (150, Returned(0)),
        (150, events.AttemptEnded("succeeded")),
    )
    seconds = monitor.usage().gpu_seconds
    assert (seconds["redone"], seconds["training"]) == (pytest.approx(10), pytest.approx(140))


def test_a_short_task_names_its_start_as_the_cost():
    ended = Began(0), Returned(0), events.AttemptEnded("succeeded")
    monitor, _ = follow((0, events.Reserved(1, 8)), *((8, event) for event in ended))
    assert summary(monitor)[-1] == "What slowed it: start-up took 100%."


def test_a_run_that_fails_with_no_checkpoint_has_kept_nothing():
    monitor, _ = follow(*running(), (50, events.AttemptEnded("failed")), (50, events.Released()))
    assert (monitor.usage().gpu_seconds["training"], monitor.usage().gpu_seconds["redone"]) == (0, 50)


def test_the_time_of_a_stall_is_no_training():
    timed = (10, Reports(0, [], 0)), (70, events.AttemptEnded("failed", stalled=True))
    assert follow(*running(), *timed)[0].usage().gpu_seconds["recovery"] == 60


_AMOUNTS = st.floats(0, 100)
_EVENTS = st.one_of(
    st.builds(Began, st.integers(0, 1)),
    st.builds(Returned, st.integers(0, 1)),
    st.builds(beat, st.none() | st.integers(1, 50), st.integers(0, 1), start=_AMOUNTS, data=_AMOUNTS, saving=_AMOUNTS),
    st.builds(events.Launching, st.just(1), st.none() | st.builds(Checkpoint, st.integers(0, 50), st.just("/x"))),
    st.builds(events.AttemptEnded, st.sampled_from(["succeeded", "failed", "preempted"]), stalled=st.booleans()),
)


@given(st.lists(_EVENTS, max_size=40))
def test_whatever_happens_the_parts_add_up_to_the_reserved_time(happened):
    monitor, _ = follow(*running(2), *enumerate([*happened, events.Released()], 1), (1000, events.Released()))
    seconds = monitor.usage().gpu_seconds.values()
    assert sum(seconds) == pytest.approx(2 * (len(happened) + 1))
    assert min(seconds) >= 0


def test_a_week_of_samples_stays_small_and_keeps_its_mean_and_its_peak():
    mean, peak = RankLoad().utilization, RankLoad().celsius
    for seconds in range(0, 7 * 86400, 20):
        mean.add(seconds, seconds % 40), peak.add(seconds, 99 if seconds == 1000 else 1)
    assert POINTS / 2 <= len(mean.points()) <= POINTS
    assert (mean.overall(), peak.overall()) == (pytest.approx(10), 99)


def slow_ranks(speeds, noise, seed):
    """In each step every rank works for its own time, and then waits for the slowest."""
    draw, stragglers, now, waited = random.Random(seed), Stragglers(len(speeds)), 0, [0] * len(speeds)
    for step in range(1, 600):
        work = [0.1 * speed * (1 + draw.expovariate(1 / noise)) for speed in speeds]
        now += max(work)
        for rank, own in enumerate(work):
            waited[rank] += max(work) - own
            stragglers.record(beat(rank=rank, time=now, waiting=waited[rank], backward_passes=step))
    return list(stragglers.slow())


@pytest.mark.parametrize("seed", range(5))
def test_a_rank_that_is_a_quarter_slower_is_named_and_noise_names_nobody(seed):
    assert slow_ranks([1, 1, 1.25, 1], 0.1, seed) == [2]
    assert slow_ranks([1, 1, 1, 1], 0.6, seed) == []


@pytest.mark.parametrize(
    ("utilization", "spent", "facts"),
    [
        (2, {}, ("rank 0", "10%")),
        (2, {"data": 0.5}, ("50%", "num_workers")),
        (90, {"saving": 0.25}, ("25%", "Save")),
        (90, {"saving": 0.1, "data": 0.1}, None),
    ],
)
def test_minutes_of_waste_get_one_warning_with_a_remedy(utilization, spent, facts):
    load = NodeLoad("node", 10**9, {"0": Reading(utilization)})
    beats = {now: beat(**{part: share * now for part, share in spent.items()}) for now in range(0, 600, 10)}
    _, found = follow(*running(), *((now, event) for now, heartbeat in beats.items() for event in (load, heartbeat)))
    assert [all(fact in notice.text for fact in facts) for notice in found] == ([True] if facts else [])


def test_a_loss_that_turns_nan_gets_one_warning_and_is_in_the_summary():
    reports = [(step, Reports(0, [(step, None, {"train/Loss": math.nan, "other": 1.0})], 0)) for step in (3, 4)]
    monitor, [notice] = follow(*running(), *reports)
    assert all(fact in notice.text for fact in ("rank 0", "train/Loss", "step 3"))
    assert summary(monitor)[0].endswith("Its loss was NaN at times.")


def test_the_page_of_a_large_gang_lists_its_throttled_rank_first():
    readings = {str(rank): Reading(90, 10**9, 300, 60, ("heat",) if rank == 40 else ()) for rank in range(64)}
    monitor, _ = follow(*running(64), *((now, NodeLoad("node", 10**9, readings)) for now in range(0, 86400, 400)))
    page = usage_page(monitor)
    listed = rows(page[page.index("| Rank") :])
    assert (len(listed), listed[0]["Rank"], listed[0]["Note"]) == (RANK_ROWS, "40", "throttled by heat")
    assert len(page) < 1_000_000


@pytest.mark.parametrize(
    ("reason", "samples", "megahertz", "named"),
    [
        ("power cap", 100, 1700, []),
        ("power cap", 1, 900, []),
        ("power cap", 100, 900, ["power cap"]),
        ("heat", 1, 1700, []),
        ("heat", 30, 1700, ["heat"]),
    ],
)
def test_throttling_must_last_and_a_power_cap_must_lower_the_clock(reason, samples, megahertz, named):
    def load(now):
        second = Reading(90, throttled=(reason,) if now >= 100 - samples else (), megahertz=megahertz)
        return NodeLoad("node", 10**9, {"0": Reading(90, throttled=("power cap",), megahertz=1750), "1": second})

    monitor, _ = follow(*running(2), *((5 + now, load(now)) for now in range(100)))
    assert [load.throttled_by for load in monitor.load.ranks.values()] == [[], named]


def test_a_driver_that_hangs_holds_up_neither_taking_samples_nor_closing(monkeypatch):
    monkeypatch.setattr(agent, "FIRST_SECONDS", 0.01)
    hanging, released = threading.Event(), threading.Event()

    def readings():
        yield {"gpu": Reading(50)}
        hanging.set()
        released.wait()

    sampling = agent.Sampler("node", readings())
    assert eventually(hanging.is_set)
    assert [sample.gpus for sample in sampling.take()] == [{"gpu": Reading(50)}]
    sampling.close()
    released.set()


@needs_sim
@pytest.mark.slow
def test_in_a_plain_ddp_loop_the_slow_rank_is_named_with_its_throttled_gpu(tmp_path):
    with Machine(tmp_path, 2).environment() as machine:
        machine.set("all.util=80 all.throttle=4 1.util=40 1.temp=91 1.watts=250 1.throttle=68")
        ran = train_on_gpus("paced:steps", kwargs={"seconds_by_rank": [0.2, 0.25], "count": 50}, workers=2)
    assert (ran.usage.usage().utilization, ran.usage.usage().slow_ranks) == ({0: 80.0, 1: 40.0}, [1])
    [found] = ran.of_kind(events.SlowRank)
    assert (found.rank, "heat" in found.cause) == (1, True)
    said = usage_page(ran.usage)
    slow = rows(said[said.index("| Rank") :])[0]
    assert (slow["Rank"], slow["Mean W"], slow["Peak °C"]) == ("1", "250", "91")


@needs_sim
@pytest.mark.slow
def test_the_slow_rank_is_named_under_fsdp2_too(tmp_path):
    with Machine(tmp_path, 2).environment():
        ran = train_on_gpus(
            "paced:steps", kwargs={"seconds_by_rank": [0.26, 0.2], "count": 40, "sharded": True}, workers=2
        )
    assert ran.usage.usage().slow_ranks == [0]


@pytest.mark.long
def test_an_even_gang_on_a_busy_machine_names_nobody():
    ran = train("paced:computes", 25, workers=4)
    assert ran.result > 100
    assert ran.usage.usage().slow_ranks == []
