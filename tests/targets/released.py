"""Trainings whose checkpoints tests/stored holds. They stand for users' programs, so they must stay as they are.

Each fails just after the checkpoint of step `fail_after`. Each returns the first step that it made, and its weights.
"""

import tempfile

import torch
from torch import nn

from prefect_gpusafe import current_rank


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.2), nn.Tanh(), nn.Linear(64, 1))


def points():
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x[:, :1] * x[:, 1:2])


def weights(model):
    whole = (one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.parameters())
    return torch.cat([one.detach().flatten() for one in whole]).tolist()


class Steps(list):
    def __init__(self, fail_after):
        self._fail_after = fail_after

    def begin(self, step):
        if step - 1 == self._fail_after:
            current_rank().latest_checkpoint().path.stat()
            raise RuntimeError("This run ends here, on purpose.")
        self.append(step)


def loop(wrapper, accumulate=1, fail_after=None):
    """An epoch has 4 steps."""
    me, steps = current_rank(), Steps(fail_after)
    model = network().to(me.device)
    if wrapper == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh(me.device.type, (me.world_size,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    torch.manual_seed(me.rank)
    with me.resumable(model=model, optimizer=optimizer, scheduler=scheduler) as loop:
        for _ in loop.epochs(3):
            for x, y in loop.batches(points(), 6):
                steps.begin(loop.step)
                (model(x.to(me.device)) - y.to(me.device)).square().mean().backward()
                if loop.step % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if loop.step == fail_after:
                    loop.save()
            scheduler.step()
    return steps[0], weights(model)


class Warmup:
    """Its state holds the optimizer, for which a checkpoint has a reference."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 0.01 * min(1, self.steps / 8)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def own_loader(outer, fail_after=None):
    """A pass has 4 steps. It needs its loader's generator and the count of an `enumerate`, and leaves gradients."""
    me, steps = current_rank(), Steps(fail_after)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
    warmup = Warmup(optimizer)
    loader = torch.utils.data.DataLoader(points(), 6, shuffle=True, generator=torch.Generator().manual_seed(me.rank))

    def one_pass(loop):
        for index, (x, y) in enumerate(loop.batches(loader)):
            steps.begin(loop.step)
            optimizer.zero_grad()
            ((model(x) - y).square().mean() * 4**index).backward()
            optimizer.step()
            warmup.step()
            if loop.step == fail_after:
                loop.save()

    with me.resumable(model=model, optimizer=optimizer, warmup=warmup) as loop:
        if outer == "epochs":
            for _ in loop.epochs(4):
                one_pass(loop)
        else:
            while loop.step < 16:
                one_pass(loop)
    return steps[0], weights(model)


def trainer(fail_after=None):
    """An epoch has 6 steps."""
    import transformers

    from prefect_gpusafe.integrations.huggingface import GPUSafeCallback, resume_path

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x, labels):
            return {"loss": (self.network(x) - labels).square().mean()}

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            steps.begin(state.global_step + 1)

    model, steps = Model(), Steps(fail_after)
    output = f"{tempfile.gettempdir()}/trainer-{current_rank().task_run_id}"
    options = {"max_steps": 14, "save_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    transformers.Trainer(
        model,
        transformers.TrainingArguments(output, disable_tqdm=True, **options),
        train_dataset=[{"x": x, "labels": y} for x, y in points()],
        callbacks=[GPUSafeCallback(), Watch()],
    ).train(resume_from_checkpoint=resume_path())
    return steps[0], weights(model)


def lightning_fit(fail_after=None):
    """An epoch has 6 steps."""
    import lightning

    from prefect_gpusafe.integrations.lightning import GPUSafeCallback, resume_path, trainer_options

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, index):
            steps.begin(self.global_step + 1)
            return (self.network(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    model, steps = Model(), Steps(fail_after)
    output = f"{tempfile.gettempdir()}/lightning-{current_rank().task_run_id}"
    options = {"max_epochs": 3, "logger": False, "enable_progress_bar": False, "default_root_dir": output}
    lightning.Trainer(**trainer_options(), **options, callbacks=[GPUSafeCallback(every_n_steps=4)]).fit(
        model, torch.utils.data.DataLoader(points(), 2, shuffle=True), ckpt_path=resume_path()
    )
    return steps[0], weights(model)
