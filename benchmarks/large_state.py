"""A training with a large state and steps of a fixed length, under each way of saving."""

import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from workload import Tally

STEP_SECONDS = 0.1
TENSOR_MEGABYTES = 16
SAVE_STEPS, ASYNC_SAVE_STEPS = 55, 30


class Training:
    def __init__(self, config):
        self._config, self._tally = config, Tally(config)
        count = max(1, config["megabytes"] // TENSOR_MEGABYTES)
        self.model = torch.nn.ParameterList(
            torch.full([(config["megabytes"] << 18) // count], 1.0 * i) for i in range(count)
        )

    def step(self, step):
        """Whether to go on. It sleeps, as a rank does that waits for its GPU."""
        time.sleep(STEP_SECONDS)
        dist.all_reduce(stop := torch.tensor(float(os.path.exists(self._config["stop"]))))
        for parameter in self.model:
            parameter.data[step] += 1
        self._tally.count(step, is_last=stop)
        return not stop


def with_loop(config):
    from prefect_gpusafe import current_rank

    training = Training(config)
    with current_rank().resumable(model=training.model) as loop:
        loop.ignore("training._tally")  # It measures this process.
        for step in loop.steps(10**6):
            if not training.step(step):
                break


def with_save_checkpoint(config):
    from prefect_gpusafe import current_rank

    me, training, step = current_rank(), Training(config), 0
    if last := me.latest_checkpoint():
        training.model.load_state_dict(torch.load(last.path / "state.pt", mmap=True))
        step = last.step
    while training.step(step := step + 1):
        if step % SAVE_STEPS == 0 and me.rank == 0:
            with me.save_checkpoint(step) as folder:
                torch.save(training.model.state_dict(), folder / "state.pt")


def with_torch_save(config):
    training, file, step = Training(config), Path(config["folder"], "state.pt"), 0
    if file.exists():
        state, step = torch.load(file, mmap=True)
        training.model.load_state_dict(state)
        del state
    while training.step(step := step + 1):
        if step % SAVE_STEPS == 0 and dist.get_rank() == 0:
            torch.save((training.model.state_dict(), step), file.with_suffix(".new"))
            file.with_suffix(".new").replace(file)


def with_async_save(config):
    import torch.distributed.checkpoint as dcp

    def whole():
        return sorted(file.parent for file in Path(config["folder"]).glob("saved-*/.metadata"))

    training, group, step, saving = Training(config), dist.new_group(backend="gloo"), 0, None
    if saved := whole():
        dcp.load(training.model.state_dict(), checkpoint_id=saved[-1])
        step = int(saved[-1].name.removeprefix("saved-"))
    while training.step(step := step + 1):
        if step % ASYNC_SAVE_STEPS == 0:
            if saving:
                saving.result()
            for old in whole()[:-1] if dist.get_rank() == 0 else ():
                shutil.rmtree(old)
            folder = Path(config["folder"], f"saved-{step:08}")
            saving = dcp.async_save(training.model.state_dict(), checkpoint_id=folder, process_group=group)
    if saving:
        saving.result()


def time_snapshots(same):
    """The median seconds for which a snapshot of 1 GB blocks, and those of a plain copy on each rank at once."""
    from prefect_gpusafe import current_rank
    from prefect_gpusafe.snapshots.schedule import Schedule

    Schedule.interval = 0  # a snapshot after every step
    me, seconds = current_rank(), {"plain": [], "gpusafe": []}
    model = torch.nn.ParameterList(torch.full([15_625_000], 1.0 if same else 1.0 + me.rank) for _ in range(16))
    warm = [parameter.detach().clone() for parameter in model]
    with me.resumable(model=model) as loop:
        ended = None
        for _ in loop.steps(10**6):
            newest = loop._block.checkpointer._snapshotter.newest  # None is taken while memory is being reserved.
            if newest and newest.part.step == loop.step - 1:
                seconds["gpusafe"].append(time.perf_counter() - ended)
            dist.barrier()
            began = time.perf_counter()
            for copy, parameter in zip(warm, model, strict=True):
                copy.copy_(parameter.detach())
            dist.barrier()
            seconds["plain"].append(time.perf_counter() - began)
            for parameter in model:  # A tensor that has not changed would not be copied.
                parameter.data[0] += 1
            ended = time.perf_counter()
            if len(seconds["gpusafe"]) == 9:
                break
    return {way: statistics.median(values[-9:]) for way, values in seconds.items()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    given = json.loads(sys.argv[1])
    globals()[given["way"]](given)
    dist.destroy_process_group()
