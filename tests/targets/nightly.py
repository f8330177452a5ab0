"""What a nightly pipeline does within a GPU task, beside training: it uses Prefect, Ray and Ray Data."""

import contextlib
import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
from jobs import gather
from torch.nn.parallel import DistributedDataParallel

from prefect_gpusafe import current_rank


def die_once(loop, step):
    if (loop.step, current_rank().attempt, current_rank().rank) == (step, 1, 0):
        os.kill(os.getpid(), signal.SIGKILL)


def uses_prefect(number=3):
    was_imported = "prefect" in sys.modules
    from prefect import get_run_logger, runtime
    from prefect.artifacts import create_markdown_artifact
    from prefect.blocks.system import Secret
    from prefect.events import emit_event
    from prefect.variables import Variable

    secret = Secret.load("of-the-night").get()
    thread = threading.Thread(target=lambda: get_run_logger().warning("the logger has %s", secret))
    thread.start()
    thread.join()
    if current_rank().attempt == 1:
        raise ValueError(f"the error has {secret}")
    event = emit_event("trained", {"prefect.resource.id": "model"}, payload={"with": [secret]})
    assert event.payload == {"with": ["***"]}
    create_markdown_artifact(f"the artifact has {secret}", key="from-a-rank")
    task, flow = runtime.task_run, runtime.flow_run
    facts = {"task": task.id, "flow": flow.id, "flow name": flow.flow_name, "try": task.run_count}
    return facts | {"was imported": was_imported, "parameters": task.parameters, "variable": Variable.get("rate")}


def logs_without_the_api():
    import httpx
    from prefect import get_run_logger, runtime
    from prefect.events import emit_event
    from prefect.variables import Variable

    get_run_logger().info("no ERROR here")
    emit_event("lost", {"prefect.resource.id": "model"})
    with contextlib.suppress(httpx.ConnectError):
        return Variable.get("rate")
    return runtime.task_run.id


def emits_an_event():
    from prefect.events import emit_event

    emit_event("trained", {"prefect.resource.id": "model"})


def doubled(number):
    return 2 * number


def which_ray():
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    ray.init(num_cpus=1, include_dashboard=False)
    has_kept_handler = signal.getsignal(signal.SIGTERM) == handler
    return ray.get_runtime_context().gcs_address, ray.get(ray.remote(doubled).remote(4)), has_kept_handler


def counts_rows(shards, rows, kill_at=None):
    """Returns how often each row of each dataset has counted in 2 epochs, and the step that it resumed from."""
    me, seen = current_rank(), torch.zeros(len(shards), rows)
    with me.resumable(seen=seen) as loop:
        restored = loop.step
        for _ in loop.epochs(2):
            for number, shard in enumerate(shards):
                for batch in loop.batches(shard.iter_torch_batches(batch_size=4)):
                    seen[number, batch["id"]] += 1
                    die_once(loop, kill_at)
            loop.save()
    dist.all_reduce(seen)
    return seen.tolist(), restored


def learns_from_a_shard(shard, kill_at=None, epochs=3):
    """Returns the devices of its batches, and its steps."""
    me, devices = current_rank(), set()
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(me.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.epochs(epochs):
            for batch in loop.batches(shard.iter_torch_batches(batch_size=4, dtypes=torch.float32)):
                devices.add(batch["id"].device)
                optimizer.zero_grad()
                model(batch["id"][:, None]).square().mean().backward()
                optimizer.step()
                die_once(loop, kill_at)
    return gather(str(*devices)), loop.step


def rows_outside_the_loop(shard):
    """Returns each rank's number of rows, without an optimizer and then with one."""

    def count():
        return gather(sum(len(batch["id"]) for batch in shard.iter_batches(batch_size=4)))

    in_scoring, _optimizer = count(), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    return in_scoring, count()


def training_id(fail=False):
    if fail and current_rank().attempt == 1:
        raise ValueError("once")
    return gather(current_rank().training_id)


def draws_bars():
    for percent in range(100):
        print(f"\r{percent}%|##  | {percent}/100", end="", file=sys.stderr)
    print(file=sys.stderr)


def sums_rows(shard, kill_at=None):
    """As `counts_rows`, but all ranks hold the same counts at an epoch's end, so that their number may change."""
    seen = torch.zeros(48)
    with current_rank().resumable(seen=seen) as loop:
        restored = loop.step
        for _ in loop.epochs(2):
            for batch in loop.batches(shard.iter_torch_batches(batch_size=4)):
                dist.all_reduce(counts := torch.bincount(batch["id"], minlength=48))
                seen += counts
                die_once(loop, kill_at)
            loop.save()
    return seen.tolist(), restored
