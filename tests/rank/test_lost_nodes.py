"""A lost node costs the work since the last snapshot, whose replica the next node holds."""

import pytest
from local import train
from sim import Machine, needs_sim

from prefect_gpusafe.checkpoints.snapshots import RESCUED
from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.protocol.messages import Resumed

pytestmark = [needs_sim, pytest.mark.slow]


@pytest.fixture(autouse=True)
def machine(tmp_path):
    with Machine(tmp_path, 2).environment():
        yield


def learn(plan=(), nodes=2, ranks_per_node=1, **kwargs):
    """With several ranks on a node, they train on the CPU."""
    cluster = LocalCluster(nodes=nodes, gpus=1, cpus=ranks_per_node)
    options = {"workers": nodes * ranks_per_node, "gpus_per_worker": int(ranks_per_node == 1), "cpus_per_worker": 1}
    return train("lost_nodes:learn", plan, kwargs=kwargs, cluster=cluster, preload=None, **options)


def resumed(ran):
    return [event.step for event in ran.of_kind(Resumed) if event.rank == 0]


@pytest.mark.long
def test_a_torn_or_spoiled_replica_is_never_used_and_without_any_the_work_since_the_last_save_is_lost():
    """The task has no retry, and more losses than max_preemptions, but each comes after progress."""
    plan = [(5, 0, "lost"), (8, 1, "within a transfer"), (10, 0, "a flipped bit"), (11, 1, "lost")]
    ran = learn(plan)
    assert ran.result[0] == learn().result[0]
    assert resumed(ran) == [4, 6, 8, 10]
    assert [stored.step for stored in ran.kept if stored.name.endswith(RESCUED)] == [10, 8, 6, 4]
    assert resumed(learn([(9, 1, "unreplicated")])) == [2]


@pytest.mark.long
def test_shards_go_in_the_background_and_outlast_a_loss_within_their_transfer():
    ran = learn([(6, 1, "lost"), (10, 0, "within a transfer")], kind="fsdp", is_large=True)
    assert ran.result[0] == learn(kind="fsdp").result[0]
    assert resumed(ran) == [5, 8]


@pytest.mark.long
def test_each_rank_of_a_lost_node_is_stored_by_its_twin_on_the_next_one():
    ran = learn([(7, 1, "lost")], nodes=3, ranks_per_node=2)
    assert ran.result == (learn(nodes=3, ranks_per_node=2).result[0], 6)
