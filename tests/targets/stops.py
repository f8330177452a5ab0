"""Trainings that a stop cuts short."""

import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import torch
from jobs import wait_for

from prefect_gpusafe import current_rank


def until_stopped_or(steps, folder):
    """While the file `slow` exists, it waits in step 3 for a stop."""
    me = current_rank()
    with me.resumable(count=(count := torch.zeros(()))) as loop:
        for step in loop.steps(steps):
            count += 1
            if step == 3 and Path(folder, "slow").exists():
                Path(folder, "waiting").touch()
                wait_for(lambda: me._channel._actions)
    return int(count), loop.stopped


def always_raises():
    with current_rank().resumable(count=torch.zeros(())) as loop:
        for step in loop.steps(10):
            if step == 3:
                raise ValueError("a bad batch")
            loop.save()
    return "a model"


def sigterm_to_the_loaders_too(protected):
    """In step 10 a stranger sends SIGTERM to the rank and its loader's workers. Returns the step that was restored."""
    me = current_rank()
    if not protected:
        from prefect_gpusafe.rank import loader_workers

        torch.utils.data._utils.worker._worker_loop = loader_workers._torchs_worker_loop
    with me.resumable(count=torch.zeros(())) as loop:
        restored = loop.step
        for _ in loop.batches(range(24), 2, num_workers=2, multiprocessing_context="fork"):
            if loop.step == 10 and me.attempt == 1:
                ids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
                subprocess.run(["kill", "-TERM", *map(str, ids)], check=True)
                time.sleep(1)
    return restored
