"""Keys and failing disks, through flows."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import ISOLATED, SUPPORT, TARGETS, eventually, python

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner, list_checkpoints


@pytest.fixture
def keyed(cpus, tmp_path):
    """Trains under one checkpoint_key, which is awkward as a path."""
    runner = GPUSafeTaskRunner(storage=tmp_path / "storage")
    return lambda *args, **options: train(*args, runner=runner, checkpoint_key="../night ly/é", **options)


def steps(tmp_path):
    return [checkpoint.step for checkpoint in list_checkpoints(tmp_path / "storage", key="../night ly/é")]


@pytest.mark.long
def test_two_live_runs_with_one_key_do_not_damage_each_other(keyed, tmp_path):
    def save(name, *numbers):
        for step in numbers:
            (tmp_path / f"{name}-{step}").touch()
            eventually((tmp_path / f"{name}-{step}-done").exists)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(keyed, "saves:take_turns", "a", tmp_path, keep_checkpoints=1)
        save("a", 1)
        second = pool.submit(keyed, "saves:take_turns", "b", tmp_path, keep_checkpoints=None)
        save("b", 2)
        save("a", 2, 3, 4)  # alone, it would prune step 1, from which the other resumed
        (tmp_path / "b-end").touch()
        resumed_from, of_second = second.result().result
        (tmp_path / "a-end").touch()
        of_first = first.result().result[1]
    assert resumed_from == "a"
    assert [(one.step, (one.path / "by").read_text()) for one in (of_first, of_second)] == [(4, "a"), (2, "b")]
    assert sorted(steps(tmp_path)) == [2, 4]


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
