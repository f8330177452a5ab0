"""The promises by their numbers in docs/architecture.md, with device tensors under NCCL on the simulated driver."""

from signal import SIGKILL, SIGTERM

import pynvml
import pytest
import ray
from processes import eventually, marked
from sim import Machine, needs_sim, uuid
from tables import rows

from flows import all_free
from flows import train_on_gpus as train
from prefect_gpusafe import GPUSafeTaskRunner, RankError, list_checkpoints

pytestmark = needs_sim


@pytest.fixture(scope="module")
def machine(api, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("sim"), 4).ray() as machine:
        yield machine


def used_memory():
    pynvml.nvmlInit()
    return [pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu)).used for gpu in range(4)]


def test_1_and_2_a_module_that_makes_a_device_tensor_on_import_does_so_on_the_granted_gpu(machine, project):
    code = """
        import os, torch, torch.distributed as dist
        from jobs import gather

        TOTAL = torch.ones(1, device="cuda")

        def train():
            dist.all_reduce(TOTAL)
            gpu = f"GPU-{torch.cuda.get_device_properties(TOTAL.device).uuid}"
            return dist.get_backend(), TOTAL.item(), gather((os.getpid(), gpu))
    """
    project("on_import.py", code)
    theirs = ray.util.placement_group([{"GPU": 2}])
    assert theirs.wait(30)
    backend, total, ranks = train("on_import:train", workers=2).result
    ray.util.remove_placement_group(theirs)
    assert (backend, total) == ("nccl", 2)
    assert [(machine.used_by(pid), gpu) for pid, gpu in ranks] == [({2}, uuid(2)), ({3}, uuid(3))]


def test_3_each_fault_is_blamed_on_its_rank_while_the_other_waits_in_a_collective(machine):
    ran = train("on_gpu:in_turn", ["die", "fail", "use_up_memory"], workers=2, retries=3)
    assert ran.result == 2
    assert [(error.rank, error.remote_type) for error in ran.errors] == [
        (1, None),
        (1, "ValueError"),
        (1, "OutOfMemoryError"),
    ]


def test_4_a_loop_that_is_killed_within_a_step_and_a_snapshot_and_preempted_ends_the_same(machine):
    plan = [(3, "step", SIGKILL), (6, "snapshot", SIGKILL), (7, "step", SIGTERM)]
    calm, rough = (train("loops:learn", faults, workers=2, retries=2, preload=None) for faults in ((), plan))
    assert [row["Outcome"] for row in rows(rough.artifacts["attempts"])][:3] == ["failed", "failed", "preempted"]
    assert rough.result["restored"] > 0
    assert rough.result["ranks"] == calm.result["ranks"]


def test_5_and_7_a_hung_kernel_ends_at_a_deadline_and_leaves_nothing_behind(machine, tmp_path):
    options = {"workers": 2, "stall_timeout_seconds": 6, "env": {"MARK": tmp_path}}
    error = train("on_gpu:in_turn", ["spin_in_a_kernel"], **options).error
    assert "(see stall_timeout_seconds). Rank 1 on node 127.0.0.1 hangs" in str(error)
    assert not marked(tmp_path)
    assert eventually(all_free, 10)
    assert used_memory() == [0] * 4


def test_6_a_save_after_an_aborted_collective_does_not_push_out_the_last_good_checkpoint(machine, tmp_path):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 250}
    options = {"workers": 2, "keep_checkpoints": 1, "collective_timeout_seconds": 6, "env": env}
    ran = train("on_device:saves_sums", tmp_path / "journal", runner=GPUSafeTaskRunner(storage=tmp_path), **options)
    assert isinstance(ran.error, RankError)
    assert (tmp_path / "journal").read_text() == "1.0", "The second sum came back unreduced."
    assert [(saved.path / "sum").read_text() for saved in list_checkpoints(tmp_path)] == ["2.0"]
