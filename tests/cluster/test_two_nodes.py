"""A standing cluster of two nodes that lack the user's code, reached through ray:// and from its head."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from prefect import flow, task
from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings
from processes import SUPPORT, TARGETS, eventually, python
from ray_cluster import Cluster, needs_namespaces
from sim import needs_sim, uuid
from tables import rows

from flows import all_free
from flows import train_on_gpus as train
from prefect_gpusafe import GPUSafeTaskRunner, PayloadError, StorageError, gpu_task
from prefect_gpusafe.cluster.cluster import cluster_board
from prefect_gpusafe.cluster.project import ship
from prefect_gpusafe.cluster.ray_private import walk_shipped

pytestmark = [needs_sim, needs_namespaces]


@pytest.fixture(scope="module")
def cluster(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "packages").mkdir()
    (folder / "packages" / "head_only.py").touch()
    with Cluster(folder, 77) as cluster:
        cluster.start(1, 2, env={"PYTHONPATH": str(folder / "packages")})
        cluster.start(2, 2, "--num-gpus=3", env={"NCCL_DEBUG": "node 2's own", "GLOO_SOCKET_IFNAME": "eth0"})
        cluster.api = f"http://{cluster.address(254)}:{api.port}/api"
        yield cluster


@pytest.fixture(scope="class")
def client(cluster):
    project = cluster.private / "project"
    shutil.copytree(TARGETS, project / "lib")
    (project / "needy.py").write_text("import head_only\ndef work(): pass")
    (project / "lib" / "helper_of_tasks.py").write_text("def value(): return 42")
    (project / ".env").write_text("PASSWORD=hunter2")
    (project / ".gitignore").write_text("ignored.py")
    (project / "ignored.py").write_text("def work(): pass")
    (project / "listing.py").write_text("import os\ndef work(): return os.listdir()")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        patch.setattr(sys, "path", [str(project), str(project / "lib"), *(p for p in sys.path if p != str(TARGETS))])
        with GPUSafeTaskRunner(cluster.client):
            yield cluster
            assert eventually(all_free)


class TestThroughRayClient:
    def test_ranks_meet_across_nodes_numbered_node_by_node_with_each_nodes_settings(self, client):
        ranks = train("jobs:describe", workers=4).result
        places = [(rank["node_rank"], rank["local_rank"], rank["uuids"]) for rank in ranks]
        assert places == [(node, local, [uuid(local)]) for node in (0, 1) for local in (0, 1)]
        assert [rank["env"].get("NCCL_DEBUG") for rank in ranks] == [None, None, "node 2's own", "node 2's own"]
        assert {rank["env"]["MASTER_ADDR"] for rank in ranks} == {client.address(1)}
        assert [client.machines[1 + rank["node_rank"]].used_by(rank["pid"]) for rank in ranks] == [{0}, {1}] * 2

    @pytest.mark.long
    def test_a_gang_goes_elsewhere_when_a_node_cannot_give_what_it_declares(self, client):
        client.machines[2].set("0.lost=1")  # That node's third GPU does not exist either.
        try:
            first = ray.util.placement_group([{"GPU": 2, f"node:{client.address(1)}": 0.1}])
            assert first.wait(30)
            log = client.machines[2].log
            before = log.stat().st_size

            def free_the_head_once_node_2_is_tried():
                eventually(lambda: log.stat().st_size > before)
                ray.util.remove_placement_group(first)

            with ThreadPoolExecutor() as pool:
                pool.submit(free_the_head_once_node_2_is_tried)
                ran = train("jobs:describe", workers=2, workers_per_node=2)
        finally:
            client.machines[2].set()
        assert {row["Node"] for row in rows(ran.artifacts["devices"])} == {client.address(1)}
        assert any(client.address(2) in line and "lost" in line for line in ran.logs.splitlines())

    @pytest.mark.long
    def test_a_gpu_that_is_lost_in_mid_run_is_replaced_by_the_spare_and_the_retry_resumes(self, client, tmp_path):
        (crash := tmp_path / "crash").touch()

        def lose_the_gpu(*_):
            client.machines[2].set("0.lost=1")
            crash.unlink()
            return True

        try:
            options = {"workers": 2, "workers_per_node": 1, "retries": 1, "retry_condition_fn": lose_the_gpu}
            ran = train("jobs:count_up", "name", crash, **options)
        finally:
            client.machines[2].set()
        assert ran.result == (1, "name")
        assert [row["UUID"] for row in rows(ran.artifacts["devices"])] == [uuid(0), uuid(1)]

    @pytest.mark.long
    def test_a_package_that_one_node_lacks_is_named_with_the_node(self, client):
        error = train("needy:work", workers=2, workers_per_node=1).error
        assert isinstance(error, PayloadError)
        assert f"node {client.address(2)}: The module 'head_only' is missing" in str(error)

    @pytest.mark.long
    def test_storage_that_the_nodes_do_not_share_is_found_out_before_any_rank_starts(self, client, tmp_path):
        runner = GPUSafeTaskRunner(storage=client.private / "storage")
        error = train("jobs:touch", tmp_path / "ran", runner=runner, retries=1).error
        assert isinstance(error, StorageError)
        assert "This node does not see what the flow process wrote" in str(error)
        assert not (tmp_path / "ran").exists()

    @pytest.mark.long
    def test_ranks_do_not_inherit_the_niceness_of_rays_workers_and_are_shown_on_the_clusters_board(self, client):
        @flow(task_runner=GPUSafeTaskRunner())
        def night():
            future = gpu_task("on_call:describes_its_process", gpus_per_worker=0, preload=[]).submit()
            return eventually(cluster_board().gangs)[0]["task"], future.result()[1]

        assert night() == ("describes_its_process", os.nice(0))

    def test_what_git_ignores_and_dotenv_stay_behind(self, client):
        assert set(train("listing.py:work").result) - {"__pycache__"} == {".gitignore", "lib", "listing.py", "needy.py"}

    @pytest.mark.long
    def test_what_a_task_writes_into_rays_copy_of_the_project_is_kept_in_the_storage(self, client, tmp_path):
        @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path))
        def night():
            gpu_task("wrong:writes_beside_its_code", gpus_per_worker=0, preload=[])("of-a-rank.pt")
            task(lambda: __import__("wrong").writes_beside_its_code("of-a-task.pt")).submit().result()

        with temporary_settings({PREFECT_API_URL: client.api}):
            night()
        assert sorted(file.name for file in tmp_path.glob("*/*/working-files/*")) == ["of-a-rank.pt", "of-a-task.pt"]

    def test_nodes_never_run_other_code_than_the_flow_sees(self, client):
        (client.private / "project" / "listing.py").write_text("def work(): return 'edited'")
        assert "differs from the flow's copy" in str(train("listing:work").error)

    @pytest.mark.long
    def test_ordinary_tasks_find_the_project_too(self, client):
        @flow(task_runner=GPUSafeTaskRunner())
        def ordinary():
            return task(lambda: __import__("helper_of_tasks").value()).submit().result()

        with temporary_settings({PREFECT_API_URL: client.api}):
            assert ordinary() == 42


def test_rays_folder_prefects_home_and_the_storage_stay_behind(project, tmp_path, monkeypatch):
    for name in ("temp [1]/ray/session/log", "home/prefect.db", "runs/weights", "lib/runs/kept.py", "temp [1]/kept.py"):
        project(name)
    project("other/1_ray_pkg_0123.zip")
    monkeypatch.setenv("RAY_TMPDIR", "temp [1]")
    for given in ({}, {"working_dir": "."}):
        with temporary_settings({PREFECT_HOME: tmp_path / "home"}):
            _, runtime_env = ship(given, GPUSafeTaskRunner(storage="runs")._flow_folders())
        shipped = []
        walk_shipped(tmp_path, runtime_env["excludes"], shipped.append)
        files = sorted(str(path.relative_to(tmp_path)) for path in shipped if path.is_file())
        assert files == ["lib/runs/kept.py", "temp [1]/kept.py"]


def test_a_project_over_the_limit_is_refused_before_it_is_read(cluster, project, tmp_path):
    with open(project("data/huge"), "wb") as file:
        file.truncate(10**12)
    with pytest.raises(PayloadError, match="limit of 256 MiB, much of it in 'data'"), GPUSafeTaskRunner(cluster.client):
        pass


@pytest.mark.long
def test_doctor_lists_each_node_and_finds_the_wrong_declaration(cluster):
    command = "-m", "prefect_gpusafe.cli", "doctor", "--address", cluster.head, "--json"
    done = python(*command, prefix=cluster.inside(1), env={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}, check=False)
    head, other = json.loads(done.stdout)["nodes"]
    assert done.returncode == 1
    assert [gpu["uuid"] for gpu in head["gpus"]] == [uuid(0), uuid(1)]
    assert (head["findings"], head["driver"]) == ([], "580.0.0")
    assert (other["declared"], other["seen"]) == (3, 2)
    assert "--num-gpus=2" in other["findings"][0]


@pytest.mark.long
def test_a_small_gang_of_another_process_does_not_overtake_a_large_one(cluster, tmp_path):
    code = """if True:
        import sys, time, flows, prefect_gpusafe
        with prefect_gpusafe.GPUSafeTaskRunner(sys.argv[1], {"runtime_env": {"working_dir": None}}):
            print(flows.train_on_gpus("jobs:describe", placement_timeout_seconds=4).error)
    """
    env = {"PYTHONPATH": f"{SUPPORT}:{TARGETS}", "PREFECT_API_URL": cluster.api}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    runner = GPUSafeTaskRunner(cluster.client, {"runtime_env": {"working_dir": None}})
    with runner, ThreadPoolExecutor() as pool:
        theirs = ray.util.placement_group([{"GPU": 1, f"node:{cluster.address(1)}": 0.1}])
        assert theirs.wait(30)
        large = pool.submit(train, "jobs:describe", workers=4)
        eventually(lambda: any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()))
        small = python("-c", code, cluster.head, prefix=cluster.inside(1), env=env)
        ray.util.remove_placement_group(theirs)
        assert len(large.result().result) == 4
    assert "waiting for 1 x 1 GPU, behind tasks that asked earlier" in small.stdout
