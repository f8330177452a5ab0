"""One night of retraining a classifier of handwritten digits: prepare, train, evaluate, score, promote and prune.

A flow run that is killed at any point can simply run again. Each stage either finds its work done or repeats it to the
same effect, since the night's inputs are fixed once, in a folder that is named after the flow run.

The flow's process imports neither torch nor digits.py. The ranks do, once their GPUs are fixed.
"""

import argparse
import filecmp
import json
import shutil
from pathlib import Path
from typing import Literal

import ray
from partitions import deliver, written_whole
from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from prefect_gpusafe import Checkpoint, GPUSafeTaskRunner, gpu_task, list_checkpoints, prune_checkpoints

ON_GPUS = {"gpus_per_worker": "auto", "cpus_per_worker": 0.5, "retries": 2, "placement_timeout_seconds": 3600}
train = gpu_task("digits:train", name="train-digits", keep_checkpoints=2, **ON_GPUS)
evaluate = gpu_task("digits:evaluate", **ON_GPUS)
score = gpu_task("digits:score", **ON_GPUS)


def folder_of_night(models: Path) -> Path:
    return models / "nights" / flow_run.id


@task(retries=2, retry_delay_seconds=5)
def prepare(models: Path, data: Path, best: Checkpoint | None = None) -> list[Path]:
    """Fixes the night's inputs, and returns its partitions. A rerun gets the same, whatever has happened since."""
    night = folder_of_night(models)
    if not (listing := night / "partitions.json").exists():
        if (models / "digits.pt").exists():
            with written_whole(night / "promoted.pt") as draft:
                shutil.copyfile(models / "digits.pt", draft)
        if best:
            save_weights(best, night / "best.pt")
        with written_whole(listing) as draft:
            draft.write_text(json.dumps(sorted(file.name for file in data.glob("part-*.parquet"))))
    return [data / name for name in json.loads(listing.read_text())]


def save_weights(checkpoint: Checkpoint, file: Path) -> None:
    import torch

    with written_whole(file) as draft:
        torch.save({"model": checkpoint.state_dict("model")}, draft)


def if_there(file: Path) -> Path | None:
    return file if file.exists() else None


def best_earlier_checkpoint() -> Checkpoint | None:
    earlier = [saved for saved in list_checkpoints(task=train.name) if saved.flow_run_id != flow_run.id]
    return min(
        (saved for saved in earlier if "loss" in saved.metrics), key=lambda saved: saved.metrics["loss"], default=None
    )


@task(retries=2, retry_delay_seconds=5)
def promote(candidate: Checkpoint, scores: dict[str, float], models: Path) -> bool:
    """Returns whether the candidate is the promoted model now. It replaces only the model that it was compared with."""
    night, current = folder_of_night(models), models / "digits.pt"

    def is_current(file: Path) -> bool:
        return file.exists() and current.exists() and filecmp.cmp(file, current, shallow=False)

    if scores["new"] >= scores.get("current", 0) and (is_current(night / "promoted.pt") or not current.exists()):
        if not (night / "new.pt").exists():
            save_weights(candidate, night / "new.pt")
        with written_whole(current) as draft:
            shutil.copyfile(night / "new.pt", draft)
    promoted = is_current(night / "new.pt")
    verdicts = {"new": "promoted" if promoted else "rejected", "current": "replaced" if promoted else "kept"}
    rows = [{"model": name, "accuracy": f"{score:.2%}", "verdict": verdicts[name]} for name, score in scores.items()]
    create_table_artifact(rows, key="digits-comparison", description="Accuracy on the held-out digits")
    return promoted


@task(retries=2, retry_delay_seconds=5)
def prune(models: Path, nights: int) -> None:
    """The promoted model is a file of its own, so it does not depend on any checkpoint."""
    prune_checkpoints(task=train.name, keep_runs=nights)
    listings = sorted(models.glob("nights/*/partitions.json"), key=lambda file: file.stat().st_mtime)
    for listing in listings[:-nights]:
        if listing.parent != folder_of_night(models):
            shutil.rmtree(listing.parent)


@flow(task_runner=GPUSafeTaskRunner(), log_prints=True)
def retrain(
    epochs: int = 15,
    lr: float = 3e-3,
    start_from: Literal["scratch", "promoted", "best"] = "promoted",
    crash_at_epoch: int | None = None,
    models: Path | None = None,
    data: Path | None = None,
    keep_nights: int = 3,
) -> float:
    """Returns the new model's held-out accuracy.

    Args:
        epochs: Passes over the training set.
        lr: The first learning rate.
        start_from: Begin from the weights of the promoted model or of earlier runs' best checkpoint, if any.
        crash_at_epoch: Kill one rank at this epoch, once, to show the resume.
        models: The folder of the promoted model, which all nodes must see. By default, in Prefect's home.
        data: A folder with held-out.parquet and part-*.parquet. By default, the demo delivers a partition each night.
        keep_nights: The checkpoints of so many nights stay.
    """
    models = (models or get_current_settings().home / "models").expanduser().absolute()
    night, workers = folder_of_night(models), 1 if ray.cluster_resources().get("GPU") == 1 else 2
    data = data.expanduser().absolute() if data else deliver(models / "data", flow_run.id)

    partitions = prepare.submit(models, data, best_earlier_checkpoint() if start_from == "best" else None).result()
    previous, weights = if_there(night / "promoted.pt"), if_there(night / f"{start_from}.pt")
    options = {"epochs": epochs, "lr": lr, "start_from": weights, "crash_at_epoch": crash_at_epoch}
    candidate = train.with_options(workers=workers).submit(partitions, **options).result()
    scores = evaluate.submit([data / "held-out.parquet"], candidate, previous).result()
    better = candidate if scores["new"] >= scores.get("current", 0) else previous
    score.with_options(workers=workers).submit(partitions, better, models / "predictions").result()
    promoted = promote.submit(candidate, scores, models).result()
    prune(models, max(1, keep_nights))

    verdict = f"Promoted to {models / 'digits.pt'}." if promoted else "Not promoted."
    print(f"Held-out accuracy: {scores['new']:.2%}. {verdict}")
    return scores["new"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains the digits model.", argument_default=argparse.SUPPRESS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--start-from", choices=["scratch", "promoted", "best"])
    parser.add_argument("--crash-at-epoch", type=int, help="kill one rank once, to show the resume")
    parser.add_argument("--models", type=Path, help="the folder of the promoted model")
    parser.add_argument("--data", type=Path, help="the folder of the Parquet files")
    retrain(**vars(parser.parse_args()))
