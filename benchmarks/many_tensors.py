"""What a snapshot of thousands of small tensors costs the training's thread. `many_tensors` is the part."""

import statistics
import time

import torch

from prefect_gpusafe import current_rank, gpu_task
from prefect_gpusafe.snapshots.schedule import Schedule


def many_tensors(options):
    from figures import show, table
    from launchers import in_a_flow

    task, samples = gpu_task("many_tensors:time_boundaries"), table()
    for _ in range(options.rounds):
        for name, seconds in in_a_flow(task).items():
            samples[name].append(seconds * 1e3)
    show("The training thread's time, with 3,000 tensors on the GPU", "ms", samples, ["AdamW's step"])


def time_boundaries(layers=500, steps=25, clock=time.perf_counter):
    """Each layer has two parameters, and each of those two moments. Every boundary takes a snapshot."""
    Schedule.interval, me, boundaries, updates = 0, current_rank(), [], []
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(layers))).to(me.device)
    optimizer, ended = torch.optim.AdamW(model.parameters(), foreach=True), None
    with me.resumable(model=model, optimizer=optimizer) as loop:
        loop.ignore("boundaries", "updates")
        for _ in loop.steps(steps):
            boundaries += [clock() - ended] if ended else []
            model(torch.ones(1, 32, device=me.device)).sum().backward()
            loop._block.checkpointer.wait()  # A real pass takes longer than this copy.
            began = clock()
            optimizer.step()
            updates.append(clock() - began)
            optimizer.zero_grad()
            torch.cuda.synchronize()
            ended = clock()
    return {"gpusafe snapshot": statistics.median(boundaries), "AdamW's step": statistics.median(updates)}
