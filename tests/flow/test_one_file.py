"""A training function stands in the same file as its flow."""

import sys

import pytest
import ray
from prefect import flow
from prefect.flows import load_flow_from_entrypoint
from processes import python
from sim import Machine, needs_sim, uuid

from prefect_gpusafe import GPUSafeTaskRunner, PayloadError, gpu_task

ONE_FILE = """
import dataclasses
import os

import pydantic
from prefect import flow, task
from prefect_gpusafe import GPUSafeTaskRunner, current_rank, gpu_task

@dataclasses.dataclass
class Config:
    lr: float

class Score(pydantic.BaseModel):
    rank: int
    config: Config

@gpu_task(workers=2, gpus_per_worker=0, results="all", preload=[])
def train(config: Config) -> Score:
    "Trains."
    assert type(config) is Config
    return Score(rank=current_rank().rank, config=config)

@flow(task_runner=GPUSafeTaskRunner())
def nightly():
    scores = train.submit(Config(0.5)).result()
    assert scores == [Score(rank=rank, config=Config(0.5)) for rank in (0, 1)]
    assert {(type(score), type(score.config)) for score in scores} == {(Score, Config)}
    return scores

if __name__ == "__main__":
    print(nightly())
"""
SCORES = "[Score(rank=0, config=Config(lr=0.5)), Score(rank=1, config=Config(lr=0.5))]"

PARSES = """
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("{flag}", dest="value", default="default")
VALUE = parser.parse_known_args()[0].value
"""
USES_WHAT_IT_PARSED = """
from prefect_gpusafe import gpu_task

@gpu_task(gpus_per_worker=0, preload=[])
def train():
    import of_ranks_alone, settings
    return [VALUE, settings.VALUE, of_ranks_alone.VALUE]

if __name__ == "__main__":
    import settings
    print(train())
"""

EAGER = """
import ctypes
import os

from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, current_rank, gpu_task

ctypes.CDLL("libcuda.so.1").cuInit(0)  # locks the mask of whichever process imports this file

@gpu_task
def bare():
    import torch
    return f"GPU-{torch.cuda.get_device_properties(current_rank().device).uuid}", torch.cuda.device_count()

@flow(task_runner=GPUSafeTaskRunner(init_kwargs={"num_gpus": 2}))
def nightly():
    return bare.submit().result()

if __name__ == "__main__":
    print(nightly())
"""


def run(*arguments, **options):
    return python(*arguments, env={"PREFECT_GPUSAFE_ADDRESS": ray.get_runtime_context().gcs_address}, **options)


@pytest.mark.usefixtures("class_cpus")
class TestOnCpu:
    @pytest.mark.parametrize(
        "command", [["my flows/night-1.py"], pytest.param(["-m", "package.night"], marks=pytest.mark.long)]
    )
    def test_a_script_trains_with_its_own_classes(self, project, command):
        project("my flows/night-1.py", ONE_FILE), project("package/night.py", ONE_FILE)
        assert run(*command).stdout.splitlines()[-1] == SCORES

    @pytest.mark.long
    def test_a_deployments_entry_point_does_too(self, project, monkeypatch):
        monkeypatch.setattr(sys, "path", list(sys.path))
        assert repr(load_flow_from_entrypoint(f"{project('entry/deployed.py', ONE_FILE)}:nightly")()) == SCORES

    def test_what_the_flow_has_parsed_from_its_command_line_is_the_same_in_the_ranks(self, project):
        for name, flag in (("settings", "--batch"), ("of_ranks_alone", "--lr")):
            project(f"{name}.py", PARSES.format(flag=flag))
        done = run(project("night.py", PARSES.format(flag="--lr") + USES_WHAT_IT_PARSED), "--lr", "0.5", "--batch=8")
        assert done.stdout.splitlines()[-1] == "['0.5', '8', 'default']"

    def test_a_file_that_starts_its_flow_on_import_is_told_of_the_guard(self, project):
        file = project("unguarded.py", ONE_FILE.replace('if __name__ == "__main__":', "if True:"))
        with pytest.raises(PayloadError, match=r'unguarded.py, and that would start.*if __name__ == "__main__"'):
            flow(task_runner=GPUSafeTaskRunner())(lambda: gpu_task(f"{file}:train", gpus_per_worker=0)(None))()

    @pytest.mark.long
    def test_a_script_with_no_guard_at_all_is_refused_before_it_waits_for_gpus(self, project):
        text = ONE_FILE.replace('if __name__ == "__main__":\n    ', "").replace("workers=2", "workers=99")
        done = run(project("unguarded.py", text), check=False)
        assert 'under `if __name__ == "__main__":`' in done.stderr.splitlines()[-1]


@needs_sim
@pytest.mark.long
def test_a_file_that_starts_cuda_on_import_is_imported_only_under_the_final_mask(api, project, tmp_path):
    machine = Machine(tmp_path, 2)
    machine.set("0.ecc=1")
    assert python(project("eager_flow.py", EAGER), prefix=machine.prefix).stdout.splitlines()[-1] == str((uuid(1), 1))


def test_a_function_of_a_notebook_is_refused_with_the_remedy():
    exec("def train(): pass", cell := {"__name__": "__main__"})
    with pytest.raises(PayloadError, match=r'%%writefile training.py, and write gpu_task\("training:train"\)'):
        gpu_task(cell["train"])


def documented(lr):
    """Fits the model."""
    return lr


def test_a_decorated_function_keeps_its_name_its_docstring_and_a_way_to_call_it_plainly():
    for task in (gpu_task(documented), gpu_task(retries=2)(documented)):
        assert (task.name, task.description, task.fn(3)) == ("documented", "Fits the model.", 3)
    assert task.retries == 2
    assert gpu_task("jobs:scale").description == "Runs `jobs:scale` on each rank."
