"""Trainings that lose a node, with all that it held in memory."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import gather
from loops import build, digest, snapshot_every_step

from prefect_gpusafe import current_rank
from prefect_gpusafe.rank.links import Link
from prefect_gpusafe.snapshots import replicating


def lose_this_node():
    """The launcher holds the node's snapshots, and the reaper ends all else."""
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(3600)


def learn(plan=(), kind="ddp", steps=12, is_large=False, folder=None):
    """Attempt N meets plan[N - 1]: a step, a node and a fault. Returns the ranks' results, and the restored step."""
    me, model = current_rank(), build(kind)
    optimizer, own = torch.optim.AdamW(model.parameters(), lr=0.01), torch.zeros(1000, device=me.device)
    at, node, fault = plan[me.attempt - 1] if me.attempt <= len(plan) else (0, None, None)
    fault, send = fault if me.node_rank == node or fault == "unreplicated" else None, Link.send_bytes
    snapshot_every_step()
    torch.manual_seed(me.rank)
    if is_large:
        replicating.SMALL_PART, replicating.LINK_SHARE = 0, 1
    if fault == "unreplicated":
        replicating.Replicator.offer = lambda *_: None

    def send_badly(link, data):
        """It spoils the snapshot of the step before the fault's."""
        if isinstance(data, memoryview) and loop._block.checkpointer._snapshotter.newest.part.step >= at - 1:
            if fault == "within a transfer":
                send(link, data[: len(data) // 2])
                lose_this_node()
            data = bytes([data[0] ^ 1]) + bytes(data[1:])
        send(link, data)

    with me.resumable(model=model, optimizer=optimizer, own=own) as loop:
        restored = loop.step
        loop.ignore("at", "node", "fault", "send")
        if fault in ("within a transfer", "a flipped bit"):
            Link.send_bytes = send_badly
        for step in loop.steps(steps):
            loop._block.checkpointer.wait()
            if under_way := loop._block.checkpointer._snapshotter.replicator._under_way:
                under_way[1].result()
            if step == at and me.node_rank == node:
                if fault == "from outside":
                    Path(folder, "waiting").touch()
                    time.sleep(3600)
                lose_this_node()
            x = torch.randn(4, 16, device=me.device)
            optimizer.zero_grad()
            (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
            optimizer.step()
            own += loss.detach()
            if step == 2:
                loop.save()
    dist.barrier()
    return gather(digest(*model.parameters(), own, torch.rand(1))), restored
