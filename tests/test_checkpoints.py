"""Damage, retention, keys and the stored format, on a disk."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import ISOLATED, TARGETS, eventually, python, train

from prefect_gpusafe import Checkpoint, GPUSafeTaskRunner, StorageError, list_checkpoints
from prefect_gpusafe.checkpoints.retention import surplus

FORMAT_1 = Path(__file__).with_name("stored") / "format-1"


@pytest.fixture
def keyed(cpus, tmp_path):
    """Trains under one checkpoint_key, which is awkward as a path."""
    runner = GPUSafeTaskRunner(storage=tmp_path / "storage")
    return lambda *args, **options: train(*args, runner=runner, checkpoint_key="../night ly/é", **options)


def steps(tmp_path):
    return [checkpoint.step for checkpoint in list_checkpoints(tmp_path / "storage", key="../night ly/é")]


def test_a_later_flow_run_falls_back_over_damaged_checkpoints_with_warnings(keyed, tmp_path):
    keyed("jobs:save_many", [0] * 5)
    fifth, fourth, third, second, _ = (one.path for one in list_checkpoints(tmp_path / "storage"))
    assert fifth.parent.parent == tmp_path / "storage" / "keys"
    (fifth / "state").write_text("short")
    (fourth / "state").write_text("STEP 4 OF RANK 0")
    (third / "state").unlink()
    Path(f"{second}.rank-0.json").write_text('{"format": 1, "st')

    ran = keyed("jobs:save_many", [])
    assert ran.result[0].step == 1
    warnings = "\n".join(record["message"] for record in ran.records if record["level"] == 30)
    for text in ("has 5 bytes, not 16", "fails its checksum", "'state' is missing", "rank-0.json cannot be read"):
        assert text in warnings


def test_retention_keeps_the_last_and_the_best_and_deletes_nothing_of_others(keyed, tmp_path):
    first = keyed("jobs:save_many", [5], False, "sub/state").result[1]
    strangers = [first.path / "notes.txt", first.path.with_name("00000002-theirs") / "file"]
    for file in strangers:
        file.parent.mkdir(exist_ok=True)
        file.write_text("not ours")

    keyed("jobs:save_many", [math.nan, 1, 3, 4, 2], keep_checkpoints=2, keep_best=("score", "min"))
    assert steps(tmp_path) == [6, 5, 3]
    assert all(file.exists() for file in strangers)
    assert not (strangers[0].parent / "sub").exists()
    with pytest.raises(StorageError, match="It was pruned"):
        first.path  # noqa: B018


def test_an_unknown_format_is_refused_and_never_pruned(keyed, tmp_path):
    newest = keyed("jobs:save_many", [0, 0]).result[1]
    marker = Path(f"{newest.uri}.rank-0.json")
    marker.write_text(json.dumps({"format": 2}))
    before = set(tmp_path.rglob("*"))
    ran = keyed("jobs:save_many", [0], keep_checkpoints=1, retries=1)
    assert "in a checkpoint format that this release does not know" in str(ran.error)
    assert not ran.errors
    assert set(tmp_path.rglob("*")) == before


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


def test_a_step_can_be_saved_again_and_a_failed_save_changes_nothing(keyed, tmp_path):
    last = keyed("saves:save_twice_at_one_step").result
    assert [(one.path / "text").read_text() for one in list_checkpoints(tmp_path / "storage")] == ["second", "first"]
    assert not (last.path / "link").is_symlink()
    assert (last.path / "link").read_text() == (TARGETS / "saves.py").read_text()


@pytest.mark.skipif(not ISOLATED, reason="needs namespaces, to mount a small disk")
def test_a_full_or_read_only_disk_is_a_clear_error_that_leaves_older_checkpoints_whole(api, tmp_path):
    code = """if True:
        import subprocess, sys, rig, prefect_gpusafe as safe
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", sys.argv[1]], check=True)
        with safe.GPUSafeTaskRunner():
            runner = safe.GPUSafeTaskRunner(storage=sys.argv[1])
            print(repr(rig.train("saves:fill_the_disk", runner=runner).error))
            subprocess.run(["mount", "-o", "remount,ro", sys.argv[1]], check=True)
            print(repr(rig.train("saves:fill_the_disk", runner=runner).error))
        print([(one.path / "small").read_text() for one in safe.list_checkpoints(sys.argv[1])])
    """
    env = {"PYTHONPATH": f"{TARGETS.parent}:{TARGETS}"}
    full, denied, left = python("-c", code, tmp_path, prefix=["unshare", "-m"], env=env).stdout.splitlines()[-3:]
    assert full.startswith("StorageError(")
    assert "The disk is full" in full
    assert "Access is denied" in denied
    assert left == "['whole']"


def test_a_stored_checkpoint_of_format_1_opens_whole_and_is_resumed_from(cpus, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "moved")
    ran = train("jobs:save_many", [], runner=GPUSafeTaskRunner(storage=tmp_path / "moved"), checkpoint_key="kept")
    last = ran.result[0]
    assert (last.step, repr(last.metrics)) == (7, "{'loss': 0.25, 'spike': inf, 'note': 'é', 'count': 3}")
    files = {str(file.relative_to(last.path)): file.read_text() for file in last.path.rglob("*.txt")}
    assert files == {"shards/0.txt": "rank 0\n", "shards/1.txt": "rank 1\n"}


@given(st.lists(st.floats() | st.just("text")), st.none() | st.integers(1, 4), st.sampled_from([None, "min", "max"]))
def test_retention_never_drops_the_newest_or_the_best(scores, last, mode):
    checkpoints = [Checkpoint(-age, f"/{age}", {"score": score}) for age, score in enumerate(scores)]
    doomed = surplus(checkpoints, last, mode and ("score", mode))
    kept = [one for one in checkpoints if one not in doomed]
    assert kept[: last or 1] == checkpoints[: last or 1]
    assert len(kept) <= (last or 1) + 1 if last or mode else not doomed
    numbers = [score for score in scores if score != "text" and not math.isnan(score)]
    if mode and numbers:
        assert {"min": min, "max": max}[mode](numbers) in [one.metrics["score"] for one in kept]
