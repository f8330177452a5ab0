"""Whatever happens in a key's folder, the last good checkpoint survives, and is the one that is resumed."""

import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from saved import FakeRun

from prefect_gpusafe import StorageError
from prefect_gpusafe.checkpoints import catalog, damage
from prefect_gpusafe.checkpoints.lease import live_leases

pytestmark = pytest.mark.slow

RUNS = st.sampled_from("ab")
SETTINGS = settings(max_examples=40, stateful_step_count=25)


class KeyFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = tempfile.mkdtemp()
        self.folder = Path(self.root, "keys", "nightly")
        self.runs = {}
        self.sees = {}  # for each run, the checkpoints that it found at its start or saved itself
        self.good = []  # in the order of saving, without the damaged and the pruned
        self.step = 0

    def teardown(self):
        for run in self.runs.values():
            run.manager.close(None)
        shutil.rmtree(self.root)

    def running(self, name):
        """A key has one run at a time. If all its checkpoints are damaged, a person clears it."""
        if name not in self.runs:
            self.end("a" if name == "b" else "b")
            try:
                self.runs[name] = FakeRun(self.folder, keep_last=1)
                self.runs[name].begin()
            except StorageError:
                assert not self.good
                self.end(name)
                shutil.rmtree(self.folder)
                self.runs[name] = FakeRun(self.folder, keep_last=1)
                self.runs[name].begin()
            self.sees[name] = set(self.good)
            assert [Path(saved.uri) for saved in [self.runs[name].attempt.resume] if saved] == self.good[-1:]
        return self.runs[name]

    def settle(self):
        """Lets the pruning finish."""
        for run in self.runs.values():
            run.manager._kept.prune()
        self.good = [saved for saved in self.good[:-1] if saved.exists()] + self.good[-1:]

    @rule(name=RUNS)
    def restart(self, name):
        if name not in self.runs:
            self.running(name)
            return
        expected = [saved for saved in self.good if saved in self.sees[name]][-1:]
        try:
            resumed = self.runs[name].begin()
        except StorageError:
            assert not expected
            self.end(name)
        else:
            assert [Path(saved.uri) for saved in [resumed] if saved] == expected

    @rule(name=RUNS)
    def end(self, name):
        if name in self.runs:
            self.runs.pop(name).manager.close(None)
            self.settle()

    @rule(name=RUNS, writers=st.sampled_from([1, 2]), clock_error=st.sampled_from([-5, 0, 5]))
    def save(self, name, writers, clock_error):
        run, self.step = self.running(name), self.step + 1
        with mock.patch("time.time", lambda real=time.time: real() + clock_error):
            self.good.append(run.save(self.step, writers=writers))
        self.sees[name].add(self.good[-1])
        self.settle()

    @rule(name=RUNS)
    def save_cut_short(self, name):
        self.running(name).save(self.step, writers=2, finished=1)

    @rule(name=RUNS)
    def save_nothing(self, name):
        with pytest.raises(StorageError, match="would hold no file"):
            self.running(name).save(self.step, {}, writers=2)

    @rule(name=RUNS)
    def save_and_rot_before_the_pruning(self, name):
        self.running(name).save(self.step, before_record=rot)
        self.settle()

    @rule(age=st.integers(1, 2), how=st.sampled_from(["rot", "shorten", "remove"]))
    def damage(self, age, how):
        if len(self.good) >= age:
            saved = self.good.pop(-age)
            {"rot": rot, "shorten": lambda directory: os.truncate(directory / "state-0", 1), "remove": shutil.rmtree}[
                how
            ](saved)

    @rule()
    def prune_by_command(self):
        if not live_leases(str(self.folder)):
            catalog.delete(catalog.prunable(str(self.folder), 1, -1, None))
            self.settle()

    @invariant()
    def the_last_good_checkpoint_is_listed_first(self):
        assert [Path(saved.uri) for saved in catalog.newest_first([str(self.folder)])][:1] == self.good[-1:]


def rot(saved):
    """The size stays."""
    (saved / "state-0").write_text((saved / "state-0").read_text().upper())


def test_the_last_good_checkpoint_always_survives_and_is_resumed():
    run_state_machine_as_test(KeyFolder, settings=SETTINGS)


def test_that_fails_if_checksums_are_not_read(monkeypatch):
    monkeypatch.setattr(damage, "by_checksums", lambda *_: None)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(
            KeyFolder, settings=settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
        )
