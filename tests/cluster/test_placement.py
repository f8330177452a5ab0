"""Gangs get the right GPUs of a simulated node, or an error that says why not."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from prefect import flow, task
from prefect_ray.context import remote_options
from processes import SUPPORT, TARGETS, eventually, python
from sim import Machine, needs_sim, uuid
from tables import rows

from flows import all_free
from flows import train_on_gpus as train
from prefect_gpusafe import DeviceError, GPUSafeTaskRunner, PlacementError, gpu_task

pytestmark = needs_sim


def gpus_of(ran):
    return [rank["uuids"] for rank in ran.result]


@pytest.fixture(scope="class")
def shared_machine(api, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("sim"), 4).ray(resources={"accelerator_type:T4": 1, "disk": 2}) as machine:
        yield machine


@pytest.fixture
def machine(shared_machine):
    yield shared_machine
    shared_machine.set()
    assert eventually(all_free)


class TestOnFourGpus:
    def test_with_several_gpus_each_a_ranks_first_is_its_local_rank(self, machine):
        ran = train("jobs:describe", workers=2, gpus_per_worker=2, accelerator_type="T4", resources={"disk": 1})
        assert gpus_of(ran) == [[uuid(0), uuid(1)], [uuid(2), uuid(3)]]
        assert [rank["devices"] for rank in ran.result] == [["cuda:0", "cuda:2"], ["cuda:1", "cuda:3"]]
        assert [machine.used_by(rank["pid"]) for rank in ran.result] == [{0}, {2}]
        last = {"Rank": "1", "Node": "127.0.0.1", "Device": "cuda:3", "GPU": "Tesla T4", "UUID": uuid(3)}
        assert rows(ran.artifacts["devices"])[3] == last | {"Mask": "0,2,1,3"}

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"workers": 5}, "needs 5 GPUs (5 x 1 GPU), but the cluster has 4"),
            ({"workers": 5, "gpus_per_worker": 0.1}, "never share a GPU"),
            ({"workers": 4, "workers_per_node": 2}, "node 127.0.0.1 has 4 GPU"),
            ({"accelerator_type": "H100"}, "No node has the accelerator_type 'H100'. The cluster has: T4"),
            ({"workers": 3, "resources": {"disk": 1}}, "needs 3 of 'disk'"),
            ({"cpus_per_worker": 9}, "needs 9 CPUs"),
        ],
    )
    def test_what_can_never_fit_fails_without_a_retry(self, machine, options, message):
        ran = train("jobs:describe", retries=2, **options)
        assert isinstance(ran.error, PlacementError)
        assert message in str(ran.error)
        assert not ran.errors

    def test_a_busy_cluster_is_waited_for_up_to_the_timeout(self, machine):
        theirs = ray.util.placement_group([{"GPU": 3}])
        assert theirs.wait(30)
        ran = train("jobs:describe", workers=2, placement_timeout_seconds=3)
        ray.util.remove_placement_group(theirs)
        assert "placement_timeout_seconds=3, waiting for 2 x 1 GPU to be free" in str(ran.error)

    @pytest.mark.long
    def test_a_request_that_fits_no_single_gpu_leaves_rays_count_true(self, machine):
        theirs = [ray.util.placement_group([{"GPU": 0.6}]) for _ in range(4)]
        assert all(group.wait(30) for group in theirs)
        assert isinstance(train("jobs:describe", placement_timeout_seconds=2).error, PlacementError)
        assert eventually(lambda: ray.available_resources().get("GPU") == pytest.approx(1.6))
        for group in theirs:
            ray.util.remove_placement_group(group)

    def test_unhealthy_gpus_are_passed_over_and_unsupported_queries_are_no_fault(self, machine):
        machine.set("0.lost=1 1.ecc=2 2.ecc=-1 3.mig=0 3.compute_mode=3")
        ran = train("jobs:describe", workers=2)
        assert gpus_of(ran) == [[uuid(2)], [uuid(3)]]

    @pytest.mark.parametrize(
        ("fault", "message", "retried"),
        [
            ("2.lost=1", f"GPU 2 ({uuid(2)}): The GPU is lost", False),
            ("2.ecc=3", "3 uncorrected ECC errors since boot", False),
            ("2.compute_mode=2", "compute mode is prohibited", False),
            ("2.mig=1", "MIG is not supported", False),
            ("2.compute_mode=3 2.used_mib=300 2.pid=4242424", "exclusive mode, and held by process 4242424", True),
            (
                "2.used_mib=16000 2.pid={pid}",
                "Only 384 of 16384 MiB are free: the memory is held by process {pid} (",
                True,
            ),
            ("all.nvml_init_error=18", "version mismatch", False),
            ("all.cuda_init_error=999", "The CUDA driver does not start: CUDA error 999", False),
        ],
    )
    def test_with_no_spare_a_fault_is_named(self, machine, fault, message, retried):
        machine.set(fault.format(pid=os.getpid()))
        ran = train("jobs:describe", workers=4, retries=1)
        assert isinstance(ran.error, DeviceError)
        assert message.format(pid=os.getpid()) in str(ran.error)
        assert bool(ran.errors) == retried

    @pytest.mark.long
    def test_a_cpu_build_of_torch_gets_its_own_message(self, machine, project, tmp_path):
        project("site/sitecustomize.py", "import torch; torch._C._has_cuda = False")  # what makes a build say so
        error = train("jobs:describe", env={"PYTHONPATH": tmp_path / "site"}).error
        assert isinstance(error, DeviceError)
        assert "is a CPU build" in str(error)

    @pytest.mark.long
    def test_an_ordinary_task_sees_a_gpu_only_if_it_asks(self, machine):
        @task
        def count():
            import ctypes

            driver, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
            driver.cuInit(0), driver.cuDeviceGetCount(ctypes.byref(found))
            return found.value

        @flow(task_runner=GPUSafeTaskRunner())
        def both():
            without = count.submit().result()
            with remote_options(num_gpus=1):
                return without, count.submit().result()

        assert both() == (0, 1)

    @pytest.mark.timeout(600)
    @pytest.mark.long
    def test_ten_mixed_gangs_from_two_flows_all_finish_and_never_overfill_a_gpu(self, machine):
        kinds = [(4, 1), (2, 0.25), (1, 1), (3, 0.5), (2, 1), (1, 0.5), (2, 0.5), (1, 2), (4, 0.25), (3, 1)]

        @flow(task_runner=GPUSafeTaskRunner())
        def mixed(order):
            tasks = [gpu_task("jobs:occupy", workers=n, gpus_per_worker=g, backend=None, preload=[]) for n, g in order]
            return [future.result() for future in [task.submit(str(machine.log.parent)) for task in tasks]]

        with ThreadPoolExecutor() as pool:
            assert [len(results) for results in pool.map(mixed, [kinds[:5], kinds[5:]])] == [5, 5]
        stays = [eval(file.read_text()) for file in machine.log.parent.glob("stay-*")]
        assert len(stays) == sum(workers for workers, _ in kinds)
        for gpu in map(uuid, range(4)):
            there = [stay for stay in stays if gpu in stay["uuids"]]
            for moment in (stay["from"] for stay in there):
                present = [stay for stay in there if stay["from"] <= moment <= stay["to"]]
                assert sum(stay["share"] for stay in present) <= 1
                assert len({stay["run"] for stay in present}) == len(present)


@pytest.mark.parametrize("variables", [{}, {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}])
@pytest.mark.long
def test_fractions_spread_over_gpus_and_two_such_tasks_share_them(api, tmp_path, variables):
    meeting = tmp_path / "meeting"
    meeting.mkdir()
    quarter = gpu_task("jobs:meet", workers=2, gpus_per_worker=0.25, preload=[])

    @flow(task_runner=GPUSafeTaskRunner())
    def together():
        futures = quarter.map(str(meeting), ["a", "b"], 2)
        eventually(lambda: len(list(meeting.iterdir())) == 2, 120)
        assert eventually(lambda: ray.available_resources().get("GPU") == pytest.approx(1))
        (meeting / "go").touch()
        return futures.result()

    with Machine(tmp_path, 2).ray(variables):
        for ranks in together():
            assert [(rank["uuids"], rank["share"]) for rank in ranks] == [([uuid(0)], 0.25), ([uuid(1)], 0.25)]
        if not variables:
            assert gpus_of(train("jobs:describe", workers=2, gpus_per_worker=0.1)) == [[uuid(0)], [uuid(1)]]
        assert eventually(all_free)


@pytest.mark.long
def test_a_node_that_declares_more_gpus_than_it_has_is_named(api, tmp_path):
    with Machine(tmp_path, 1).ray(num_gpus=2):
        ran = train("jobs:describe", workers=2, retries=1)
    assert isinstance(ran.error, DeviceError)
    assert "node 127.0.0.1, GPU 1: Ray declares 2 GPUs on this node, but the driver sees 1." in str(ran.error)
    assert "--num-gpus=1" in str(ran.error)
    assert not ran.errors


@pytest.mark.long
def test_an_inherited_mask_is_a_boundary_even_where_cuda_counts_backwards(api, tmp_path):
    """Ray counts four entries, but for CUDA the list ends at -1. Here Ray finds the GPUs for itself."""
    machine = Machine(tmp_path, 4, "--reverse-order")
    code = """if True:
        import flows, prefect_gpusafe
        with prefect_gpusafe.GPUSafeTaskRunner():
            ranks = flows.train_on_gpus("jobs:describe", workers=2).result
            print([(rank["uuids"], rank["env"]["CUDA_VISIBLE_DEVICES"]) for rank in ranks])
            print(flows.train_on_gpus("jobs:describe", workers=3).error)
    """
    env = {"CUDA_VISIBLE_DEVICES": "3, 1,-1,0", "PYTHONPATH": f"{SUPPORT}:{TARGETS}"}
    output = python("-c", code, prefix=machine.prefix, env=env).stdout
    assert str([([uuid(0)], "3,1"), ([uuid(2)], "3,1")]) in output
    assert "but the driver sees 2 under CUDA_VISIBLE_DEVICES='3, 1,-1,0'" in output
