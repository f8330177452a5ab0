"""Trainings that a person looks into, or goes back in."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
from jobs import wait_for
from torch.nn.parallel import DistributedDataParallel

from prefect_gpusafe import current_rank


def trains_until_released(folder):
    me = current_rank()
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(me.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    print(f"rank {me.rank} has the token {os.environ['HF_TOKEN']}")
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for step in loop.steps(10**6):
            with torch.profiler.record_function(f"step with {os.environ['HF_TOKEN']}"):
                model(torch.ones(4, 8, device=me.device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            time.sleep(0.05)
            if step == 2:
                loop.save()
    return loop.step


def waits_in_two_places(folder):
    def apart():
        wait_for(Path(folder, "release").exists)

    me = current_rank()
    Path(folder, f"begun-{me.rank}").touch()
    apart() if me.rank == 1 else wait_for(Path(folder, "release").exists)


def holds_the_gil(folder):
    os.mkfifo(pipe := Path(folder, "pipe"))
    Path(folder, "begun-0").touch()
    return ctypes.PyDLL(None).open(bytes(pipe), os.O_RDONLY) >= 0


def steps_by_hand(folder, with_optimizer, own_profiler=False):
    optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], lr=0.1) if with_optimizer else None
    if own_profiler:
        torch.profiler.profile().start()
    while not Path(folder, "release").exists():
        with torch.profiler.record_function("one step"):
            time.sleep(0.01)
            if optimizer:
                weight.sum().backward()
        optimizer.step() if optimizer else current_rank().report()
        Path(folder, "begun-0").touch()
    return "went on"


def floods_and_fails(lines):
    for number in range(lines):
        print(f"line {number} of {os.environ['HF_TOKEN']}")
    print("\n  indented\r  redrawn", file=sys.stdout)
    raise ValueError("the end")


def outlives_its_keeper():
    """The keeper is the launcher's youngest child from before the ranks."""
    others = [process for process in psutil.Process().parent().children() if process.pid != os.getpid()]
    keeper = max(others, key=lambda process: process.pid)
    keeper.kill()
    wait_for(lambda: not keeper.is_running())
    print("still training")
    return "done"


def describes_its_process():
    return psutil.Process().cmdline(), os.nice(0), Path("/proc/self/oom_score_adj").read_text()


def two_fits(kill_at=None):
    """Each fit counts its steps in a tensor, and draws a random number in each. The steps that ran are returned too."""
    me, ran, totals = current_rank(), [], []
    torch.manual_seed(0)
    for fit in (1, 2):
        total = torch.zeros(2, device=me.device)
        with me.resumable(total=total) as loop:
            loop.ignore("ran")
            for step in loop.steps(6):
                total += torch.stack([torch.ones((), device=me.device), torch.rand((), device=me.device)])
                ran.append((fit, step))
                loop.save(metrics={"fit": fit})
                if (fit, step, me.attempt) == (2, kill_at, 1):
                    wait_for(lambda: me.latest_checkpoint().path)
                    os.kill(os.getpid(), signal.SIGKILL)
        totals.append(total.tolist())
    return totals, ran


def tiny_language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 31, "num_attention_heads": 2, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=101, tie_word_embeddings=True, **sizes))


def trains_a_sharded_language_model():
    from torch.distributed.fsdp import fully_shard

    me = current_rank()
    torch.manual_seed(0)
    model = tiny_language_model().to(me.device)
    for part in (*model.model.layers, model):
        fully_shard(part)
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.5), torch.arange(8, device=me.device)[None]
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.steps(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return me.latest_checkpoint(), model(tokens).logits.tolist()
