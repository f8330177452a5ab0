"""Starting from a chosen checkpoint."""

import shutil
from pathlib import Path

import local
import pytest
from prefect import flow
from sim import Machine, needs_sim

from prefect_gpusafe import GPUSafeTaskRunner, StorageError, gpu_task, list_checkpoints
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.task.options import TaskOptions

pytestmark = pytest.mark.slow


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def saved_at(folder, fit, step):
    return next(saved.uri for saved in scan(str(folder)).stored if (saved.fit_id, saved.step) == (fit, step))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("storage") / "keys" / "night"
    return folder, local.train("on_call:two_fits", folder=folder).result[0]


@pytest.fixture
def night(original, tmp_path):
    """A copy of the original's folder."""
    return shutil.copytree(original[0], tmp_path / "keys" / "night")


@needs_sim
@pytest.mark.long
def test_a_flow_goes_on_from_a_chosen_checkpoint_and_after_a_kill_from_its_own(api, tmp_path):
    training = gpu_task("on_call:two_fits", retries=1)

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"))
    def retrain(chosen: str = "", kill_at: int | None = None):
        return training.with_options(resume_from=chosen)(kill_at)

    with Machine(tmp_path, 1).ray():
        totals, _ = retrain()
        before = contents(tmp_path / "storage")
        chosen = next(
            saved for saved in list_checkpoints(tmp_path / "storage") if (saved.metrics["fit"], saved.step) == (2, 2)
        )
        as_listed = chosen.uri.removeprefix(f"{tmp_path}/storage/")
        assert retrain(f" {as_listed}/\n", kill_at=5) == (totals, [(2, 5), (2, 6)])
    assert before.items() <= contents(tmp_path / "storage").items()


def test_under_a_key_the_later_checkpoints_are_neither_resumed_nor_pruned(original, night):
    before, options = contents(night), {"folder": night, "resume_from": saved_at(night, 1, 4), "keep_checkpoints": 1}
    totals, steps = local.train("on_call:two_fits", **options).result
    assert (totals, steps[:3], len(steps)) == (original[1], [(1, 5), (1, 6), (2, 1)], 8)
    assert before.items() <= contents(night).items()
    assert local.train("on_call:two_fits", **options).result == (totals, []), "The next night goes on from its own."


def test_a_damaged_checkpoint_is_refused_and_no_other_is_taken_in_its_place(night):
    file = Path(chosen := saved_at(night, 2, 3), "tensors-0.pt")
    file.write_bytes(file.read_bytes()[::-1])
    ran = local.train("on_call:two_fits", resume_from=chosen, retries=1)
    assert "which is damaged" in str(ran.error)
    assert not ran.errors


def test_a_missing_checkpoint_is_refused_at_once_with_those_beside_it(night):
    with pytest.raises(StorageError, match=r"no whole checkpoint\. The newest beside it are 00000006-"):
        local.train("on_call:two_fits", resume_from=night / "00000003")


def test_a_checkpoint_that_nothing_takes_up_is_never_passed_over_in_silence(night, tmp_path):
    local.train("jobs:save_many", [1], folder=tmp_path / "by-hand")
    refused = local.train("on_call:two_fits", resume_from=saved_at(tmp_path / "by-hand", 0, 1))
    assert "that resume_from names was not saved by resumable()" in str(refused.error)
    assert "has not opened" in str(local.train("jobs:scale", 1, resume_from=saved_at(night, 1, 1)).error)


def test_it_is_part_of_what_makes_two_calls_the_same():
    identities = [
        TaskOptions(resume_from=origin).identity() for origin in (None, " ", "/a/1", Path("/moved/1"), "/a/2")
    ]
    assert [identities.index(identity) for identity in identities] == [0, 0, 2, 2, 4]
    with pytest.raises(ValueError, match="give a Checkpoint, or the folder or URL of one"):
        TaskOptions(resume_from=300)
