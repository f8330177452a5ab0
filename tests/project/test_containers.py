"""The deployments for containers, built by Prefect's own workers' classes, and a flow whose container goes."""

import asyncio
import json
import os
import re
import shlex
import shutil
import tempfile
import tomllib
import uuid
from types import SimpleNamespace

import pytest
import ray
import yaml
from docker.models.containers import _create_container_args
from kube import api_server
from prefect.client.orchestration import get_client
from prefect_docker.worker import DockerWorker
from prefect_kubernetes.worker import KubernetesWorker
from processes import BIN, ROOT, TARGETS, background, eventually, needs_conda, python

from flows import request
from prefect_gpusafe import list_checkpoints
from prefect_gpusafe.common.timeouts import TIMEOUTS
from prefect_gpusafe.flow.settings import is_whole_disk, mount_of, read_mounts, vanishing_place
from prefect_gpusafe.task.options import TaskOptions

SHIPPED = ROOT / "deployments" / "containers"
IMAGE = "nightly:1"
MOUNTS = rf"""
1 0 0:50 / / rw,relatime master:1 - overlay overlay rw,lowerdir=/a
2 1 0:51 / /dev/shm rw - tmpfs shm rw
3 1 8:1 /var/lib/docker/volumes/gpusafe-data/_data /data rw shared:2 master:3 - ext4 /dev/sda1 rw
4 1 8:1 /var/lib/docker/volumes/{"0a" * 32}/_data /anonymous rw - ext4 /dev/sda1 rw
5 3 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/cache /data/cache rw - ext4 /dev/sda1 rw
6 1 0:52 / /my\040models rw - tmpfs none rw
7 6 0:53 / /my\040models rw - nfs4 server:/models rw
""".strip()


@pytest.mark.parametrize(
    ("storage", "place"),
    [
        ("/root/.prefect/gpusafe", "in the container's own file system"),
        ("/database", "in the container's own file system"),
        ("/dev/shm/runs", "in memory"),
        ("/anonymous", "on an anonymous Docker volume"),
        ("/data/cache/runs", "on an emptyDir volume"),
        ("/data/runs", None),
        ("/my models/runs", None),
    ],
)
def test_a_storage_is_judged_by_its_mount(storage, place):
    assert vanishing_place(mount_of(storage, read_mounts(MOUNTS))) == place


def test_a_machine_with_a_disk_of_its_own_is_no_container():
    assert is_whole_disk(mount_of("/", read_mounts("1 0 254:0 / / rw - ext4 /dev/root rw")))
    assert not is_whole_disk(mount_of("/", read_mounts(MOUNTS)))


@pytest.fixture(scope="module")
def jobs(api, tmp_path_factory):
    """Each deployment's job, as its worker would hand it to the engine."""
    templates = {
        "docker": DockerWorker.get_default_base_job_template(),
        "kubernetes": json.loads((SHIPPED / "job-template.json").read_text()),
    }
    for name, template in templates.items():
        request("POST", "work_pools/", name=name, type=name, base_job_template=template)
    clone = tmp_path_factory.mktemp("clone")
    for folder in ("flows", "deployments"):
        shutil.copytree(ROOT / folder, clone / folder)
    deploy = "--no-prompt", "deploy", "--all", "--prefect-file", "deployments/containers/prefect.yaml"
    python(BIN / "prefect", *deploy, cwd=clone, env={"IMAGE": IMAGE})

    def job(name, worker):
        with get_client(sync_client=True) as client:
            deployment = client.read_deployment_by_name(f"retrain/{name}")
            run = client.read_flow_run(request("POST", f"deployments/{deployment.id}/create_flow_run")["id"])
            request("DELETE", f"deployments/{deployment.id}")
        template = templates[deployment.work_pool_name]
        configuration = asyncio.run(
            worker.job_configuration.from_template_and_values(template, deployment.job_variables)
        )
        configuration.prepare_for_flow_run(run, deployment)
        assert (deployment.tags, deployment.parameters["models"]) == (["gpusafe"], "/data/models")
        return configuration

    workers = {"docker": DockerWorker, "kubernetes": KubernetesWorker, "kuberay": KubernetesWorker}
    return {name: job(name, worker) for name, worker in workers.items()}


def test_the_docker_job_has_gpus_shared_memory_a_lasting_storage_and_its_secrets(jobs):
    engine = SimpleNamespace(version=lambda: {"Version": "27.0.0"})
    settings = DockerWorker._build_container_settings(None, engine, jobs["docker"])
    created = _create_container_args(settings | {"version": "1.46"})
    host, env = created["host_config"], created["environment"]
    assert created["image"] == IMAGE
    assert (host["DeviceRequests"][0]["Count"], host["DeviceRequests"][0]["Capabilities"]) == (-1, [["gpu"]])
    assert (host["ShmSize"], host["Ulimits"][0]["Soft"]) == (16 << 30, -1)
    assert host["Binds"] == ["gpusafe-data:/data", "/etc/gpusafe/secrets:/run/secrets:ro"]
    assert env["PREFECT_GPUSAFE_STORAGE"].startswith("/data/")
    assert env["PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"] == "reschedule"


def volumes_of(pod):
    """By where the pod's one container mounts them."""
    by_name = {volume["name"]: volume for volume in pod["volumes"]}
    return {mount["mountPath"]: by_name[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}


def variables_of(pod):
    return {
        variable["name"]: variable.get("value") or variable["valueFrom"] for variable in pod["containers"][0]["env"]
    }


@pytest.mark.parametrize(("name", "gpus"), [("kubernetes", 2), ("kuberay", 0)])
def test_a_kubernetes_job_has_them_too_and_time_for_a_last_save(jobs, name, gpus):
    assert "{{" not in json.dumps(jobs[name].job_manifest)
    pod = jobs[name].job_manifest["spec"]["template"]["spec"]
    [container], env, volumes = pod["containers"], variables_of(pod), volumes_of(pod)
    assert (container["image"], container["args"]) == (IMAGE, ["prefect", "flow-run", "execute"])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == gpus
    assert container["envFrom"] == [{"secretRef": {"name": "gpusafe"}}]
    assert volumes["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert "persistentVolumeClaim" in volumes[os.path.dirname(env["PREFECT_GPUSAFE_STORAGE"])]
    assert env["PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"] == "reschedule"
    assert pod["terminationGracePeriodSeconds"] > TIMEOUTS.after_sigterm + TIMEOUTS.deliver_logs


def test_the_ray_cluster_fits_the_job_that_joins_it(jobs):
    cluster = yaml.safe_load((SHIPPED / "raycluster.yaml").read_text())
    job = jobs["kuberay"].job_manifest["spec"]["template"]["spec"]
    groups = cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]
    head, worker = (group["template"]["spec"] for group in groups)
    assert variables_of(job)["PREFECT_GPUSAFE_ADDRESS"] == f"ray://{cluster['metadata']['name']}-head-svc:10001"
    for pod in (head, worker):
        assert volumes_of(pod)["/data"] == volumes_of(job)["/data"]
        assert pod["containers"][0]["envFrom"] == job["containers"][0]["envFrom"]
        assert variables_of(pod)["RAY_AUTH_MODE"] == variables_of(job)["RAY_AUTH_MODE"]
    assert variables_of(worker)["RAY_AUTH_TOKEN"]["secretKeyRef"]["name"] == "gpusafe", "for the init container"
    draining = float(variables_of(worker)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert TaskOptions().grace_seconds < draining < worker["terminationGracePeriodSeconds"]


@pytest.mark.long
@needs_conda
def test_a_real_api_server_accepts_the_jobs_and_their_pods_at_the_restricted_level(jobs, tmp_path):
    cluster = yaml.safe_load((SHIPPED / "raycluster.yaml").read_text())["spec"]
    manifests = [jobs[name].job_manifest for name in ("kubernetes", "kuberay")]
    groups = cluster["headGroupSpec"], *cluster["workerGroupSpecs"]
    pods = [manifest["spec"]["template"]["spec"] for manifest in manifests] + [
        group["template"]["spec"] for group in groups
    ]
    with api_server(tmp_path) as client:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        client.post("/api/v1/namespaces", json={"metadata": {"name": "strict", "labels": labels}}).raise_for_status()

        def create(pod):
            return client.post("/api/v1/namespaces/strict/pods", json={"metadata": {"generateName": "p-"}, "spec": pod})

        answers = [client.post("/apis/batch/v1/namespaces/default/jobs", json=manifest) for manifest in manifests]
        assert [answer.text for answer in (*answers, *map(create, pods)) if answer.is_error] == []
        assert "violates PodSecurity" in create(pods[0] | {"securityContext": {}}).text
    assert [bool(pod.get("tolerations")) for pod in pods] == [True, False, False, True]


def test_the_dockerfile_copies_what_exists_and_installs_extras_that_do():
    text, project = (
        (SHIPPED / "Dockerfile").read_text(),
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
    )
    copied = [name for line in re.findall("^COPY (.*)", text, re.M) for name in shlex.split(line)[:-1]]
    assert {project["readme"], "pyproject.toml", "prefect_gpusafe", "flows"} <= set(copied) <= set(os.listdir(ROOT))
    assert set(re.search(r"/src\[(.*)]", text)[1].split(",")) <= project["optional-dependencies"].keys()


FLOW = """
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

@flow(task_runner=GPUSafeTaskRunner())
def in_container(target: str, folder: str):
    gpu_task(target, gpus_per_worker=0, preload=[]).submit(folder).result()
"""


@pytest.fixture
def container(cpus, project, tmp_path):
    """Makes a flow run. It gives the run's id, and a function that starts the run as a container's command does."""

    def create(target, storage, *, outlives):
        project("mine.py", FLOW)
        flow_id = request("POST", "flows/", name="in-container")["id"]
        place = {"entrypoint": "mine.py:in_container", "path": str(tmp_path)}
        deployment = request("POST", "deployments/", name=str(uuid.uuid4()), flow_id=flow_id, **place)["id"]
        parameters = {"target": target, "folder": str(tmp_path)}
        run = request("POST", f"deployments/{deployment}/create_flow_run", parameters=parameters)["id"]
        env = os.environ | {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR": "reschedule",
            "PREFECT_GPUSAFE_ADDRESS": ray.get_runtime_context().gcs_address,
            "PREFECT_GPUSAFE_STORAGE": str(storage),
            "PREFECT_GPUSAFE_STORAGE_OUTLIVES_CONTAINER": str(outlives),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TARGETS), os.environ.get("PYTHONPATH")])),
        }
        return run, lambda: background(BIN / "prefect", "flow-run", "execute", run, log=tmp_path / "log", env=env)

    return create


@pytest.mark.timeout(400)
@pytest.mark.long
def test_an_evicted_flow_saves_and_its_retry_in_a_new_process_says_that_the_checkpoints_are_gone(container, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as storage:
        run, start = container("loops:count", storage, outlives=True)
        with start() as process:
            eventually((tmp_path / "step").exists, 180)
            process.terminate()
            process.wait(60)
        assert [saved.step for saved in list_checkpoints(storage)] == [int((tmp_path / "step").read_text())]
        assert request("GET", f"flow_runs/{run}")["state_name"] == "AwaitingRetry"

    (tmp_path / "step").unlink()
    with start() as process:
        process.wait(180)
    assert "but none is there now" in request("GET", f"flow_runs/{run}")["state"]["message"]
    assert not (tmp_path / "step").exists()


def test_a_deployments_run_does_not_train_towards_a_storage_that_would_vanish(container, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as storage:
        run, start = container("loops:count", storage, outlives=False)
        with start() as process:
            process.wait(180)
    state = request("GET", f"flow_runs/{run}")["state"]
    assert re.search("would vanish with this container, since .* is in memory", state["message"])
    assert (state["type"], (tmp_path / "step").exists()) == ("FAILED", False)
