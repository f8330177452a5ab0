"""Ranks save checkpoints."""

import pytest
from local import train
from processes import TARGETS

from prefect_gpusafe import StorageError
from prefect_gpusafe.checkpoints.checkpoint import reference_to


def test_a_step_can_be_saved_again_and_a_failed_save_changes_nothing():
    ran = train("saves:save_twice_at_one_step")
    last = ran.result
    assert [(one.path / "text").read_text() for one in map(reference_to, ran.kept)] == ["second", "first"]
    assert not (last.path / "link").is_symlink()
    assert (last.path / "link").read_text() == (TARGETS / "saves.py").read_text()


@pytest.mark.slow
def test_ranks_that_overwrite_each_other_in_a_sharded_save_are_told():
    error = train("jobs:save_many", [1], True, workers=2).error
    assert isinstance(error, StorageError)
    assert "Several ranks wrote 'state'" in str(error)
