"""How the runner starts, joins and shares Ray."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from prefect import flow, task
from prefect.logging import get_run_logger
from prefect.runtime import flow_run
from processes import ISOLATED, TARGETS, eventually, marked, python

from flows import read, task_runs
from prefect_gpusafe import GPUSafeTaskRunner, PlacementError, StorageError, gpu_task

pytestmark = pytest.mark.usefixtures("api")

EMBEDDED = """
import os, time, psutil
from prefect import flow, task
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

@flow(task_runner=GPUSafeTaskRunner())
def embedded():
    task(lambda: None).submit().wait()
    training = gpu_task("jobs:hold", workers=2, gpus_per_worker=0, cpus_per_worker=0).submit("begun", "release")
    while not os.path.exists("begun"):
        time.sleep(0.1)
    print(*{c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"}, file=open("listening", "w"))
    print(*(p.cmdline() for p in psutil.Process().children(recursive=True)), file=open("commands", "w"))
    open("release", "w").close()
    training.result()

embedded()
"""
# A network whose one way out is a dead end that counts. Torch asks the resolver for the name of 127.0.0.1,
# as it does under torchrun, and that query of 48 bytes is dropped uncounted.
DEAD_END = """set -e
ip link set lo up; ip link add out type veth peer name end; ip addr add 10.78.0.1/24 dev out
ip link set out up; ip link set end up; ip route add default via 10.78.0.2
nft 'add table ip t; add chain ip t c { type filter hook output priority 0; }'
nft 'add rule ip t c oif != lo udp dport 53 udp length 48 drop; add rule ip t c oif != lo counter drop'
env -u RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER -u GLOO_SOCKET_IFNAME -u PREFECT_API_URL "$@"
nft list ruleset > counted
"""


@pytest.mark.skipif(not (ISOLATED and shutil.which("nft")), reason="needs a network namespace and nftables")
@pytest.mark.long
def test_an_embedded_ray_listens_on_loopback_and_sends_nothing_out(tmp_path):
    (tmp_path / "flow.py").write_text(EMBEDDED)
    home = tmp_path / "home"
    home.mkdir()
    shutil.copy(os.path.expanduser("~/ray_bootstrap_config.yaml"), home)
    env = {"PYTHONPATH": str(TARGETS), "HOME": str(home), "PREFECT_HOME": str(home / "prefect")}
    env["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "120"
    python("flow.py", prefix=["unshare", "-n", "sh", "-c", DEAD_END, "sh"], cwd=tmp_path, env=env)
    assert set((tmp_path / "listening").read_text().split()) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "counter packets 0 " in (tmp_path / "counted").read_text()
    commands = (tmp_path / "commands").read_text()
    assert "gcs_server" in commands
    assert "dashboard/dashboard.py" not in commands  # the process that would ask the cloud metadata addresses
    assert not list(home.glob(".ray/*"))


@pytest.mark.parametrize("address", ["127.0.0.1:9", "ray://127.0.0.1:9", "http://127.0.0.1:8265", "no-port"])
def test_an_address_with_no_cluster_fails_clearly(address):
    with pytest.raises(PlacementError, match=f"Cannot join Ray at '{address}'"), GPUSafeTaskRunner(address):
        pass
    assert not ray.is_initialized()


@pytest.mark.skipif(not ISOLATED, reason="needs namespaces, to hide the Ray of other tests")
def test_auto_with_no_cluster_does_not_start_one(tmp_path):
    code = "from prefect_gpusafe import GPUSafeTaskRunner\nGPUSafeTaskRunner('auto').__enter__()"
    done = python("-c", code, prefix=["unshare", "-pf", "--mount-proc"], env={"RAY_TMPDIR": str(tmp_path)}, check=False)
    assert "PlacementError: Cannot join Ray at 'auto'" in done.stderr


@pytest.mark.long
def test_concurrent_and_nested_flows_share_one_ray_that_ends_with_the_last(tmp_path):
    first_in, second_in, first_out = (tmp_path / name for name in "abc")
    before, variables = set(psutil.Process().children()), dict(os.environ)

    @task
    def last_words():
        get_run_logger().info("last words")

    @flow(task_runner=GPUSafeTaskRunner())
    def inner():
        return gpu_task("jobs:scale", gpus_per_worker=0).submit(2).result()

    @flow(task_runner=GPUSafeTaskRunner())
    def first():
        first_in.touch()
        assert eventually(second_in.exists)

    @flow(task_runner=GPUSafeTaskRunner())
    def second():
        second_in.touch()
        assert eventually(first_out.exists)  # the flow, and the thread, that started Ray are gone
        with pytest.raises(PlacementError, match="already connected"), GPUSafeTaskRunner("127.0.0.1:9"):
            pass
        result = inner()
        last_words.submit().wait()
        return result, flow_run.id

    starter = threading.Thread(target=first)
    starter.start()
    assert eventually(first_in.exists)
    with ThreadPoolExecutor() as pool:
        later = pool.submit(second)
        starter.join()
        first_out.touch()
        result, run_id = later.result()

    assert result == 20
    assert not ray.is_initialized()
    assert eventually(lambda: set(psutil.Process().children()) <= before)
    assert os.environ.get("RAY_AUTH_TOKEN") == variables.get("RAY_AUTH_TOKEN")
    # Ray has ended right after that task, and yet its state and its log were delivered.
    run = task_runs(run_id, 2)["last_words"]
    assert run["state_type"] == "COMPLETED"
    assert "last words" in [log["message"] for log in read("logs", logs={"task_run_id": {"any_": [run["id"]]}})]


def test_unusable_storage_is_refused_at_once():
    with pytest.raises(StorageError, match="Protocol not known"):
        GPUSafeTaskRunner(storage="nope://x")


@pytest.mark.long
@pytest.mark.parametrize(("shutdown", "survives"), [("ray_private.shutdown", True), ("ray.shutdown", False)])
def test_a_thread_that_drops_object_refs_while_ray_shuts_down_does_not_end_the_process(shutdown, survives):
    code = f"""if True:
        import threading, time, ray
        from prefect_gpusafe.cluster import ray_private

        def drop():
            while refs:
                refs.pop(), time.sleep(0.005)

        ray.init("local", include_dashboard=False)
        refs = [ray.put(number) for number in range(2000)]
        threading.Thread(target=drop, daemon=True).start()
        {shutdown}()
        print("alive")
    """
    assert ("alive" in python("-c", code, check=False).stdout) == survives


@pytest.mark.long
@pytest.mark.skipif(not ISOLATED, reason="needs a process namespace")
@pytest.mark.parametrize(
    ("start", "survives"), [("GPUSafeTaskRunner()", True), ("ray.init('local', include_dashboard=False)", False)]
)
def test_a_flow_process_that_is_a_child_of_process_1_outlives_its_raylet(start, survives):
    code = f"""if True:
        import psutil, ray
        from prefect_gpusafe import GPUSafeTaskRunner

        with {start}:
            [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
            raylet.kill(), raylet.wait()
        print("alive")
    """
    as_service = ["unshare", "-pf", "--mount-proc", "sh", "-c", '"$@"; true', "sh"]
    assert ("alive" in python("-c", code, prefix=as_service).stdout) == survives


@pytest.mark.long
@pytest.mark.parametrize(
    ("start", "starts"), [("GPUSafeTaskRunner()", True), ("ray.init('local', include_dashboard=False)", False)]
)
def test_an_embedded_ray_whose_raylet_dies_at_its_start_is_started_again(start, starts, tmp_path):
    code = f"""if True:
        import threading, time, psutil, ray
        from prefect_gpusafe import GPUSafeTaskRunner

        def kill_the_first_raylet():
            while not (found := [child for child in psutil.Process().children() if child.name() == "raylet"]):
                time.sleep(0.01)
            found[0].kill()

        threading.Thread(target=kill_the_first_raylet).start()
        with {start}:
            print(ray.get(ray.remote(lambda: "works").remote()))
    """
    ran = python("-c", code, check=False, env={"MARK": str(tmp_path)})
    assert "timed out during startup" in ran.stderr
    assert ("works" in ran.stdout) == starts
    assert eventually(lambda: not marked(tmp_path))


SIGNALLED = """
import os, signal, threading, time
import psutil
from prefect_gpusafe import GPUSafeTaskRunner

def signal_while_ray_starts():
    while not any(child.name() == "gcs_server" for child in psutil.Process().children()):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGUSR1)

(sender := threading.Thread(target=signal_while_ray_starts)).start()
with GPUSafeTaskRunner(init_kwargs={"num_gpus": 0}):
    sender.join()
print("survived")
"""


def test_sigusr1_while_ray_starts_does_not_end_the_flow():
    assert python("-c", SIGNALLED).stdout.splitlines()[-1] == "survived"
