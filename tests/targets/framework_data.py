"""Stock fits whose data has random numbers or a state. Each returns its weights, a metric and a random number."""

import random

import numpy as np
import torch
from framework_cases import SAMPLES, Disturbance, lightning_trainer, loss_of, network, regressor, weights_of
from jobs import gather
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from prefect_gpusafe import current_rank


class Noisy:
    def __init__(self, kind):
        self.rows = list(range(SAMPLES))
        self.own = np.random.default_rng(0) if kind == "own generators" else None
        if kind == "listed" and current_rank().attempt > 1:
            self.rows.reverse()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = random.random() + torch.rand(()).item() + (self.own or np.random).random()
        return {"number": self.rows[index] + noise / 4, "label": self.rows[index]}


class Masking:
    """As a collator for masked language models does with a seed, it makes its generator at its first use."""

    def __init__(self, has_a_seed):
        self.has_a_seed, self.generator = has_a_seed, None

    def __call__(self, rows):
        if self.has_a_seed and self.generator is None:
            self.generator = torch.Generator().manual_seed(0)
        batch = {name: torch.tensor([row[name] for row in rows]) for name in ("number", "label")}
        return batch | {"number": batch["number"] + torch.rand(len(rows), generator=self.generator) / 4}


class Shuffling:
    """A batch sampler whose generator and count of passes go on from one epoch into the next."""

    batch_size, drop_last = 4, False

    def __init__(self):
        self.generator, self.passes = random.Random(0), 0

    def __len__(self):
        return SAMPLES // 4

    def __iter__(self):
        self.passes += 1
        order = self.generator.sample(range(SAMPLES), SAMPLES)
        order = order[self.passes :] + order[: self.passes]
        yield from (order[start : start + 4] for start in range(0, SAMPLES, 4))


class Empty(IterableDataset):
    def __iter__(self):
        return iter(())


def loader_of(kind):
    if kind == "empty stream":
        return DataLoader(Empty())
    batching = {"batch_sampler": Shuffling()} if kind == "own generators" else {"batch_size": 4, "shuffle": True}
    workers = {"num_workers": 1, "persistent_workers": True} if kind == "persistent" else {}
    return DataLoader(Noisy(kind), collate_fn=Masking(kind == "own generators"), **batching, **workers)


def trainer(folder, kinds, steps=()):
    """One fit for each kind. Each is preempted at each of the steps."""
    return [
        _trainer(f"{folder}/{index}", folder, kind, [None] * len(steps) * index + list(steps))
        for index, kind in enumerate(kinds)
    ]


def _trainer(output, folder, kind, plan):
    import torchmetrics
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.total = network(), torchmetrics.SumMetric()

        def forward(self, number, label):
            if self.training:
                disturbance.step(fit.state.global_step + 1)
                self.total.update(label)
            return {"loss": loss_of(self.net, number, 0.2)}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader_of(kind)) if is_custom else super().get_train_dataloader()

    disturbance, model, is_custom = Disturbance(folder, plan), Model(), kind in ("own generators", "empty stream")
    options = {
        "max_steps": 36 // current_rank().world_size,
        "per_device_train_batch_size": 4,
        "remove_unused_columns": False,
    }
    if kind == "empty stream":
        options["accelerator_config"] = {"dispatch_batches": False}  # A dispatcher raises by itself.
    if kind == "persistent":
        options |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "eval_strategy": "epoch"}
    arguments = transformers.TrainingArguments(output, optim="adamw_torch", disable_tqdm=True, **options)
    fit = Trainer(model, arguments, Masking(False), Noisy(kind), Noisy("plain"))
    fit.train()
    return gather((weights_of(model), model.total.compute().item(), torch.rand(1).item()))


def lightning_fit(folder, kinds, steps=()):
    return [_lightning(folder, kind, [None] * len(steps) * index + list(steps)) for index, kind in enumerate(kinds)]


def _lightning(folder, kind, plan):
    import torchmetrics

    class Model(type(regressor(Disturbance(folder, plan), noise=0.2))):
        def training_step(self, batch):
            self.total.update(batch["label"])
            self.log("total", self.total, on_step=False, on_epoch=True)
            return super().training_step(batch["number"])

        def validation_step(self, batch):
            pass

    model = Model()
    model.total = torchmetrics.SumMetric()
    options = {"limit_val_batches": 1} if kind == "persistent" else {}
    fit = lightning_trainer(folder, max_epochs=3, use_distributed_sampler=kind != "own generators", **options)
    fit.fit(model, loader_of(kind), loader_of(kind) if options else None)
    return gather((weights_of(model), fit.callback_metrics["total"].item(), torch.rand(1).item()))
