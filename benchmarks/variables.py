"""What it costs to keep a loop's variables. `variables` is the part of the benchmark, and the others are its tasks."""

import statistics
import time

import torch

from prefect_gpusafe import current_rank, gpu_task


def variables(options):
    from figures import show, table
    from launchers import in_a_flow

    for title, unit, target, gpus in (
        ("Time of an empty step", "us", "empty_steps", 0),
        ("Time of a step that appends to a list, in epochs of 100", "us", "growing_list", 0),
        ("Time of one look at the variables", "ms", "large_graphs", 0),
        ("With a second of kernels queued: a snapshot's boundary, and the memory after it", "ms, MiB", "on_a_gpu", 1),
    ):
        task, samples = gpu_task(f"variables:{target}", gpus_per_worker=gpus), table()
        for _ in range(options.rounds):
            for name, value in in_a_flow(lambda: task()).items():  # noqa: B023
                samples[name].append(value)
        show(title, unit, samples, [])


def empty_steps(count=20_000):
    found = {}
    for name, steps in (("steps", lambda: loop.steps(count)), ("batches", lambda: loop.batches(range(count)))):
        with current_rank().resumable(weights=torch.zeros(1)) as loop:
            began = time.perf_counter()
            for _ in steps():
                pass
            found[name] = (time.perf_counter() - began) / count * 1e6
    return found


def growing_list():
    found = {}
    for count in (10_000, 100_000):
        losses = []
        with current_rank().resumable(weights=torch.zeros(1)) as loop:
            began = time.perf_counter()
            for _ in loop.epochs(count // 100):
                for step in loop.steps(100):
                    losses.append(step / 7)
            found[f"{count:,} steps"] = (time.perf_counter() - began) / len(losses) * 1e6
    return found


def large_graphs():
    """A snapshot takes two looks, and an epoch with one iterator three."""
    found = {}
    for name, layers, files in (("1 layer", 1, 0), ("1,000 layers", 1000, 0), ("1.3M files", 1, 1_300_000)):
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers)))
        optimizer, samples = torch.optim.SGD(model.parameters()), [(f"{index}.jpg", 0) for index in range(files)]
        with current_rank().resumable(model=model, optimizer=optimizer) as loop:
            for _ in loop.steps(1):
                found[name] = statistics.median(_timed(loop._block.route.capture) for _ in range(9))
        assert len(samples) == files  # This keeps the list live.
    return found


def on_a_gpu():
    """A wait for the GPU would show as a boundary of a second, and an activation that is kept as 64 MiB more."""
    from gpu_state import cycles_per_second

    from prefect_gpusafe.snapshots.schedule import Schedule

    Schedule.interval = 0  # a snapshot after every step
    me, cycles, found = current_rank(), cycles_per_second(), {}
    for name, ignored in (("ignored", ["average", "total", "losses"]), ("kept", [])):
        model = torch.nn.Linear(64, 64).to(me.device)
        optimizer, average = torch.optim.SGD(model.parameters()), torch.zeros(64, 64, device=me.device)
        total, losses, times, ended = 0, [], [], None
        with me.resumable(model=model, optimizer=optimizer) as loop:
            loop.ignore("times", *ignored)
            for _ in loop.steps(6):
                times += [time.perf_counter() - ended] if ended else []
                torch.cuda.synchronize()
                loop._block.checkpointer.wait()
                activation = None
                found[f"MiB, {name}"] = torch.cuda.memory_allocated() / 2**20
                activation = torch.empty(1 << 24, device=me.device)
                loss = model(activation[:64].zero_()).sum()
                loss.backward(), optimizer.step(), average.lerp_(model.weight.detach(), 0.1)
                total, losses = total + loss.detach(), [*losses, loss.detach()]
                torch.cuda._sleep(int(cycles))
                ended = time.perf_counter()
        found[f"ms, {name}"] = statistics.median(times) * 1e3
    return found


def _timed(work):
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1e3
