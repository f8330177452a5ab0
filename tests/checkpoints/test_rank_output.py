"""The ranks' whole output in the storage."""

import json
import time

import pytest
from local import train

from prefect_gpusafe import StorageError
from prefect_gpusafe.checkpoints import catalog, rank_output
from prefect_gpusafe.checkpoints.lease import Lease
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.checkpoints.rank_output import About, OutputWriter
from prefect_gpusafe.controller.training import KeptOutput
from prefect_gpusafe.protocol.board import Board

ORIGIN = About("keys/night", "0123456789ab", "node")


@pytest.fixture
def small(monkeypatch):
    """Five lines of ten bytes fill a chunk, and three chunks stay at each end."""
    monkeypatch.setattr(rank_output, "CHUNK_BYTES", 50)
    monkeypatch.setattr(rank_output, "KEPT_CHUNKS", 3)


@pytest.mark.parametrize("stores_every", [1, 7, 1000])
def test_past_the_limit_the_start_and_the_end_are_kept(small, tmp_path, stores_every):
    writer, lines = OutputWriter(str(tmp_path), ORIGIN), [f"{number:09}\n" for number in range(200)]
    for number, line in enumerate(lines, 1):
        writer.add(line)
        if number % stores_every == 0:
            writer.store()
    writer.store(is_final=True)
    kept = "".join(rank_output.read(str(tmp_path))).splitlines(keepends=True)
    assert (kept[:15], kept[16:]) == (lines[:15], lines[-15:])
    assert "left out here" in kept[15]
    assert len(list(tmp_path.glob("*.log"))) == 6


def test_what_the_storage_has_refused_is_written_the_next_time(small, tmp_path):
    (blocked := tmp_path / "folder").touch()
    writer = OutputWriter(str(blocked), ORIGIN)
    writer.add("first\n")
    with pytest.raises(StorageError):
        writer.store()
    blocked.unlink()
    writer.add("second\n")
    writer.store()
    assert list(rank_output.read(str(blocked))) == ["first\nsecond\n"]


@pytest.mark.slow
def test_output_is_pruned_with_the_last_of_its_checkpoints_and_never_under_a_live_run(tmp_path):
    root, folder = str(tmp_path), str(tmp_path / "keys" / "night")
    train("jobs:save_many", [1, 2], folder=folder)
    newest, oldest = scan(folder).stored
    writer = OutputWriter(f"{root}/logs/id/attempt-1/rank-0", About("keys/night", newest.name.split("-")[1], "node"))
    writer.add("text\n")
    writer.store()

    def pruned(gone, key=None, days=0):
        return bool(catalog.prunable_output(root, (None, None, key), days, gone))

    both = [newest, oldest]
    assert [pruned([oldest]), pruned(both, key="nigh"), pruned(both, days=1)] == [False] * 3
    assert [pruned(both), pruned(both, key="night")] == [True] * 2
    (lease := Lease(folder)).acquire()
    assert not pruned(both)
    lease.release()


@pytest.mark.slow
def test_a_training_outlives_the_process_that_keeps_its_output(tmp_path):
    ran = train("on_call:outlives_its_keeper", output=KeptOutput(str(tmp_path), "storage"))
    assert ran.result == "done"
    assert ran.warnings_about("output", "storage") == 1
    assert "still training" in ran.logs


def test_a_flow_on_another_machine_is_first_shown_as_silent_and_then_forgotten(tmp_path):
    board = Board.in_home(tmp_path)
    board.show("flow", [{"state": "running"}])
    [file] = tmp_path.rglob("flow.json")
    entry = json.loads(file.read_text())
    entry["process"] |= {"where": "elsewhere"}

    def states_after(seconds):
        board.flows.put("flow", entry | {"time": time.time() - seconds})
        return [gang["state"] for gang in board.gangs()]

    assert [states_after(seconds) for seconds in (0, 60, 3600)] == [["running"], ["unknown"], []]
    assert not file.exists()
