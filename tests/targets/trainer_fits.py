"""Several fits of the Hugging Face Trainer in one task, each with a scheduler, validation and a best model."""

import torch
from jobs import digest, gather
from moments import Moments
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from prefect_gpusafe import current_rank
from prefect_gpusafe.integrations.huggingface import GPUSafeCallback, resume_path

MOMENTS = ("step_begin", "step_end", "prediction_step", "evaluate", "save", "epoch_end", "train_end")
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "factor": 0.7}}
BEST = {"load_best_model_at_end": True, "save_total_limit": 1}
FITS = [  # an epoch has 3 steps on 2 ranks, and the validation loss is lowest after a few
    {"max_steps": 40, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "patience": 3} | BEST,
    {"num_train_epochs": 3, "eval_strategy": "epoch", "save_steps": 3, "eval_on_start": True} | PLATEAU,
    {"max_steps": 7, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 4, "save_only_model": True} | BEST,
    {"num_train_epochs": 20, "eval_strategy": "epoch", "save_strategy": "epoch", "gradient_accumulation_steps": 2}
    | {"patience": 2, "restore_callback_states_from_checkpoint": True}
    | BEST,
]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.rand(4) / 100)

    def forward(self, x, labels):
        return {"loss": (torch.dropout(x, 0.2, self.training) @ self.w - labels).square().mean()}


class Disturb(TrainerCallback):
    def __init__(self, moments):
        for name in MOMENTS:
            setattr(self, f"on_{name}", lambda _, state, *a, name=name, **k: moments.reach(name, state.global_step))


class AdoptOnly(TrainerCallback):
    """The unsafe way: it keeps the Trainer's own files, and nothing else."""

    def on_save(self, args, state, control, **kwargs):
        current_rank().adopt_checkpoint(state.global_step, f"{args.output_dir}/checkpoint-{state.global_step}")


def rows(target, count):
    return [{"x": torch.full([4], 1 + index / 50), "labels": torch.tensor(target)} for index in range(count)]


def train(folder, plan, fits, safe=True):
    moments, results = Moments(folder, plan), []
    set_seed(0)
    for moments.fit in fits:
        options = {"learning_rate": 0.02, "metric_for_best_model": "loss"} | FITS[moments.fit]
        stopping = [EarlyStoppingCallback(options.pop("patience"))] if "patience" in options else []
        arguments = TrainingArguments(moments.output, per_device_train_batch_size=2, disable_tqdm=True, **options)
        callbacks = [GPUSafeCallback() if safe else AdoptOnly(), Disturb(moments), *stopping]
        model = Net()
        trainer = Trainer(
            model, arguments, train_dataset=rows(5.0, 12), eval_dataset=rows(0.25, 4), callbacks=callbacks
        )
        trainer.train(resume_from_checkpoint=resume_path())
        state = trainer.state
        moments.export(state.global_step)
        moments.reach("export", state.global_step)
        lr, drawn = trainer.optimizer.param_groups[0]["lr"], torch.rand(1).item()
        results.append((digest(model), state.global_step, state.best_metric, state.best_global_step, lr, drawn))
    return gather(results)
