"""The model and its training. Nothing here needs Prefect or Ray: a plain call runs it as a single rank."""

import os
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from partitions import written_whole
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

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


def read(partitions: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
    """The images and the labels."""
    table = pq.read_table(partitions)
    images = torch.tensor(table["pixels"].to_pylist()).view(-1, 1, 8, 8)
    return images, torch.tensor(table["label"].to_pylist())


def train(
    partitions: list[Path],
    epochs: int = 15,
    lr: float = 3e-3,
    start_from: Path | Checkpoint | None = None,
    crash_at_epoch: int | None = None,
    validation: list[Path] | None = None,
) -> Checkpoint | None:
    """Runs once on each rank, and returns the last checkpoint. `start_from` holds earlier weights."""
    me = current_rank()
    dataset = TensorDataset(*read(partitions))
    torch.manual_seed(0)
    model = network().to(me.device)
    if start_from:  # a warm start takes only the weights, and a resume then replaces them
        model.load_state_dict(weights_of(start_from))
    model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    totals = torch.zeros(3, device=me.device)  # the epoch's loss, right answers and samples

    with me.resumable(model=model, optimizer=optimizer, schedule=schedule, totals=totals) as loop:
        for epoch in loop.epochs(epochs):
            if epoch + 1 == crash_at_epoch and me.attempt == 1 and me.rank == me.world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            totals.zero_()
            for batch in loop.batches(dataset, BATCH, drop_last=True):
                images, labels = (tensor.to(me.device) for tensor in batch)
                scores = model(images)
                loss = nn.functional.cross_entropy(scores, labels, label_smoothing=0.05)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                totals[0] += loss.detach() * len(labels)
                totals[1] += (scores.argmax(1) == labels).sum()
                totals[2] += len(labels)
            schedule.step()

            dist.all_reduce(of_all := totals.clone())
            metrics = {"loss": of_all[0] / of_all[2], "accuracy": of_all[1] / of_all[2]}
            if validation:
                metrics["val_loss"] = loss_on(validation, model.module, me.device)
            me.report(metrics)
            loop.save(metrics)
    return me.latest_checkpoint()


@torch.no_grad()
def loss_on(partitions: list[Path], model: nn.Module, device: torch.device) -> torch.Tensor:
    images, labels = (tensor.to(device) for tensor in read(partitions))
    return nn.functional.cross_entropy(model(images), labels)


def weights_of(source: Path | Checkpoint) -> dict[str, torch.Tensor]:
    """From a loop's checkpoint, or from a file such as the promoted model."""
    return source.state_dict("model") if isinstance(source, Checkpoint) else torch.load(source)["model"]


def evaluate(held_out: list[Path], candidate: Checkpoint, current: Path | None) -> dict[str, float]:
    """The accuracy of the new model, and of the current one if there is one."""
    device = current_rank().device
    images, labels = (tensor.to(device) for tensor in read(held_out))
    sources = {"new": candidate} | ({"current": current} if current else {})
    scores = {}
    for name, source in sources.items():
        model = network().to(device).eval()
        model.load_state_dict(weights_of(source))
        with torch.no_grad():
            scores[name] = (model(images).argmax(1) == labels).float().mean().item()
    return scores


@torch.no_grad()
def score(partitions: list[Path], weights: Path | Checkpoint, predictions: Path) -> None:
    """Writes one file for each partition that has none yet. So a kill loses no row, and repeats none."""
    me = current_rank()
    model = network().to(me.device).eval()
    model.load_state_dict(weights_of(weights))
    for partition in partitions[me.rank :: me.world_size]:
        if not (predictions / partition.name).exists():
            digits = model(read([partition])[0].to(me.device)).argmax(1).tolist()
            with written_whole(predictions / partition.name) as draft:
                pq.write_table(pa.table({"id": pq.read_table(partition)["id"], "digit": digits}), draft)
        me.report()  # This is no stall.
