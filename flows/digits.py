"""The model and its training. Nothing here needs Prefect or Ray: a plain call runs it as a single rank."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from prefect_gpusafe import Checkpoint, current_rank

BATCH = 64  # over all ranks


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.GroupNorm(8, 64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 10),
    )


def train(
    data: dict[str, np.ndarray],
    epochs: int = 15,
    lr: float = 3e-3,
    start_from: Path | Checkpoint | None = None,
    crash_at_epoch: int | None = None,
) -> Checkpoint | None:
    """Runs once on each rank, and returns the last checkpoint. `start_from` holds earlier weights."""
    me = current_rank()
    images, labels = (torch.tensor(data[name], device=me.device) for name in ("images", "labels"))
    torch.manual_seed(0)
    model = network().to(me.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    # A resume restores everything and goes on counting. A warm start takes only the weights.
    if last := me.latest_checkpoint():
        state = torch.load(last.path / "state.pt", map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(state[name])
    elif start_from:
        file = start_from.path / "state.pt" if isinstance(start_from, Checkpoint) else start_from
        model.load_state_dict(torch.load(file, map_location="cpu")["model"])
    parallel = DistributedDataParallel(model)

    for epoch in range(last.step + 1 if last else 1, epochs + 1):
        if epoch == crash_at_epoch and me.attempt == 1 and me.rank == me.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)

        # The order depends on the epoch alone, so a resumed run sees what an undisturbed one would.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        batches = order[: len(order) // BATCH * BATCH].view(-1, BATCH)
        totals = torch.zeros(2, device=me.device)
        for batch in batches:
            mine = batch[me.rank :: me.world_size]
            scores = parallel(images[mine])
            loss = nn.functional.cross_entropy(scores, labels[mine], label_smoothing=0.05)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals += torch.stack([loss.detach(), (scores.argmax(1) == labels[mine]).float().mean()])
        schedule.step()

        dist.all_reduce(totals)
        metrics = dict(zip(("loss", "accuracy"), totals / (len(batches) * me.world_size), strict=True))
        me.report(metrics, step=epoch, total=epochs)
        with me.save_checkpoint(epoch, metrics=metrics) as folder:
            if me.rank == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "state.pt")
        if me.should_stop():  # the machine is being taken away, and the task will resume elsewhere
            break
    return me.latest_checkpoint()


def evaluate(data: dict[str, np.ndarray], candidate: Checkpoint, current: Path | None) -> dict[str, float]:
    """The accuracy of the new model, and of the current one if there is one."""
    device = current_rank().device
    images, labels = (torch.tensor(data[name], device=device) for name in ("images", "labels"))
    files = {"new": candidate.path / "state.pt"} | ({"current": current} if current else {})
    scores = {}
    for name, file in files.items():
        model = network().to(device).eval()
        model.load_state_dict(torch.load(file, map_location="cpu")["model"])
        with torch.no_grad():
            scores[name] = (model(images).argmax(1) == labels).float().mean().item()
    return scores
