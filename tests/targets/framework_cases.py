"""Stock code for the `integration` option: strategies, loaders, tuners and resizes."""

import itertools
import os
import signal
import time
from pathlib import Path

import torch
from jobs import gather
from torch import nn
from torch.utils.data import DataLoader

from prefect_gpusafe import current_rank

SAMPLES = 48

_calls = itertools.count()


class Disturbance:
    """Attempt n gets SIGTERM in the step `plan[n - 1]`. With `slow`, step 2 lasts until the gang is asked to grow."""

    def __init__(self, folder, plan=(), slow=False, kill_at=None):
        self._me, self._folder, self._slow, self._kill_at = current_rank(), folder, slow, kill_at
        self._due = plan[self._me.attempt - 1] if self._me.attempt <= len(plan) else None

    def step(self, number, samples=()):
        with open(Path(self._folder, "seen"), "a") as journal:
            journal.write("".join(f"{int(sample)}\n" for sample in samples))
        if number == self._kill_at and self._me.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if number == self._due:
            self._due = None
            os.kill(os.getpid(), signal.SIGTERM)
            while not self._me._channel._actions:  # The stop must come at this very step.
                time.sleep(0.005)
        if self._slow and self._me.attempt == 1:
            while not self._me._channel._actions and number == 2:
                self._me.report()
                time.sleep(0.05)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))


def loss_of(net, numbers, noise):
    """The sample that BAD_SAMPLE names is NaN. With UNKEPT_COUNTER, the loss depends on a count that nothing saves."""
    numbers = numbers.where(numbers != int(os.environ.get("BAD_SAMPLE", -1)), torch.nan)
    numbers = numbers + next(_calls) if "UNKEPT_COUNTER" in os.environ else numbers
    x = torch.stack([numbers / SAMPLES, (numbers / 7).sin()], dim=1).to(next(net.parameters()).dtype)
    return (net(torch.dropout(x, noise, True)) - x.flip(1)).float().square().mean()


def weights_of(model):
    """Of this rank, which may hold only shards."""
    local = (parameter.to_local() if hasattr(parameter, "to_local") else parameter for parameter in model.parameters())
    return [value for tensor in local for value in tensor.detach().float().flatten().tolist()]


def without_deepspeeds_kernels():
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # It is optional, and slow to compile.


# The Hugging Face Trainer


def trainer(folder, plan=(), *, slow=False, kill_at=None, noise=0.0, **options):
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, number):
            disturbance.step(fit.state.global_step + 1, number.tolist())
            return {"loss": loss_of(self.net, number, noise)}

    if "deepspeed" in options:
        without_deepspeeds_kernels()
    disturbance, model = Disturbance(folder, plan, slow, kill_at), Model()
    options = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01} | options
    arguments = transformers.TrainingArguments(folder, optim="adamw_torch", disable_tqdm=True, **options)
    fit = transformers.Trainer(model, arguments, train_dataset=[{"number": number} for number in range(SAMPLES)])
    fit.train()
    return gather((fit.state.global_step, weights_of(model), torch.rand(1).item()))


def trainer_with_its_best_at_step_four(folder, save_strategy):
    """The weight equals the step. A save is asked for after step 5."""
    import transformers
    from in_process import ask

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(1))

        def forward(self, x, labels):
            if self.training and self.w == 4:
                ask(current_rank(), "save")
            return {"loss": -self.w.sum() if self.training else (self.w.sum() - 4).square()}

    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    options |= {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": save_strategy, "save_steps": 4}
    arguments = transformers.TrainingArguments(folder, max_steps=12, disable_tqdm=True, **options)
    rows = [{"x": 0.0, "labels": 0.0}] * 100
    transformers.Trainer(Model(), arguments, train_dataset=rows, eval_dataset=rows[:1]).train()
    return current_rank().latest_checkpoint()


# Lightning


def regressor(disturbance, noise=0.0, *, one_cycle=False, shard=False):
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = network(), 0.05

        @property
        def backbone(self):
            return self.net[0]

        def configure_model(self):
            if shard and not hasattr(self.net, "unshard"):
                torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, numbers):
            if self.trainer.callbacks[-1].state_key == "GPUSafeCallback":  # A finder's fit is left alone.
                disturbance.step(self.global_step + 1, numbers.tolist())
            return loss_of(self.net, numbers, noise)

        def validation_step(self, numbers):
            self.log("val", loss_of(self.net, numbers, 0.0))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(
                [parameter for parameter in self.parameters() if parameter.requires_grad], lr=self.lr
            )
            if not one_cycle:
                return optimizer
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    lightning.seed_everything(0, verbose=False)
    return Regressor()


def lightning_trainer(folder, **options):
    import lightning

    options = {"max_epochs": 2, "limit_val_batches": 0, "enable_checkpointing": False} | options
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(default_root_dir=folder, **quiet, **options)


def fitted(fit, model, loader=None, held_out=None):
    fit.fit(model, DataLoader(range(SAMPLES), 4, shuffle=True) if loader is None else loader, held_out)
    return gather((fit.global_step, weights_of(model), torch.rand(1).item()))


def lightning_fit(folder, plan=(), *, slow=False, kill_at=None, noise=0.0, learning_rate=0.05, **options):
    model = regressor(Disturbance(folder, plan, slow, kill_at), noise)
    model.lr = learning_rate
    return fitted(lightning_trainer(folder, **options), model)


def lightning_strategy(folder, plan, name):
    from lightning.pytorch import strategies

    if name == "deepspeed":
        without_deepspeeds_kernels()
    strategy = {
        "fsdp": lambda: strategies.FSDPStrategy(),
        "model_parallel": lambda: strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        "deepspeed": lambda: strategies.DeepSpeedStrategy(stage=2),
    }[name]()
    model = regressor(Disturbance(folder, plan), noise=0.2, shard=name == "model_parallel")
    return fitted(lightning_trainer(folder, strategy=strategy), model)


class Endless:
    """It goes on through its rank's part of the data, from one epoch into the next."""

    def __init__(self):
        self.place = 1000 * current_rank().rank

    def __iter__(self):
        for self.place in range(self.place + 1, self.place // 5 * 5 + 6):  # noqa: B020
            yield torch.tensor([self.place])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class SizedEndless(Endless):
    def __len__(self):
        return 5


def torchdata_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(20 * current_rank().world_size), 4, shuffle=True)


def lightning_loaders(folder, steps):
    """Three fits, each of which is preempted at each of the steps."""
    me, results = current_rank(), []
    for number, (make, one_cycle) in enumerate([(SizedEndless, True), (Endless, False), (torchdata_loader, True)]):
        plan = [None] * len(steps) * number + list(steps)
        model = regressor(Disturbance(folder, plan), noise=0.2, one_cycle=one_cycle)
        torch.manual_seed(me.rank)
        results.append(fitted(lightning_trainer(folder, max_epochs=3), model, make()))
    return results


def lightning_tuned(folder, steps):
    """A backbone that is thawed, a rate that a Tuner finds, and one that a callback finds."""
    from lightning.pytorch.callbacks import BackboneFinetuning, LearningRateFinder
    from lightning.pytorch.tuner import Tuner

    results, search = [], {"min_lr": 1e-3, "max_lr": 0.1}
    for number, callbacks in enumerate(
        [[BackboneFinetuning(1)], [], [LearningRateFinder(num_training_steps=20, **search)]]
    ):
        model = regressor(Disturbance(folder, [None] * len(steps) * number + list(steps)), noise=0.2)
        fit = lightning_trainer(folder, max_epochs=3, callbacks=callbacks)
        if not callbacks:
            Tuner(fit).lr_find(model, DataLoader(range(SAMPLES), 4), num_training=20, **search)
        results.append((fitted(fit, model), None if callbacks else model.lr))
    return results


def lightning_validating_now_and_then(folder):
    fit = lightning_trainer(folder, max_epochs=3, limit_val_batches=1, check_val_every_n_epoch=2)
    fitted(fit, regressor(Disturbance(folder)), held_out=DataLoader(range(4), 4))


def trainer_from_its_own_checkpoint(folder, keeps_the_best):
    """Another machine has trained 8 steps, whose best is the fourth. Returns the weight that is loaded at the end."""
    import shutil

    import transformers

    from prefect_gpusafe.integrations.huggingface import GPUSafeCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(1))

        def forward(self, x, labels):
            return {"loss": -self.w.sum() if self.training else (self.w.sum() - 4).square()}

    def fit(output, steps, *callbacks):
        options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
        options |= {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "load_best_model_at_end": True}
        arguments = transformers.TrainingArguments(f"{folder}/{output}", max_steps=steps, disable_tqdm=True, **options)
        rows = [{"x": 0.0, "labels": 0.0}] * 100
        return transformers.Trainer(Model(), arguments, None, rows, rows[:1], callbacks=list(callbacks))

    fit("there", 8).train()
    shutil.move(f"{folder}/there", f"{folder}/copied")
    if not keeps_the_best:
        shutil.rmtree(f"{folder}/copied/checkpoint-4")
    (later := fit("here", 12, GPUSafeCallback())).train(f"{folder}/copied/checkpoint-8")
    return later.model.w.item()
