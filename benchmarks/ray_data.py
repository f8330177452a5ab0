"""Rows a second from one Ray Data dataset, under this package's loop and under Ray Train."""

import tempfile
import time

import numpy
import ray
import torch
from figures import show, table
from launchers import in_a_flow

from prefect_gpusafe import GPUSafeTaskRunner, current_rank, gpu_task

ROWS, BATCH, EPOCHS, RANKS = 200_000, 512, 3, 2


def with_features(batch):
    return {"x": numpy.sin(batch["id"][:, None] * numpy.arange(64, dtype=numpy.float32)).astype(numpy.float32)}


def build():
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64))
    return torch.nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters())


def rows_per_second(shard, model, optimizer, epochs=range, batches=iter):
    """The first epoch does not count, since it starts Ray's workers."""
    began = 0.0
    for epoch in epochs(1 + EPOCHS):
        began = time.perf_counter() if epoch == 1 else began
        for batch in batches(shard.iter_torch_batches(batch_size=BATCH, device="cpu")):
            optimizer.zero_grad()
            (model(batch["x"]) - batch["x"]).square().mean().backward()
            optimizer.step()
    return ROWS * EPOCHS / (time.perf_counter() - began)


def under_gpusafe(shard):
    model, optimizer = build()
    with current_rank().resumable(model=model, optimizer=optimizer) as loop:
        return rows_per_second(shard, model, optimizer, loop.epochs, loop.batches)


def under_ray_train(config):
    torch.set_num_threads(1)
    rate = rows_per_second(ray.train.get_dataset_shard("train"), *build())
    if ray.train.get_context().get_world_rank() == 0:
        numpy.save(config["file"], rate)


def ray_data(options):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    rates, task = table(), gpu_task("ray_data:under_gpusafe", workers=RANKS, gpus_per_worker=0)
    dataset = ray.data.range(ROWS, override_num_blocks=16).map_batches(with_features, concurrency=2)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            rates["gpusafe"].append(in_a_flow(lambda: task(dataset), GPUSafeTaskRunner(storage=folder)))
            TorchTrainer(
                under_ray_train,
                train_loop_config={"file": f"{folder}/rate.npy"},
                datasets={"train": dataset},
                scaling_config=ScalingConfig(num_workers=RANKS),
                run_config=RunConfig(storage_path=folder),
            ).fit()
            rates["ray_train"].append(float(numpy.load(f"{folder}/rate.npy")))
    show("Rows from Ray Data", "rows/s", rates, ["ray_train"])
