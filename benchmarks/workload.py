"""The one training loop that every launcher runs: DDP with Adam, on CPU tensors over gloo."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist


def note(config, event, **fields):
    with open(config["journal"], "a") as journal:
        print(json.dumps({"event": event, "time": time.time(), "pid": os.getpid(), **fields}), file=journal, flush=True)


class Tally:
    """Tells the benchmark of a process's first step, of the newest step, and of the end."""

    def __init__(self, config):
        self._config, self._is_first = config, True
        self._counter = numpy.memmap(config["counter"], dtype=float, mode="r+")

    def count(self, step, *, is_last):
        if self._is_first:
            note(self._config, "first", rank=dist.get_rank(), step=step)
            self._is_first = False
        if dist.get_rank() == 0:
            self._counter[:] = step, time.time()
            if is_last:
                note(self._config, "done")


@contextlib.contextmanager
def numbered_steps(config, **state):
    if not config.get("resumable"):
        yield itertools.count(1)
        return
    from prefect_gpusafe import current_rank

    with current_rank().resumable(**state) as resumable:
        yield resumable.steps(10**9)


def loop(config, report):
    """Steps until the stop file appears. Rank 0 keeps its count of steps in a file that is mapped into memory."""
    if config.get("heavy"):
        from transformers import AutoModelForCausalLM, Trainer  # noqa: F401
    rank, batch = dist.get_rank(), torch.randn(64, 64)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    counter = numpy.memmap(config["counter"], dtype=float, mode="r+")

    def train():
        optimizer.zero_grad()
        loss = parallel(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    train()
    note(config, "first", rank=rank)
    with numbered_steps(config, model=parallel, optimizer=optimizer) as steps:
        first_began, step_seconds = time.perf_counter(), 0
        for step in steps:
            began = time.perf_counter()
            loss = train()
            if config.get("report_each"):
                report({"loss": loss}, step)
            if rank == 0:
                counter[:] = step, time.time()
            if step % 20 == 0:
                dist.all_reduce(stop := torch.tensor(float(os.path.exists(config["stop"]))))
                if stop:
                    break
            step_seconds += time.perf_counter() - began
        times = {"steps": step - 1, "seconds": began - first_began, "step_seconds": step_seconds}

    blocked = []
    for index in range(config.get("reports") or 0):
        time.sleep(0.05)
        began = time.perf_counter()
        report({"loss": 0.5}, index)
        blocked.append(time.perf_counter() - began)
    if rank == 0:
        note(config, "done", report_seconds=blocked and statistics.median(blocked), **times)


def under_gpusafe(config):
    from prefect_gpusafe import current_rank

    me = current_rank()
    loop(config, lambda metrics, step: me.report(metrics, step=step))


def under_ray_train(config):
    import ray.train

    loop(config, lambda metrics, step: ray.train.report(metrics))


def as_a_script(config):
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")
    loop(config, lambda metrics, step: None)
    dist.destroy_process_group()


def time_saves(folder, order):
    """Seconds for which saves of 1 GB block: "plain", to a local disk with a sync, and "gpusafe", as a checkpoint.

    On a virtual machine, memory that the page cache has not used before can triple the time of a write.
    So a first save is not counted, and each gives its pages back for the next.
    """
    from prefect_gpusafe import current_rank

    me, tensor, seconds = current_rank(), torch.rand(250_000_000), {"plain": [], "gpusafe": []}
    for step, way in enumerate(["plain", *order]):
        os.sync()
        for written in Path(folder).rglob("*.pt"):
            with open(written, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        if way == "plain":
            with open(file := Path(folder, f"plain-{step}.pt"), "wb") as plain:
                torch.save(tensor, file)
                os.fsync(plain.fileno())
        else:
            with me.save_checkpoint(step) as saved:
                torch.save(tensor, saved / "state.pt")
        if step:
            seconds[way].append(time.perf_counter() - began)
    return {way: statistics.mean(values) for way, values in seconds.items()}


def pour(reports=0, lines=0, checkpoints=0):
    """The seconds that it takes to make this many of each."""
    from prefect_gpusafe import current_rank

    me, began = current_rank(), time.perf_counter()
    for step in range(reports):
        me.report({"loss": 0.5}, step=step)
    for step in range(lines):
        print("line", step, "x" * 80)
    for step in range(checkpoints):
        with me.save_checkpoint(step) as folder:
            (folder / "state").write_bytes(bytes(1000))
    return time.perf_counter() - began


def tick(folder):
    """Ten reports of five metrics, and one line, every second, until the stop file appears."""
    from prefect_gpusafe import current_rank

    me, step = current_rank(), 0
    Path(folder, str(me.rank)).touch()
    while not Path(folder, "stop").exists():
        me.report(dict.fromkeys("abcde", 1 / (step + 1)), step=(step := step + 1))
        if step % 10 == 0:
            print("step", step)
        time.sleep(0.1)


def time_empty_steps(steps=5000):
    """The seconds that each takes. Only for a stream must the ranks agree that all have a batch."""
    from prefect_gpusafe import current_rank

    seconds = {}
    with current_rank().resumable() as loop:
        for way, loader in (("with a length", range(steps)), ("gpusafe stream", iter(range(steps)))):
            began = time.perf_counter()
            for _ in loop.batches(loader):
                pass
            seconds[way] = (time.perf_counter() - began) / steps
    return seconds


def nothing(index=0):
    return index


if __name__ == "__main__":
    as_a_script(json.loads(sys.argv[1]))
