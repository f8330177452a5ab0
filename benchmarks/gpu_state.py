"""A training with its state on a GPU and steps of a fixed length, under each way of saving.

It runs unchanged on a real GPU. Each rank has a state of its own, as under FSDP, unless all are to have the `same`.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from workload import Tally

TENSORS = 48
OPTIMIZER_SHARE = 0.05  # The optimizer takes this share of a step.


class Training:
    def __init__(self, config):
        self._config, self._tally, self._last = config, Tally(config), None
        size, rank = (config["megabytes"] << 18) // TENSORS, 0 if config.get("same") else dist.get_rank()
        self.model = torch.nn.ParameterList(torch.full([size], i + rank / 2, device="cuda") for i in range(TENSORS))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.125)
        self._gradient = torch.ones(size, device="cuda")

    def step(self, step, before_the_optimizer=lambda: None):
        """Whether to go on. The host reads a step's result during the next step, unless it is to wait for each."""
        cycles = self._config["step_seconds"] * self._config["cycles_per_second"]
        torch.cuda._sleep(int(cycles * (1 - OPTIMIZER_SHARE)))
        dist.all_reduce(stop := torch.full([], float(os.path.exists(self._config["stop"])), device="cuda"))
        for parameter in self.model:
            parameter.grad = self._gradient
        before_the_optimizer()
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.cuda._sleep(int(cycles * OPTIMIZER_SHARE))
        this = step, stop.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
        read, self._last = this if self._config["waits"] else self._last, this
        return not read or self._finish(*read)

    def _finish(self, step, stop, finished):
        finished.synchronize()
        self._tally.count(step, is_last=stop)
        return not stop


def cycles_per_second():
    first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(10**8)
    first.record()
    torch.cuda._sleep(10**9)
    last.record()
    last.synchronize()
    return 10**12 / first.elapsed_time(last)


def without_saving(config):
    training = Training(config)
    for step in itertools.count(1):
        if not training.step(step):
            break


def with_loop(config):
    from prefect_gpusafe import current_rank

    training = Training(config)
    with current_rank().resumable(model=training.model, optimizer=training.optimizer) as loop:
        loop.ignore("training._tally", "training._last")  # They measure this process.
        for step in loop.steps(10**6):
            if not training.step(step):
                break


def tiny_ddp(config):
    """Only the fixed cost of a snapshot counts here."""
    from prefect_gpusafe import current_rank

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
    optimizer, tally = torch.optim.AdamW(model.parameters()), Tally(config)

    def train(steps):
        for step in steps:
            torch.cuda._sleep(int(config["step_seconds"] * config["cycles_per_second"]))
            model(torch.ones(1, 64, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(stop := torch.full([], float(os.path.exists(config["stop"])), device="cuda"))
            tally.count(step, is_last=stop.item())
            if stop:
                break

    if not config.get("saves", True):
        return train(itertools.count(1))
    with current_rank().resumable(model=model, optimizer=optimizer) as loop:
        loop.ignore("tally")
        return train(loop.steps(10**6))


def under_ray_train(config):
    """Rank 0 saves the state that all have, and Ray uploads it while the training goes on."""
    from ray import train

    training, step = Training(config), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state, step = torch.load(f"{folder}/state.pt", "cpu")
        training.model.load_state_dict(state)
    while training.step(step := step + 1):
        if step % config["every"] == 0:
            if checkpoint := dist.get_rank() == 0 and train.Checkpoint(tempfile.mkdtemp(dir=config["folder"])):
                torch.save((training.model.state_dict(), step), f"{checkpoint.path}/state.pt")
            train.report({}, checkpoint or None, checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC)


def with_async_save(config):
    """As torchtitan does it: staging into pinned memory overlaps the next pass, and the optimizer waits for it."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    def whole():
        return sorted(file.parent for file in Path(config["folder"]).glob("saved-*/.metadata"))

    def state():
        return {f"rank {dist.get_rank()}": training.model.state_dict()}

    training, group, step, saving = Training(config), dist.new_group(backend="gloo"), 0, None
    if saved := whole():
        dcp.load(state(), checkpoint_id=saved[-1], process_group=group)
        step = int(saved[-1].name.removeprefix("saved-"))
    with contextlib.closing(DefaultStager(StagingOptions(use_pinned_memory=True))) as stager:
        while training.step(step := step + 1, lambda: saving and saving.staging_completion.result()):  # noqa: B023
            if step % config["every"] == 0:
                if saving:
                    saving.upload_completion.result()
                for old in whole()[:-1] if dist.get_rank() == 0 else ():
                    shutil.rmtree(old)
                torch.cuda.current_stream().synchronize()  # The stager's stream does not wait for the optimizer.
                folder = Path(config["folder"], f"saved-{step:08}")
                saving = dcp.async_save(state(), checkpoint_id=folder, process_group=group, async_stager=stager)
        if saving:
            saving.upload_completion.result()


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    given = json.loads(sys.argv[1])
    globals()[given["way"]](given)
    dist.destroy_process_group()
