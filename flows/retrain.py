"""Retrains a classifier of handwritten digits, and promotes it unless it is worse than the current one.

The data is the copy in scikit-learn of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).

The flow's process imports neither torch nor digits.py. The ranks do, once their GPUs are fixed.
"""

import argparse
import uuid
from pathlib import Path
from typing import Literal

import numpy as np
import ray
from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from prefect_gpusafe import Checkpoint, GPUSafeTaskRunner, gpu_task, list_checkpoints

Data = dict[str, np.ndarray]

train = gpu_task(
    "digits:train",
    name="train-digits",
    gpus_per_worker="auto",
    cpus_per_worker=0.5,
    retries=2,
    keep_checkpoints=2,
    placement_timeout_seconds=3600,
)
evaluate = gpu_task("digits:evaluate", gpus_per_worker="auto", retries=1, placement_timeout_seconds=3600)


@task
def prepare() -> tuple[Data, Data]:
    """The training set and the held-out set. The split is fixed, so that models of different nights compare."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    parts = train_test_split(np.arange(len(images)), test_size=0.2, stratify=digits.target, random_state=0)
    training, held_out = ({"images": images[part], "labels": digits.target[part]} for part in parts)
    return training, held_out


def best_earlier_checkpoint() -> Checkpoint | None:
    """Leaves out this run's own, so that a retry of the flow makes the same call, and resumes it."""
    own = list_checkpoints(flow_run_id=flow_run.id)
    earlier = [one for one in list_checkpoints(task=train.name) if one not in own and "loss" in one.metrics]
    return min(earlier, key=lambda one: one.metrics["loss"], default=None)


@task(retries=2, retry_delay_seconds=5)
def promote(candidate: Checkpoint, scores: dict[str, float], current: Path) -> bool:
    import torch

    better = scores["new"] >= scores.get("current", 0)
    if better:
        # A reader sees the old file or the new one, and never half of one.
        current.parent.mkdir(parents=True, exist_ok=True)
        draft = current.with_name(f".{uuid.uuid4()}.pt")
        torch.save({"model": candidate.state_dict("model")}, draft)
        draft.replace(current)
    verdicts = {"new": "promoted" if better else "rejected", "current": "replaced" if better else "kept"}
    rows = [{"model": name, "accuracy": f"{score:.2%}", "verdict": verdicts[name]} for name, score in scores.items()]
    create_table_artifact(rows, key="digits-comparison", description="Accuracy on the held-out digits")
    return better


@flow(task_runner=GPUSafeTaskRunner(), log_prints=True)
def retrain(
    epochs: int = 15,
    lr: float = 3e-3,
    start_from: Literal["scratch", "promoted", "best"] = "scratch",
    crash_at_epoch: int | None = None,
    models: Path | None = None,
) -> float:
    """Returns the new model's held-out accuracy.

    Args:
        epochs: Passes over the training set.
        lr: The first learning rate.
        start_from: Begin from the weights of the promoted model or of earlier runs' best checkpoint, if any.
        crash_at_epoch: Kill one rank at this epoch, once, to show the resume.
        models: The folder of the promoted model, which all nodes must see. By default, in Prefect's home.
    """
    current = (models or get_current_settings().home / "models").expanduser().absolute() / "digits.pt"
    previous = current if current.exists() else None
    weights = best_earlier_checkpoint() if start_from == "best" else previous if start_from == "promoted" else None
    workers = 1 if ray.cluster_resources().get("GPU") == 1 else 2

    training, held_out = prepare()
    candidate = train.with_options(workers=workers).submit(
        training, epochs=epochs, lr=lr, start_from=weights, crash_at_epoch=crash_at_epoch
    )
    scores = evaluate.submit(held_out, candidate, previous)
    promoted = promote.submit(candidate, scores, current).result()

    accuracy = scores.result()["new"]
    print(f"Held-out accuracy: {accuracy:.2%}. " + (f"Promoted to {current}." if promoted else "Not promoted."))
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains the digits model.", argument_default=argparse.SUPPRESS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--start-from", choices=["scratch", "promoted", "best"])
    parser.add_argument("--crash-at-epoch", type=int, help="kill one rank once, to show the resume")
    parser.add_argument("--models", type=Path, help="the folder of the promoted model")
    retrain(**vars(parser.parse_args()))
