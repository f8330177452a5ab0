"""Several Lightning fits in one task, each with a scheduler, validation and a best model."""

import lightning
import torch
from jobs import digest, gather
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from moments import Moments
from torch.utils.data import DataLoader

from prefect_gpusafe import current_rank
from prefect_gpusafe.integrations.lightning import GPUSafeCallback, resume_path, trainer_options

MOMENTS = (
    "train_batch_start",
    "train_batch_end",
    "validation_batch_end",
    "validation_end",
    "train_epoch_end",
    "train_end",
)
FITS = [  # an epoch has 4 batches on 2 ranks, and the validation loss is lowest after a few
    {"max_epochs": 20, "patience": 2, "every": 3, "monitor": "val"},
    {"max_steps": 11, "val_check_interval": 3, "every": 1, "monitor": "val", "top": 2, "num_sanity_val_steps": 0},
    {"max_epochs": 3, "accumulate_grad_batches": 2, "every": 1, "monitor": "train", "loader": {"num_workers": 1}},
    {"max_epochs": 20, "patience": 3, "val_check_interval": 2, "every": 1},
]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full([4], 1 + index / 50) + torch.rand(4) / 10


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.rand(4) / 100)

    def training_step(self, x, index):
        loss = (torch.dropout(x, 0.2, True) @ self.w - 5).square().mean()
        self.log("train", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, x, index):
        self.log("val", (x @ self.w - 0.4).square().mean(), sync_dist=True)

    def test_step(self, x, index):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}


class Disturb(Callback):
    def __init__(self, moments):
        for name in MOMENTS:
            setattr(self, f"on_{name}", lambda trainer, *a, name=name, **k: moments.reach(name, trainer.global_step))


class AdoptOnly(Callback):
    """The unsafe way: it keeps Lightning's own checkpoint, and nothing else."""

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(file := f"{trainer.default_root_dir}/lightning.ckpt")
        current_rank().adopt_checkpoint(trainer.global_step, file)


def train(folder, plan, fits, safe=True):
    moments, results = Moments(folder, plan), []
    lightning.seed_everything(current_rank().rank)
    for moments.fit in fits:
        options = {"enable_progress_bar": False, "enable_model_summary": False} | FITS[moments.fit]
        options["default_root_dir"] = moments.output
        every, loader = options.pop("every"), DataLoader(Noisy(), 2, shuffle=True, **options.pop("loader", {}))
        callbacks = [GPUSafeCallback(every) if safe else AdoptOnly(), Disturb(moments)]
        if "patience" in options:
            callbacks.append(EarlyStopping("val", patience=options.pop("patience")))
        if "monitor" in options:
            callbacks.append(ModelCheckpoint(monitor=options.pop("monitor"), save_top_k=options.pop("top", 1)))
        model, held_out = Net(), DataLoader(torch.ones(4, 4), 2)
        trainer = lightning.Trainer(**trainer_options(), callbacks=callbacks, **options)
        trainer.fit(model, loader, held_out, ckpt_path=resume_path())
        moments.export(trainer.global_step)
        moments.reach("export", trainer.global_step)
        scores = sorted(map(float, getattr(trainer.checkpoint_callback, "best_k_models", {}).values()))
        last = digest(model), trainer.global_step, scores, trainer.optimizers[0].param_groups[0]["lr"]
        if safe:
            trainer.test(model, held_out, ckpt_path="best", verbose=False)
        results.append((*last, digest(model), torch.rand(1).item()))
    return gather(results)
