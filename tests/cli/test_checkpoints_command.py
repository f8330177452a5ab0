"""Listing and pruning the checkpoints of earlier runs."""

import json
import time
from pathlib import Path

import pytest
from prefect import flow
from prefect.runtime import flow_run
from typer.testing import CliRunner

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task, list_checkpoints
from prefect_gpusafe.cli.__main__ import app


def command(*arguments):
    return CliRunner().invoke(app, ["checkpoints", *map(str, arguments)])


def listed(*arguments):
    result = command(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return [(row["step"], row["metrics"]["score"]) for row in json.loads(result.stdout)]


def test_a_later_run_starts_warm_from_the_best_and_the_command_lists_and_prunes(cpus, project, tmp_path, monkeypatch):
    storage = tmp_path / "storage"
    monkeypatch.setenv("PREFECT_GPUSAFE_STORAGE", str(storage))
    body = "start and (start.path / 'state').read_text(), jobs.save_many(scores)"
    project("warm.py", f"import jobs\ndef work(scores, start): return {body}")

    @flow(task_runner=GPUSafeTaskRunner())
    def night(scores):
        best = min(list_checkpoints(task="work"), key=lambda saved: saved.metrics["score"], default=None)
        start, (resumed, _) = gpu_task("warm:work", gpus_per_worker=0)(scores, best)
        return start, resumed, flow_run.id

    *nothing, first = night([3, 1, 2])
    assert nothing == [None, None]
    assert night([5, float("inf")])[:2] == ("step 2 of rank 0", None)
    assert [saved.step for saved in list_checkpoints(flow_run_id=first)] == [3, 2, 1]
    assert list_checkpoints(task="wor") == list_checkpoints(tmp_path / "nowhere") == []

    assert listed() == [(2, "Infinity"), (1, 5), (3, 2), (2, 1), (1, 3)]
    assert "score=inf" in command().stdout
    assert listed("prune", "--older-than", 1) == []
    assert sorted(listed("prune", "--keep", 1, "--dry-run")) == [(1, 3), (1, 5), (2, 1)]
    assert listed("prune", "--keep", 1, "--keep-best", "score:min") == [(1, 3)]

    claim = Path(list_checkpoints()[0].uri).with_name("claim-0123456789ab")
    claim.write_text(str(int(time.time() + 60)))  # as a live run leaves it
    assert listed("prune", "--keep", 0) == [(3, 2), (2, 1)]
    assert listed() == [(2, "Infinity"), (1, 5)]
    assert not (storage / first).exists()


@pytest.mark.parametrize("arguments", [["prune"], ["list", "--keep", 1], ["prune", "--keep", 1, "--keep-best", "loss"]])
def test_an_unclear_prune_is_refused(arguments):
    assert command(*arguments).exit_code == 2


def test_the_storage_can_be_set_in_prefect_toml(project, tmp_path):
    project("prefect.toml", f'[gpusafe]\nstorage = "{tmp_path}/from toml"')
    assert command().stdout == f"Found 0 checkpoints in {tmp_path}/from toml\n"
