"""Trainings that could end as a success with a wrong result, each with its nearest correct form."""

import atexit
import math
import os
import random
import signal
import time
from pathlib import Path

import torch
from jobs import gather
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from prefect_gpusafe import current_rank


def die():
    gather(None)
    os.kill(os.getpid(), signal.SIGKILL)


def towards(goal, lr=0.5, steps=20, schedule=None, me=None, given=("optimizer", "scheduler")):
    """Moves a weight towards the goal. Returns it, and the rate of each step that this call has made."""
    weight, rates = nn.Parameter(torch.zeros(())), []
    optimizer = torch.optim.SGD([weight], lr=lr)
    schedulers = {"scheduler": SCHEDULES[schedule](optimizer, steps)} if schedule else {}
    scheduler = schedulers.get("scheduler")
    parts = {name: part for name, part in (schedulers | {"optimizer": optimizer}).items() if name in given}
    with (me or current_rank()).resumable(weight=weight, **parts) as loop:
        loop.ignore("rates")
        for _ in loop.steps(steps):
            optimizer.zero_grad()
            ((weight - goal).square() / 2).backward()
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            if scheduler:
                scheduler.step()
    return weight.item(), rates


_lr = torch.optim.lr_scheduler
SCHEDULES = {
    "linear": lambda optimizer, steps: _lr.LinearLR(optimizer, 1, 0, steps),
    "cosine": lambda optimizer, steps: _lr.CosineAnnealingLR(optimizer, steps),
    "lambda": lambda optimizer, steps: _lr.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps)),
    "one cycle": lambda optimizer, steps: _lr.OneCycleLR(optimizer, 0.5, steps + 1, cycle_momentum=False),
    "steps": lambda optimizer, steps: _lr.StepLR(optimizer, 3, 0.5),
    "of 20 steps": lambda optimizer, steps: _lr.LinearLR(optimizer, 1, 0, 20),
}


def scores_after_plain_epochs(epochs):
    """Only rank 0 shows a progress bar."""
    from tqdm import tqdm

    torch.manual_seed(0)
    me, points = current_rank(), torch.randn(8, 2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout()))
    optimizer, score = torch.optim.SGD(model.parameters(), lr=0.1), 0
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in range(epochs):
            for batch in tqdm(loop.batches(points, 4), disable=me.rank > 0):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        model.eval()
        for batch in loop.batches(points, 4, shuffle=False):
            with torch.no_grad():
                score += model(batch).sum().item()
    return score, me.latest_checkpoint().step


def plain_epochs(epochs):
    """Each epoch sets its rate and the model's mode above its iterator."""
    torch.manual_seed(0)
    me, scores = current_rank(), []
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters())
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in range(epochs):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)
            model.train()
            for _ in loop.steps(2):
                optimizer.zero_grad()
                model(torch.randn(4, 2) + me.rank).square().mean().backward()
                optimizer.step()
            scores.append(model.eval().module(torch.ones(2)).sum().item())
    return scores


def two_phases(first_steps):
    me, weight = current_rank(), torch.zeros(())
    for steps in (first_steps, 10):
        with me.resumable(weight=weight) as loop:
            for _ in loop.steps(steps):
                weight += 1
    return weight.item()


def folds(folder, skips):
    """Returns each fold's weight, and the steps that each attempt has made."""
    me = current_rank()
    for fold in (1, 2, 3):
        if (done := Path(folder, str(fold))).exists() and skips:
            continue
        weight = torch.zeros(())
        with me.resumable(weight=weight) as loop:
            for step in loop.steps(4):
                weight += fold / 4
                Path(folder, f"step-{me.attempt}-{fold}-{step}").touch()
                if step == 2:
                    loop.save()
                if (fold, step, me.attempt) == (3, 3, 1):
                    die()
        done.write_text(str(round(weight.item())))
    return [int(Path(folder, name).read_text()) for name in "123"]


class Augmented:
    """Its noise comes from the operating system, so no seed repeats it."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.tensor(self.rows[index] + random.SystemRandom().random() / 2)


def counts_samples(kind, how=signal.SIGKILL):
    """Its files are listed in another order after the restart, unless it sorts them."""
    me, seen = current_rank(), torch.zeros(8)
    rows = [0, 1, 2, 3, 4, 5, 6, 7] if me.attempt == 1 else [5, 4, 7, 6, 1, 0, 3, 2]
    dataset = {"listed": rows, "sorted": sorted(rows), "augmented": Augmented(sorted(rows))}[kind]
    with me.resumable(seen=seen) as loop:
        for batch in loop.batches(DataLoader(dataset)):
            seen[batch.long()] += 1
            if loop.step == 3:
                loop.save()
            if (loop.step, me.attempt) == (5, 1):
                os.kill(os.getpid(), how)
                while how == signal.SIGTERM and not me._channel._actions:
                    time.sleep(0.005)
    return seen.tolist()


class Rows(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.ones(self.count, 2))


def trains_on(rows_by_rank, is_stream=False, **options):
    me, model = current_rank(), nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer, count = torch.optim.SGD(model.parameters(), lr=0.1), rows_by_rank[me.rank]
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for x in loop.batches(DataLoader(Rows(count) if is_stream else torch.ones(count, 2), 2), **options):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    return loop.step


def scores(rows_by_rank, reduces=False, kill_at=None):
    me, rows = current_rank(), []
    with me.resumable(model=nn.Linear(1, 1)) as loop:
        for batch in loop.batches(DataLoader(range(rows_by_rank[me.rank]), 2)):
            rows += batch.tolist()
            if reduces:
                torch.distributed.all_reduce(torch.ones(1))
            if loop.step + 1 == kill_at:
                loop.save()
            if (loop.step, me.attempt) == (kill_at, 1):
                os.kill(os.getpid(), signal.SIGKILL)
    return gather(rows)


def best_at_step_two():
    weight = torch.zeros(())
    with current_rank().resumable(weight=weight) as loop:
        for step in loop.steps(5):
            weight += 1
            loop.save(metrics={"val_loss": abs(step - 2)})


def each_rank_writes(name, sharded=False):
    me = current_rank()
    with me.save_checkpoint(1, sharded=sharded) as folder:
        (folder / name.format(rank=me.rank)).write_text("state")
    gather(None)


def reports_losses(*losses):
    for loss in losses:
        current_rank().report({"train/loss": loss, "accuracy": math.nan})


def nan_at_step(bad, leaves_at=None, stops=False):
    """Returns the last step and the weight, which each good step lowers by 1."""
    me, weight = current_rank(), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=1)
    with me.resumable(weight=weight, optimizer=optimizer) as loop:
        for step in loop.steps(1000 if stops else 9):
            optimizer.zero_grad()
            (weight * (math.nan if step == bad else 1)).backward()
            optimizer.step()
            me.report({"at": step})
            while stops and step == bad and me.attempt == 1 and not me._channel._actions:
                time.sleep(0.005)
            if step == leaves_at:
                break
    return loop.step, weight.item()


def before_its_first_report(work, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0 if work else 1)


def uploads_at_exit(file, seconds, is_stuck):
    def upload():
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.1)
            if not is_stuck:
                Path(f"{file}.part").write_bytes(bytes(10_000))
        Path(file).touch()

    atexit.register(upload)


def prints_its_settings(dsn, settings):
    me = current_rank()
    print("token", os.environ["HF_TOKEN"], dsn, settings)
    with me.resumable(weight=torch.zeros(())) as loop:
        list(loop.steps(1))
    raise ConnectionError(f"no way to {dsn}")


def adds(folder, name, steps):
    """It goes on once the test lets it. Returns the step that it began at."""
    Path(folder, f"{name}-began").touch()
    with current_rank().resumable(weight=torch.zeros(())) as loop:
        first = loop.step
        loop.ignore("first")
        for _ in loop.steps(steps):
            while not Path(folder, "go").exists():
                time.sleep(0.05)
    return first


def ignores_its_checkpoint():
    return "trained from nothing"


def writes_beside_its_code(name):
    Path(name).write_text("model")


def order_follows_a_set(accumulate, is_sorted):
    torch.manual_seed(0)
    model, names = nn.Linear(2, 1), [str(number) for number in range(400)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if not is_sorted and current_rank().attempt > 2:  # Only a new launcher would have another hash seed.
        names.reverse()
    data = torch.tensor([[float(name)] * 2 for name in names]) / 400
    with current_rank().resumable(model=model, optimizer=optimizer) as loop:
        for x in loop.batches(data, 2):
            model(x).square().mean().backward()
            if loop.step % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()


def on_its_own_split():
    """The first attempt is preempted within its second epoch. Returns how often each sample was seen in each epoch."""
    me, seen = current_rank(), torch.zeros(2, 12)
    with me.resumable(seen=seen) as loop:
        for epoch in loop.epochs(2):
            for row in loop.batches(list(range(me.rank, 12, me.world_size))):
                seen[epoch, gather(row)] += 1
                if (loop.step, me.attempt) == (9, 1):
                    os.kill(os.getpid(), signal.SIGTERM)
                    while not me._channel._actions:
                        time.sleep(0.005)
    return seen.tolist()
