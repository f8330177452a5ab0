"""With GPUs 0 and 1 held by someone else, ranks use 2 and 3, whatever starts CUDA early."""

import contextlib

import pytest
import ray
from prefect import flow, task
from prefect_ray import RayTaskRunner
from prefect_ray.context import remote_options
from processes import TARGETS, python
from sim import Machine, needs_sim, uuid

from flows import train_on_gpus as train
from prefect_gpusafe import DeviceError

pytestmark = needs_sim


@contextlib.contextmanager
def half_taken(folder, **init_kwargs):
    with Machine(folder, 4).ray({"PYTHONPATH": str(TARGETS)}, **init_kwargs) as machine:
        assert ray.util.placement_group([{"GPU": 2}]).wait(30)
        yield machine


@pytest.fixture(scope="class")
def machine(api, tmp_path_factory):
    with half_taken(tmp_path_factory.mktemp("sim")) as machine:
        yield machine


def assert_on_2_and_3(machine, pids):
    assert [machine.used_by(pid) for pid in pids] == [{2}, {3}]
    assert {event["mask"] for pid in pids for event in machine.events(pid)} == {"2,3"}


def are_forked_on_2_and_3(machine, **options):
    pids, are_forked = zip(*train("eager:pid_and_is_forked", workers=2, **options).result, strict=True)
    assert_on_2_and_3(machine, pids)
    return are_forked


class LazyConfig:
    """Unpickles as an instance of a class whose module starts CUDA."""

    def __reduce__(self):
        return eval, ("__import__('eager').Config()",)


class TestImports:
    def test_when_the_targets_module_starts_cuda(self, machine):
        assert are_forked_on_2_and_3(machine, preload=None) == (True, True)

    @pytest.mark.long
    def test_when_a_preloaded_module_starts_cuda(self, machine):
        assert are_forked_on_2_and_3(machine, preload="eager") == (False, False)

    def test_when_the_module_of_an_argument_starts_cuda(self, machine, project):
        project("calm.py", "import os, jobs\ndef pid(config): return jobs.gather((os.getpid(), type(config).__name__))")
        pids, names = zip(*train("calm:pid", LazyConfig(), workers=2).result, strict=True)
        assert names == ("Config", "Config")
        assert_on_2_and_3(machine, pids)

    @pytest.mark.long
    def test_ranks_are_exec_ed_when_python_itself_starts_cuda(self, machine, project, tmp_path):
        project("site/sitecustomize.py", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
        assert are_forked_on_2_and_3(machine, env={"PYTHONPATH": tmp_path / "site"}) == (False, False)

    def test_a_rank_on_another_gpu_is_refused_before_user_code_loads(self, machine, project, tmp_path):
        project("site/sitecustomize.py", "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'")
        project("loud.py", "open('imported', 'w').close()\ndef train(): pass")
        ran = train("loud:train", env={"PYTHONPATH": tmp_path / "site"}, retries=2)
        assert isinstance(ran.error, DeviceError)
        assert f"Ray granted {uuid(2)}, but cuda:0 is {uuid(0)}" in str(ran.error)
        assert not ran.errors
        assert not (tmp_path / "imported").exists()


def test_when_a_setup_hook_starts_cuda_where_prefect_ray_silently_takes_gpu_0(api, tmp_path):
    @task
    def unsafe():
        import eager

        return eager.context_pid(), ray.get_gpu_ids()

    @flow(task_runner=RayTaskRunner())
    def control():
        with remote_options(num_gpus=1):
            return unsafe.submit().result()

    with half_taken(tmp_path, runtime_env={"worker_process_setup_hook": "hooks.start_cuda"}) as machine:
        assert_on_2_and_3(machine, train("eager:pid", workers=2).result)
        pid, granted = control()
    assert granted == [2]
    assert machine.used_by(pid) == {0}


def test_the_unsafe_order_locks_a_process_to_the_wrong_gpu(tmp_path):
    machine = Machine(tmp_path, 4)
    code = "import os, eager; os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'; print(eager.context_pid())"
    assert machine.used_by(int(python("-c", code, cwd=TARGETS, prefix=machine.prefix).stdout)) == {0}
