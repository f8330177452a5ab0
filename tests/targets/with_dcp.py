"""A sharded tensor under torch.distributed.checkpoint."""

import torch
import torch.distributed.checkpoint as dcp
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
    """Each way of keeping only rank 0's shard: two saves, whose errors are printed, and the result."""
    me = current_rank()
    state = {"weights": distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (me.world_size,)), [Shard(0)])}
    for write in (lambda folder: torch.save(state, folder / "a"), lambda folder: dcp.save(state, checkpoint_id=folder)):
        try:
            with me.save_checkpoint(1) as folder:
                write(folder)
        except StorageError as error:
            print(error)
    torch.distributed.barrier()
    return state
