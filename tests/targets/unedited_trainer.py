"""A script that knows nothing of this package. With --die, its first attempt is killed at step 5."""

import os
import sys

import torch
from transformers import Trainer, TrainingArguments, set_seed


class Net(torch.nn.Linear):
    def forward(self, x, labels):
        if "--die" in sys.argv and trainer.state.global_step == 5 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.abort()
        return {"loss": (super().forward(torch.dropout(x, 0.2, True)) - labels).square().mean()}


set_seed(0)
data = [{"x": x, "labels": torch.ones(1)} for x in torch.rand(12, 4)]
arguments = TrainingArguments(sys.argv[1], max_steps=8, save_steps=2, per_device_train_batch_size=2, learning_rate=0.1)
trainer = Trainer(Net(4, 1), arguments, train_dataset=data)
trainer.train()
print("weights", trainer.model.weight.tolist())
