"""Records what a release stores, for the tests of later ones: tests/loopback python tests/stored/record.py FOLDER

Run it with that release installed, and under tests/simgpu with 2 GPUs. It writes the results that Prefect pickles, the
checkpoint folders of CALLS, and for each of TRAININGS a checkpoint and the weights of an undisturbed run.
"""

import json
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
    "Checkpoint-with-parameters": safe.Checkpoint(7, CHECKPOINT.uri, {"loss": 0.25}, {"lr": 0.1, "name": "é"}),
    "Usage": safe.Usage({"start": 1.5, "training": 90.0, "saving": 0.25}, {0: 97.5, 1: 60.0}, [1]),
    "Rehearsal": safe.Rehearsal(["a difference"], ["a doubt"], 20, 3),
}
# For each task name: its options, and the arguments of jobs:count_calls.
CALLS = {
    "plain": ({}, ("text", 1, 0.5, None, {"b": [1, 2], "a": {3, 4}}), {"lr": 0.1}),
    "objects": ({"workers": 2}, (CHECKPOINT, np.arange(6.0).reshape(2, 3), Path("/data")), {}),
    "variables": ({"env": {"SEED": 1, "HF_TOKEN": "hf_abcdefgh", "DATA_KEY": "datasets/cats"}}, (), {}),
}
# For each checkpoint key: the target, its arguments, the GPUs of each of its 2 ranks, and the step of the checkpoint.
TRAININGS = {
    "ddp": ("released:loop", {"wrapper": "ddp"}, 0, 6),
    "ddp-on-gpus": ("released:loop", {"wrapper": "ddp"}, 1, 6),
    "fsdp": ("released:loop", {"wrapper": "fsdp"}, 0, 6),
    "pending-gradients": ("released:loop", {"wrapper": "ddp", "accumulate": 3}, 0, 7),
    "own-loader": ("released:own_loader", {"outer": "epochs"}, 0, 6),
    "own-loader-at-its-end": ("released:own_loader", {"outer": "epochs"}, 0, 8),
    "while-loop": ("released:own_loader", {"outer": "while"}, 0, 10),
    "trainer": ("released:trainer", {}, 0, 8),
    "lightning": ("released:lightning_fit", {}, 0, 8),
}


def train(name, key, **more):
    """Within a flow: the final state of one of TRAININGS, under this checkpoint key."""
    target, arguments, gpus, _ = TRAININGS[name]
    task = safe.gpu_task(target, workers=2, gpus_per_worker=gpus, checkpoint_key=key, keep_checkpoints=1)
    return task(**arguments, **more, return_state=True)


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

    weights = {}
    with tempfile.TemporaryDirectory() as storage:

        @flow(task_runner=safe.GPUSafeTaskRunner(init_kwargs={"num_cpus": 4}, storage=storage))
        def recording():
            for name, value in RESULTS.items():
                options = {"result_storage": Path(storage, "results"), "result_storage_key": f"{name}.json"}
                task(lambda value=value: {"value": value}, name=name, persist_result=True, **options)()
            call_all()
            for name, (*_, step) in TRAININGS.items():
                if name == "pending-gradients":  # Only layout 1 could be resumed from there.
                    continue
                weights[name] = train(name, f"undisturbed-{name}").result()[1]
                assert "on purpose" in train(name, name, fail_after=step).message
                shutil.copytree(Path(storage, "keys", name), folder / "keys" / name)
                assert train(name, name).result()[1] == weights[name]
            return runtime.flow_run.id

        shutil.copytree(Path(storage, recording()), folder / "flow-run")
        shutil.copytree(Path(storage, "results"), folder / "results")
    (folder / "weights.json").write_text(json.dumps(weights))


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "targets"))
    record(Path(sys.argv[1]))
