"""Real NVIDIA GPUs, NCCL and tensors: `make test-gpu`. The tests use as many GPUs as there are, up to two."""

import json
import signal
import sys

import pynvml
import pytest
import ray
from prefect import flow, task
from processes import TARGETS, background, eventually, python
from sim import Machine
from tables import rows

from flows import train
from prefect_gpusafe import DeviceError, GPUSafeTaskRunner, PayloadError, audit, gpu_script, gpu_task

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus(api):
    with GPUSafeTaskRunner():
        count = int(ray.cluster_resources().get("GPU", 0))
        assert count, "Ray finds no GPU on this machine"
        yield min(count, 2)


def cards():
    pynvml.nvmlInit()
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def contexts():
    return [user.pid for card in cards() for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]


def test_the_simulated_driver_answers_as_the_real_one(tmp_path):
    def answers(*prefix):
        return json.loads(python(TARGETS / "driver_answers.py", prefix=prefix).stdout)

    assert answers(*Machine(tmp_path, len(cards())).prefix) == answers()


def test_audit_passes_counting_and_catches_native_code_after_it(project):
    project("counts.py", "import torch\nassert torch.cuda.device_count()")
    project("starts.py", "import counts, torch\ntorch._C._cuda_init()")
    assert not audit("counts").starts_cuda
    assert audit("starts").call == "native code"


def test_forked_ranks_reduce_real_tensors_over_nccl_and_resume(gpus):
    ran = train("on_gpu:reduce_and_resume", workers=gpus, gpus_per_worker=1, retries=1, preload=None)
    assert len(ran.errors) == 1
    assert ran.result["backend"] == "nccl"
    assert ran.result["sum"] == sum(range(1, gpus + 1))
    assert "ranks start afresh" not in ran.logs
    assert not contexts()


def test_faults_of_the_gpu_are_named_and_the_next_attempt_finds_it_usable(gpus):
    plan = ["use_up_memory", "index_past_the_end", "spin_in_a_kernel"]
    ran = train("on_gpu:in_turn", plan, workers=gpus, gpus_per_worker=1, retries=3, stall_timeout_seconds=5)
    assert ran.result == gpus
    memory, index, spin = ran.errors
    assert memory.remote_type == "OutOfMemoryError"
    assert "Lower the batch size" in str(memory)
    assert "device-side assert" in str(index)
    assert "No progress" in str(spin)
    assert "in spin_in_a_kernel" in ran.artifacts["attempts"]
    assert not contexts()


def test_ranks_get_different_gpus_and_the_right_one_is_blamed(gpus):
    if gpus < 2:
        pytest.skip("NOT CHECKED: with one GPU there is one rank, so neither its GPU nor its blame could be wrong")
    killed = train("on_gpu:reduce_and_resume", workers=2, gpus_per_worker=1, retries=1)
    assert len(set(killed.result["uuids"])) == 2
    failed = train("on_gpu:in_turn", ["use_up_memory", "index_past_the_end"], workers=2, gpus_per_worker=1, retries=2)
    assert [error.rank for error in killed.errors + failed.errors] == [1, 1, 1]


def test_a_fraction_caps_memory(gpus):
    error = train("on_gpu:allocate_half", gpus_per_worker=0.25).error
    assert error.remote_type == "OutOfMemoryError"


def test_two_halves_share_a_gpu_and_an_ordinary_task_sees_none(gpus, tmp_path):
    half = gpu_task("jobs:meet", gpus_per_worker=0.5)

    @task
    def sees_a_gpu():
        import torch

        return torch.cuda.is_available()

    @flow(task_runner=GPUSafeTaskRunner())
    def share():
        return half.map(str(tmp_path), ["a", "b"], 1).result(), sees_a_gpu.submit().result()

    ([first], [second]), seen = share()
    assert first["uuids"] == second["uuids"]
    assert not seen


def test_a_gpu_that_another_process_has_filled_is_refused_by_name(gpus, tmp_path):
    code = """if True:
        import signal, torch
        size = lambda gpu: torch.cuda.mem_get_info(gpu)[0] * 2 // 3
        held = [torch.empty(size(gpu), dtype=torch.uint8, device=gpu) for gpu in range(torch.cuda.device_count())]
        print("full", flush=True)
        signal.pause()
    """
    with background(sys.executable, "-c", code, log=tmp_path / "log") as other:
        eventually(lambda: "full" in (tmp_path / "log").read_text())
        error = train("jobs:describe", gpus_per_worker=1).error
    assert isinstance(error, DeviceError)
    assert f"held by process {other.pid} (python" in str(error)


def test_a_cuda_tensor_is_refused_as_a_result(gpus):
    assert isinstance(train("on_gpu:return_tensor", gpus_per_worker=1).error, PayloadError)


def test_a_script_makes_its_own_nccl_group(gpus, project):
    code = """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        open("total", "w").write(str(total.item()))
        dist.destroy_process_group()
    """
    script = project("reduce.py", code)
    gpu_script(script, workers=gpus)()
    assert float(script.with_name("total").read_text()) == gpus


@pytest.mark.parametrize("target", ["with_huggingface:trainer", "with_lightning:fit"])
def test_a_framework_that_is_killed_and_preempted_ends_with_the_same_weights(gpus, tmp_path, target):
    options = {"workers": gpus, "gpus_per_worker": 1, "retries": 1}
    calm = train(target, tmp_path / "calm", {}, **options)
    rough = train(target, tmp_path / "rough", {1: (7, signal.SIGKILL), 2: (8, signal.SIGTERM)}, **options)
    assert rough.result[0] == calm.result[0]
    assert [row["Outcome"] for row in rows(rough.artifacts["attempts"])] == ["failed", "preempted", "succeeded"]


def test_a_loop_of_cuda_tensors_resumes_from_its_snapshots_with_the_same_weights(gpus):
    options = {"workers": gpus, "gpus_per_worker": 1, "retries": 2, "preload": None}
    calm = train("loops:learn", **options).result
    killed = train("loops:learn", [(3, "step", signal.SIGKILL), (8, "step", signal.SIGKILL)], **options).result
    assert (killed["restored"], killed["ranks"]) == (7, calm["ranks"])
