"""Trainings with a planted fault or with noise, for rehearsals and for the comparison of redone steps."""

import itertools
import math
import os
import random
import signal
import time
from pathlib import Path

import torch
from jobs import gather
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from prefect_gpusafe import current_rank


def train(folder, fault=None, *, noise=0.0, seeding="seeded", kill_at=None, nan_at=(), accumulate=1):
    """`noise` is the relative error of each gradient, as from a kernel that sums in any order."""
    me = current_rank()
    data = torch.randn(48, 4, generator=None if fault == "unseeded data" else torch.Generator().manual_seed(0))
    if seeding != "unseeded":
        torch.manual_seed(0) if seeding == "seeded" else torch.seed()
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1)).to(me.device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    loader = DataLoader(data, 3, sampler=DistributedSampler(data))
    own, count, total, rounding = torch.Generator().manual_seed(0), itertools.count(), 0.0, random.SystemRandom()
    given = {} if fault == "scheduler" else {"scheduler": scheduler}
    with me.resumable(model=model, optimizer=optimizer, **given) as loop:
        loop.ignore("own", "count", "total", *["scheduler"] * (fault == "scheduler"))  # The faults need these lost.
        for _ in loop.epochs(4):
            for index, x in enumerate(loop.batches(loader)):
                began, x = time.perf_counter(), x.to(me.device)
                x = x + torch.randn(x.shape, generator=own).to(x) if fault == "own generator" else x
                x = x * math.nan if loop.step in nan_at and (fault != "hardware" or me.attempt == 1) else x
                if fault == "first step draws" and next(count) == 0:
                    torch.rand(1)
                loss = (model(x) - x[:, :1]).square().mean()
                (loss * (min(1, next(count) / 10) if fault == "counter" else 1)).backward()
                if (index + 1) % accumulate == 0:
                    for parameter in model.parameters() if noise else ():
                        parameter.grad *= 1 + noise * torch.tensor(
                            [rounding.gauss() for _ in parameter.grad.flatten()]
                        ).view_as(parameter).to(x)
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                total = total + loss.detach() if fault == "running total" else 0
                me.report({"loss": loss, "total": total, "seconds": time.perf_counter() - began})
                if (kill_at or nan_at) and loop.step % 4 == 2:
                    loop.save()
                if loop.step == kill_at and me.attempt == 1:
                    die_once_digests_have_left(me)
    Path(folder, "after the loop").touch()
    return gather([parameter.tolist() for parameter in model.parameters()])


def die_once_digests_have_left(me):
    while me._context.readbacks.any_pending:
        time.sleep(0.01)
    gather(None)
    os.kill(os.getpid(), signal.SIGKILL)


def needs_its_first_epoch():
    weights = torch.zeros(1)
    with current_rank().resumable(weights=weights) as loop:
        loop.ignore("scale")
        for step in loop.steps(8):
            if step == 1:
                scale = 2
            weights += scale


def with_only_epochs(nan_in):
    weights = torch.zeros(1, requires_grad=True)
    with current_rank().resumable(weights=weights) as loop:
        for epoch in loop.epochs(6):
            weights.data += math.nan if epoch == nan_in else 1


def without_a_loop(seconds=0):
    time.sleep(seconds)


def at_a_rate(lr, steps, rows=20, batch_size=2):
    me = current_rank()
    optimizer = torch.optim.SGD(nn.Linear(2, 1).parameters(), lr=lr)
    with me.resumable(optimizer=optimizer) as loop:
        for _ in loop.batches(range(rows), batch_size):
            optimizer.step()
            if loop.step == steps:
                break
    return optimizer.param_groups[0]["lr"], me.latest_checkpoint()


def counts_epochs_out_of_sight():
    """Its epochs are far longer than a rehearsal. The count changes no weight, and a restart loses it after two."""
    epochs = 0
    with current_rank().resumable(weights=torch.zeros(1)) as loop:
        for _ in loop.epochs(5):
            for _ in loop.batches(range(1000)):
                pass
            os.environ["EPOCHS"] = os.environ.get("EPOCHS", "") + "x"
            epochs = len(os.environ["EPOCHS"])
    return epochs
