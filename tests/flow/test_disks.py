"""Failing disks, through flows."""

import pytest
from processes import ISOLATED, SUPPORT, TARGETS, python


@pytest.mark.skipif(not ISOLATED, reason="needs namespaces, to mount a small disk")
@pytest.mark.long
def test_a_full_or_read_only_disk_is_a_clear_error_that_leaves_older_checkpoints_whole(api, tmp_path):
    code = """if True:
        import subprocess, sys, flows, prefect_gpusafe as safe
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", sys.argv[1]], check=True)
        with safe.GPUSafeTaskRunner():
            runner = safe.GPUSafeTaskRunner(storage=sys.argv[1])
            print(repr(flows.train("saves:fill_the_disk", runner=runner).error))
            subprocess.run(["mount", "-o", "remount,ro", sys.argv[1]], check=True)
            print(repr(flows.train("saves:fill_the_disk", runner=runner).error))
        print([(one.path / "small").read_text() for one in safe.list_checkpoints(sys.argv[1])])
    """
    env = {"PYTHONPATH": f"{SUPPORT}:{TARGETS}"}
    full, denied, left = python("-c", code, tmp_path, prefix=["unshare", "-m"], env=env).stdout.splitlines()[-3:]
    assert full.startswith("StorageError(")
    assert "The disk is full" in full
    assert "Access is denied" in denied
    assert left == "['whole']"
