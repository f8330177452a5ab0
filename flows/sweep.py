"""Searches for the digits model's learning rate with Optuna, and promotes the best trial's model.

Trials share GPUs by quarters. The study is kept in a file for each flow run, so a retry of the flow repeats no
finished trial, and resumes those that were running. It needs the extras "optuna" and "demo".
"""

import argparse
from pathlib import Path

import optuna
import ray
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from partitions import deliver
from prefect import flow
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from retrain import evaluate, folder_of_night, if_there, prepare, promote

from prefect_gpusafe import Checkpoint, GPUFuture, GPUSafeTaskRunner, gpu_task, list_checkpoints

train = gpu_task("digits:train", name="sweep-digits", cpus_per_worker=0.5, retries=2, keep_checkpoints=1)


def open_study(journal: Path) -> optuna.Study:
    journal.parent.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="digits",
        storage=JournalStorage(JournalFileBackend(str(journal))),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        load_if_exists=True,
    )
    # With one fixed seed, a retry would draw the first values again.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, constant_liar=True, seed=len(study.trials))
    return study


def submit(trial: optuna.Trial, training: list[Path], validation: list[Path], epochs: int) -> GPUFuture[Checkpoint]:
    """The key lets a retry of the flow resume this trial, and finds its checkpoint at the end."""
    share = 0.25 if ray.cluster_resources().get("GPU") else 0
    task = train.with_options(gpus_per_worker=share, checkpoint_key=key_of(trial.number))
    return task.submit(training, epochs=epochs, lr=trial.suggest_float("lr", 1e-5, 1, log=True), validation=validation)


def key_of(number: int) -> str:
    return f"sweep-{flow_run.id}-{number}"


def follow(study: optuna.Study, trial: optuna.Trial, future: GPUFuture[Checkpoint]) -> bool:
    """Passes on the trial's new values, and returns whether it has ended."""
    future.wait(0.2)
    ended = future.wrapped_future.done()  # asked first, so that the values below are then all there are
    known = study.get_trials(deepcopy=False)[trial.number].intermediate_values
    for step, value in future.metrics().get("val_loss", []):
        if step not in known:
            trial.report(value, step)
    if not ended:
        if trial.should_prune():
            trial.set_user_attr("stopped", True)
            future.stop()
        return False
    if trial.user_attrs.get("stopped"):
        study.tell(trial, state=TrialState.PRUNED)
    elif isinstance(result := future.result(raise_on_failure=False), Checkpoint):
        study.tell(trial, result.metrics["val_loss"])  # Optuna counts NaN as a failure
    else:
        study.tell(trial, state=TrialState.FAIL)
    return True


@flow(task_runner=GPUSafeTaskRunner(), retries=1, log_prints=True)
def sweep(trials: int = 12, epochs: int = 15, at_once: int = 4, models: Path | None = None) -> Checkpoint:
    """Returns the best trial's checkpoint.

    Args:
        trials: How many learning rates to try.
        epochs: Passes over the training set, for a trial that is not pruned.
        at_once: How many trials are under way at a time.
        models: The folder of the promoted model and of the studies. By default, in Prefect's home.
    """
    folder = (models or get_current_settings().home / "models").expanduser().absolute()
    study = open_study(folder / "studies" / f"{flow_run.id}.log")
    partitions = prepare(folder, data := deliver(folder / "data", flow_run.id))
    training, validation = partitions[:-2], partitions[-2:]  # The held-out set stays unseen.

    # Optuna has no public way to get a running trial back, so its id is read from the frozen one.
    unfinished = [optuna.Trial(study, running._trial_id) for running in study.get_trials(states=[TrialState.RUNNING])]
    running: dict[optuna.Trial, GPUFuture[Checkpoint]] = {}
    try:
        while running or unfinished or len(study.trials) < trials:
            while len(running) < at_once and (unfinished or len(study.trials) < trials):
                trial = unfinished.pop() if unfinished else study.ask()
                running[trial] = submit(trial, training, validation, epochs)
            running = {trial: future for trial, future in running.items() if not follow(study, trial, future)}
    finally:  # No trial may still be under way when a retry submits it again.
        for future in running.values():
            future.stop()
        for future in running.values():
            future.wait()

    best = list_checkpoints(key=key_of(study.best_trial.number))[0]
    scores = evaluate.submit([data / "held-out.parquet"], best, if_there(folder_of_night(folder) / "promoted.pt"))
    promoted = promote.submit(best, scores, folder).result()
    print(f"The best learning rate is {best.parameters['lr']:.2g}. " + ("Promoted." if promoted else "Not promoted."))
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Tunes the digits model.", argument_default=argparse.SUPPRESS)
    for option in ("--trials", "--epochs", "--at-once"):
        parser.add_argument(option, type=int)
    parser.add_argument("--models", type=Path, help="the folder of the promoted model")
    sweep(**vars(parser.parse_args()))
