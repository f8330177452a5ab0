"""On a standing cluster of a fixed size: what is waited for and what is not, and a connection that breaks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from prefect import flow
from processes import eventually
from ray_cluster import Cluster, needs_namespaces
from sim import needs_sim
from tables import rows

from flows import train_on_gpus as train
from prefect_gpusafe import GPUSafeTaskRunner, PlacementError, gpu_task
from prefect_gpusafe.cluster.connection import LINK

pytestmark = [needs_sim, needs_namespaces, pytest.mark.long, pytest.mark.timeout(420)]


@pytest.fixture(scope="module")
def cluster(api, tmp_path_factory):
    """As under KubeRay with no autoscaler, each node has an instance id."""
    with Cluster(tmp_path_factory.mktemp("cluster"), 82) as cluster:
        cluster.start(1, 1, "--no-monitor", env={"RAY_CLOUD_INSTANCE_ID": "head-pod"})
        cluster.start(2, 2, env={"RAY_CLOUD_INSTANCE_ID": "worker-pod"})
        with GPUSafeTaskRunner(cluster.client, {"runtime_env": {"working_dir": None}}):
            yield cluster


def test_a_request_that_is_too_large_fails_at_once(cluster):
    error = train("jobs:describe", workers=4).error
    assert isinstance(error, PlacementError)
    assert "but the cluster has 3" in str(error)


def test_a_gang_that_waits_for_one_node_holds_up_nobody_on_another(cluster):
    theirs = ray.util.placement_group([{"GPU": 1, f"node:{cluster.address(2)}": 0.1}])
    assert theirs.wait(30)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(train, "night:own_gpu", gpus_per_worker=2)
        eventually(lambda: any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()))
        small = train("night:own_gpu")
        assert not large.done()
        ray.util.remove_placement_group(theirs)
        assert large.result().result == 0
    assert [row["Node"] for row in rows(small.artifacts["devices"])] == [cluster.address(1)]


def test_after_the_connection_has_broken_another_is_made_and_the_loop_resumes(cluster, tmp_path, shorten):
    shorten(connection_silence=6, reach_cluster=1)
    count = gpu_task("loops:count", preload=[], save_every_seconds=1)

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"))
    def night():
        future, generation = count.submit(tmp_path), LINK.generation
        eventually(lambda: list(tmp_path.glob("storage/*/*/*.json")), 120)
        with cluster.cut_off_from_here():
            eventually(lambda: LINK.generation > generation)
        future.stop()
        return future.result()

    result = night()
    assert result["counted"] == result["step"] >= result["restored"] > 0
