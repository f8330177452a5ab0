"""The simulated device behaves as CUDA does, and punishes what CUDA would. Unsafe ways stand beside safe ones."""

import ctypes
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import device_answers
import pynvml
import pytest
import torch
import torch.distributed as dist
from forks import in_a_fork, in_nccl_ranks, start_fork, with_traceback
from processes import SUPPORT, TARGETS
from sim import Machine, counting, needs_sim
from torch import nn

pytestmark = needs_sim

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """This file as a program on 2 simulated GPUs. It runs each function that it is asked for in a fork."""
    prefix = Machine(tmp_path_factory.mktemp("sim"), 2).prefix
    env = os.environ | {"PYTHONPATH": f"{SUPPORT}:{TARGETS}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, sys.executable, __file__], env=env, **pipes) as process:
        yield process


def serve():
    for line in sys.stdin:
        name, arguments = json.loads(line)
        test = functools.partial(globals()[name].body, **arguments)
        print(json.dumps(start_fork(test, describe=with_traceback)()), flush=True)


def on_the_rig(body):
    """The test's body runs on the simulated driver, with CUDA not yet started. It may take one parameter, `case`."""

    def run(server, **arguments):
        print(json.dumps([body.__name__, arguments]), file=server.stdin, flush=True)
        if failure := json.loads(server.stdout.readline()):
            pytest.fail(failure, pytrace=False)

    def run_case(server, case):
        run(server, case=case)

    test = run_case if body.__code__.co_argcount else run
    test.body = body
    return test


def configure(settings):
    os.environ["SIMGPU_SET"] = settings


ANSWERS = {
    "a copy to the host before and after a synchronization": [0, 1],
    "a copy that waits sees an earlier kernel": True,
    "a copy that does not wait sees an earlier kernel": False,
    "a copy sees a later kernel that waits": False,
    "a copy sees a later kernel that does not wait": True,
    "a copy from pinned memory sees a later change": True,
    "a copy from pageable memory sees a later change": False,
    "a side stream is done after item() and after synchronize()": [False, True],
    "an event: unrecorded, pending, finished and timed": [True, False, True, True],
    "events see a pause of the host while the GPU is idle": True,
    "events see a pause of the host while the GPU is busy": False,
    "registering shared memory, and part of it again, and unregistering twice": [False, 0, True, 712, 0, 713],
    "a copy into registered shared memory is asynchronous": [True, 1],
    "a copy into unregistered shared memory is asynchronous": [False, 1],
    "a copy across two registrations": "CUDA error: invalid argument",
    "two copies share the link": True,
    "an allocation shows in CUDA and in NVML": [64, 64],
    "an aborted collective": [[True, 2], None],
}


@pytest.mark.parametrize("case", device_answers.QUESTIONS)
@on_the_rig
def test_it_answers_the_questions_that_a_real_gpu_is_asked(case):
    configure("all.link_mbps=10000")
    answer = in_a_fork(*device_answers.QUESTIONS[case])
    assert answer == ANSWERS[case], answer


@on_the_rig
def test_the_host_can_read_a_tensor_only_through_a_copy():
    def read(way):
        values = torch.arange(6.0).cuda().view(2, 3).t() * 2
        return values.cpu().tolist() if way == "copy" else ctypes.string_at(values.data_ptr(), 4)

    assert in_a_fork(read, "copy") == [[0, 6], [2, 8], [4, 10]]
    assert in_a_fork(read, "pointer") == f"ended with status {-signal.SIGSEGV}"


@on_the_rig
def test_a_kernel_refuses_tensors_on_different_devices_but_takes_a_scalar():
    first = torch.ones(2, device="cuda:0")
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="on the same device"):
            first + other
        assert (first + other.to(first.device) + torch.tensor(1.0)).tolist() == [3, 3]


@pytest.mark.parametrize("case", ["copy", "kernel"])
@on_the_rig
def test_work_that_does_not_wait_for_a_kernel_on_another_stream_is_reported(case):
    values, side = torch.ones(8, device="cuda"), torch.cuda.Stream()

    def races(part, wait):
        torch.cuda.synchronize()
        values[:4].add_(1)
        wait()
        with counting() as counts, torch.cuda.stream(side):
            values[part].cpu() if case == "copy" else values[part].sum()
        return counts["races"]

    assert races(slice(2, 6), wait=lambda: None) == 1
    assert races(slice(4, 8), wait=lambda: None) == 0
    assert races(slice(2, 6), wait=lambda: side.wait_stream(torch.cuda.current_stream())) == 0
    assert races(slice(2, 6), wait=torch.cuda.current_stream().synchronize) == 0


@on_the_rig
def test_streams_share_a_link_in_each_direction_and_each_gpu_has_its_own():
    configure("all.link_mbps=100")

    def seconds(*copies):
        events = []
        for device, to_host in copies:
            on_device, on_host = torch.ones(5 * MIB // 2, device=device), torch.ones(5 * MIB // 2).pin_memory()
            events.append((torch.cuda.Stream(device), (on_host, on_device) if to_host else (on_device, on_host), []))
        for device in range(2):
            torch.cuda.synchronize(device)
        for stream, (to, source), marks in events:
            with torch.cuda.stream(stream):
                marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
                to.copy_(source, non_blocking=True)
                marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        stream, _, (first, last) = events[-1]
        stream.synchronize()
        return first.elapsed_time(last) / 1000

    alone = 10 * MIB / 100e6
    assert seconds((0, True), (0, True), (0, True), (0, True)) > 2 * alone
    for others in ([(0, False)] * 3, [(1, True)] * 3):
        assert seconds(*others, (0, True)) < 2 * alone


@on_the_rig
def test_kernels_take_their_time_on_the_device_and_not_on_the_host():
    configure("all.kernel_us=100000")
    values = torch.ones(1, device="cuda")
    with counting() as queued:
        for _ in range(10):
            values += 1
    assert (queued["kernels"], queued["synchronizations"], torch.cuda.current_stream().query()) == (10, 0, False)
    with counting() as read:
        assert values.item() == 11
    assert (read["synchronizations"], read["bytes_to_host"]) == (1, 4)


@on_the_rig
def test_memory_is_shared_between_processes_until_they_end():
    configure("all.total_mib=1024")

    def allocate(megabytes, while_held):
        held = torch.empty(megabytes * MIB, dtype=torch.uint8, device="cuda")
        return while_held(held)

    def as_nvml_sees_it(_):
        pynvml.nvmlInit()
        [process] = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return process.pid == os.getpid(), process.usedGpuMemory // MIB

    def another_process_allocates(_):
        code = "import torch; torch.empty(300 << 20, dtype=torch.uint8, device='cuda')"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr

    said = in_a_fork(allocate, 300, another_process_allocates)
    assert "CUDA out of memory" in said, said
    assert in_a_fork(allocate, 700, as_nvml_sees_it) == [True, 256 + 700]


@on_the_rig
def test_each_gpu_draws_from_its_own_generator_and_leaves_the_cpus_alone():
    def draw():
        return nn.functional.dropout(torch.randn(9, device="cuda")).cpu()

    torch.manual_seed(0)
    on_cpu, on_first, on_second = torch.get_rng_state(), torch.cuda.get_rng_state(0), torch.cuda.get_rng_state(1)
    drawn = draw()
    assert not torch.equal(draw(), drawn)
    torch.cuda.set_rng_state(on_first)
    assert torch.equal(draw(), drawn)
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert torch.equal(torch.cuda.get_rng_state(1), on_second)


@pytest.mark.parametrize("case", [{"foreach": True}, {"foreach": False}, {"fused": True}], ids=str)
@on_the_rig
def test_a_training_ends_as_on_the_cpu(case):
    def train(device):
        torch.manual_seed(0)
        x, y = torch.randn(4, 1, 6, 6).to(device), torch.tensor([0, 1, 2, 0], device=device)
        layers = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)
        model = nn.Sequential(*layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), **case)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        return model.cpu().state_dict()

    torch.testing.assert_close(train("cuda"), train("cpu"))


@on_the_rig
def test_mixed_precision_synchronizes_unless_the_optimizer_is_fused():
    model, scaler = nn.TransformerEncoderLayer(8, 2, 16).cuda(), torch.amp.GradScaler()

    def synchronizations(optimizer):
        with counting() as counts:
            with torch.autocast("cuda"):
                loss = model(torch.randn(3, 2, 8, device="cuda")).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert loss.isfinite()
        return counts["synchronizations"]

    assert synchronizations(torch.optim.AdamW(model.parameters())) == 1
    assert synchronizations(torch.optim.AdamW(model.parameters(), fused=True)) == 0


@on_the_rig
def test_a_shape_that_depends_on_the_data_synchronizes():
    values = torch.tensor([3.0, -1, 2], device="cuda")
    with counting() as fixed:
        ordered = torch.cat([values, values]).sort().values
    with counting() as dependent:
        positive = values[values > 0]
    assert (fixed["synchronizations"], dependent["synchronizations"]) == (0, 1)
    assert (ordered.tolist(), positive.tolist()) == ([-1, -1, 2, 2, 3, 3], [3, 2])


@on_the_rig
def test_what_is_not_simulated_fails_and_never_seems_to_have_run():
    with pytest.raises(NotImplementedError):
        nn.LSTM(4, 4).cuda()(torch.randn(2, 1, 4).cuda())
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="not supported"):
        torch.cuda.CUDAGraph().capture_begin()


@on_the_rig
def test_collectives_give_their_results_and_leave_no_file():
    def communicate(rank):
        own = torch.arange(3.0, device="cuda") + 10 * rank
        total, largest, shared, gathered = own.clone(), own.bfloat16(), own.clone(), own.new_empty(9)
        part, swapped, received, in_pair = own.new_empty(1), own.new_empty(3), own.new_empty(3), own.clone()
        dist.all_reduce(total)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.broadcast(shared, 1)
        dist.all_gather_into_tensor(gathered, own)
        dist.reduce_scatter_tensor(part, own, dist.ReduceOp.AVG)
        dist.all_to_all_single(swapped, own)
        ring = [dist.P2POp(dist.irecv, received, (rank - 1) % 3), dist.P2POp(dist.isend, own, (rank + 1) % 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(in_pair, group=pair)
        return [tensor.tolist() for tensor in (total, largest, shared, gathered[::3], part, swapped, received, in_pair)]

    folder = Path(os.environ["SIMGPU_RACES"]).with_name("mailboxes")
    folder.mkdir()
    os.environ["SIMGPU_NCCL"] = str(folder)
    *_, last = in_nccl_ranks(3, communicate)
    everywhere = [[30, 33, 36], [20, 21, 22], [10, 11, 12], [0, 10, 20]]
    assert last == [*everywhere, [12], [2, 12, 22], [10, 11, 12], [20, 22, 24]], last
    assert not list(folder.iterdir())


@on_the_rig
def test_the_result_of_an_asynchronous_collective_must_be_waited_for():
    def races(rank):
        found = []
        for waits in (True, False):
            work = dist.all_reduce(total := torch.ones(1, device="cuda"), async_op=True)
            if waits:
                work.wait()
            with counting() as counts:
                total.add(1)
            found.append(counts["races"])
            torch.cuda.synchronize()
        return found

    # A rank that comes last may see the collective finish before it goes on.
    waited, did_not_wait = zip(*in_nccl_ranks(2, races), strict=True)
    assert (sum(waited), sum(did_not_wait) > 0) == (0, True)


if __name__ == "__main__":
    serve()
