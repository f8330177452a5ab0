"""Rehearsals, the check for NaN and new settings hold for the Trainer and Lightning too."""

import math
import os
import re

import pytest
from local import rehearse, train
from processes import TARGETS

from prefect_gpusafe import FOLDER
from prefect_gpusafe.controller import events
from prefect_gpusafe.task.targets import ScriptTarget

pytestmark = pytest.mark.long

FITS = {
    "trainer": {"integration": "huggingface", "preload": "transformers.trainer"},
    "lightning_fit": {"integration": "lightning", "preload": ["lightning.pytorch", "torch._dynamo"]},
}
SAVING_OFTEN = {"trainer": {"save_steps": 2, "save_total_limit": 1}, "lightning_fit": {"enable_checkpointing": True}}
MORE_EPOCHS = {"trainer": {"num_train_epochs": 3}, "lightning_fit": {"max_epochs": 3}}
each_framework = pytest.mark.parametrize("fit", FITS)


@each_framework
def test_a_correct_fit_is_rehearsed_as_the_same_and_its_own_folder_is_left_alone(tmp_path, fit):
    (tmp_path / "checkpoint-1").mkdir()
    kwargs = {"noise": 0.2} | SAVING_OFTEN[fit]
    rehearsal, _ = rehearse(f"framework_cases:{fit}", tmp_path, kwargs=kwargs, **FITS[fit])
    assert (rehearsal.same, rehearsal.doubts, rehearsal.steps, rehearsal.restarts) == (True, [], 20, 3), rehearsal
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "seen"]


@each_framework
def test_a_rehearsal_finds_state_that_a_fit_does_not_keep(tmp_path, fit):
    rehearsal, _ = rehearse(f"framework_cases:{fit}", tmp_path, env={"UNKEPT_COUNTER": 1}, **FITS[fit])
    assert re.match("Step 4, the first after .*: the state of model differs on rank 0", rehearsal.differences[0])


@pytest.mark.timeout(600)
def test_a_script_is_rehearsed_without_an_edit():
    script = ScriptTarget.of(TARGETS / "unedited_trainer.py")
    rehearsal, seen = rehearse(script, str(FOLDER / "out"), steps=6, integration="huggingface")
    assert (rehearsal.same, rehearsal.doubts, rehearsal.restarts) == (True, [], 3), rehearsal
    assert not any("weights" in getattr(event, "text", "") for event in seen), "the line after train() has not run"


@each_framework
def test_a_fit_saves_no_nan_and_fails_at_the_step_or_passes_over_it(tmp_path, fit):
    options = {"env": {"BAD_SAMPLE": 7}, **FITS[fit]}
    failed = train(f"framework_cases:{fit}", tmp_path, **options)
    step = (tmp_path / "seen").read_text().split().index("7") // 4 + 1
    assert str(failed.error).startswith(f"Step {step} has made model.net.0.weight NaN")
    assert failed.kept == []
    skipped = train(f"framework_cases:{fit}", tmp_path, on_nan="skip", **options)
    assert (skipped.bad_steps[0], len(skipped.bad_steps)) == ((step,), 2), "once in each epoch"
    [(steps, weights, _)] = skipped.result
    assert (steps, all(map(math.isfinite, weights))) == (24, True)


@each_framework
def test_a_fit_under_a_key_goes_on_at_the_codes_new_rate_and_is_not_given_to_another_call(tmp_path, fit):
    def call(**kwargs):
        return train(f"framework_cases:{fit}", tmp_path, kwargs=kwargs, folder=tmp_path / "keys" / "a", **FITS[fit])

    [(_, weights, _)] = call(learning_rate=0.1).result
    assert "has trained nothing" in str(call(learning_rate=0.2).error)
    [(steps, unchanged, _)] = call(learning_rate=0.0, **MORE_EPOCHS[fit]).result
    assert (steps, unchanged) == (36, weights)
    [(steps, changed, _)] = call(learning_rate=0.1, **dict.fromkeys(MORE_EPOCHS[fit], 4)).result
    assert (steps, changed != weights) == (48, True)


@each_framework
def test_the_redone_steps_of_a_fit_are_compared(tmp_path, fit):
    kwargs = {"noise": 0.2, "kill_at": 15} | ({"save_steps": 12} if fit == "trainer" else {})
    options = {"kwargs": kwargs, "retries": 1, **FITS[fit]}
    agreeing = train(f"framework_cases:{fit}", tmp_path, **options)
    assert ([event.step for event in agreeing.of_kind(events.ResumeAgrees)], agreeing.failure) == ([13], None)
    differing = train(f"framework_cases:{fit}", tmp_path, env={"UNKEPT_COUNTER": 1}, **options)
    assert "step 13 of rank 0 differs" in str(differing.error)
