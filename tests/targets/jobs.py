"""Small training functions."""

import ctypes
import hashlib
import logging
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from prefect_gpusafe import current_rank


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def digest(model):
    return hashlib.sha1(b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())).hexdigest()


def scale(x, factor=10):
    return x * factor


def echo(*args, **kwargs):
    return args, kwargs


def fail():
    raise KeyError("on purpose")


def touch(path):
    Path(path).touch()


def describe():
    me = current_rank()
    names = "rank local_rank node_rank world_size local_world_size num_nodes attempt".split()  # noqa: SIM905
    facts = {name: getattr(me, name) for name in names} | {
        "device": str(me.device),
        "devices": [str(device) for device in me.devices],
        "pid": os.getpid(),
        "env": dict(os.environ),
        "random": (random.random(), np.random.rand(), torch.rand(1).item()),
        "backend": dist.get_backend(),
        "modules": sorted({"ray", "prefect", "pydantic"} & sys.modules.keys()),
    }
    if me.device.type == "cuda":
        facts["current"] = torch.cuda.current_device()
        facts["uuids"] = [f"GPU-{torch.cuda.get_device_properties(device).uuid}" for device in me.devices]
        facts["share"] = torch.cuda.get_per_process_memory_fraction()
    return gather(facts)


def meet(folder, name, others):
    """Ends only once as many other tasks have begun, which shows that they run at once."""
    Path(folder, name).touch()
    wait_for(lambda: len(os.listdir(folder)) > others)
    return describe()


def hold(begun, release):
    if current_rank().rank == 0:
        Path(begun).touch()
    wait_for(Path(release).exists)


def own_group():
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    return gather(dist.get_rank())


def speak():
    me = current_rank()
    print(f"printed by {me.rank}")
    print(f"complained by {me.rank}", file=sys.stderr)
    logging.getLogger("user").info("logged by %d", me.rank)
    logging.getLogger("user").warning("warned by %d", me.rank)
    ctypes.CDLL(None).printf(b"native from %d\n", me.rank)
    os.system(f"echo child of {me.rank}")
    for percent in range(1, 5001):
        sys.stderr.write(f"\r{percent // 50:3}%|###| {percent}/5000")
    print("no newline", end="")


def report_oddities():
    me = current_rank()
    for step in range(1, 11):
        loss = torch.tensor(1 / step, requires_grad=True) + me.rank
        me.report(
            {"loss": loss, "a|b <script>": np.float32(step), "only 1": 7} if me.rank else {"loss": loss},
            step=step,
            total=10,
        )
    odd = {"nan": float("nan"), "inf": torch.tensor(-float("inf")), "vector": torch.arange(3), "text": "*[x](y)*\n`"}
    me.report(odd)
    with me.save_checkpoint(10, metrics=odd) as folder:
        (folder / "state").write_text("x")
    if me.attempt == 1 and me.rank == 1:
        raise ValueError("<b>first</b> ``` try")
    dist.barrier()


def array_digest(array):
    return gather(hashlib.sha1(array).hexdigest())


def fake_cuda_tensor():
    return torch.Tensor._make_wrapper_subclass(Wrapper, (1,), device="cuda")


class Wrapper(torch.Tensor):
    """Says that it is on a GPU, on a rank that has none."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def count_up(name, crash_file=None):
    """Saves one step more than it finds, and fails while the crash file exists."""
    me = current_rank()
    last = me.latest_checkpoint()
    found = (last.step, (last.path / "name").read_text()) if last else None
    with me.save_checkpoint(last.step + 1 if last else 1) as folder:
        (folder / "name").write_text(name)
    dist.barrier()
    if crash_file and os.path.exists(crash_file):
        raise RuntimeError("crash")
    return found


def count_calls(*args, **kwargs):
    """Saves one step more than it finds, and returns the step that it found."""
    me = current_rank()
    last = me.latest_checkpoint()
    found = last and int((last.path / "step").read_text())
    with me.save_checkpoint((found or 0) + 1) as folder:
        (folder / "step").write_text(str((found or 0) + 1))
    return found


def learn(steps, kills=()):
    """Deterministic DDP training. Attempt N dies at kills[N - 1]: a step, a rank, and whether within a save."""
    me = current_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(me.rank)
    if last := me.latest_checkpoint():
        state = torch.load(last.path / f"rank-{me.rank}.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    if last:
        torch.set_rng_state(state["random"])
    kill = kills[me.attempt - 1] if me.attempt <= len(kills) else None
    for step in range(last.step + 1 if last else 1, steps + 1):
        if kill == (step, me.rank, False):
            os.kill(os.getpid(), signal.SIGKILL)
        batch = torch.randn(4, 8)
        optimizer.zero_grad()
        (parallel(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if step % 5 == 0:
            with me.save_checkpoint(step, sharded=True, metrics={"step": step}) as folder:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "random": torch.get_rng_state(),
                }
                torch.save(state, folder / f"rank-{me.rank}.pt")
                if kill == (step, me.rank, True):
                    os.truncate(folder / f"rank-{me.rank}.pt", 100)
                    os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
    return {"weights": digest(model), "checkpoint": me.latest_checkpoint(), "attempt": me.attempt}


def save_many(scores, sharded=False, name="state"):
    me = current_rank()
    first = last.step + 1 if (last := me.latest_checkpoint()) else 1
    for step, score in enumerate(scores, first):
        with me.save_checkpoint(step, sharded=sharded, metrics={"score": score}) as folder:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(f"step {step} of rank {me.rank}")
    return last, me.latest_checkpoint()


def occupy(folder):
    """Writes down which GPUs this rank held, and from when to when."""
    began = time.time()
    time.sleep(0.5)  # a stay must have a length for overlaps to show
    stay = {
        "uuids": [f"GPU-{torch.cuda.get_device_properties(device).uuid}" for device in current_rank().devices],
        "share": torch.cuda.get_per_process_memory_fraction(),
        "run": os.environ["TORCHELASTIC_RUN_ID"],
    }
    Path(folder, f"stay-{os.getpid()}").write_text(repr(stay | {"from": began, "to": time.time()}))
