"""Trainings that meet what a night may bring."""

import argparse
import asyncio
import atexit
import multiprocessing
import os
import signal
import threading
import time
from itertools import takewhile
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from jobs import wait_for

from prefect_gpusafe import current_rank


def save(step, text="weights"):
    with current_rank().save_checkpoint(step) as folder:
        (folder / "state").write_text(text)


def own_gpu():
    return torch.cuda.get_device_properties(current_rank().device).uuid.bytes[-1]


def crashes_on(gpu, how="segfault"):
    if own_gpu() == gpu:
        if how == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        raise ValueError("the code's own fault")
    return own_gpu()


def saves_poison(poisoned):
    """Attempt 1 saves steps 1 to 3, of which those in `poisoned` cannot be loaded."""
    me = current_rank()
    if last := me.latest_checkpoint():
        int((last.path / "state").read_text())
        for step in (4, 5, 6, 7):
            save(step)
        return last.step
    for step in (1, 2, 3):
        save(step, "x" if step in poisoned else "1")
    os.kill(os.getpid(), signal.SIGKILL)


def like_plain_python(folder):
    """Each attempt but the last ends in another way."""
    me = current_rank()
    dist.barrier()
    if me.attempt == 1 and me.rank == 1:
        atexit.register(time.sleep, 600)
        atexit.register(Path(folder, "closed").touch)
        raise ValueError("bad batch")
    if me.attempt in (2, 3):
        if me.attempt == 3:
            signal.signal(signal.SIGTERM, lambda *_: None)

        async def listen():
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, print)
            if me.attempt == 2:
                await asyncio.sleep(0.1)
                os.kill(os.getpid(), signal.SIGTERM)
                wait_for(me.should_stop)

        asyncio.run(listen())
        os.kill(os.getpid(), signal.SIGTERM)
        wait_for(me.should_stop)
        if me.attempt == 3 and me.rank == 1:
            raise OSError("the last save failed")
        return "interrupted"
    dist.barrier()
    for _ in range(3):
        dist.destroy_process_group()
        time.sleep(0.2 * me.rank)
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(()))
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    return parser.parse_args().lr, total.item()


def terminates_the_node():
    me = current_rank()
    if last := me.latest_checkpoint():
        return last.step
    me.should_stop()
    ours = takewhile(
        lambda process: "prefect_gpusafe.node" in "".join(process.cmdline()[:4]), psutil.Process().parents()
    )
    *_, reaper = ours
    for process in (reaper, *reaper.children(recursive=True)):
        process.terminate()
    wait_for(me.should_stop)
    save(1)


def hangs_beside_a_writer(folder):
    def write():
        while True:
            Path(folder, "monitor").write_bytes(bytes(60_000))
            time.sleep(1.5)

    current_rank().report({}, step=1)
    threading.Thread(target=write, daemon=True).start()
    time.sleep(25)


def large_operation():
    return bool(torch.ones(2000, 2000).exp().sum())


def leaves_shared_memory(journal):
    if current_rank().attempt > 1:
        return [name for name in Path(journal).read_text().split() if os.path.exists(f"/dev/shm/{name}")]
    torch.multiprocessing.set_sharing_strategy("file_system")
    loader = iter(torch.utils.data.DataLoader(torch.zeros(100, 100), num_workers=1))
    batch, lock = next(loader), multiprocessing.get_context("spawn").Lock()
    names = [batch.untyped_storage()._share_filename_cpu_()[1].decode()[1:], f"sem.{lock._semlock.name[1:]}"]
    assert all(os.path.exists(f"/dev/shm/{name}") for name in names)
    Path(journal).write_text(" ".join(names))
    os.kill(os.getpid(), signal.SIGKILL)


def uploads_for_ever(folder):
    """A frozen checkpoint service is like one whose storage never answers."""
    me = current_rank()
    if me.attempt == 1:
        from prefect_gpusafe.protocol.messages import CommitFiles

        part = me._context.saver.next_part(1, False, None, 0)
        Path(folder, "state").write_text("weights")
        service = min(psutil.Process().parent().children(), key=psutil.Process.create_time)
        service.suspend()
        me._channel.send(CommitFiles(0, part, Path(folder)))
        return None
    save(2)
    return me.latest_checkpoint().step


def regression(folder, slow=False):
    """Batches of 7 divide evenly among no number of ranks. It is slow until the file `fast` appears."""
    me = current_rank()
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(30, 4).double(), torch.randn(30, 1).double())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).double().to(me.device))
    sizes = torch.zeros(9, dtype=torch.long, device=me.device)
    with me.resumable(model=model, sizes=sizes) as loop:
        for _ in loop.epochs(100):
            for x, y in loop.batches(data, 7):
                model.zero_grad()
                (model(x.to(me.device)) - y.to(me.device)).square().mean().backward()
                for parameter in model.parameters():
                    parameter.data -= 0.01 * parameter.grad
                sizes[me.world_size] += 1
                if slow and not Path(folder, "fast").exists():
                    Path(folder, f"running-{me.world_size}").touch()
                    time.sleep(0.5)
    return torch.cat(
        [parameter.flatten() for parameter in model.parameters()]
    ).tolist(), sizes.nonzero().flatten().tolist()


def holds(folder, name):
    """Says which GPU it has, and keeps it until the file `go` appears."""
    Path(folder, f"{name}.new").write_text(str(own_gpu()))
    Path(folder, f"{name}.new").rename(Path(folder, f"holds-{name}"))
    wait_for(Path(folder, "go").exists, 300)
    return own_gpu()
