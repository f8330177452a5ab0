"""The deterministic training of the chaos run, which injects the planned fault into each attempt."""

import hashlib
import os
import signal
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from prefect_gpusafe import current_rank


def inject(kind, flow_pid):
    if kind == "hang":
        time.sleep(3600)
    elif kind == "sigterm":
        os.kill(os.getpid(), signal.SIGTERM)
    elif kind == "kill_rank":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "kill_launcher":
        os.kill(os.getppid(), signal.SIGKILL)
    else:
        family = psutil.Process(flow_pid).children(recursive=True)
        next(process for process in family if process.name().startswith("ray::Agent")).kill()
    if kind in ("kill_launcher", "kill_agent"):
        time.sleep(3600)  # until the reaper comes, so that each attempt has one fault


def train(steps, plan, flow_pid, journal):
    me = current_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(me.rank)

    def note(text):
        with open(journal, "a") as file:
            print(me.attempt, text, file=file)

    if last := me.latest_checkpoint():
        try:
            states = [torch.load(last.path / f"{rank}.pt") for rank in range(me.world_size)]
            assert {state["step"] for state in states} == {last.step}
        except Exception:
            note("torn")
            raise
        model.load_state_dict(states[me.rank]["model"])
        optimizer.load_state_dict(states[me.rank]["optimizer"])
        torch.set_rng_state(states[me.rank]["random"])
    first = last.step + 1 if last else 1
    fault = plan[me.attempt - 1] if me.attempt <= len(plan) else None

    def maybe_inject(step, in_save):
        nonlocal fault
        if fault and (fault["rank"], fault["in_save"]) == (me.rank, in_save) and step >= first + fault["after"]:
            kind, fault = fault["kind"], None
            note("injected")
            inject(kind, flow_pid)

    for step in range(first, steps + 1):
        me.report({}, step=step, total=steps)
        maybe_inject(step, in_save=False)
        batch = torch.randn(8, 16)
        optimizer.zero_grad()
        (parallel(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if (stop := me.should_stop()) or step % 4 == 0:
            with me.save_checkpoint(step, sharded=True) as folder:
                file = Path(folder, f"{me.rank}.pt")
                file.write_bytes(b"half of a file")
                maybe_inject(step, in_save=True)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"step": step, "random": torch.get_rng_state()}, file)
        if stop:
            return None
    dist.barrier()
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
