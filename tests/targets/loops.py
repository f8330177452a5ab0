"""Trainings that use the resumable loop."""

import contextlib
import hashlib
import os
import pickle
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from jobs import gather, wait_for
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from prefect_gpusafe import current_rank
from prefect_gpusafe.checkpoints.snapshots import SLOTS
from prefect_gpusafe.snapshots import schedule, snapshotter, staging


def snapshot_every_step():
    schedule.Schedule.interval = 0


def whole_snapshots():
    """Their steps, on this node."""
    memory = current_rank()._context.assignment.memory
    with contextlib.suppress(pickle.UnpicklingError, EOFError):  # A header is being rewritten.
        return [headers[0].part.step for headers in map(memory.headers, SLOTS) if headers]
    return []


def held_memory():
    memory = current_rank()._context.assignment.memory
    return sum(os.stat(file).st_blocks * 512 for file in (memory.shared, *memory.local))


def digest(*values):
    tensors = (value.full_tensor() if hasattr(value, "full_tensor") else value for value in values)
    return hashlib.sha1(b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)).hexdigest()


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 26

    def __getitem__(self, index):
        return torch.full([16], index / 26) + (torch.rand(16) + np.random.rand() + random.random()) / 10, index


class Tally:
    """Differs from rank to rank, in one element of a tensor that is large enough to be shared."""

    def __init__(self):
        self.counts, self.seen = torch.zeros(1000), []

    def state_dict(self):
        return {"counts": self.counts, "seen": self.seen}

    def load_state_dict(self, state):
        self.counts, self.seen = state["counts"], state["seen"]


def strike(plan, step, where="step"):
    """Attempt N dies at plan[N - 1]: a step, a place and a signal."""
    me = current_rank()
    if me.attempt <= len(plan) and plan[me.attempt - 1][:2] == (step, where) and me.rank == me.attempt % me.world_size:
        os.kill(os.getpid(), plan[me.attempt - 1][2])
        wait_for(lambda: me._channel._actions)


def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.2), nn.LayerNorm(64), nn.Linear(64, 1)).to(
        current_rank().device
    )
    if kind == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=init_device_mesh(current_rank().device.type, (dist.get_world_size(),)))
    return DistributedDataParallel(model)


def learn(plan=(), kind="ddp", workers=0, leave_at=None, forget=False, journal=None):
    """An epoch has 4 steps. `forget` is the unsafe way, in which the optimizer is neither given nor kept."""
    me = current_rank()
    snapshot_every_step()
    model, tally, total = build(kind), Tally(), torch.zeros((), device=me.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler, scaler = (
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        torch.amp.GradScaler(me.device.type, growth_interval=2, enabled=kind == "ddp"),
    )
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(me.rank)
    state = {"model": model, "scheduler": scheduler, "scaler": scaler, "tally": tally, "total": total}
    with me.resumable(**state, **{} if forget else {"optimizer": optimizer}) as loop:
        loop.ignore(*["optimizer"] * forget)
        restored = loop.step
        kill_within_snapshot(plan, loop)
        for epoch in loop.epochs(3):
            total.zero_()
            torch.rand(1)
            for x, indices in loop.batches(Noisy(), 6 + 1, num_workers=workers):
                strike(plan, loop.step)
                x = x.to(me.device)
                loss = (model(x) - x.sum(1, keepdim=True)).square().mean() * (1 + random.random() + np.random.rand())
                scaler.scale(loss).backward()
                if loop.step % 3 == 0:  # At the other boundaries, gradients are pending.
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                total += loss.detach()
                tally.counts[501] += me.rank * (loop.step > 2)
                tally.seen += [(epoch, index) for index in indices.tolist()]
                me.report({"loss": loss})
                if journal:
                    with open(journal, "a") as file:
                        print(*(f"{epoch}:{index}" for index in indices.tolist()), file=file)
                if loop.step == leave_at:
                    return digest(*model.parameters())
            scheduler.step()
            strike(plan, loop.step, "epoch")
            loop.save(metrics={"total": total})
    strike(plan, loop.step, "export")
    own = digest(*model.parameters(), total, tally.counts, torch.rand(1)), tally.seen, scaler.get_scale()
    return {
        "ranks": gather(own),
        "restored": restored,
        "weights": digest(*model.parameters()),
        "last": me.latest_checkpoint(),
    }


def kill_within_snapshot(plan, loop):
    """The rank that is struck first fills its share of the snapshot with rubbish."""
    copy = staging.Staging.copy

    def spoil_and_copy(self, transfers):
        for transfer in transfers:
            for _, run in transfer.arena.runs(transfer.offset, self.pieces[transfer.bundle][transfer.piece].size):
                run.fill_(255)
        strike(plan, self.step, "snapshot")
        return copy(self, transfers)

    def note_step(self, *args):
        construct(self, *args)
        self.step = loop.step

    construct, staging.Staging.copy, staging.Staging.__init__ = staging.Staging.__init__, spoil_and_copy, note_step


def count(folder, steps=10**6, megabytes=0, little_memory=False, die_at=None):
    """Counts its steps in a tensor, until it is stopped."""
    me = current_rank()
    if little_memory:
        snapshotter.available_memory = lambda: 1000
    counted, large = torch.zeros((), dtype=torch.long, device=me.device), torch.ones(megabytes << 18, device=me.device)
    with me.resumable(counted=counted, large=large) as loop:
        restored = loop.step
        for step in loop.steps(steps):
            time.sleep(0.02)
            counted += 1
            if me.rank == 1:
                me.should_stop()  # more often than the others, which must not matter to the loop
            if me.rank == 0:
                Path(folder, "step.new").write_text(str(step))
                Path(folder, "step.new").replace(Path(folder, "step"))
            if me.attempt == 1 and Path(folder, "die").exists() and whole_snapshots():
                os.kill(os.getpid(), signal.SIGKILL)
            if step == die_at and me.attempt == 1:
                wait_for(lambda: me.latest_checkpoint().path)
                os.kill(os.getpid(), signal.SIGKILL)
    Path(folder, "behind").touch()
    return {
        "restored": restored,
        "step": loop.step,
        "counted": int(counted),
        "held": held_memory(),
        "last": me.latest_checkpoint(),
    }


def slow_down(folder):
    """Its steps become a thousand times slower. It dies once a snapshot has been taken after that."""
    me = current_rank()
    with me.resumable(counted=torch.zeros(())) as loop:
        if me.attempt > 1:
            return loop.step
        began = time.monotonic()
        slow_from = None
        for step in loop.steps(10**9):
            if time.monotonic() > began + 1.5:
                slow_from = slow_from or step
                Path(folder, "slow").write_text(str(slow_from))
                time.sleep(0.1)
                if any(step >= slow_from for step in whole_snapshots()):
                    os.kill(os.getpid(), signal.SIGKILL)


def until_stopped(folder):
    """Written by hand, with should_stop()."""
    me = current_rank()
    if last := me.latest_checkpoint():
        return int((last.path / "step").read_text())
    for step in range(1, 10**6):
        time.sleep(0.02)
        Path(folder, "step").write_text(str(step))
        if me.should_stop():
            with me.save_checkpoint(step) as saved:
                (saved / "step").write_text(str(step))
            return step


def slow_to_stop(folder):
    me = current_rank()
    while not me.should_stop():
        Path(folder, "step").touch()
        time.sleep(0.02)
    Path(folder, "stopping").touch()
    time.sleep(600)


def diverge_late(die_at):
    """A large tensor is the same on both ranks until step 6."""
    me, large = current_rank(), torch.zeros(1 << 20)
    snapshot_every_step()
    with me.resumable(large=large) as loop:
        if me.attempt > 1:
            return gather((loop.step, large[1001].item()))
        for step in loop.steps(1000):
            dist.barrier()
            time.sleep(0.05)
            large.data[1001] += me.rank * (step >= 6)  # A write through .data changes no version.
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)


def slow_to_save(folder, seconds):
    me = current_rank()
    while not me.should_stop():
        Path(folder, "step").touch()
        time.sleep(0.02)
    with me.save_checkpoint(1) as checkpoint:
        time.sleep(seconds)
        (checkpoint / "state").write_text("state")


def learn_slowly(folder):
    """It waits in each step while the folder has the file "slow", and leaves the digest of its weights there."""
    me, model = current_rank(), build("ddp")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        Path(folder, "restored").write_text(str(loop.step))
        for step in loop.steps(400):
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            Path(folder, "step.new").write_text(str(step))
            Path(folder, "step.new").replace(Path(folder, "step"))
            time.sleep(0.2 * Path(folder, "slow").exists())
            if step % 20 == 0:
                loop.save()
    Path(folder, "weights").write_text(digest(*model.parameters()))


def evaluate_between_phases(phases, shrinks=False):
    """FSDP keeps the root's weights gathered after a forward pass that has no backward pass."""
    me, model = current_rank(), build("fsdp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(torch.randn(4, 16, device=me.device)).square().mean().backward()
        optimizer.step()

    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.steps(2):
            step()
        with torch.no_grad():
            if shrinks:
                model[0].weight.mul_(0.5)
            model.eval()(torch.ones(4, 16, device=me.device))
        if phases > 1:
            model.train()
            for _ in loop.steps(2):
                step()
    return [weight.full_tensor().tolist() for weight in model.state_dict().values()]


def tune_a_new_head(phases):
    """DDP overwrites each rank's running mean when the evaluation begins."""
    me = current_rank()
    torch.manual_seed(me.rank)
    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model.train()(torch.randn(4, 4)).square().mean().backward()
        optimizer.step()

    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.steps(2):
            step()
        with torch.no_grad():
            model.eval()(torch.ones(4, 4))
        if phases > 1:
            nn.init.ones_(model.module[1].weight)
            for _ in loop.steps(2):
                step()
    return [tensor.tolist() for tensor in model.state_dict().values()]
