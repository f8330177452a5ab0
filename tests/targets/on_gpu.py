"""Training functions that are meant for a GPU. Importing this module starts CUDA."""

import os
import signal
import statistics
import time

import torch
import torch.distributed as dist
from jobs import gather

from prefect_gpusafe import current_rank

torch.cuda.is_available()


def reduce_and_resume():
    me = current_rank()
    if not (last := me.latest_checkpoint()):
        total = torch.tensor([me.rank + 1.0], device=me.device)
        dist.all_reduce(total)
        with me.save_checkpoint(1) as folder:
            torch.save(total, folder / "total.pt")
        dist.barrier()
        if me.rank == me.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    total = torch.load(last.path / "total.pt", map_location=me.device)
    uuids = gather(str(torch.cuda.get_device_properties(total.device).uuid))
    return {"backend": dist.get_backend(), "sum": total.item(), "uuids": uuids}


def allocate_half():
    torch.empty(torch.cuda.get_device_properties().total_memory // 2, dtype=torch.uint8, device="cuda")


def return_tensor():
    return torch.ones(1, device="cuda")


def use_up_memory():
    torch.empty(2 * torch.cuda.get_device_properties().total_memory, dtype=torch.uint8, device="cuda")


def index_past_the_end():
    torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")].item()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ValueError("the real cause")


def hang():
    time.sleep(600)


def spin_before_a_collective():
    """The rank goes on to launch the collective, which its GPU never starts."""
    torch.cuda._sleep(10**12)


def spin_in_a_kernel():
    spin_before_a_collective()
    torch.cuda.synchronize()


def costs():
    """Times are medians, in milliseconds."""

    def timed(work):
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - began)
        return round(1000 * statistics.median(seconds), 3)

    me = current_rank()
    dist.all_reduce(on_cpu := torch.ones(()))
    subgroup = dist.new_group()._get_backend(me.device)
    found = {"sum on CPU": on_cpu.item(), "timeout of a subgroup": subgroup.options._timeout.total_seconds()}
    state, copy = torch.ones(1 << 24, device=me.device), torch.ones(1 << 24)
    found["a report of a tensor"] = timed(lambda: me.report({"loss": state[0]}))
    found["a copy of 64 MiB to the host"] = timed(lambda: copy.copy_(state))
    with me.resumable(state=state) as loop:
        found["a save of 64 MiB"] = timed(lambda: (state.add_(1), loop.save()))
    return found


def in_turn(plan):
    """In attempt N, the last rank does plan[N - 1] while the others wait in a collective."""
    me = current_rank()
    dist.barrier()
    me.report({}, step=1)
    if me.attempt <= len(plan) and me.rank == me.world_size - 1:
        globals()[plan[me.attempt - 1]]()
    dist.all_reduce(total := torch.ones(1, device=me.device))
    return total.item()
