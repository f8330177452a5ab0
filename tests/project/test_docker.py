"""A deployment's run in containers of a real Docker engine, with an embedded Ray."""

import os
import uuid

import local
import pytest
from engine import BORROWED, IMAGE, engine, needs_docker
from processes import BIN, ROOT, TARGETS, eventually

from flows import request
from prefect_gpusafe import list_checkpoints

pytestmark = [pytest.mark.long, needs_docker, pytest.mark.timeout(900)]

FLOW = """
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

@flow(task_runner=GPUSafeTaskRunner())
def in_docker():
    gpu_task("loops:learn_slowly", gpus_per_worker=0, preload=[]).submit("/data").result()
"""


def test_a_run_through_docker_stop_and_docker_kill_ends_with_the_same_weights(api, tmp_path):
    (calm := tmp_path / "calm").mkdir()
    assert local.train("loops:learn_slowly", calm).result is None
    (data := tmp_path / "data").mkdir()
    (data / "mine.py").write_text(FLOW)
    (data / "slow").touch()
    place = {
        "entrypoint": "mine.py:in_docker",
        "path": "/data",
        "flow_id": request("POST", "flows/", name="docker")["id"],
    }
    deployment = request("POST", "deployments/", name=str(uuid.uuid4()), **place)["id"]
    run = request("POST", f"deployments/{deployment}/create_flow_run")["id"]
    env = {name: value for name, value in os.environ.items() if name.startswith(("RAY_", "GLOO_", "DO_NOT", "HOME"))}
    env |= {"PREFECT_API_URL": api.url, "PREFECT_GPUSAFE_STORAGE": "/data/checkpoints", "PREFECT_HOME": "/tmp/prefect"}
    env |= {"PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR": "reschedule", "PYTHONPATH": f"{ROOT}:{TARGETS}"}
    volumes = BORROWED | {str(data): {"bind": "/data"}, env["HOME"]: {"bind": env["HOME"]}}

    def read(name):
        return int((data / name).read_text()) if (data / name).exists() else 0

    with engine(tmp_path / "engine.log") as client:

        def start():
            command = [str(BIN / "prefect"), "flow-run", "execute", run]
            options = {"environment": env, "volumes": volumes, "network_mode": "host", "init": True, "shm_size": "1g"}
            return client.containers.run(IMAGE, command, detach=True, working_dir="/data", **options)

        def until_past(step, container):
            eventually(lambda: read("step") > step or container.reload() or container.status == "exited", 240)
            assert read("step") > step, container.logs().decode()

        until_past(5, container := start())
        container.stop(timeout=60)
        stopped_at = read("step")
        assert list_checkpoints(data / "checkpoints")[0].step == stopped_at, "The last save has lost no step."
        assert request("GET", f"flow_runs/{run}")["state_name"] == "AwaitingRetry"

        until_past(stopped_at + 30, container := start())
        assert read("restored") == stopped_at
        container.kill()
        for state in ("CRASHED", "SCHEDULED"):  # as the worker and the automations would
            request("POST", f"flow_runs/{run}/set_state", state={"type": state}, force=True)

        (data / "slow").unlink()
        (container := start()).wait(timeout=300)
        assert request("GET", f"flow_runs/{run}")["state_name"] == "Completed", container.logs().decode()
    assert read("restored") > stopped_at
    assert (data / "weights").read_text() == (calm / "weights").read_text()
