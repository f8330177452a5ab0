"""The one training loop that every launcher runs: a tiny DDP model with Adam, over gloo."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist


def note(config, event, **fields):
    with open(config["journal"], "a") as journal:
        print(json.dumps({"event": event, "time": time.time(), "pid": os.getpid(), **fields}), file=journal, flush=True)


def loop(config, resume_file, save, report):
    """Steps until the stop file appears, and then takes the timings that the config asks for."""
    if config.get("heavy"):
        from transformers import AutoModelForCausalLM, Trainer  # noqa: F401
    rank, step = dist.get_rank(), 0
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    if resume_file:
        state = torch.load(resume_file)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    parallel, batch = torch.nn.parallel.DistributedDataParallel(model), torch.randn(64, 64)

    def train():
        optimizer.zero_grad()
        loss = parallel(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    train()
    note(config, "first", rank=rank)
    stop = torch.zeros(1)
    while not stop:
        train()
        step += 1
        if step % config.get("save_every", 10**9) == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save(step, lambda file: torch.save(state, file))  # noqa: B023
        if step % 20 == 0:
            dist.all_reduce(stop.fill_(os.path.exists(config["stop"])))

    timings = {"steps": step}
    if steps := config.get("throughput_steps"):
        began = time.perf_counter()
        for index in range(steps):
            report({"loss": train().item()}, index)
        timings["steps_per_second"] = steps / (time.perf_counter() - began)
    if count := config.get("reports"):
        blocked = []
        for index in range(count):
            time.sleep(0.05)
            began = time.perf_counter()
            report({"loss": 0.5}, index)
            blocked.append(time.perf_counter() - began)
        timings["report_seconds"] = statistics.median(blocked)
    if rank == 0:
        note(config, "done", **timings)


def under_gpusafe(config):
    from prefect_gpusafe import current_rank

    me = current_rank()

    def save(step, write):
        if me.rank == 0:
            with me.save_checkpoint(step) as folder:
                write(folder / "state.pt")

    last = me.latest_checkpoint()
    loop(config, last and last.path / "state.pt", save, lambda metrics, step: me.report(metrics, step=step))


def under_ray_train(config):
    import ray.train

    def save(step, write):
        with tempfile.TemporaryDirectory() as folder:
            if first := dist.get_rank() == 0:
                write(Path(folder, "state.pt"))
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if first else None)

    last = ray.train.get_checkpoint()
    loop(config, last and Path(last.path, "state.pt"), save, lambda metrics, step: ray.train.report(metrics))


def as_a_script(config):
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")
    file = Path(config["folder"], "state.pt")

    def save(step, write):
        if dist.get_rank() == 0:
            write(file.with_suffix(".new"))
            file.with_suffix(".new").replace(file)

    loop(config, file if file.exists() else None, save, lambda metrics, step: None)
    dist.destroy_process_group()


def time_saves(folder):
    """Seconds for which a save of 1 GB blocks: plainly to a local disk with a sync, and as a checkpoint."""
    from prefect_gpusafe import current_rank

    me, tensor, file = current_rank(), torch.rand(250_000_000), Path(folder, "plain.pt")
    began = time.perf_counter()
    with open(file, "wb") as plain:
        torch.save(tensor, file)
        os.fsync(plain.fileno())
    middle = time.perf_counter()
    with me.save_checkpoint(1) as saved:
        torch.save(tensor, saved / "state.pt")
    ended = time.perf_counter()
    file.unlink()
    return middle - began, ended - middle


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


def rest(seconds=0, begun=None):
    if begun:
        Path(begun).touch()
    time.sleep(seconds)


if __name__ == "__main__":
    as_a_script(json.loads(sys.argv[1]))
