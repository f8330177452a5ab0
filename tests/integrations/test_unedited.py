"""`integration` makes code resume that nobody has edited, and callbacks end a fit when they are asked to finish."""

import re

import pytest
from local import run_script, train
from processes import TARGETS

from prefect_gpusafe import FOLDER
from prefect_gpusafe.controller.events import Launching
from prefect_gpusafe.controller.requests import Requests


def test_a_trainer_script_resumes(tmp_path):
    options = {"integration": "huggingface", "retries": 1}
    calm, killed = (
        run_script(TARGETS / "unedited_trainer.py", FOLDER / "out", *more, **options) for more in ([], ["--die"])
    )
    [weights] = re.findall("weights .*", calm.logs)
    assert weights in killed.logs
    assert killed.resumed == {2: 4}


@pytest.mark.long
def test_a_lightning_function_uses_all_ranks_and_resumes(tmp_path):
    options = {
        "integration": "lightning",
        "retries": 1,
        "workers": 2,
        "preload": ["pytorch_lightning", "torch._dynamo"],
    }
    weights, ranks, steps = train("unedited_lightning:train", tmp_path, **options).result
    assert (ranks, steps) == (2, 9)
    assert train("unedited_lightning:train", tmp_path, kwargs={"die_at": 7}, **options).result == (weights, 2, 3)


@pytest.mark.parametrize("framework", ["trainer_fits", "lightning_fits"])
def test_a_fit_that_is_asked_to_finish_returns_and_has_saved_its_last_step(tmp_path, framework):
    requests = Requests()

    def stop_at_launch(event, controller):
        if isinstance(event, Launching):
            requests.finish.set()

    ran = train(f"{framework}:train", tmp_path, [], [0], requests=requests, sink=stop_at_launch)
    assert ran.result[0][0][1] == ran.kept[0].step == 1
