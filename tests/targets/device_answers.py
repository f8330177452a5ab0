"""Prints, as JSON, how the GPU at hand treats streams, events, registered memory and aborted collectives.

These are the assumptions of the simulated device. Each question has one answer on a real GPU too, since a long kernel
decides every race.
"""

import ctypes
import json
import mmap
import os
import sys
import time

import pynvml
import torch
import torch.distributed as dist
from forks import in_a_fork, in_nccl_ranks

LONG_KERNEL = 10**9  # in cycles, which is 0.5 to 1 s
MIB = 1 << 20


def prepared():
    """A device tensor of ones, a pinned one of zeros and a side stream. Loading a kernel later would synchronize."""
    on_device, on_host = torch.zeros(4, device="cuda").add_(1), torch.zeros(4).pin_memory()
    side = torch.cuda.Stream()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return on_device, on_host, side


def copy_before_and_after_a_synchronization():
    on_device, on_host, _ = prepared()
    torch.cuda._sleep(LONG_KERNEL)
    on_host.copy_(on_device, non_blocking=True)
    before = on_host[0].item()
    torch.cuda.synchronize()
    return before, on_host[0].item()


def copy_sees_an_earlier_kernel(waits):
    on_device, on_host, side = prepared()
    torch.cuda._sleep(LONG_KERNEL)
    on_device.add_(1)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        on_host.copy_(on_device, non_blocking=True)
    side.synchronize()
    return on_host[0].item() == 2


def copy_sees_a_later_kernel(waits):
    on_device, on_host, side = prepared()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG_KERNEL)
        on_host.copy_(on_device, non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    on_device.add_(1)
    torch.cuda.synchronize()
    return on_host[0].item() == 2


def upload_sees_a_later_change(pinned):
    on_device, on_host, _ = prepared()
    on_host = on_host if pinned else on_host.clone()
    torch.cuda._sleep(LONG_KERNEL)
    on_device.copy_(on_host, non_blocking=True)
    on_host.fill_(7)
    return on_device[0].item() == 7


def what_waits_for_a_side_stream():
    on_device, _, side = prepared()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG_KERNEL)
    on_device[0].item()
    after_item = side.query()
    torch.cuda.synchronize()
    return after_item, side.query()


def events():
    prepared()
    first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    unrecorded = last.query()
    first.record()
    torch.cuda._sleep(LONG_KERNEL)
    last.record()
    at_once = last.query()
    last.synchronize()
    return unrecorded, at_once, last.query(), 300 < first.elapsed_time(last) < 3000


def events_around_a_pause(gpu_is_busy):
    """Whether they are as far apart as the host paused between them."""
    prepared()
    first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(LONG_KERNEL if gpu_is_busy else 1)
    first.record()
    time.sleep(0.1)
    last.record()
    last.synchronize()
    return first.elapsed_time(last) > 50


def shared_memory(size):
    os.ftruncate(file := ctypes.CDLL(None).memfd_create(b"question", 0), size)
    return torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)


def register(memory):
    return int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))


def registration():
    prepared()
    memory, runtime = shared_memory(2 * MIB), torch.cuda.cudart()
    answers = [memory.is_pinned(), register(memory), memory.is_pinned(), register(memory[MIB:])]
    return answers + [int(runtime.cudaHostUnregister(memory.data_ptr())) for _ in range(2)]


def copy_into_shared_memory_is_asynchronous(registered):
    prepared()
    source, memory = torch.ones(MIB, dtype=torch.uint8, device="cuda"), shared_memory(MIB)
    if registered:
        register(memory)
    torch.cuda._sleep(LONG_KERNEL)
    memory.copy_(source, non_blocking=True)
    was_pending = not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    return was_pending, int(memory[-1])


def copy_across_two_registrations():
    source, memory = torch.ones(2 * MIB, dtype=torch.uint8, device="cuda"), shared_memory(2 * MIB)
    register(memory[:MIB])
    register(memory[MIB:])
    memory.copy_(source)


def two_copies_share_the_link():
    """Whether two copies to the host, on two streams, take about twice as long as one."""
    source, streams = torch.ones(64 * MIB, dtype=torch.uint8, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    targets = [torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True) for _ in streams]

    def milliseconds(count):
        first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(LONG_KERNEL // 5)  # All copies are queued before any starts.
        first.record()
        for stream, target in zip(streams[:count], targets, strict=False):
            stream.wait_event(first)
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        last.record()
        last.synchronize()
        return first.elapsed_time(last)

    milliseconds(2)
    return milliseconds(2) > 1.6 * milliseconds(1)


def an_allocation_shows():
    """By how many MiB the used memory grows, as CUDA and as NVML see it."""
    prepared()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")

    def used():
        return -torch.cuda.mem_get_info()[0], pynvml.nvmlDeviceGetMemoryInfo(card).used

    before, _held = used(), torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    return [(now - then) // MIB for now, then in zip(used(), before, strict=True)]


def abort_a_lonely_collective(rank):
    """Whether the stream was stuck, and what the tensor holds once the abort has freed it."""
    total, store = torch.ones(1, device="cuda"), dist.distributed_c10d._get_default_store()
    dist.all_reduce(total)
    torch.cuda.synchronize()
    if rank == 1:
        return store.wait(["aborted"])
    dist.all_reduce(total)
    time.sleep(0.5)
    stuck = not torch.cuda.current_stream().query()
    dist.group.WORLD._get_backend(total.device).abort()
    answer = stuck, total.item()
    store.set("aborted", "")
    return answer


QUESTIONS = {
    "a copy to the host before and after a synchronization": (copy_before_and_after_a_synchronization,),
    "a copy that waits sees an earlier kernel": (copy_sees_an_earlier_kernel, True),
    "a copy that does not wait sees an earlier kernel": (copy_sees_an_earlier_kernel, False),
    "a copy sees a later kernel that waits": (copy_sees_a_later_kernel, True),
    "a copy sees a later kernel that does not wait": (copy_sees_a_later_kernel, False),
    "a copy from pinned memory sees a later change": (upload_sees_a_later_change, True),
    "a copy from pageable memory sees a later change": (upload_sees_a_later_change, False),
    "a side stream is done after item() and after synchronize()": (what_waits_for_a_side_stream,),
    "an event: unrecorded, pending, finished and timed": (events,),
    "events see a pause of the host while the GPU is idle": (events_around_a_pause, False),
    "events see a pause of the host while the GPU is busy": (events_around_a_pause, True),
    "registering shared memory, and part of it again, and unregistering twice": (registration,),
    "a copy into registered shared memory is asynchronous": (copy_into_shared_memory_is_asynchronous, True),
    "a copy into unregistered shared memory is asynchronous": (copy_into_shared_memory_is_asynchronous, False),
    "a copy across two registrations": (copy_across_two_registrations,),
    "two copies share the link": (two_copies_share_the_link,),
    "an allocation shows in CUDA and in NVML": (an_allocation_shows,),
    "an aborted collective": (in_nccl_ranks, 2, abort_a_lonely_collective),
}

if __name__ == "__main__":
    json.dump({name: in_a_fork(*question) for name, question in QUESTIONS.items()}, sys.stdout, indent=0)
