"""Trainings that read the loaders of `loaders`, each chosen by its name."""

import contextlib
import os
import random
import signal
import threading
import time

import loaders
import numpy as np
import torch
from jobs import gather
from loaders import BATCH, Augmented, Counting
from torch.utils.data import DataLoader

from prefect_gpusafe import current_rank


def train(kind, me, after_step=lambda loop: None, *, epochs=2, give_it_too=False):
    """The samples that each step saw, the weights, and a random number from after the loop."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader_of_epoch, seen = getattr(loaders, kind)(me), Seen()
    weights = torch.nn.Parameter(torch.zeros(2, device=me.device))
    optimizer = torch.optim.SGD([weights], lr=0.001, momentum=0.5)
    more = {"loader": loader_of_epoch()} if give_it_too else {}
    with me.resumable(weights=weights, optimizer=optimizer, seen=seen, **more) as loop:
        loop.ignore("loaded")
        for epoch in loop.epochs(epochs):
            for batch in loop.batches(loader_of_epoch()):
                optimizer.zero_grad()
                noise = torch.rand(2, generator=getattr(loader_of_epoch, "generator", None))
                ((batch.to(me.device) * noise.to(me.device)) @ weights - 1).abs().mean().backward()
                optimizer.step()
                seen.steps.append((epoch, batch[:, 0].long().tolist()))
                getattr(loader_of_epoch, "change", lambda *_: None)(loop.step, batch)
                after_step(loop)
    return seen.steps, weights.tolist(), random.random() + torch.rand(1).item()


class Seen:
    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def train_each(kinds, kill_at):
    """Attempt n is killed in the nth training, one step after a save."""
    me, results = current_rank(), {}
    for number, kind in enumerate(kinds, 1):

        def disturb(loop, is_due=me.attempt == number):
            if is_due and kill_at and loop.step == kill_at - 1:
                loop.save()
            if is_due and loop.step == kill_at:
                gather(None)
                os.kill(os.getpid(), signal.SIGKILL) if me.rank else threading.Event().wait()

        results[kind] = train(kind, me, disturb)
    return gather(results)


def train_each_until(kinds, last_step):
    """Each training is given up one step after a save. Returns the samples of those steps that count."""
    me, samples = current_rank(), {kind: [] for kind in kinds}
    for kind in kinds:

        def give_up(loop):
            if loop.step == last_step:
                loop.save()
            if last_step and loop.step > last_step:
                raise InterruptedError

        with contextlib.suppress(InterruptedError):
            samples[kind] = train(kind, me, give_up)[0]
    return gather(samples)


def unequal(is_stream):
    """Rank 1 has two batches more than rank 0. Each step has a collective."""
    me, steps = current_rank(), 0
    length = BATCH * (3 + 2 * me.rank)
    loader = DataLoader(Counting(length) if is_stream else Augmented(length), BATCH)
    with me.resumable() as loop:
        for _ in loop.epochs(2):
            for _ in loop.batches(loader, uneven="drop"):
                torch.distributed.all_reduce(torch.ones(1))
                steps += 1
    return gather(steps)


def agreements(is_stream):
    """The exchanges between the ranks within a pass of 1,000 steps."""
    me = current_rank()
    with me.resumable() as loop:
        assert len(list(loop.batches(DataLoader(Counting(1000)) if is_stream else range(1000)))) == 1000
        return me._channel.peer_exchanges


def stream_with_a_batch_size(is_split):
    me = current_rank()
    with me.resumable() as loop:
        return len(list(loop.batches(Counting(16, *((me.rank, me.world_size) if is_split else ())), 4)))


def grows(kind):
    """Its second step lasts until the gang is asked to grow. Returns the samples, and this attempt's first step."""
    me = current_rank()

    def wait(loop):
        os.environ.setdefault("FIRST_STEP", str(loop.step))
        while me.attempt == 1 and loop.step == 2 and not me._channel._actions:
            me.report()
            time.sleep(0.05)

    return gather(train(kind, me, wait)[0]), int(os.environ["FIRST_STEP"])
