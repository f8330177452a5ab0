"""A function that knows nothing of this package. Its first attempt may be killed at a step."""

import os

import pytorch_lightning as pl
import torch


class Net(pl.LightningModule):
    def __init__(self, die_at):
        super().__init__()
        self.layer, self.die_at, self.steps = torch.nn.Linear(4, 1), die_at, 0

    def training_step(self, x, index):
        if self.global_step == self.die_at and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.abort()
        self.steps += 1
        return self.layer(torch.dropout(x, 0.2, True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def train(folder, die_at=None):
    pl.seed_everything(0)
    model, trainer = Net(die_at), pl.Trainer(max_epochs=3, default_root_dir=folder)
    trainer.fit(model, torch.utils.data.DataLoader(torch.rand(12, 4), 2, shuffle=True))
    return model.layer.weight.tolist(), trainer.world_size, model.steps
