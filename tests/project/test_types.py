"""Type checkers know a task's arguments, result and options."""

import inspect
import json
import re
import shutil
import subprocess
import sys

import pytest
from processes import BIN, ROOT

import prefect_gpusafe

PROGRAM = """
from typing import Any, assert_type

from prefect import task
from prefect.client.schemas.objects import State

from prefect_gpusafe import Checkpoint, GPUFuture, GPUTask, Loop, Rank, ScriptResult, Usage
from prefect_gpusafe import current_rank, gpu_script, gpu_task
from prefect_gpusafe import gpu_tsak  # wrong

@gpu_task(workers=(1, 8), retries=3)
def train(name: str, lr: float = 0.1) -> Checkpoint | None:
    me = current_rank()
    assert_type(me, Rank)
    me.report({"loss": 1}, reduce="median")  # wrong
    with me.resumable() as loop:
        assert_type(loop, Loop)
        assert_type(next(loop.batches([name])), str)
    return me.latest_checkpoint()

@gpu_task
def bare(count: int) -> int:
    return count

@gpu_task(results="all")
async def every() -> int:
    return 1

@task
def upstream() -> int:
    return 1

def helper(one: GPUTask[[int], int]) -> GPUFuture[int]:
    return one.submit(1)

assert_type(train("a", lr=1), Checkpoint | None)
assert_type(train.submit("a").result(), Checkpoint | None)
assert_type(train.submit("a").usage(), Usage)
assert_type(bare.submit(upstream.submit()).result(), int)
assert_type(bare.submit(1, wait_for=[upstream.submit()]).result(), int)
assert_type(bare(1, return_state=True), State[int])
assert_type(bare.map([1, 2]).result(), list[int])
assert_type(bare.map([1, 2])[0], GPUFuture[int])
assert_type(bare.with_options(workers=2)(1), int)
assert_type(every(), list[int])
assert_type(train.rehearse(("a",), steps=5).differences, list[str])
assert_type(gpu_task("module:function")(1, 2), Any)
assert_type(gpu_script("train.py", cwd="here").submit("--lr", 1).result(), ScriptResult)
helper(bare)

train(1)  # wrong
train("a", rate=1)  # wrong
train.submit()  # wrong
train.submit("a", lr="fast")  # wrong
train.map(["a"], [0.1, 0.2])
bare.map(["a"])  # wrong
train.map(["a"], ["fast"])  # wrong
bare.with_options(wrokers=2)  # wrong
gpu_task(wrokers=2)  # wrong
gpu_task("module:function", workers="two")  # wrong
gpu_script("train.py", preload=[])  # wrong
"""
WRONG = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}


def output(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


@pytest.mark.timeout(900)  # without the cache of `make lint`, mypy reads all of torch
def test_mypy_rejects_the_wrong_lines_and_no_other(project):
    found = output(BIN / "mypy", project("program.py", PROGRAM))
    assert set(map(int, re.findall(r"program\.py:(\d+): error", found))) == WRONG, re.sub(".*: note: .*\n", "", found)


@pytest.mark.skipif(not shutil.which("pyright"), reason="needs pyright on the PATH")
def test_pyright_rejects_the_wrong_lines_and_no_other(project):
    project("program.py", PROGRAM)
    config = project("pyrightconfig.json", json.dumps({"extraPaths": [str(ROOT)]}))
    found = json.loads(output("pyright", "--outputjson", "--pythonpath", sys.executable, "--project", config))
    errors = [diagnostic for diagnostic in found["generalDiagnostics"] if diagnostic["severity"] == "error"]
    assert {error["range"]["start"]["line"] + 1 for error in errors} == WRONG, errors


def test_every_public_name_has_a_docstring():
    public = [getattr(prefect_gpusafe, name) for name in prefect_gpusafe.__all__]
    assert [
        export for export in public if (inspect.isclass(export) or inspect.isfunction(export)) and not export.__doc__
    ] == []


def test_the_typed_options_are_those_that_a_task_takes():
    from prefect_gpusafe.flow.task_types import AllOptions
    from prefect_gpusafe.task.options import TaskOptions

    assert AllOptions.__optional_keys__ | {"results"} >= TaskOptions.model_fields.keys()
