"""Pruning earlier runs from Python."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest
from saved import FakeRun

from prefect_gpusafe import StorageError, list_checkpoints, prune_checkpoints


@pytest.fixture
def nights(tmp_path):
    """Night N has saved steps 10 N + 1 and 10 N + 2 for "train". Only the first night has run "other"."""
    (tmp_path / "keys").mkdir()
    with FakeRun(tmp_path / "keys" / "kept") as run:
        run.save(7)
    for night in range(1, 5):
        (of_run := tmp_path / str(uuid.uuid4())).mkdir()
        if night == 1:
            with FakeRun(of_run / f"other-{night:016x}-1") as run:
                run.save(5)
        with FakeRun(of_run / f"train-{night:016x}-1") as run:
            last = [run.save(10 * night + step, loss=step) for step in (1, 2)][-1]
    return last


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"keep_runs": 2}, [5, 7, 31, 32, 41, 42]),
        ({"keep_runs": 2, "keep": 1}, [5, 7, 32, 42]),
        ({"keep_runs": 1, "keep": 1, "keep_best": ("loss", "min")}, [5, 7, 41, 42]),
        ({"keep_runs": 0, "task": "train"}, [5, 7]),
        ({"keep_runs": 0, "older_than": timedelta(hours=1)}, [5, 7, 11, 12, 21, 22, 31, 32, 41, 42]),
    ],
)
def test_each_task_keeps_its_newest_runs_and_a_key_stays(nights, tmp_path, options, left):
    before = set(list_checkpoints(tmp_path))
    planned = prune_checkpoints(tmp_path, dry_run=True, **options)
    assert set(list_checkpoints(tmp_path)) == before
    assert prune_checkpoints(tmp_path, **options) == planned
    assert sorted(saved.step for saved in list_checkpoints(tmp_path)) == left
    assert set(planned) == before - set(list_checkpoints(tmp_path))


def test_a_run_whose_checkpoints_are_damaged_does_not_count_as_kept(nights, tmp_path):
    for file in nights.parent.glob("*/state-0"):
        file.write_text("damaged")
    prune_checkpoints(tmp_path, task="train", keep_runs=1)
    assert [saved.step for saved in list_checkpoints(tmp_path, task="train")] == [32, 31]


@pytest.mark.parametrize("options", [{}, {"keep": -1}, {"key": "kept", "keep_runs": 1}, {"task": " ", "keep": 0}])
def test_an_unclear_call_deletes_nothing(nights, tmp_path, options):
    with pytest.raises((ValueError, StorageError)):
        prune_checkpoints(tmp_path, **options)
    assert len(list_checkpoints(tmp_path)) == 10


def test_a_checkpoint_knows_when_it_was_saved(nights, tmp_path):
    assert timedelta(0) < datetime.now(UTC) - list_checkpoints(tmp_path)[0].created < timedelta(minutes=5)
