"""What is resumed, and what is pruned."""

import json
import math
import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved import FakeRun

from prefect_gpusafe import Checkpoint, StorageError
from prefect_gpusafe.checkpoints.catalog import newest_first, prunable
from prefect_gpusafe.checkpoints.lease import Lease, live_leases
from prefect_gpusafe.checkpoints.retention import surplus


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "call"


def steps_in(folder):
    return [stored.step for stored in newest_first([str(folder)])]


DAMAGE = {
    "has 5 bytes, not 6": lambda saved: (saved / "state-0").write_text("short"),
    "fails its checksum": lambda saved: (saved / "state-0").write_text("STEP 2"),
    "'state-0' is missing": lambda saved: (saved / "state-0").unlink(),
    "rank-0.json cannot be read": lambda saved: Path(f"{saved}.rank-0.json").write_text('{"format": 1, "st'),
}


@pytest.mark.parametrize("warning", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(folder, warning):
    with FakeRun(folder) as run:
        run.save(1)
        DAMAGE[warning](run.save(2))
    with FakeRun(folder) as later:
        assert later.attempt.resume.step == 1
    assert [warning in text for text in later.warnings] == [True]


def test_a_save_that_only_some_ranks_finished_is_not_resumed_and_is_removed_at_the_end(folder):
    with FakeRun(folder) as run:
        whole = run.save(1, writers=2)
        run.save(2, writers=2, finished=1)
        assert run.begin().step == 1
    assert {path.name.partition(".")[0] for path in folder.iterdir()} == {whole.name}


def test_the_last_save_is_the_newest_whatever_its_step(folder):
    with FakeRun(folder) as run:
        run.save(9)
        run.save(3)
        assert run.begin().step == 3


def test_retention_keeps_the_last_and_the_best_and_deletes_nothing_of_others(folder):
    with FakeRun(folder) as run:
        first = run.save(1, {"sub/state": "x"}, score=5)
    strangers = [first / "notes.txt", first.with_name("00000002-theirs") / "file"]
    for file in strangers:
        file.parent.mkdir(exist_ok=True)
        file.write_text("not ours")

    with FakeRun(folder, keep_last=2, keep_best=("score", "min")) as run:
        for step, score in enumerate([math.nan, 1, 3, 4, 2], 2):
            run.save(step, score=score)
    assert steps_in(folder) == [6, 5, 3]
    assert all(file.exists() for file in strangers)
    assert not (first / "sub").exists()
    with pytest.raises(StorageError, match="It was pruned"):
        Checkpoint(1, str(first)).path  # noqa: B018


def test_an_unknown_format_is_refused_for_good_and_never_pruned(folder):
    with FakeRun(folder) as run:
        run.save(1)
        Path(f"{run.save(2)}.rank-0.json").write_text(json.dumps({"format": 99}))
    before = set(folder.rglob("*"))
    later = FakeRun(folder, keep_last=1)
    with pytest.raises(StorageError, match="in a checkpoint format that this release does not know") as caught:
        later.begin()
    later.manager.close(None)
    assert not caught.value.retryable
    assert set(folder.rglob("*")) == before


def test_a_lease_lasts_as_long_as_its_run_or_lapses(folder, shorten):
    with FakeRun(folder):
        assert len(live_leases(str(folder))) == 1
    assert live_leases(str(folder)) == []
    shorten(lease=0)
    with FakeRun(folder):
        assert live_leases(str(folder)) == []


@pytest.mark.parametrize("seconds", [300, 0])
def test_a_later_try_removes_the_lease_of_a_killed_one_so_that_its_folder_can_be_pruned(folder, shorten, seconds):
    shorten(lease=seconds)
    killed, other, rerun = (Lease(str(folder), holder) for holder in [("a", 1), ("b", 1), ("a", 2)])
    assert all(lease.acquire() for lease in (killed, other, rerun))
    rerun.release()
    assert list(map(str, folder.iterdir())) == [other.uri]
    killed.release(), other.release()


def stored_at(age, metrics, *, serves_a_retry=True, is_timed=False):
    first = SimpleNamespace(resize="exact", is_timed=is_timed, label=None)
    return SimpleNamespace(serves_a_retry=serves_a_retry, uri=f"/{age}", fit_id=0, metrics=metrics, first=first)


def test_by_default_only_the_newest_8_timed_saves_stay_beside_all_that_the_code_asked_for():
    checkpoints = [stored_at(age, {}, is_timed=age % 2 == 1) for age in range(20)]
    assert [saved.uri for saved in surplus(checkpoints, None, None)] == ["/17", "/19"]


@given(st.lists(st.floats() | st.just("text")), st.none() | st.integers(1, 4), st.sampled_from([None, "min", "max"]))
def test_retention_never_drops_the_newest_or_the_best(scores, last, mode):
    checkpoints = [stored_at(age, {"score": score}) for age, score in enumerate(scores)]
    unwanted = surplus(checkpoints, last, mode and ("score", mode))
    kept = [saved for saved in checkpoints if saved not in unwanted]
    assert kept[: last or 1] == checkpoints[: last or 1]
    numbers = [score for score in scores if score != "text" and not math.isnan(score)]
    if last or mode:
        assert len(kept) <= (last or 1) + 1 or (mode and not numbers)
    else:
        assert not unwanted
    if mode and numbers:
        assert {"min": min, "max": max}[mode](numbers) in [saved.metrics["score"] for saved in kept]


LARGE = {"model": "w" * (40 << 20)}


def flip_a_byte(file):
    """As a failing disk would: the size and the times stay."""
    before = file.stat()
    with open(file, "r+b") as opened:
        opened.seek(before.st_size // 2)
        opened.write(b"!")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_large_file_is_verified_before_it_is_resumed_opened_or_kept_in_favour_of_another(folder):
    with FakeRun(folder) as run:
        run.save(1, {"model": "w"})
        run.save(2, {"model": "w"})
        damaged = run.save(3, LARGE)
    assert Checkpoint(3, str(damaged)).path == damaged
    flip_a_byte(damaged / "model")
    assert steps_in(folder) == [3, 2, 1], "a listing does not read it"
    with pytest.raises(StorageError, match="'model' fails its checksum"):
        Checkpoint(3, str(damaged)).path  # noqa: B018
    assert [stored.step for stored in prunable(str(folder), 1, 0, None)] == [1]
    with FakeRun(folder, keep_last=1) as later:
        assert later.attempt.resume.step == 2
    (damaged / "model").touch()
    assert steps_in(folder) == [2], "unless it was modified"


def test_a_marker_with_a_null_checksum_is_resumed(folder):
    with FakeRun(folder) as run:
        marker = Path(f"{run.save(1)}.rank-0.json")
    fields = json.loads(marker.read_text())
    fields["files"]["state-0"]["crc32"] = None
    marker.write_text(json.dumps({name: fields[name] for name in fields.keys() - {"line", "call", "order"}}))
    with FakeRun(folder) as later:
        assert (later.attempt.resume.path / "state-0").read_text() == "step 1"


def test_a_damaged_best_checkpoint_does_not_push_out_the_next_best(folder):
    with FakeRun(folder) as run:
        flip_a_byte(run.save(1, score=1) / "state-0")
        run.save(2, score=2)
        run.save(3, score=3)
    with FakeRun(folder, keep_best=("score", "min")) as run:
        run.save(4, score=4)
    assert steps_in(folder) == [4, 2]
    assert len(run.warnings) == 1


def test_pruning_by_age_keeps_an_old_checkpoint_if_the_younger_ones_are_damaged(folder, monkeypatch):
    with FakeRun(folder) as run:
        with monkeypatch.context() as past:
            past.setattr(time, "time", lambda: 1e9)
            run.save(1)
            run.save(2)
        young = run.save(3)
    assert [stored.step for stored in prunable(str(folder), 0, 30, None)] == [2, 1]
    flip_a_byte(young / "state-0")
    assert [stored.step for stored in prunable(str(folder), 0, 30, None)] == [1]


def test_each_fit_is_resumed_and_pruned_by_itself(folder):
    with FakeRun(folder, keep_last=1) as run:
        for fit_id, step in ((1, 4), (1, 8), (2, 2), (2, 3)):
            run.save(step, fit_id=fit_id)
        run.begin()
        assert [(fit_id, offer.checkpoint.step) for fit_id, offer in run.attempt.offered.items()] == [(2, 3), (1, 8)]
    assert steps_in(folder) == [3, 8]


def test_a_checkpoint_far_smaller_than_the_one_before_gets_one_warning(folder):
    with FakeRun(folder) as run:
        for step, size in enumerate([1000, 900, 10, 1000, 10]):
            run.save(step, {"model": "w" * size})
    [warning] = run.warnings
    assert {"2", "10", "900"} <= set(re.findall(r"\d+", warning))


def test_a_run_whose_checkpoints_vanish_does_not_start_again_and_goes_on_when_they_are_back(folder):
    with FakeRun(folder) as run:
        run.save(1)
        away = folder.rename(f"{folder}.away")
        for _ in range(2):
            with pytest.raises(StorageError, match="none is there now"):
                run.begin()
        with pytest.raises(StorageError, match="none is there now"):
            FakeRun(folder, had_checkpoints=lambda: True)
        away.rename(folder)
        assert run.begin().step == 1


def test_retention_keeps_what_a_resume_needs_unless_nothing_is_to_be_kept():
    newest, resumable, oldest = checkpoints = [stored_at(age, {}, serves_a_retry=age > 0) for age in range(3)]
    assert surplus(checkpoints, 1, None) == [oldest]
    assert surplus(checkpoints, 0, None) == [newest, resumable, oldest]


def test_a_key_has_one_lease_which_a_later_try_of_the_same_flow_run_takes_over_at_once(tmp_path):
    folder = str(tmp_path / "keys" / "nightly")
    first, sibling, other, rerun = (Lease(folder, holder) for holder in [("a", 1), ("a", 1), ("b", 1), ("a", 2)])
    assert [holder.acquire() for holder in (first, sibling, other, rerun, other)] == [True, False, False, True, False]
    first.release(), rerun.release()
    assert other.acquire()
    other.release()
