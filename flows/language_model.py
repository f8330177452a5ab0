"""The training of finetune.py, with the Hugging Face Trainer."""

import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, default_data_collator

from prefect_gpusafe import Checkpoint, PayloadError, current_rank
from prefect_gpusafe.integrations.huggingface import GPUSafeCallback, resume_path

BLOCK = 64  # tokens in one example


def tune(text: str, model: str, steps: int, lr: float) -> tuple[Checkpoint | None, list[float]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    blocks = [tokens[start : start + BLOCK] for start in range(0, len(tokens) - BLOCK + 1, BLOCK)]
    if not blocks:  # this kind of error uses no retry
        raise PayloadError(f"The text has {len(tokens)} tokens, but one example needs {BLOCK}. Give a longer file.")

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=steps,
            learning_rate=lr,
            per_device_train_batch_size=4,
            logging_steps=max(1, steps // 10),
            save_steps=max(25, steps // 10),
            save_total_limit=1,
            ddp_find_unused_parameters=False,
            use_cpu=current_rank().device.type == "cpu",
            disable_tqdm=True,
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(model),
            arguments,
            train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
            data_collator=default_data_collator,
            processing_class=tokenizer,
            callbacks=[GPUSafeCallback()],
        )
        trainer.train(resume_from_checkpoint=resume_path())
    return current_rank().latest_checkpoint(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
