"""Nodes of a standing cluster die, are cut off, are drained, and are added."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from processes import BIN, SUPPORT, TARGETS, eventually, marked, python
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray_cluster import Cluster, needs_namespaces
from sim import needs_sim
from tables import rows

from flows import train_on_gpus as train
from prefect_gpusafe import GPUSafeTaskRunner, list_checkpoints

pytestmark = [needs_sim, needs_namespaces, pytest.mark.timeout(420)]


@pytest.fixture(scope="module")
def cluster(api, tmp_path_factory):
    """The head has no GPU. Each test adds the nodes that it ruins."""
    with Cluster(tmp_path_factory.mktemp("cluster"), 79) as cluster:
        cluster.start(1, 0)
        cluster.start(2, 1)
        with GPUSafeTaskRunner(cluster.client, {"runtime_env": {"working_dir": None}}):
            yield cluster


def nodes_of(ran):
    return [row["Node"] for row in rows(ran.artifacts["devices"])]


def test_after_a_node_dies_the_gang_waits_for_another_and_loses_only_the_step_under_way(cluster, tmp_path):
    cluster.start(3, 1)
    with ThreadPoolExecutor() as pool:
        plan = [(9, 1, "from outside")]
        running = pool.submit(train, "lost_nodes:learn", plan, kwargs={"folder": tmp_path}, workers=2)
        eventually((tmp_path / "waiting").exists, 120)
        cluster.kill(3)
        cluster.start(4, 1)
        ran = running.result()
    assert ran.result[1] == 8, "The last save was at step 2."
    assert rows(ran.artifacts["attempts"])[0]["Cause"].startswith(f"Lost node {cluster.address(3)}")
    assert nodes_of(ran) == [cluster.address(2), cluster.address(4)]


@pytest.mark.long
def test_the_survivors_of_a_partition_cannot_touch_the_next_attempts_checkpoints(cluster, tmp_path):
    cluster.start(5, 1, '--resources={"here": 1}')
    with ThreadPoolExecutor() as pool:
        options = {"resources": {"here": 1}, "retries": 1, "keep_checkpoints": 1, "env": {"MARK": tmp_path}}
        running = pool.submit(train, "faults:save_and_wait", tmp_path, **options)
        eventually((tmp_path / "running-1-0").exists, 120)
        cluster.unplug(5)  # its rank still reaches the storage
        cluster.start(6, 1, '--resources={"here": 1}')
        eventually((tmp_path / "running-2-0").exists, 120)
        survivor = (tmp_path / "running-1-0").stat().st_mtime
        eventually(lambda: (tmp_path / "running-1-0").stat().st_mtime > survivor)
        (tmp_path / "finish-2").touch()
        ran = running.result()
    assert rows(ran.artifacts["attempts"])[0]["Cause"].startswith(f"Lost node {cluster.address(5)}")
    assert (ran.result[1].path / "attempt").read_text() == "2"
    assert list_checkpoints(flow_run_id=ran.state.state_details.flow_run_id)[0] == ran.result[1]
    eventually(lambda: not marked(tmp_path), 120)  # the cut-off node gives up by itself


@pytest.mark.long
def test_a_draining_node_gets_a_last_save_and_the_gang_moves_without_a_retry(cluster, tmp_path):
    cluster.start(7, 2, '--resources={"spot": 2}')
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, "faults:obedient", tmp_path, workers=2, resources={"spot": 1})
        eventually((tmp_path / "running-1").exists, 120)
        [node] = [node["NodeID"] for node in ray.nodes() if node["NodeManagerAddress"] == cluster.address(7)]
        drain = "drain-node", "--address", cluster.head, "--node-id", node, "--reason", "DRAIN_NODE_REASON_PREEMPTION"
        python(BIN / "ray", *drain, "--reason-message", "test", "--deadline-remaining-seconds", 600)
        (tmp_path / "finish").touch()
        cluster.start(8, 2, '--resources={"spot": 2}')
        ran = running.result()
    [step], [same] = ran.result
    assert step == same
    first, second = rows(ran.artifacts["attempts"])
    assert (first["Cause"], second["Resumed from"]) == (f"Ray is draining node {cluster.address(7)}.", f"step {step}")
    assert nodes_of(ran) == [cluster.address(8)] * 2


@pytest.mark.parametrize(("version", "busy"), [("1", False), ("2", False), ("1", True), ("2", True)])
@pytest.mark.long
def test_a_cluster_that_is_too_small_or_busy_is_grown_by_its_autoscaler(api, tmp_path, version, busy):
    """Ray's own fake provider starts the new node, within the namespaces of the head."""
    of_head = {"special": 1} if busy else {}
    kinds = {
        "ray.head.default": {"resources": {"CPU": 4} | of_head, "node_config": {}, "max_workers": 0},
        "special": {
            "resources": {"CPU": 2, "special": 1, "object_store_memory": 10**8},
            "node_config": {},
            "max_workers": 1,
        },
    }
    provider = {
        "type": "external",
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
    }
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    config = {"cluster_name": "fake", "max_workers": 1, "provider": provider, "available_node_types": kinds, "auth": {}}
    config |= {"head_node_type": "ray.head.default", "idle_timeout_minutes": 5, "upscaling_speed": 1, "file_mounts": {}}
    commands = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"
    config |= {f"{name}_commands": [] for name in commands} | {"cluster_synced_files": []}
    env = {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": str(int(version == "2")),
    }
    if version == "2":
        head = FAKE_HEAD_NODE_ID
        config["provider"] |= {"launch_multiple": True, "head_node_id": head}
        env |= {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
    (tmp_path / "config.json").write_text(json.dumps(config))
    code = """if True:
        import sys, flows, prefect_gpusafe, ray
        with prefect_gpusafe.GPUSafeTaskRunner(sys.argv[1], {"runtime_env": {"working_dir": None}}):
            if "special" in ray.cluster_resources():
                assert ray.util.placement_group([{"special": 1}]).wait(30)
            print(flows.train("jobs:scale", 4, resources={"special": 1}).result)
    """
    with Cluster(tmp_path, 80) as scaling:
        scaling.start(
            1, 0, f"--autoscaling-config={tmp_path}/config.json", f"--resources={json.dumps(of_head)}", env=env
        )
        variables = {
            "PYTHONPATH": f"{SUPPORT}:{TARGETS}",
            "PREFECT_API_URL": f"http://{scaling.address(254)}:{api.port}/api",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        }
        done = python("-c", code, scaling.head, prefix=scaling.inside(1), env=variables)
    assert "40" in done.stdout.splitlines()  # The autoscaler's notices may follow it.
