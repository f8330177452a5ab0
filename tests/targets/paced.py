"""Trainings whose time and reports are known beforehand."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from prefect_gpusafe import current_rank


def steps(seconds_by_rank, count, sharded=False):
    """A plain loop that only reports. The host runs ahead of the simulated GPU, whose clock has 1 GHz."""
    from torch.distributed.fsdp import fully_shard

    me = current_rank()
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).to(me.device)
    if sharded:
        for part in (*model, model):
            fully_shard(part)
    else:
        model = DistributedDataParallel(model)
    for step in range(1, count + 1):
        torch.cuda._sleep(int(seconds_by_rank[me.rank] * 1e9))
        model(torch.ones(4, device=me.device)).sum().backward()
        me.report({"loss": 1 / step}, step=step)


def computes(seconds):
    """All ranks do the same work, and compete for the cores."""
    model, count, began = DistributedDataParallel(torch.nn.Linear(256, 256)), 0, time.monotonic()
    while True:
        model(torch.ones(2048, 256)).sum().backward()
        current_rank().report({}, step=(count := count + 1))
        dist.all_reduce(over := torch.tensor(float(time.monotonic() > began + seconds)))
        if over:
            return count


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(0.05)
        return index


def starved_and_killed():
    me = current_rank()
    with me.resumable(total=torch.zeros(())) as loop:
        for _ in loop.batches(SlowData(), me.world_size):
            time.sleep(0.05)
            if (loop.step, me.attempt, me.rank) == (25, 1, 1):
                os.kill(os.getpid(), signal.SIGKILL)


def trial(lr, name="", token="", table=()):
    """Goes on until it is stopped."""
    me = current_rank()
    with me.resumable(total=torch.zeros(())) as loop:
        for _ in loop.steps(10**6):
            me.report({"sum": me.rank + 1}, reduce="sum")
            me.report({"own": me.rank})
            time.sleep(0.05)
    return me.rank, me.task_run_id, me.flow_run_id, me.latest_checkpoint()


def says_and_fails(text, journal):
    """Its second attempt is preempted, and its third succeeds."""
    me = current_rank()
    Path(journal).write_text(me.task_run_id)
    if me.attempt == 1:
        raise ValueError(f"{text} {os.environ.get('HF_TOKEN')}")
    if me.attempt == 2:
        os.kill(os.getpid(), signal.SIGTERM)
        while not me.should_stop():
            time.sleep(0.01)


def dies_in_the_last_save():
    """Returns the step that the second attempt resumes from."""
    me, doomed = current_rank(), False

    class Part:
        def state_dict(self):
            if doomed:
                raise OSError("the last save fails")
            return {}

        def load_state_dict(self, state):
            pass

    with me.resumable(part=Part()) as loop:
        if me.attempt > 1:
            return loop.step
        for step in loop.steps(10**6):
            dist.barrier()
            if step == 3:
                loop.save()
            elif step == 4 and me.rank == 1:
                doomed = True
                os.kill(os.getpid(), signal.SIGTERM)
