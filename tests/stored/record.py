"""Records what a release stores, for the tests of later ones: tests/loopback python tests/stored/record.py FOLDER

Run it with that release installed. It writes the results that Prefect pickles, and the checkpoint folders of CALLS.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import prefect_gpusafe as safe

CHECKPOINT = safe.Checkpoint(7, "s3://bucket/keys/kept/00000007-0123456789ab", {"loss": 0.25, "note": "é"})
RESULTS = {
    "Checkpoint": CHECKPOINT,
    "ScriptResult": safe.ScriptResult("s3://bucket/keys/kept/files", CHECKPOINT),
    "GPUSafeError": safe.GPUSafeError("any", retryable=True),
    "PayloadError": safe.PayloadError("payload"),
    "PlacementError": safe.PlacementError("placement", retryable=True),
    "DeviceError": safe.DeviceError("device"),
    "StorageError": safe.StorageError("storage", retryable=True),
    "RankError": safe.RankError("rank", rank=1, remote_type="KeyError", remote_traceback="Traceback"),
}
# For each task name: its options, and the arguments of jobs:count_calls.
CALLS = {
    "plain": ({}, ("text", 1, 0.5, None, {"b": [1, 2], "a": {3, 4}}), {"lr": 0.1}),
    "objects": ({"workers": 2}, (CHECKPOINT, np.arange(6.0).reshape(2, 3), Path("/data")), {}),
    "variables": ({"env": {"SEED": 1, "HF_TOKEN": "hf_abcdefgh", "DATA_KEY": "datasets/cats"}}, (), {}),
}


def call_all():
    """Within a flow: the step from which each of CALLS resumed."""
    futures = {
        name: safe.gpu_task("jobs:count_calls", name=name, gpus_per_worker=0, preload=[], **options).submit(
            *args, **kwargs
        )
        for name, (options, args, kwargs) in CALLS.items()
    }
    return {name: future.result() for name, future in futures.items()}


def record(folder):
    from prefect import flow, runtime, task

    with tempfile.TemporaryDirectory() as storage:

        @flow(task_runner=safe.GPUSafeTaskRunner(init_kwargs={"num_cpus": 4}, storage=storage))
        def recording():
            for name, value in RESULTS.items():
                options = {"result_storage": Path(storage, "results"), "result_storage_key": f"{name}.json"}
                task(lambda value=value: {"value": value}, name=name, persist_result=True, **options)()
            call_all()
            return runtime.flow_run.id

        shutil.copytree(Path(storage, recording()), folder / "flow-run")
        shutil.copytree(Path(storage, "results"), folder / "results")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "targets"))
    record(Path(sys.argv[1]))
