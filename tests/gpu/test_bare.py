"""Real NCCL with several ranks on one GPU, over the local transport: tests/gpu/run

NCCL joins ranks that share a GPU if it takes them for different hosts. The same tests run on CPU over gloo in
`make test-long`, which checks their own logic.
"""

import json
import os
import shutil
import sys
from signal import SIGKILL, SIGTERM

import local
import pynvml
import pytest
from processes import TARGETS, eventually, python
from sim import Machine
from tables import rows

from prefect_gpusafe import PayloadError, audit, messages
from prefect_gpusafe.local import LocalCluster

ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
ONE_GPU["TORCH_NCCL_ENABLE_TIMING"] = "1"  # which tells whose GPU has started a collective

on_gpu = pytest.mark.gpu
either = pytest.mark.parametrize("gpus", [pytest.param(1, marks=on_gpu), pytest.param(0, marks=pytest.mark.long)])
gangs = pytest.mark.parametrize("ranks", [2, 4])


def train(target, *args, ranks=1, gpus=1, **options):
    cluster = LocalCluster(nodes=ranks, gpus=gpus, env=[{"NCCL_HOSTID": f"host-{rank}"} for rank in range(ranks)])
    options = {"gpus_per_worker": gpus, "env": ONE_GPU, "preload": None} | options
    return local.train(target, *args, workers=ranks, workers_per_node=1, cluster=cluster, **options)


def cards():
    pynvml.nvmlInit()
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def contexts():
    return sum(len(pynvml.nvmlDeviceGetComputeRunningProcesses(card)) for card in cards())


@either
@gangs
def test_each_fault_is_blamed_on_its_rank_and_the_next_attempt_finds_the_gpu_usable(ranks, gpus):
    expected = {"die": "SIGKILL", "fail": "the real cause", "hang": "in hang", "spin_in_a_kernel": "No progress"}
    if gpus:
        expected |= {"spin_before_a_collective": "No progress", "use_up_memory": "Lower the batch size"}
        expected |= {"index_past_the_end": "device-side assert"}
    before = gpus and contexts()
    ran = train(
        "on_gpu:in_turn", list(expected), ranks=ranks, gpus=gpus, retries=len(expected), stall_timeout_seconds=6
    )
    print(
        *(f"{fault}: {str(error).splitlines()[0]}" for fault, error in zip(expected, ran.errors, strict=False)),
        sep="\n",
    )
    assert ran.result == ranks
    for (fault, text), error in zip(expected.items(), ran.errors, strict=True):
        assert (error.rank, text in str(error)) == (ranks - 1, True), (fault, str(error))
    assert "The flight recorder's last collectives" in ran.artifacts["attempts"]
    assert not gpus or eventually(lambda: contexts() == before, 10)


@either
@gangs
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_loop_that_is_killed_and_preempted_ends_with_the_same_weights(ranks, gpus, kind):
    calm = train("loops:learn", (), kind, ranks=ranks, gpus=gpus).result
    rough = train("loops:learn", [(3, "step", SIGKILL), (7, "step", SIGTERM)], kind, ranks=ranks, gpus=gpus, retries=1)
    print(rough.artifacts["attempts"].partition("####")[0])
    assert [row["Outcome"] for row in rows(rough.artifacts["attempts"])] == ["failed", "preempted", "succeeded"]
    assert (rough.result["restored"], rough.result["ranks"]) == (7, calm["ranks"])


@either
@gangs
def test_what_a_snapshot_and_a_report_cost_and_that_subgroups_and_cpu_tensors_work(ranks, gpus):
    backend = "cpu:gloo,cuda:nccl" if gpus else "auto"
    ran = train("on_gpu:costs", ranks=ranks, gpus=gpus, backend=backend, collective_timeout_seconds=777)
    print(json.dumps(ran.result, indent=1))
    assert (ran.result["timeout of a subgroup"], ran.result["sum on CPU"]) == (777, ranks)
    assert all(event.safe_to_fork for event in ran.of_kind(messages.Ready))


@on_gpu
def test_a_cpu_tensor_in_a_group_with_only_nccl_gets_its_remedy():
    assert 'backend="cpu:gloo,cuda:nccl"' in str(train("on_gpu:costs", ranks=2).error)


@on_gpu
def test_a_preloaded_module_that_starts_cuda_is_noticed_and_the_ranks_start_afresh():
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    ran = train("on_gpu:reduce_and_resume", retries=1, preload="on_gpu", env=env)
    assert (ran.result["backend"], ran.of_kind(messages.Ready)[0].safe_to_fork) == ("nccl", False)


@on_gpu
def test_a_fraction_caps_memory():
    assert train("on_gpu:allocate_half", gpus_per_worker=0.25).error.remote_type == "OutOfMemoryError"


@on_gpu
def test_a_cuda_tensor_is_refused_as_a_result():
    assert isinstance(train("on_gpu:return_tensor").error, PayloadError)


@on_gpu
@pytest.mark.skipif(not shutil.which("gcc"), reason="NOT CHECKED: the simulated driver needs gcc")
def test_the_simulated_driver_answers_as_the_real_one(tmp_path):
    def answers(*prefix):
        return json.loads(python(TARGETS / "driver_answers.py", prefix=prefix).stdout)

    assert answers(*Machine(tmp_path, len(cards())).prefix) == answers()


@on_gpu
def test_audit_passes_counting_and_catches_native_code_after_it(tmp_path):
    (tmp_path / "counts.py").write_text("import torch\nassert torch.cuda.device_count()")
    (tmp_path / "starts.py").write_text("import counts, torch\ntorch._C._cuda_init()")
    assert not audit(tmp_path / "counts.py").starts_cuda
    assert audit(tmp_path / "starts.py").call == "native code"
