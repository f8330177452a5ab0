"""Code that works under plain Python, and must in a rank."""

import os
import subprocess
import sys
import time

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from prefect_gpusafe import current_rank


class Clips:
    def __init__(self, hangs=False):
        self.hangs = hangs

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if self.hangs and index:
            time.sleep(600)
        decoder = subprocess.Popen(["sleep", "8"])
        decoder.terminate()
        return decoder.wait()


def ends_its_decoder_and_its_stuck_worker(context):
    """Returns the exit codes of both."""
    batches = iter(DataLoader(Clips(hangs=True), batch_size=None, num_workers=1, multiprocessing_context=context))
    of_decoder, [worker] = next(batches), batches._workers
    batches._shutdown_workers()
    worker.join(30)
    return of_decoder, worker.exitcode


def sigterm_under_forkserver():
    """Returns the step at which its last attempt began. The update that was under way ends at step 16."""
    me, model = current_rank(), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(torch.ones(64, 2), num_workers=1, multiprocessing_context="forkserver")
    with me.resumable(model=model, optimizer=optimizer) as loop:
        os.environ["BEGAN"] = str(loop.step)
        for x in loop.batches(loader):
            model(x).sum().backward()
            if loop.step % 8 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if (loop.step, me.attempt) == (10, 1):
                for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                    subprocess.run(["kill", "-TERM", str(process.pid)], check=False)
                while not me._channel._actions:
                    time.sleep(0.005)
    return int(os.environ["BEGAN"])


def sum_at_its_own_port(rank, world_size, port):
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", port
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    dist.all_reduce(total := torch.ones(()))
    print("the sum is", int(total), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(sum_at_its_own_port, (3, sys.argv[2]), 3)
    elif sys.argv[1] == "port":
        sum_at_its_own_port(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[2])
        with current_rank().resumable(weight=torch.zeros(())) as loop:
            list(loop.steps(1))
    else:
        dist.init_process_group("gloo")
        with current_rank().save_checkpoint(1, sharded=True) as folder:
            (folder / f"shard-{dist.get_rank()}").write_text("state")
        dist.barrier()
        print("files:", *sorted(os.listdir(current_rank().latest_checkpoint().path)), flush=True)
