"""Hugging Face, Lightning, Accelerate and torch.distributed.checkpoint, for real, on CPU ranks."""

import os
import signal

import pytest
from local import train
from tables import rows

LIGHTNING = "lightning.pytorch", "torch._dynamo"


def history(ran):
    return [(row["Outcome"], row["Resumed from"]) for row in rows(ran.artifacts["attempts"])]


@pytest.mark.long
def test_a_trainer_that_is_killed_and_preempted_ends_with_the_same_weights(tmp_path):
    calm, _ = train(
        "with_huggingface:trainer", tmp_path / "calm", kwargs={"faults": {}}, workers=2, preload="transformers.trainer"
    ).result
    faults = {1: (6, signal.SIGKILL), 2: (6, signal.SIGTERM)}
    ran = train(
        "with_huggingface:trainer", tmp_path / "rough", faults, workers=2, retries=1, preload="transformers.trainer"
    )
    weights, last = ran.result
    assert weights == calm == [calm[0]] * 2
    killed, preempted, finished = history(ran)
    assert (killed, preempted) == (("failed", "-"), ("preempted", "step 4"))
    assert int(finished[1].split()[1]) >= 7
    assert {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= set(os.listdir(last.path))
    assert "loss" in last.metrics
    assert "loss" in [row["Metric"] for row in rows(ran.artifacts["metrics"])]


@pytest.mark.long
def test_accelerate_joins_the_ranks_on_cpu_and_resumes_from_an_adopted_folder(tmp_path):
    processes, weights, files = train(
        "with_huggingface:accelerate", tmp_path, workers=2, retries=1, preload="transformers.trainer"
    ).result
    assert processes == 2
    assert weights == [(tmp_path / "undisturbed").read_text()] * 2
    assert {"random_states_0.pkl", "random_states_1.pkl"} <= set(files)


def test_lightning_commits_each_epoch_reports_its_metrics_and_leaves_no_file_behind(tmp_path):
    ran = train("with_lightning:fit", tmp_path, kwargs={"faults": {}}, workers=2, preload=LIGHTNING)
    assert [stored.step for stored in ran.kept] == [24, 18, 12, 6]
    assert "loss" in [row["Metric"] for row in rows(ran.artifacts["metrics"])]
    assert not list(tmp_path.iterdir())


def test_lightning_is_kept_from_training_separate_copies_or_starting_more_ranks(tmp_path):
    (alone, forking, fabric), unguarded = train(
        "with_lightning:fit_alone", tmp_path, workers=2, preload=LIGHTNING
    ).result
    assert "SingleDeviceStrategy with 1 process" in alone
    assert "that it spawns itself" in forking
    assert fabric.startswith("This Fabric would not train on the task's 2 ranks together")
    assert len(set(unguarded)) == 2


@pytest.mark.long
def test_a_distributed_checkpoint_resumes_with_another_number_of_ranks(tmp_path):
    options = {"folder": tmp_path}
    assert train("with_dcp:add_one", workers=2, **options).result == [1, 2, 3, 4, 5, 6]
    assert train("with_dcp:add_one", workers=3, **options).result == [2, 3, 4, 5, 6, 7]
