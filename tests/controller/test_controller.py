"""The controller with real nodes and ranks, over the local transport."""

import time

import pytest
from local import train
from processes import eventually, marked, node_process

from prefect_gpusafe import PlacementError
from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.controller import events
from prefect_gpusafe.controller.requests import Cancellation, Requests
from prefect_gpusafe.controller.waiter import Stopped, Waiter
from prefect_gpusafe.protocol import messages


def test_a_retry_goes_through_the_named_states_and_every_event_carries_its_time():
    seen, began = [], time.time()
    ran = train(
        "faults:in_turn",
        ["exit_3"],
        retries=1,
        sink=lambda event, controller: seen.append((type(event).__name__, type(controller.state).__name__)),
    )
    assert [pair for pair in seen if hasattr(events, pair[0])] == [
        ("AttemptStarted", "Idle"),
        ("Reserved", "Placing"),
        ("Placed", "SettingUp"),
        ("Launching", "Running"),
        ("AttemptEnded", "Holding"),
        ("AttemptStarted", "Holding"),
        ("Launching", "Running"),
        ("AttemptEnded", "Holding"),
        ("Released", "Idle"),
    ]
    assert all(began < event.time < time.time() for event in ran.events)
    assert ran.of_kind(events.Launching)[0].time < ran.of_kind(messages.Began)[0].time


@pytest.mark.slow
def test_ranks_meet_across_nodes_and_are_numbered_node_by_node():
    ranks = train("jobs:describe", workers=4, workers_per_node=2, cluster=LocalCluster(nodes=2)).result
    assert [(rank["node_rank"], rank["local_rank"]) for rank in ranks] == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.slow
def test_a_preempted_gang_moves_to_another_node():
    ran = train("faults:terminated", ["return"], workers=2, cluster=LocalCluster(nodes=2))
    assert ran.result == "trained"
    assert [placed.ranks[0].address for placed in ran.of_kind(events.Placed)] == ["127.0.0.1", "127.0.0.2"]


def test_a_node_that_falls_silent_is_lost_and_its_processes_go(shorten, tmp_path):
    def freeze(event, controller):
        if isinstance(event, messages.StoreOpen):
            shorten(node_silence=2)
        if isinstance(event, messages.Began):
            node_process(tmp_path, "launcher").suspend()

    ran = train("faults:stay", tmp_path, env={"MARK": tmp_path}, sink=freeze)
    assert str(ran.error) == "Lost node 127.0.0.1: It stopped answering. Check the network."
    assert eventually(lambda: not marked(tmp_path), 10)


def test_a_stop_ends_the_ranks(tmp_path):
    stop = Cancellation()
    with pytest.raises(Stopped):
        train(
            "faults:stay",
            tmp_path,
            env={"MARK": tmp_path},
            requests=Requests((stop,)),
            sink=lambda *_: (tmp_path / "running").exists() and stop.request(),
            retries=3,
            grace_seconds=600,  # Ranks that never ask should_stop() do not get this grace.
        )
    assert eventually(lambda: not marked(tmp_path), 10)


def test_a_wait_says_once_what_it_is_for_and_names_that_at_its_deadline(shorten):
    shorten(announce_wait=0)
    said = []
    waiter = Waiter(lambda: False, said.append).limited_to(0.3)
    waiter.reason = "a GPU"
    with pytest.raises(PlacementError, match=r"placement_timeout_seconds=0\.3, waiting for a GPU"):
        waiter.until(time.sleep)
    assert said == ["a GPU"]
