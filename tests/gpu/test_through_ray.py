"""NVIDIA GPUs through Ray and Prefect: up to two real ones in `make test-gpu`, two simulated ones in `make test`."""

import signal
import sys

import pytest
import ray
from prefect import flow, task
from processes import background, eventually
from sim import REAL, SIMULATED, Machine
from tables import rows

from flows import train
from prefect_gpusafe import DeviceError, GPUSafeTaskRunner, gpu_script, gpu_task


@pytest.fixture(scope="module", params=[REAL, SIMULATED])
def gpus(request, api, tmp_path_factory):
    # A test fills the GPUs. Lightning builds DDP on a side stream, for which its first step does not wait.
    lightnings = "aten::addmm does not wait for aten::copy_"
    simulated = Machine(tmp_path_factory.mktemp("sim"), 2, "--set", "all.total_mib=2048", expected_race=lightnings)
    with simulated.ray() if request.param == "simulated" else GPUSafeTaskRunner():
        count = int(ray.cluster_resources().get("GPU", 0))
        assert count, "Ray finds no GPU on this machine"
        yield min(count, 2)


def test_ranks_get_different_gpus_and_the_right_one_is_blamed(gpus):
    if gpus < 2:
        pytest.skip("NOT CHECKED: with one GPU, Ray grants one rank, so its GPU could not be wrong")
    killed = train("on_gpu:reduce_and_resume", workers=2, gpus_per_worker=1, retries=1)
    assert (len(set(killed.result["uuids"])), killed.errors[0].rank) == (2, 1)


@pytest.mark.long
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


@pytest.mark.long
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


@pytest.mark.long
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


@pytest.mark.long
@pytest.mark.parametrize("target", ["with_huggingface:trainer", "with_lightning:fit"])
def test_a_framework_that_is_killed_and_preempted_ends_with_the_same_weights(gpus, tmp_path, target):
    options = {"workers": gpus, "gpus_per_worker": 1, "retries": 1}
    calm = train(target, tmp_path / "calm", {}, **options)
    rough = train(target, tmp_path / "rough", {1: (7, signal.SIGKILL), 2: (8, signal.SIGTERM)}, **options)
    assert rough.result[0] == calm.result[0]
    assert [row["Outcome"] for row in rows(rough.artifacts["attempts"])] == ["failed", "preempted", "succeeded"]
