"""Real ranks meet signals, bad checkpoints and things that never end, over the local transport."""

import ctypes
import os

import pytest
from local import train
from processes import eventually, marked, node_process
from tables import rows

from prefect_gpusafe import StorageError
from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.controller import events
from prefect_gpusafe.protocol import messages

pytestmark = pytest.mark.slow


def test_ranks_behave_like_plain_python(tmp_path, shorten):
    shorten(failed_exit_handlers=1)
    ran = train("night:like_plain_python", tmp_path, workers=2, retries=1)
    assert ran.result == (0.1, 2)
    assert (tmp_path / "closed").exists()
    assert [row["Outcome"] for row in rows(ran.artifacts["attempts"])] == ["failed", *["preempted"] * 2, "succeeded"]
    [error] = [record["message"] for record in ran.records if record["level"] == 40]
    assert "rank 1 on node 127.0.0.1 raised OSError: the last save failed" in error
    assert "the last save failed" in ran.artifacts["attempts"]


def test_sigterm_to_every_process_of_a_node_is_a_preemption():
    assert train("night:terminates_the_node").result == 1


def test_a_checkpoint_that_fails_every_attempt_is_passed_over_and_neither_is_deleted():
    ran = train("night:saves_poison", [3], retries=3, keep_checkpoints=3)
    assert ran.result == 2
    assert list(ran.resumed.values())[-2:] == [3, 2]
    [passed] = ran.of_kind(events.CheckpointPassedOver)
    assert os.path.isdir(passed.uri)
    assert [stored.step for stored in ran.kept] == [7, 6, 5, 2]


def test_where_all_checkpoints_fail_none_is_given_up_for_a_fresh_start():
    ran = train("night:saves_poison", [1, 2, 3], retries=7)
    assert [event.offered.step for event in ran.of_kind(events.Launching)[1:]] == [3, 3, 2, 2, 1, 1, 3]


def test_bursts_of_writing_do_not_hide_a_hang(tmp_path):
    assert "No progress" in str(train("night:hangs_beside_a_writer", tmp_path, stall_timeout_seconds=4).error)


@pytest.mark.parametrize(("code", "forks"), [("import night; night.large_operation()", False), ("import numpy", True)])
def test_ranks_are_not_forked_beside_a_native_thread_pool(project, code, forks):
    env = {"PYTHONPATH": f"{project('site/eager_pool.py', code).parent}:{os.path.dirname(__file__)}/../targets"}
    ran = train("night:large_operation", cpus_per_worker=2, preload="eager_pool", env=env)
    assert ran.result
    assert ran.of_kind(messages.Ready)[0].safe_to_fork == forks


def test_a_killed_rank_and_its_data_loader_leave_no_shared_memory(tmp_path):
    assert train("night:leaves_shared_memory", tmp_path / "names", retries=1).result == []


def test_an_upload_that_never_ends_fails_its_attempt_and_the_next_one_saves(tmp_path, shorten):
    shorten(storage_stall=3)
    ran = train("night:uploads_for_ever", tmp_path, retries=1)
    assert ran.result == 2
    assert isinstance(ran.errors[0], StorageError)
    assert "no byte has moved" in str(ran.errors[0])


def test_a_process_that_cannot_be_killed_does_not_keep_the_attempt_from_ending(tmp_path, shorten):
    """A tracer that does not answer holds a process in the middle of its death, as a stuck driver does."""
    shorten(unkillable=1, close_node=1)
    seize, stop_at_exit, traced = 0x4206, 0x40, []

    def trace(event, controller):
        if isinstance(event, messages.Began) and not traced:
            traced.append(node_process(tmp_path, "launcher").children()[-1])
            assert ctypes.CDLL(None).ptrace(seize, traced[0].pid, 0, stop_at_exit) == 0

    ran = train("faults:in_turn", ["all_hang"], stall_timeout_seconds=2, env={"MARK": tmp_path}, sink=trace)
    assert ran.warnings_about("127.0.0.1", traced[0].pid) == 1
    ctypes.CDLL(None).ptrace(17, traced[0].pid, 0, 0)  # PTRACE_DETACH
    assert eventually(lambda: not marked(tmp_path), 10)


@pytest.mark.long
def test_an_elastic_gang_shrinks_and_grows_without_a_retry_to_the_weights_of_an_undisturbed_run(tmp_path, shorten):
    shorten(growth_check=0.5)
    cluster = LocalCluster(nodes=2, cpus=3)
    large, spare = cluster.alive
    small = type(spare)(spare.id, spare.address, spare.resources | {"CPU": 2})
    cluster.alive = [small]

    def change(event, controller):
        if isinstance(event, messages.Reports) and cluster.alive == [small] and not sizes[1:]:
            cluster.alive = [small, large]
        if isinstance(event, events.Placed):
            sizes.append(len(event.ranks))
        if isinstance(event, messages.Reports) and sizes == [2, 3] and large in cluster.alive:
            cluster.alive = [small]
            (tmp_path / "fast").touch()
            node_process(tmp_path, "launcher").kill()

    sizes = []
    ran = train(
        "night:regression",
        tmp_path,
        kwargs={"slow": True},
        workers=(1, 3),
        cluster=cluster,
        sink=change,
        env={"MARK": tmp_path},
    )
    assert sizes == [2, 3, 2]
    assert [(event.before, event.after) for event in ran.of_kind(events.Resized)] == [(2, 3), (3, 2)]
    assert not ran.errors
    assert ran.result[0] == pytest.approx(train("night:regression", tmp_path, workers=(1, 3)).result[0], abs=1e-12)
    assert ran.result[0] != pytest.approx(train("night:regression", tmp_path, workers=3).result[0], abs=1e-6)
