"""The shipped flow, through three nights in which its process is killed at each stage."""

import json
import os
import shutil
import signal
import uuid

import pyarrow.parquet as pq
import pytest
import ray
from processes import BIN, ROOT, background

from flows import request
from prefect_gpusafe import list_checkpoints

# The flow's process kills itself when it comes to a stage, or within the training.
KILLED = """
import os, signal, threading, time
import retrain as shipped
from prefect_gpusafe import list_checkpoints

def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)

def die_after_a_save():
    while not list_checkpoints(flow_run_id=os.environ["PREFECT__FLOW_RUN_ID"]):
        time.sleep(0.05)
    die()

stage = os.environ.get("STAGE")  # Ray's workers import this file too.
if stage == "within the training":
    threading.Thread(target=die_after_a_save, daemon=True).start()
elif stage == "end":
    shipped.print = die
elif stage == "prune":
    shipped.prune = die
elif stage:
    task = getattr(shipped, stage)
    task.submit = task.with_options = die
retrain = shipped.retrain
"""
STAGES = [["train", "within the training", "prune"], ["prepare", "evaluate", "end"], ["score", "promote"]]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_night_that_is_killed_at_any_stage_neither_trains_anew_nor_promotes_twice(cpus, project, tmp_path):
    project("killed.py", KILLED)
    shutil.copytree(ROOT / "flows", tmp_path, dirs_exist_ok=True)
    models, storage, current = tmp_path / "models", tmp_path / "storage", tmp_path / "models" / "digits.pt"
    place = {"entrypoint": "killed.py:retrain", "path": str(tmp_path)}
    place["flow_id"] = request("POST", "flows/", name="retrain")["id"]
    deployment = request("POST", "deployments/", name=str(uuid.uuid4()), **place)["id"]
    env = os.environ | {"PREFECT_GPUSAFE_STORAGE": str(storage)}
    env["PREFECT_GPUSAFE_ADDRESS"] = ray.get_runtime_context().gcs_address

    def run(run_id, stage):
        request("POST", f"flow_runs/{run_id}/set_state", state={"type": "SCHEDULED"}, force=True)
        variables = env | {"STAGE": stage, "PREFECT__FLOW_RUN_ID": run_id}
        with background(BIN / "python", "-m", "prefect.engine", log=tmp_path / "log", env=variables) as process:
            assert process.wait(400) == (-signal.SIGKILL if stage else 0), (tmp_path / "log").read_text()[-5000:]

    def version():
        return current.exists() and (current.stat().st_ino, current.stat().st_mtime_ns)

    nights = []
    for number, stages in enumerate(STAGES):
        parameters = {"epochs": 4, "lr": 3e-3 / (number + 1), "models": str(models), "keep_nights": 2}
        nights.append(
            run_id := request("POST", f"deployments/{deployment}/create_flow_run", parameters=parameters)["id"]
        )
        versions, finals = [version()], set()
        for stage in (*stages, ""):
            run(run_id, stage)
            versions.append(version())
            saved = list_checkpoints(storage, task="train-digits", flow_run_id=run_id)
            finals |= {saved[0].uri} if stage not in ("prepare", "train", "within the training") else set()
        assert len(finals) == 1, "Once it has finished, the training is never repeated."
        assert len(list((storage / run_id).glob("train-digits-*"))) == 1, "Each rerun makes the same call."
        assert not list((storage / run_id).glob("*/claim-*")), "No killed try's lease keeps the night from pruning."
        assert len(set(versions)) <= 2, "It promotes once at most."
        assert sorted(map(bool, versions)) == list(map(bool, versions)), "The promoted model is never lost."
        assert (models / "nights" / run_id / "promoted.pt").exists() == bool(number), "Later nights start warm."
        assert len(json.loads((models / "nights" / run_id / "partitions.json").read_text())) == 9 + number

    assert {saved.flow_run_id for saved in list_checkpoints(storage, task="train-digits")} == set(nights[1:])
    rows = pq.read_table(sorted(models.glob("data/part-*")))["id"].to_pylist()
    assert pq.read_table(sorted(models.glob("predictions/part-*")))["id"].to_pylist() == rows
