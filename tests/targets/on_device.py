"""Trainings that go wrong only when their tensors are on a GPU, or under one of torch's global modes."""

import atexit
import contextlib
import os
import signal
import time

import torch
import torch.distributed as dist
from jobs import digest, gather, wait_for
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from prefect_gpusafe import current_rank
from prefect_gpusafe.rank import distributed

SECOND = 10**9  # in the cycles of torch.cuda._sleep on the simulated driver


def save_then_die(loop, step):
    """Called last in each step. The first attempt saves in the step before `step`, and is killed in it."""
    me = current_rank()
    if step and me.attempt == 1 and loop.step == step - 1:
        loop.save()
    elif step and me.attempt == 1 and loop.step == step:
        dist.barrier()
        if me.rank == me.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        wait_for(lambda: False)


def lonely_collective(journal, then):
    """Only rank 0 enters the collective. The journal gets whatever that hands back."""
    me = current_rank()
    total = torch.ones(1, device=me.device)
    dist.barrier()
    if me.rank == 1:
        return None
    dist.all_reduce(total)
    journal.write_text(str(total.item()))
    if then == "save":
        with me.save_checkpoint(1) as folder:
            torch.save(total, folder / "total.pt")
    return total.item()


def saves_sums(journal):
    """Rank 1 leaves before the second sum."""
    me = current_rank()
    for step in range(1, 3 - me.rank):
        dist.all_reduce(total := torch.ones(1, device=me.device))
        if me.rank == 0:
            journal.write_text(str(total.item()))
            with me.save_checkpoint(step) as folder:
                (folder / "sum").write_text(str(total.item()))


def dies_after_returning(last_words):
    def abort():
        print(last_words, flush=True)
        os.abort()

    atexit.register(abort)
    return "a result"


def hung_kernel():
    me = current_rank()
    dist.barrier()
    if me.rank == me.world_size - 1:
        torch.cuda._sleep(1000 * SECOND)
    dist.all_reduce(total := torch.ones(1, device=me.device))
    return total.item()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(8.0, device="cpu").repeat(512, 1).T)


def under_a_mode(mode, die_at=None):
    """The mode is on when the loop is entered, at the first save, and when the loop arrives at its restored place."""
    me, data = current_rank(), torch.arange(8.0).repeat(512, 1).T
    torch.manual_seed(0)
    model = nn.Linear(512, 1).to(me.device)
    optimizer, total = torch.optim.Adam(model.parameters()), torch.zeros(512, device=me.device)
    if mode == "default device":
        torch.set_default_device(me.device)
    elif mode == "default tensor type":
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
    scope = {"inference": torch.inference_mode, "dispatch": lambda: FlopCounterMode(display=False)}.get(
        mode, contextlib.nullcontext
    )
    with contextlib.ExitStack() as stack:
        with scope():
            loop = stack.enter_context(me.resumable(model=model, optimizer=optimizer, total=total))
            loop.save()
        for dataset in (data, Stream()):
            for x in loop.batches(dataset, 2):
                total += x.to(me.device).sum(0)
                model(x.to(me.device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                save_then_die(loop, die_at)
    return digest(model), me.latest_checkpoint().state_dict("total")[0].item()


class Spanning(nn.Module):
    """Its dropout and its extra state are on the second GPU."""

    def __init__(self, first, second):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8).to(first), nn.Linear(8, 1).to(second)
        self.second, self.history = second, []

    def forward(self, x):
        out = self.head(nn.functional.dropout(self.body(x).to(self.second)))
        self.history.append(out.detach().sum())
        return out + torch.stack(self.history).mean()

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


def two_gpus_for_each_rank(die_at=None):
    me = current_rank()
    torch.manual_seed(me.rank)
    model = DistributedDataParallel(Spanning(*me.devices))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.steps(6):
            model(torch.randn(4, 8, device=me.device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            save_then_die(loop, die_at)
    return gather(digest(model))


class Average:
    """An average of the weights. Its load either copies what it is given, or keeps it."""

    def __init__(self, model, copies):
        self.copies, self.weights = copies, [parameter.detach().clone() for parameter in model.parameters()]

    def update(self, model):
        for average, parameter in zip(self.weights, model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        if self.copies:
            for own, saved in zip(self.weights, state["weights"], strict=True):
                own.copy_(saved)
        else:
            self.weights = state["weights"]


def memory_and_addresses(sharded, die_at=None):
    """Returns the weights, the device memory at its peak and at the end, and whether no tensor has moved."""
    me = current_rank()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))).to(me.device)
    parts = {"total": torch.zeros((), device=me.device)}
    if sharded:
        for module in (*model, model):
            torch.distributed.fsdp.fully_shard(module)
    else:
        parts |= {"copying": Average(model, copies=True), "keeping": Average(model, copies=False)}
    rate = 0.01 if sharded else torch.tensor(0.01, device=me.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)

    def step(x):
        (loss := model(x.to(me.device)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def addresses():
        moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
        tensors = [*model.parameters(), *moments, parts["total"], optimizer.param_groups[0]["lr"]]
        return [getattr(tensor, "_local_tensor", tensor).data_ptr() for tensor in tensors if torch.is_tensor(tensor)]

    step(torch.ones(2, 256))  # as the warm-up before a CUDA graph is captured
    before = addresses()
    with me.resumable(model=model, optimizer=optimizer, **parts) as loop:
        for _ in loop.epochs(1):
            parts["total"].zero_()
            for x in loop.batches(torch.ones(8, 256), 2):
                parts["total"] += step(x)
                for name in parts.keys() - {"total"}:
                    parts[name].update(model)
                save_then_die(loop, die_at)
    peak = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    averages = [weight for name in sorted(parts.keys() - {"total"}) for weight in parts[name].weights]
    return (
        [tensor.sum().item() for tensor in (*model.parameters(), *averages, parts["total"])],
        peak,
        addresses() == before,
    )


def copy_in_flight(folder):
    """A side stream copies a count to the host. Returns what the checkpoints hold, and what a bare torch.save does."""
    me, side = current_rank(), torch.cuda.Stream()
    on_device, on_host = torch.zeros(4096, device=me.device), torch.zeros(4096).pin_memory()

    def count():
        torch.cuda.current_stream().wait_stream(side)
        on_device.add_(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            on_host.copy_(on_device, non_blocking=True)

    with me.resumable(on_host=on_host) as loop:
        for _ in loop.steps(5):
            count()
    by_the_loop = me.latest_checkpoint().state_dict("on_host")
    count()
    with me.save_checkpoint(6) as saved:
        torch.save(on_host, saved / "count.pt")
    count()
    torch.save(on_host, folder / "count.pt")
    files = me.latest_checkpoint().path / "count.pt", folder / "count.pt"
    return [tensor[0].item() for tensor in (by_the_loop, *map(torch.load, files))]


def three_ranks(die_at=None, static_graph=False, fixed_layout=True):
    """Returns the weights, and the sizes of the parameters in the bucket that is reduced first."""
    me = current_rank()
    if not fixed_layout:
        distributed._needs_fixed_layout = lambda *_: False
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).to(me.device)
    model = DistributedDataParallel(model, bucket_cap_mb=0.01, static_graph=static_graph)
    optimizer, first_bucket = torch.optim.SGD(model.parameters(), lr=0.5), []

    def reduce(_, bucket):
        if bucket.index() == 0:
            first_bucket[:] = [parameter.numel() for parameter in bucket.parameters()]
        return allreduce_hook(None, bucket)

    model.register_comm_hook(None, reduce)
    torch.manual_seed(me.rank)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.steps(6):
            model(torch.randn(4, 16, device=me.device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            save_then_die(loop, die_at)
    return digest(model), first_bucket


class SlowData(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def ahead_of_the_gpu(load_seconds, kernel_seconds):
    """The host never waits for a step. Returns the seconds that the rank has booked as data and as saving."""
    me = current_rank()
    with me.resumable(total=torch.zeros((), device=me.device)) as loop:
        for _ in loop.batches(SlowData(load_seconds), 1):
            torch.cuda._sleep(int(kernel_seconds * SECOND))
            if loop.step % 4 == 0:
                loop.save()
    me._channel.stopwatch.catch_up()
    spent = me._channel.stopwatch.read()
    return spent.data, spent.saving


def read_each_loss_a_step_later(die_at=None):
    """Each step leaves a copy under way, with its event and its stream, for the next step to wait for."""
    me, pending, total = current_rank(), None, 0.0
    weight = torch.zeros((), device=me.device)
    with me.resumable(weight=weight) as loop:
        for step in loop.steps(6):
            if pending:
                on_host, copied, stream = pending
                copied.synchronize()
                stream.synchronize()
                total += on_host.item()
            torch.cuda._sleep(SECOND // 20)
            weight += step
            stream = torch.cuda.current_stream()
            pending = weight.to("cpu", non_blocking=True), stream.record_event(), stream
            save_then_die(loop, die_at)
    return total
