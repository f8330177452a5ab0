"""What works under plain Python or torchrun works in a rank."""

import errno
import re
from pathlib import Path

import pytest
from local import run_script, train
from processes import BIN, TARGETS, python, unused_port

from prefect_gpusafe import StorageError

pytestmark = pytest.mark.slow
SCRIPT = TARGETS / "platforms.py"


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_sigterm_ends_a_child_of_a_loaders_worker_and_the_loader_ends_a_stuck_worker(context):
    assert train("platforms:ends_its_decoder_and_its_stuck_worker", context).result == (-15, 0)


@pytest.mark.long
def test_under_forkserver_sigterm_to_all_processes_still_gets_a_last_save():
    assert train("platforms:sigterm_under_forkserver").result == 16


def test_a_script_may_set_its_own_port():
    ran = run_script(SCRIPT, "port", str(unused_port()), workers=2)
    assert (ran.result, ran.logs.count("the sum is 2"), ran.kept[0].step) == (None, 2, 1)


@pytest.mark.long
def test_so_may_the_processes_that_it_spawns():
    ran = run_script(SCRIPT, "spawn", str(unused_port()))
    assert (ran.result, ran.logs.count("the sum is 3")) == (None, 3)


@pytest.mark.long
def test_under_plain_torchrun_a_sharded_checkpoint_becomes_whole(tmp_path):
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={unused_port()}"
    done = python(BIN / "torchrun", *options, SCRIPT, "save", env={"TMPDIR": str(tmp_path)})
    assert len(re.findall("files: shard-0 shard-1", done.stdout)) == 2


def test_a_mount_that_cannot_rename_is_found_before_the_training(tmp_path, monkeypatch):
    def cannot_rename(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "replace", cannot_rename)
    with pytest.raises(StorageError, match=r"cannot rename.*give its URL"):
        train("jobs:touch", tmp_path / "ran", folder=tmp_path / "bucket")
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []
