"""Through the public API: a gang moves, shrinks, grows and reconnects, and flows on one machine keep apart."""

import contextlib
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from prefect import flow, task
from processes import TARGETS, background, eventually, marked
from sim import Machine, needs_sim
from tables import rows

from flows import all_free, train, train_on_gpus
from prefect_gpusafe import DeviceError, GPUSafeTaskRunner, gpu_task, list_checkpoints

pytestmark = needs_sim

FLOW = """
import sys
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

address, storage, target, gpus, *arguments = sys.argv[1:]

@flow(task_runner=GPUSafeTaskRunner(address, storage=storage))
def night():
    gpu_task(target, gpus_per_worker=float(gpus), preload=[]).submit(*arguments).result()

night()
"""


@pytest.fixture
def other_flow(api, project, tmp_path):
    script = project("other_flow.py", FLOW)

    def start(name, *arguments, address="local", prefix=(), **variables):
        env = os.environ | {"PYTHONPATH": str(TARGETS), "MARK": str(tmp_path / name)} | variables
        command = *prefix, sys.executable, script, address, tmp_path / "storage", *arguments
        return background(*command, log=tmp_path / f"{name}.log", env=env)

    return start


@pytest.fixture(scope="class")
def shared_machine(api, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("sim"), 3).ray() as machine:
        yield machine


@pytest.fixture
def machine(shared_machine):
    yield shared_machine
    shared_machine.set()
    assert eventually(all_free)


class TestOnThreeGpus:
    def test_a_gang_leaves_a_gpu_that_crashes_it_and_later_tasks_prefer_others(self, machine):
        crashing = gpu_task("night:crashes_on", retries=2, preload=[])

        @flow(task_runner=GPUSafeTaskRunner())
        def two_tasks():
            follows = crashing.submit(0, "raise").result(raise_on_failure=False)
            return follows.remote_type, crashing.submit(0).result(), crashing.with_options(retries=0)(0)

        assert two_tasks() == ("ValueError", 1, 1)

    @pytest.mark.long
    def test_a_driver_that_hangs_is_a_device_error(self, machine, shorten):
        shorten(driver_answer=1)
        machine.set("all.hang=1")
        error = train_on_gpus("jobs:describe").error
        assert isinstance(error, DeviceError)
        assert "NVML has not answered for 1 s" in str(error)

    @pytest.mark.long
    def test_a_gang_leaves_a_gpu_on_which_cuda_hangs(self, machine, shorten):
        shorten(device_probe=8)
        machine.set("0.context_hang=1")
        ran = train_on_gpus("night:own_gpu", retries=1)
        assert (type(ran.errors[0]), ran.result) == (DeviceError, 1)

    def test_an_elastic_gang_takes_what_is_free_grows_and_goes_on_without_a_lost_gpu(self, machine, tmp_path, shorten):
        shorten(growth_check=0.5)
        theirs = ray.util.placement_group([{"GPU": 2}])
        assert theirs.wait(30)
        with ThreadPoolExecutor() as pool:
            options = {"workers": (1, 3), "gpus_per_worker": 1, "env": {"MARK": tmp_path}}
            running = pool.submit(train, "night:regression", tmp_path, True, **options)
            eventually((tmp_path / "running-1").exists, 120)
            ray.util.remove_placement_group(theirs)
            eventually((tmp_path / "running-3").exists, 120)
            (tmp_path / "running-2").unlink(missing_ok=True)
            machine.set("2.lost=1")
            max(marked(tmp_path), key=lambda process: process.pid).kill()
            eventually((tmp_path / "running-2").exists, 180)
            (tmp_path / "fast").touch()
            ran = running.result()
        assert {1, 2} <= set(ran.result[1])
        # On a busy machine Ray frees GPUs slowly, so the gang may come to a size by way of a smaller one.
        outcomes = [row["Outcome"] for row in rows(ran.artifacts["attempts"])]
        assert re.fullmatch("(resized )+failed (resized )*succeeded", " ".join(outcomes))
        assert len(rows(ran.artifacts["devices"])) == 2

    @pytest.mark.long
    def test_a_frozen_flow_loses_its_place_in_the_queue(self, machine, other_flow, tmp_path, shorten):
        shorten(frozen_flow=2)
        theirs, address = ray.util.placement_group([{"GPU": 1}]), ray.get_runtime_context().gcs_address
        assert theirs.wait(30)
        with other_flow("frozen", "night:own_gpu", 3, address=address) as process:
            eventually(lambda: "Waiting for 1 x 3 GPU" in (tmp_path / "frozen.log").read_text(), 120)
            psutil.Process(process.pid).suspend()
            ray.util.remove_placement_group(theirs)
            assert train_on_gpus("night:own_gpu").result == 0
            psutil.Process(process.pid).resume()
            assert process.wait(120) == 0


def test_flows_that_each_embed_a_ray_share_no_gpu_and_a_killed_one_frees_its_share(other_flow, tmp_path):
    machine, long_name = Machine(tmp_path, 2), tmp_path / ("long" * 20)
    long_name.mkdir()
    holds = gpu_task("night:holds", gpus_per_worker=0.6, preload=[])

    @flow(task_runner=GPUSafeTaskRunner(init_kwargs={"num_gpus": 2}))
    def second(first):
        futures = [holds.submit(str(tmp_path), "second"), holds.submit(str(tmp_path), "third")]
        [held] = eventually(lambda: set(tmp_path.glob("holds-*")) - {tmp_path / "holds-first"}, 120)
        assert held.read_text() != (tmp_path / "holds-first").read_text()
        timed_out = holds.with_options(placement_timeout_seconds=1).submit(str(tmp_path), "fourth")
        assert "Gave up" in str(timed_out.result(raise_on_failure=False))
        assert len(list(tmp_path.glob("holds-*"))) == 2
        first.kill()
        eventually(lambda: len(list(tmp_path.glob("holds-*"))) == 3, 120)
        (tmp_path / "go").touch()
        return sorted(future.result() for future in futures)

    with (
        machine.environment(),
        other_flow("first", "night:holds", 0.6, tmp_path, "first", TMPDIR=str(long_name)) as first,
    ):
        eventually((tmp_path / "holds-first").exists, 120)
        assert second(first) == [0, 1]


@pytest.mark.parametrize("victim", ["raylet", "gcs_server"])
@pytest.mark.long
def test_when_the_embedded_ray_dies_another_is_started_and_the_loop_goes_on_from_its_snapshot(api, tmp_path, victim):
    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"))
    def night():
        future = gpu_task("loops:count", gpus_per_worker=0, preload=[]).submit(tmp_path)
        eventually(lambda: (tmp_path / "step").exists() and int((tmp_path / "step").read_text()) > 150, 120)
        next(child for child in psutil.Process().children() if child.name() == victim).kill()
        future.stop()
        return future.result(), task(lambda: "an ordinary task").submit().result()

    result, later = night()
    assert result["counted"] == result["step"] >= result["restored"] > 0
    assert later == "an ordinary task"


def test_sigterm_to_the_flow_and_every_process_below_it_saves_the_last_step(other_flow, tmp_path):
    with other_flow("job", "loops:count", 0, tmp_path) as process:
        eventually((tmp_path / "step").exists, 120)
        for member in marked(tmp_path / "job"):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
        process.wait(60)
        eventually(lambda: not marked(tmp_path / "job"))
    assert list_checkpoints(tmp_path / "storage")[0].step == int((tmp_path / "step").read_text())
