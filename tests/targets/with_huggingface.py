"""A tiny GPT-2 under the Trainer, and a tiny model under Accelerate."""

import os
import signal

import torch
from accelerate import Accelerator
from jobs import digest, gather
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

from prefect_gpusafe import current_rank
from prefect_gpusafe.integrations.huggingface import GPUSafeCallback, resume_path


class Disturb(TrainerCallback):
    def __init__(self, faults):
        self.fault = faults.get(current_rank().attempt)

    def on_step_begin(self, args, state, control, **kwargs):
        if self.fault and self.fault[0] == state.global_step and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), self.fault[1])


def trainer(folder, faults):
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (40, 8))]
    options = {"save_steps": 4, "save_total_limit": 1, "logging_steps": 2, "per_device_train_batch_size": 2}
    arguments = TrainingArguments(f"{folder}/{current_rank().attempt}", max_steps=14, learning_rate=0.01, **options)
    Trainer(model, arguments, train_dataset=data, callbacks=[GPUSafeCallback(), Disturb(faults)]).train(
        resume_from_checkpoint=resume_path()
    )
    return gather(digest(model)), current_rank().latest_checkpoint()


def accelerate(folder):
    """Trains 6 steps. The first attempt notes the weights that they give, and dies. The second resumes at 3."""
    me, accelerator = current_rank(), Accelerator()
    set_seed(me.rank)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    if last := me.latest_checkpoint():
        accelerator.load_state(last.path)
    for step in range(last.step + 1 if last else 1, 7):
        optimizer.zero_grad()
        accelerator.backward(model(torch.randn(2, 4)).square().mean())
        optimizer.step()
        if step == 3:
            accelerator.save_state(folder / "state")
            me.adopt_checkpoint(step, folder / "state")
    weights = gather(digest(model))
    if not last and me.rank == 0:
        (folder / "undisturbed").write_text(weights[0])
        os.kill(os.getpid(), signal.SIGKILL)
    return accelerator.num_processes, weights, sorted(os.listdir(me.latest_checkpoint().path))
