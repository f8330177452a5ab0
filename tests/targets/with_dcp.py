"""A sharded tensor under torch.distributed.checkpoint."""

from concurrent.futures import Future

import torch
import torch.distributed.checkpoint as dcp
from jobs import wait_for
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from prefect_gpusafe import StorageError, current_rank


def add_one():
    me = current_rank()
    state = {"weights": distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (me.world_size,)), [Shard(0)])}
    if last := me.latest_checkpoint():
        dcp.load(state, checkpoint_id=last.path)
    state["weights"] += 1
    with me.save_checkpoint(last.step + 1 if last else 1, sharded=True) as folder:
        dcp.save(state, checkpoint_id=folder)
    return state["weights"].full_tensor().tolist()


def mishandle_shards():
    """Each way of keeping only rank 0's shard: two saves, whose errors are reported, and the result."""
    me = current_rank()
    state = {"weights": distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (me.world_size,)), [Shard(0)])}
    writes = lambda folder: torch.save(state, folder / "a"), lambda folder: dcp.save(state, checkpoint_id=folder)
    for number, write in enumerate(writes, 1):
        try:
            with me.save_checkpoint(1) as folder:
                write(folder)
        except StorageError as error:
            me.report({"refusal": str(error)}, step=number)
    torch.distributed.barrier()
    return state


def save_alone():
    me, loaded = current_rank(), {"weights": torch.zeros(3)}
    if me.rank == 0:
        with me.save_checkpoint(1) as folder:
            dcp.save({"weights": torch.arange(3.0)}, checkpoint_id=folder, no_dist=True)
        dcp.load(loaded, checkpoint_id=me.latest_checkpoint().path, no_dist=True)
    return loaded["weights"].tolist()


def save_in_background(steps=3):
    """The save of step 2 fails."""
    me, state, after_failure = current_rank(), {"weights": torch.zeros(6)}, None
    for step in range(1, steps + 1):
        state["weights"] += 1
        with me.save_checkpoint(step, sharded=True) as folder:
            if step == 2:
                (folder / f"half-{me.rank}").touch()
                me.commit_after(failing := Future())
            else:
                me.commit_after(dcp.async_save(state, checkpoint_id=folder))
        if step == 2:
            # It fails only now, which shows that the block did not wait.
            failing.set_exception(OSError("the disk fell off"))
            wait_for(lambda: me.latest_checkpoint().step == 1)
            after_failure = me.latest_checkpoint().step
    dcp.load(loaded := {"weights": torch.zeros(6)}, checkpoint_id=me.latest_checkpoint().path)
    return after_failure, loaded["weights"].tolist()
