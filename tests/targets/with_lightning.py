"""A tiny model under Lightning."""

import os

import lightning
import torch
from jobs import digest, gather

from prefect_gpusafe import PayloadError, current_rank
from prefect_gpusafe.integrations.lightning import GPUSafeCallback, resume_path, trainer_options


class Model(lightning.LightningModule):
    def __init__(self, fault=None):
        super().__init__()
        self.layers, self.fault = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3)), fault

    def training_step(self, batch, index):
        if self.fault and self.fault[0] == self.global_step and self.global_rank == self.trainer.world_size - 1:
            os.kill(os.getpid(), self.fault[1])
        loss = self.layers(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def data():
    return torch.utils.data.DataLoader(torch.arange(96.0).view(24, 4) / 96, batch_size=2, shuffle=True)


def fit(folder, faults):
    me = current_rank()
    lightning.seed_everything(me.rank)
    model = Model(faults.get(me.attempt))
    options = {"max_epochs": 4, "logger": False, "default_root_dir": folder, "callbacks": [GPUSafeCallback()]}
    trainer = lightning.Trainer(**trainer_options(), **options)
    trainer.fit(model, data(), ckpt_path=resume_path())
    return gather(digest(model)), trainer.global_step


def fit_alone(folder):
    """What each wrong setting raises, and whether the copies differ when nothing guards against it."""
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "default_root_dir": folder}
    errors = []
    for wrong in ({}, {"strategy": "ddp_fork", "devices": 2}):
        try:
            lightning.Trainer(**options, **wrong).fit(Model(), data())
        except (PayloadError, ValueError) as error:
            errors.append(str(error))
    unguarded, model = lightning.Trainer(**options), Model()
    unguarded.callbacks = [callback for callback in unguarded.callbacks if type(callback).__name__ != "RankGuard"]
    unguarded.fit(model, data())
    fabric, layer = lightning.Fabric(), torch.nn.Linear(1, 1)
    fabric.setup(layer)  # enough to predict
    try:
        fabric.setup(layer, torch.optim.SGD(layer.parameters()))
    except PayloadError as error:
        errors.append(str(error))
    fabric = lightning.Fabric(**trainer_options())
    fabric.launch()
    fabric.setup(layer, torch.optim.SGD(layer.parameters()))
    return errors, gather(digest(model))
