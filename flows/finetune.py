"""Fine-tunes a language model on a text file: python flows/finetune.py my.txt --steps 50"""

import argparse
from pathlib import Path

import ray
from prefect import flow

from prefect_gpusafe import Checkpoint, GPUSafeTaskRunner, gpu_task

tune = gpu_task("language_model:tune", gpus_per_worker="auto", cpus_per_worker=0.5, retries=2, keep_checkpoints=1)


@flow(task_runner=GPUSafeTaskRunner(), log_prints=True)
def finetune(text_file: Path, model: str = "distilbert/distilgpt2", steps: int = 50, lr: float = 5e-5) -> Checkpoint:
    """Returns the last checkpoint, whose `.path` loads with `from_pretrained`.

    Args:
        text_file: UTF-8 text. It is read here and sent to the ranks, so the nodes need not see the file.
        model: A causal language model's name on Hugging Face, or its folder.
        steps: Optimizer steps.
        lr: The first learning rate.
    """
    text = text_file.expanduser().read_text(encoding="utf-8-sig")
    workers = int(ray.cluster_resources().get("GPU", 2))
    checkpoint, losses = tune.with_options(workers=workers).submit(text, model, steps, lr).result()
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model is in {checkpoint.uri}")
    return checkpoint


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float)
    finetune(**vars(parser.parse_args()))
