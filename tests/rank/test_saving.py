"""Ranks save checkpoints."""

import pytest
from local import train
from processes import TARGETS
from tables import rows

from prefect_gpusafe import PayloadError, StorageError
from prefect_gpusafe.checkpoints.checkpoint import reference_to
from prefect_gpusafe.controller.events import CheckpointPassedOver
from prefect_gpusafe.protocol.messages import Reports


def test_a_step_can_be_saved_again_and_a_failed_save_changes_nothing():
    ran = train("saves:save_twice_at_one_step")
    last = ran.result
    assert [(saved.path / "text").read_text() for saved in map(reference_to, ran.kept)] == ["second", "first"]
    assert not (last.path / "link").is_symlink()
    assert (last.path / "link").read_text() == (TARGETS / "saves.py").read_text()


@pytest.mark.slow
def test_ranks_that_overwrite_each_other_in_a_sharded_save_are_told():
    error = train("jobs:save_many", kwargs={"scores": [1], "sharded": True}, workers=2).error
    assert isinstance(error, StorageError)
    assert "Several ranks wrote 'state'" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_save_of_no_file_is_refused_and_the_one_before_it_stays(sharded, tmp_path):
    ran = train("saves:save_nothing", sharded, workers=2, keep_checkpoints=1, retries=1, folder=tmp_path)
    assert isinstance(ran.error, StorageError)
    assert "step 2 would hold no file" in str(ran.error)
    assert {path.name[:8] for path in tmp_path.iterdir()} == {"00000001"}


@pytest.mark.slow
def test_a_large_file_is_verified_and_the_artifact_says_whether_a_checkpoint_was_opened():
    ran = train("saves:rot_then_ignore", retries=2)
    assert ran.result.step == 1
    assert {"checksum" in event.reason for event in ran.of_kind(CheckpointPassedOver)} == {True}
    assert ran.resumed == {2: 1}
    assert [row["Resumed from"] for row in rows(ran.artifacts["attempts"])] == ["-", "step 1", "-"]
    assert "offered and never opened in attempt 3." in ran.artifacts["attempts"]


@pytest.mark.slow
def test_an_older_runs_files_on_another_node_are_not_adopted(tmp_path):
    for name in ("0/rng-1", "1/model", "1/optimizer"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("old")
    ran = train("saves:adopt_from_own_disk", tmp_path, workers=2)
    assert ran.result == dict.fromkeys(["model", "rng-0", "rng-1"], "new")
    assert "on other nodes: optimizer" in ran.logs


@pytest.mark.slow
def test_rank_0s_shard_alone_is_neither_saved_nor_returned():
    ran = train("with_dcp:mishandle_shards", workers=2)
    refused = {(event.rank, step) for event in ran.of_kind(Reports) for step, *_ in event.items}
    assert refused >= {(0, 1), (0, 2), (1, 2)}, "Rank 0 cannot pickle its shard, and rank 1's file would be dropped."
    assert not ran.kept
    assert isinstance(ran.error, PayloadError)
    assert "full_tensor()" in str(ran.error)


@pytest.mark.slow
def test_a_distributed_checkpoint_that_rank_0_writes_alone_is_whole():
    assert train("with_dcp:save_alone", workers=2).result == [0.0, 1.0, 2.0]
