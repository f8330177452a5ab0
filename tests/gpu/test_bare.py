"""NCCL with several ranks on one GPU, over the local transport.

`tests/gpu/run` runs these tests on a real GPU, and `make` on a simulated one. NCCL joins ranks that share a GPU if
it takes them for different hosts.
"""

import contextlib
import json
import os
import shutil
import sys
from signal import SIGKILL, SIGTERM

import local
import pynvml
import pytest
from processes import TARGETS, eventually, python
from sim import HAS_NCCL2, REAL, SIMULATED, Machine
from tables import rows

from prefect_gpusafe import PayloadError, audit
from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.protocol import messages

ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
ONE_GPU["TORCH_NCCL_ENABLE_TIMING"] = "1"  # It tells whose GPU has started a collective.

gangs = pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.long)])


@pytest.fixture(params=[REAL, SIMULATED])
def driver(request, tmp_path):
    with Machine(tmp_path, 1).environment() if request.param == "simulated" else contextlib.nullcontext():
        yield request.param


def train(target, *args, ranks=1, **options):
    cluster = LocalCluster(nodes=ranks, gpus=1, env=[{"NCCL_HOSTID": f"host-{rank}"} for rank in range(ranks)])
    options = {"gpus_per_worker": 1, "env": ONE_GPU, "preload": None} | options
    return local.train(target, *args, workers=ranks, workers_per_node=1, cluster=cluster, **options)


def cards():
    pynvml.nvmlInit()
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def contexts():
    return sum(len(pynvml.nvmlDeviceGetComputeRunningProcesses(card)) for card in cards())


@gangs
@pytest.mark.long
def test_each_fault_is_blamed_on_its_rank_and_the_next_attempt_finds_the_gpu_usable(driver, ranks):
    expected = {"die": "SIGKILL", "fail": "the real cause", "hang": "in hang", "spin_in_a_kernel": "No progress"}
    expected |= {"use_up_memory": "Lower the batch size"} | (
        {} if HAS_NCCL2 else {"spin_before_a_collective": "No progress"}
    )
    if driver == "real":  # The simulated driver has no device-side asserts.
        expected |= {"index_past_the_end": "device-side assert"}
    before = contexts()
    ran = train("on_gpu:in_turn", list(expected), ranks=ranks, retries=len(expected), stall_timeout_seconds=6)
    print(
        *(f"{fault}: {str(error).splitlines()[0]}" for fault, error in zip(expected, ran.errors, strict=False)),
        sep="\n",
    )
    assert ran.result == ranks
    for (fault, text), error in zip(expected.items(), ran.errors, strict=True):
        assert (error.rank, text in str(error)) == (ranks - 1, True), (fault, str(error))
    assert "The flight recorder's last collectives" in ran.artifacts["attempts"]
    assert eventually(lambda: contexts() == before, 10)


@gangs
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.long
def test_a_loop_that_is_killed_and_preempted_ends_with_the_same_weights(driver, ranks, kind):
    calm = train("loops:learn", kwargs={"plan": (), "kind": kind}, ranks=ranks).result
    rough = train("loops:learn", [(3, "step", SIGKILL), (7, "step", SIGTERM)], kind, ranks=ranks, retries=1)
    print(rough.artifacts["attempts"].partition("####")[0])
    assert [row["Outcome"] for row in rows(rough.artifacts["attempts"])] == ["failed", "preempted", "succeeded"]
    assert (rough.result["restored"], rough.result["ranks"]) == (9, calm["ranks"])


@gangs
@pytest.mark.long
def test_what_a_snapshot_and_a_report_cost_and_that_subgroups_and_cpu_tensors_work(driver, ranks):
    ran = train("on_gpu:costs", ranks=ranks, backend="cpu:gloo,cuda:nccl", collective_timeout_seconds=777)
    print(json.dumps(ran.result, indent=1))
    assert (ran.result["timeout of a subgroup"], ran.result["sum on CPU"]) == (777, ranks)
    assert all(event.safe_to_fork for event in ran.of_kind(messages.Ready))


def test_a_cpu_tensor_in_a_group_with_only_nccl_gets_its_remedy(driver):
    assert 'backend="cpu:gloo,cuda:nccl"' in str(train("on_gpu:costs", ranks=2).error)


@pytest.mark.long
def test_a_preloaded_module_that_starts_cuda_is_noticed_and_the_ranks_start_afresh(driver):
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    ran = train("on_gpu:reduce_and_resume", retries=1, preload="on_gpu", env=env)
    assert (ran.result["backend"], ran.of_kind(messages.Ready)[0].safe_to_fork) == ("nccl", False)


def test_a_fraction_caps_memory(driver):
    assert train("on_gpu:allocate_half", gpus_per_worker=0.25).error.remote_type == "OutOfMemoryError"


def test_a_cuda_tensor_is_refused_as_a_result(driver):
    assert isinstance(train("on_gpu:return_tensor").error, PayloadError)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("g++"), reason="NOT CHECKED: the simulated driver needs gcc and g++")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("questions", ["driver_answers.py", "device_answers.py"])
def test_the_simulated_driver_answers_as_the_real_one(tmp_path, questions):
    def answers(*prefix):
        return json.loads(python(TARGETS / questions, prefix=prefix, timeout=420).stdout)

    assert answers(*Machine(tmp_path, len(cards()), "--set", "all.link_mbps=10000").prefix) == answers()


def test_audit_passes_counting_and_catches_native_code_after_it(driver, tmp_path):
    (tmp_path / "counts.py").write_text("import torch\nassert torch.cuda.device_count()")
    (tmp_path / "starts.py").write_text("import counts, torch\ntorch._C._cuda_init()")
    assert not audit(tmp_path / "counts.py").starts_cuda
    assert audit(tmp_path / "starts.py").call == "native code"
