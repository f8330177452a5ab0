"""A real Prefect server and worker."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import ray
import yaml
from manual import write_examples
from prefect.workers.process import ProcessWorker
from processes import BIN, ROOT, TARGETS, background, eventually, marked
from ray_cluster import Cluster, needs_namespaces
from sim import needs_sim

from flows import all_free, artifacts_of, read, request, task_runs
from prefect_gpusafe import GPUSafeTaskRunner

FLOWS = """
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

@flow(task_runner=GPUSafeTaskRunner(), log_prints=True)
def cloned(target: str, arguments: list, mark: str = ""):
    train = gpu_task(target, workers=2, env={"MARK": mark})
    print("result", train.submit(*arguments).result())

@flow(task_runner=GPUSafeTaskRunner())
def served():
    assert gpu_task("jobs:scale", gpus_per_worker=0).submit(4).result() == 40

if __name__ == "__main__":
    served.serve("now")
"""


def prefect(*arguments, cwd):
    done = subprocess.run([BIN / "prefect", "--no-prompt", *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def start(deployment, **parameters):
    found = request("GET", f"deployments/name/{deployment}")
    return request(
        "POST", f"deployments/{found['id']}/create_flow_run", parameters=parameters, state={"type": "SCHEDULED"}
    )["id"]


def logs_of(run_id):
    return "\n".join(log["message"] for log in read("logs", logs={"flow_run_id": {"any_": [run_id]}}))


def ends_as(run_id, state):
    ends = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
    eventually(lambda: request("GET", f"flow_runs/{run_id}")["state_type"] in ends, 240)
    assert request("GET", f"flow_runs/{run_id}")["state_type"] == state, logs_of(run_id)


@pytest.fixture(scope="module")
def worker(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    request(
        "POST",
        "work_pools/",
        name="gpu",
        type="process",
        base_job_template=ProcessWorker.get_default_base_job_template(),
    )
    env = os.environ | {
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with background(BIN / "prefect", "worker", "start", "--pool", "gpu", log=folder / "log", cwd=folder, env=env):
        yield


@pytest.mark.timeout(420)
@pytest.mark.long
def test_the_nightly_deployment_deploys_from_any_clone_and_the_scheduler_runs_it(worker, tmp_path):
    clone = tmp_path / "a clone"
    for folder in ("flows", "deployments"):
        shutil.copytree(ROOT / folder, clone / folder)
    prefect("deploy", "--all", "--prefect-file", "deployments/prefect.yaml", cwd=clone)
    deployment = request("GET", "deployments/name/retrain/nightly")
    [schedule] = deployment["schedules"]
    assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("0 2 * * *", "UTC")
    assert (deployment["work_pool_name"], deployment["global_concurrency_limit"]) == ("gpu", None)
    assert deployment["parameters"]["start_from"] == "promoted"

    # Night comes early: one more schedule, which fires once. An older Prefect looks at it only once a minute.
    soon = (datetime.now(UTC) + timedelta(seconds=70)).strftime("%Y%m%dT%H%M%S")
    once = {
        "schedule": {"rrule": f"DTSTART:{soon}\nRRULE:FREQ=DAILY;COUNT=1", "timezone": "UTC"},
        "parameters": {"epochs": 3},
    }
    request("PATCH", f"deployments/{deployment['id']}", schedules=[once])
    filters = {"deployments": {"id": {"any_": [deployment["id"]]}}}
    [run] = eventually(lambda: [run for run in read("flow_runs", **filters) if run["parameters"]["epochs"] == 3], 120)
    assert run["auto_scheduled"]
    ends_as(run["id"], "COMPLETED")
    runs = task_runs(run["id"], 6)
    assert set(artifacts_of(runs["train-digits"]["id"])) == {
        "progress",
        "devices",
        "metrics",
        "checkpoints",
        "attempts",
        "usage",
    }
    assert "promoted" in artifacts_of(runs["promote"]["id"])["comparison"]
    assert eventually(lambda: "Held-out accuracy" in logs_of(run["id"]))
    assert list(Path(os.environ["PREFECT_HOME"]).glob(f"gpusafe/{run['id']}/train-*/*/state-0.pt"))


@pytest.mark.long
def test_the_first_night_of_the_manual_deploys_and_trains(worker, project, tmp_path):
    write_examples(page := ROOT / "docs" / "first-night.md", project)
    prefect(*shlex.split(re.search(r"--no-prompt (deploy .*)", page.read_text())[1]), cwd=tmp_path)
    ends_as(run_id := start("nightly/nightly"), "COMPLETED")
    assert list(Path(os.environ["PREFECT_HOME"]).glob(f"gpusafe/{run_id}/train*/*/state-0.pt"))


@needs_sim
@needs_namespaces
@pytest.mark.timeout(600)
@pytest.mark.long
def test_cloned_code_reaches_a_standing_cluster_where_it_is_retried_and_cancelled(worker, tmp_path):
    with Cluster(tmp_path, 81) as cluster:
        cluster.start(1, 2)
        repository = cluster.private / "repository"
        (repository / "flows").mkdir(parents=True)
        (repository / "flows" / "mine.py").write_text(FLOWS)
        for name in ("jobs.py", "faults.py"):
            shutil.copy(TARGETS / name, repository / "flows")
        git = ["git", "-c", "user.name=t", "-c", "user.email=t@t"]
        for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "all"]):
            subprocess.run([*git, *command], cwd=repository, check=True)
        settings = {"PREFECT_GPUSAFE_ADDRESS": cluster.client, "PREFECT_GPUSAFE_STORAGE": str(tmp_path / "storage")}
        env = settings | {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"], "TMPDIR": str(cluster.private)}
        pool = {"name": "gpu", "job_variables": {"env": env, "working_dir": str(cluster.private)}}
        pull = {
            "prefect.deployments.steps.git_clone": {
                "repository": f"file://{repository}",
                "clone_directory_name": "pulled",
            }
        }
        config = {
            "pull": [pull],
            "deployments": [{"name": "git", "entrypoint": "flows/mine.py:cloned", "work_pool": pool}],
        }
        (repository / "prefect.yaml").write_text(yaml.safe_dump(config))
        prefect("deploy", "--all", cwd=repository)

        (crash := tmp_path / "crash").touch()
        run_id = start("cloned/git", target="jobs:count_up", arguments=["name", str(crash)])
        ends_as(run_id, "FAILED")
        crash.unlink()
        request(
            "POST", f"flow_runs/{run_id}/set_state", state={"type": "SCHEDULED", "name": "AwaitingRetry"}, force=True
        )
        ends_as(run_id, "COMPLETED")
        assert eventually(lambda: "result (1, 'name')" in logs_of(run_id))
        assert (tmp_path / "storage" / run_id).is_dir()

        run_id = start("cloned/git", target="faults:stay", arguments=[str(tmp_path)], mark=f"{tmp_path}/ranks")
        eventually((tmp_path / "running").exists, 180)
        assert marked(f"{tmp_path}/ranks")
        request("POST", f"flow_runs/{run_id}/set_state", state={"type": "CANCELLING"})
        ends_as(run_id, "CANCELLED")
        assert task_runs(run_id, 1)["stay"]["state_type"] == "CANCELLED"
        assert eventually(lambda: not marked(f"{tmp_path}/ranks"), 10)
        with GPUSafeTaskRunner(cluster.client, {"runtime_env": {"working_dir": None}}):
            assert ray.cluster_resources()["GPU"] == 2
            assert eventually(all_free, 10)


@pytest.mark.long
def test_a_served_flow_trains(api, project, tmp_path):
    shutil.copy(TARGETS / "jobs.py", tmp_path)
    env = os.environ | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with background(sys.executable, project("mine.py", FLOWS), log=tmp_path / "log", env=env):
        eventually(lambda: read("deployments", deployments={"name": {"any_": ["now"]}}))
        ends_as(start("served/now"), "COMPLETED")
