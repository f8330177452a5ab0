"""Only references and opaque bytes travel, and what cannot travel is explained."""

import hashlib
import importlib
import os
import sys
import threading

import numpy as np
import pytest
from prefect import flow, task
from processes import TARGETS, python

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner, PayloadError, gpu_task

pytestmark = pytest.mark.usefixtures("cpus")

WITNESS = "import os\nwith open({log!r}, 'a') as log: print(os.environ.get('RANK', os.getpid()), file=log)\n"


def test_only_ranks_import_a_target_even_when_its_classes_come_back(project, tmp_path):
    witness = WITNESS.format(log=str(tmp_path / "imports"))
    project("shy/__init__.py", witness)
    project("shy/spaces/__init__.py", witness)
    project(
        "shy/spaces/work.py",
        witness + "import dataclasses\n@dataclasses.dataclass\nclass Summary:\n  loss: float\n"
        "def first(): return Summary(0.5)\ndef second(summary): return isinstance(summary, Summary)",
    )
    first = gpu_task("shy.spaces.work:first", gpus_per_worker=0)
    second = gpu_task(" shy/spaces/work.py:second ", gpus_per_worker=0)

    @flow(task_runner=GPUSafeTaskRunner())
    def pipeline():
        summary = first.submit()
        return task(lambda summary: summary.loss).submit(summary).result(), second.submit(summary).result()

    assert pipeline() == (0.5, True)
    assert set((tmp_path / "imports").read_text().split()) == {"0"}
    assert "shy" not in sys.modules


@pytest.mark.long
def test_no_ray_worker_imports_a_function_target_or_unpickles_its_arguments(project, tmp_path):
    source = "class Config: pass\nasync def work(config): return config"
    project("given.py", WITNESS.format(log=str(tmp_path / "imports")) + source)
    module = importlib.import_module("given")
    work = gpu_task(module.work, gpus_per_worker=0)

    @flow(task_runner=GPUSafeTaskRunner())
    def pipeline():
        task(lambda: None).submit().wait()  # takes the flow, and with it `work`, to a worker
        return work.submit(sys.modules["given"].Config()).result()

    assert isinstance(pipeline(), module.Config)
    assert set((tmp_path / "imports").read_text().split()) == {str(os.getpid()), "0"}


def test_a_file_whose_name_cannot_be_imported_finds_its_neighbours_and_a_task_decorator_is_looked_through(project):
    project("my scripts/helper_beside.py", "VALUE = 7")
    body = "def main(): return helper_beside.VALUE, str(prefect.context.TaskRunContext.get().task_run.id)"
    project("my scripts/train-v1.2.py", f"import helper_beside, prefect.context\n@prefect.task\n{body}")
    ran = train("my scripts/train-v1.2.py:main")
    assert ran.result == (7, ran.id), "It has made no task run of its own."


def closure():
    def inner():
        pass

    return inner


@pytest.mark.long
def test_a_function_of_main_is_refused():
    done = python("-c", "from prefect_gpusafe import gpu_task\ndef fit(): pass\ngpu_task(fit)", check=False)
    assert "PayloadError: fit is defined in __main__" in done.stderr
    assert 'gpu_task("training:fit")' in done.stderr


def cuda_tensor():
    import jobs

    return jobs.fake_cuda_tensor()


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        ("josb:scale", lambda: ([1], {}), "no module 'josb' in sys.path. Did you mean 'jobs'?"),
        ("json.decodr:x", lambda: ([], {}), "in the package 'json'. Did you mean 'decoder'?"),
        (f"{TARGETS}/job.py:scale", lambda: ([], {}), "Did you mean 'jobs.py'?"),
        ("jobs:scael", lambda: ([1], {}), "jobs defines no 'scael'. Did you mean 'scale'?"),
        ("jobs:scale", lambda: ([], {}), "jobs:scale(x, factor=10): missing a required argument: 'x'"),
        ("jobs:scale", lambda: ([1], {"facter": 2}), "Did you mean 'factor'?"),
        ("jobs:scale", lambda: ([1], {"x": 2}), "multiple values"),
        ("jobs:scale", lambda: ([threading.Lock()], {}), "cannot be pickled: cannot pickle '_thread.lock'"),
        ("jobs:scale", lambda: ([closure()], {}), "closure.<locals>.inner"),
        ("jobs:scale", lambda: ([{"deep": [cuda_tensor()]}], {}), "Call .cpu()"),
        ("jobs:scale", lambda: ([np.zeros(2**31 + 1, np.uint8)], {}), "limit of 2 GiB"),
    ],
)
def test_a_bad_call_fails_without_a_retry_or_a_reservation(target, arguments, message):
    args, kwargs = arguments()
    ran = train(target, *args, kwargs=kwargs, retries=2, persist_result=False)
    assert isinstance(ran.error, PayloadError)
    assert message in str(ran.error)
    assert not ran.errors
    assert not ran.artifacts


@pytest.mark.long
def test_a_gigabyte_array_reaches_every_rank():
    array = np.arange(2**27, dtype=np.int64)
    assert (
        train("jobs:array_digest", array, workers=2, persist_result=False).result
        == [hashlib.sha1(array).hexdigest()] * 2
    )


@pytest.mark.long
def test_a_tasks_runtime_env_reaches_its_ranks_and_a_node_without_this_package_is_named(project, tmp_path):
    project("elsewhere/only_there.py", "def work(): return 7")
    runtime_env = {"env_vars": {"PYTHONPATH": str(tmp_path / "elsewhere")}}
    assert train("only_there:work", runtime_env=runtime_env).result == 7

    project("bare/sitecustomize.py", "import sys; sys.modules['prefect_gpusafe'] = None")  # hides the package
    error = train("jobs:scale", 1, runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path / "bare")}}).error
    assert isinstance(error, PayloadError)
    assert str(error).startswith("No module named 'prefect_gpusafe")
    assert "on node 127.0.0.1. Install prefect-gpusafe there." in str(error)
