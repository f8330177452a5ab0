"""Trainings that put the snapshots to the test."""

import concurrent.futures
import os
import signal
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from jobs import gather, wait_for
from loops import held_memory, snapshot_every_step, whole_snapshots
from on_device import SECOND
from sim import counting
from torch import nn

from prefect_gpusafe import current_rank
from prefect_gpusafe.rank.peers import Peers
from prefect_gpusafe.snapshots import schedule, staging
from prefect_gpusafe.state import random_state


def settle(loop):
    """Waits for the snapshots, and leaves it to the loop to learn how they went."""
    concurrent.futures.wait([job.done for job in loop._block.checkpointer._jobs])


def costs(tensors):
    """What a timed snapshot, a save and a report cost. 4 MiB of the state change in each step, and 8 MiB never."""
    me = current_rank()
    snapshot_every_step()
    size = (1 << 20) // tensors
    model = nn.ParameterList(torch.full([size], 1.0 * index, device=me.device) for index in range(tensors))
    frozen = torch.arange(2.0 * (1 << 20), device=me.device)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), {"changing bytes": 4 * size * tensors}

    def step():
        sum(weight.sum() for weight in model).backward()
        optimizer.step()
        optimizer.zero_grad()

    with counting() as registered, me.resumable(model=model, optimizer=optimizer, frozen=frozen) as loop:
        loop.ignore("found")
        steps = loop.steps(100)
        for counted in [None] * 8 + ["snapshot", "save", None]:
            with counting() as found[counted]:
                if counted == "save":
                    loop.save()
                next(steps)
                if counted != "save":
                    step()
                    settle(loop)
        torch.cuda._sleep(SECOND)
        with counting() as found["report"]:
            me.report({"first": model[0][0], "text": "a"})
        found["first"] = model[0][0].item()
    return gather(found | {"held": held_memory(), "registered": registered["pinned_bytes"]})


def saves_many_tensors():
    """No two of the 1,000 parameters have the same size. Returns what the save and its boundary have cost."""
    me = current_rank()
    model = nn.ParameterList(torch.randn(size, 3, device=me.device) for size in range(1, 1001))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        loop.ignore("counts")
        steps = loop.steps(1)
        next(steps)
        for parameter in model:
            parameter.grad = parameter.detach().clone()
        optimizer.step()
        optimizer.zero_grad()
        with counting() as counts:
            loop.save()
            next(steps, None)
    saved = me.latest_checkpoint().state_dict("optimizer")["state"].values()
    pairs = zip(saved, optimizer.state.values(), strict=True)
    return counts, all(torch.equal(then[key], now[key].cpu()) for then, now in pairs for key in now)


def device_memory_for_a_strided_tensor():
    me = current_rank()
    weights = torch.arange(16.0 * (1 << 20), device=me.device).view(64, 64, 64, 64).permute(0, 2, 3, 1)
    torch.cuda.reset_peak_memory_stats()
    with me.resumable(weights=weights) as loop:
        loop.save()
    more = torch.cuda.max_memory_allocated() - weights.nbytes
    return more, torch.equal(me.latest_checkpoint().state_dict("weights"), weights.cpu())


def changes_while_it_is_copied(how, checked):
    """Every element of the state equals the step. Returns the restored step, and the values that were restored.

    The GPU lags, so the next forward pass is queued before a snapshot's copy is.
    """
    me = current_rank()
    snapshot_every_step()
    if not checked:
        staging.Staging.wait_for_torn = lambda self, wait=staging.Staging.wait_for_torn: wait(self) and set()
    model = nn.ParameterList([torch.zeros(2 << 20, device=me.device)])
    model.register_buffer("running", torch.zeros(2 << 20, device=me.device))
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=1), model[0]
    with me.resumable(model=model, optimizer=optimizer) as loop:
        if me.attempt > 1:
            return loop.step, sorted(
                {value for tensor in (weight, model.running) for value in tensor.unique().tolist()}
            )
        for step in loop.steps(100):
            if how == "in the forward pass":
                model.running.add_(1)
            else:  # As with noise on the weights, which is taken off again before the step
                weight.data.add_(1000)
                time.sleep(0.6)
                weight.data.sub_(1000)
            (-weight.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if how != "in the forward pass":
                model.running.add_(1)
            torch.cuda._sleep(SECOND // 4)
            settle(loop)
            if step > 3 and whole_snapshots():
                os.kill(os.getpid(), signal.SIGKILL)


def diverges_on_the_host(checked):
    """The ranks add 1 to a large tensor in each step, and from step 5 on their rank too. Returns what is restored."""
    me, values = current_rank(), torch.zeros(4 << 20)
    snapshot_every_step()
    if not checked:
        reduce = Peers.reduce
        Peers.reduce = lambda self, value, how: value if how is set.intersection else reduce(self, value, how)
    with me.resumable(values=values) as loop:
        if me.attempt > 1:
            return gather((loop.step, values.unique().tolist()))
        for step in loop.steps(100):
            concurrent.futures.wait(filter(None, [loop._block.checkpointer._snapshotter._reserving]))
            settle(loop)
            dist.barrier()
            if step == 6:
                os.kill(os.getpid(), signal.SIGKILL)
            values += 1 + me.rank * (step >= 5)


def edits_its_weights_by_hand():
    """It is killed two steps after a save. Returns the GPU's work at a boundary after a digested step."""
    me = current_rank()
    torch.manual_seed(0)
    model, schedule.Schedule.interval = nn.Linear(8, 8).to(me.device), 1000
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        loop.ignore("counts")
        steps = loop.steps(20)
        while True:
            with counting() as counts:
                step = next(steps)
            if (step, me.attempt) == (9, 1):
                me._context.readbacks.deliver_all()
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 10:
                return counts
            model.bias.data.mul_(0.5)
            model(torch.ones(8, device=me.device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.weight.data.mul_(0.5)
            if step == 6:
                loop.save()


def averaged_on_a_side_stream():
    """Returns the restored step, and the restored count, which a side stream makes late."""
    me, side = current_rank(), torch.cuda.Stream()
    snapshot_every_step()
    count, step_on_host = torch.zeros(4096, device=me.device), torch.zeros(4096).pin_memory()
    with me.resumable(count=count) as loop:
        if me.attempt > 1:
            return loop.step, count[0].item()
        for step in loop.steps(100):
            side.synchronize()
            settle(loop)
            if step > 2:
                os.kill(os.getpid(), signal.SIGKILL)
            with torch.cuda.stream(side):
                torch.cuda._sleep(SECOND // 4)
                count.copy_(step_on_host.fill_(step), non_blocking=True)


def restores_from_memory(is_damaged):
    """It dies after a snapshot. Returns the restored step, and the values of a tensor that is a bundle by itself."""
    me, weights = current_rank(), torch.zeros(1 << 14)
    snapshot_every_step()
    if me.attempt > 1 and is_damaged:
        with open(me._context.assignment.memory.shared, "r+b") as memory:
            memory.write(b"\xff" * os.fstat(memory.fileno()).st_size)
    with me.resumable(weights=weights) as loop:
        if me.attempt > 1:
            return loop.step, weights.unique().tolist()
        for step in loop.steps(100):
            if step > 2:
                os.kill(os.getpid(), signal.SIGKILL)
            weights += 1


class Bag:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


def one_tensor_grows():
    """It dies once it has three snapshots behind it. Returns the restored step, and the length of the tensor."""
    me, history, seen = current_rank(), Bag({"losses": torch.zeros(0)}), set()
    with me.resumable(weights=torch.zeros(20_000_000), history=history) as loop:
        if me.attempt > 1:
            return loop.step, len(history.tensors["losses"])
        for _ in loop.steps(1000):
            history.tensors = {"losses": torch.cat([history.tensors["losses"], torch.ones(64)])}
            time.sleep(0.05)
            seen.update(whole_snapshots())
            if len(seen) >= 3:
                os.kill(os.getpid(), signal.SIGKILL)


def many_tensors():
    names = (f"model.layers.{index // 50}.mlp.experts.{index % 50}.down_proj.weight" for index in range(50_000))
    experts = Bag({name: torch.full((256,), float(index)) for index, name in enumerate(names)})
    with current_rank().resumable(experts=experts) as loop:
        for _ in loop.steps(2):
            pass
    return loop.step


def never_steps(seconds):
    weight = nn.Parameter(torch.zeros(()))
    with current_rank().resumable(weight=weight, optimizer=torch.optim.SGD([weight])) as loop:
        for _ in loop.steps(int(seconds / 0.05)):
            weight.backward()
            time.sleep(0.05)


def service():
    return min(psutil.Process().parent().children(), key=psutil.Process.create_time)


def loses_its_service():
    """The service is killed with a save in its queue, and then the rank. Returns the step of the next attempt."""
    me = current_rank()
    snapshot_every_step()
    with me.resumable(count=(count := torch.zeros(()))) as loop:
        if me.attempt > 1:
            return loop.step, count.item()
        for step in loop.steps(100):
            count += 1
            if step == 2:
                (doomed := service()).suspend()
                loop.save()
                doomed.kill()
                me.latest_checkpoint().path.stat()
            if step == 5:
                os.kill(os.getpid(), signal.SIGKILL)


def with_a_frozen_service(folder, die):
    """The service stands still with a save in its queue, until the file `go` appears or a second attempt trains."""
    me = current_rank()
    with me.resumable(count=torch.zeros(())) as loop:
        for step in loop.steps(3):
            if step == 1:
                service().suspend()
                loop.save()
            elif die and me.attempt == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            elif step == 2:
                wait_for(lambda: die or Path(folder, "go").exists())
                service().resume()
    return me.attempt


def mapped_checkpoints(fail):
    """The files of checkpoints that are still mapped once the training goes on."""
    me = current_rank()
    with me.resumable(weights=torch.ones(1 << 16)) as loop:
        for step in loop.steps(3):
            if step == 2 and fail:
                raise RuntimeError("This run ends here, on purpose.")
            loop.save()
            mapped = [mapping.path for mapping in psutil.Process().memory_maps() if ".pt" in mapping.path]
    return mapped


def sharded_by_rank(saves):
    """Returns the restored value, and the files that this rank's node has downloaded."""
    me = current_rank()
    with me.resumable(own=(own := torch.full([1000], -1.0)), common=torch.ones(1000)) as loop:
        if not saves:
            downloads = Path(os.environ["PREFECT_GPUSAFE_SCRATCH"]).glob("downloads/*/files/*")
            return gather((own[0].item(), sorted(file.name for file in downloads)))
        for _ in loop.steps(1):
            own.fill_(me.rank)
    dist.barrier()


def with_variables(kill_at=None):
    """Its second loader draws on the GPU. Returns its variables, and the waits for the GPU in each step."""
    me = current_rank()
    snapshot_every_step()
    torch.manual_seed(0)
    model, data = nn.Linear(4, 4).to(me.device), torch.randn(8, 4)
    optimizer, average = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(4, 4, device=me.device)
    total, losses, counts = torch.zeros((), device=me.device), [], {}

    def noisy():
        for row in data.to(me.device)[torch.rand(8, device=me.device).argsort()]:
            yield row + torch.rand(4, device=me.device)

    with me.resumable(model=model, optimizer=optimizer) as loop:
        loop.ignore("counts")
        for epoch in loop.epochs(2):
            batches = loop.batches(noisy() if epoch else list(data.to(me.device)))
            for _ in range(8):
                with counting() as counts[loop.step]:
                    loss = model(next(batches)).square().mean()
                    optimizer.zero_grad(), loss.backward(), optimizer.step()
                    settle(loop)
                average.data.lerp_(model.weight.data, 0.5)
                total, losses = total + loss.detach(), [*losses, loss.detach()]
                if loop.step == kill_at and me.attempt == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
    waits = [count.get("synchronizations") for count in counts.values()]
    return (average.tolist(), total.item(), torch.stack(losses).tolist()), waits


def generator_sets(draws):
    """Returns how often the GPU's generator is set while a loader is read."""
    me, sets = current_rank(), []
    torch.rand(1, device=me.device)

    class Spy:
        def __getattr__(self, name):
            sets.extend([name] if name in ("set_state", "manual_seed") else [])
            return getattr(torch.cuda.default_generators[0], name)

    random_state.torch_generators = lambda: [torch.default_generator, Spy()]
    loader = torch.utils.data.DataLoader(range(4), collate_fn=lambda _: draws and torch.rand(1, device=me.device))
    with me.resumable() as loop:
        for _ in loop.batches(loader):
            pass
    return len(sets)
