"""What this package costs by itself, and how that grows. Each function but `watched` is one part of the benchmark."""

import contextlib
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import ray
from figures import show, table
from launchers import QUIET_RAY, gpusafe, in_a_flow, trial
from ray.cluster_utils import Cluster

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task
from prefect_gpusafe.devices import vendor_here
from prefect_gpusafe.node.agent import Sampler


@contextlib.contextmanager
def watched(title):
    """Prints the time, and this process's CPU time and its peaks of memory and threads."""
    me, peaks, over = psutil.Process(), [0, 0], threading.Event()

    def watch():
        while not over.wait(0.2):
            peaks[:] = max(peaks[0], me.memory_info().rss), max(peaks[1], me.num_threads())

    with ThreadPoolExecutor() as pool:
        pool.submit(watch)
        began, cpu = time.perf_counter(), time.process_time()
        try:
            yield
        finally:
            over.set()
    used = f"{time.process_time() - cpu:6.2f} s of CPU, {peaks[0] / 1e6:.0f} MB, {peaks[1]} threads"
    print(f"  {title:<22} {time.perf_counter() - began:6.1f} s; the flow process: {used}", flush=True)


def growth(options):
    print("\nGrowth, in one round")
    nothing = gpu_task("workload:nothing", backend="gloo")
    pour = gpu_task("workload:pour", backend="gloo", keep_checkpoints=2)
    for count in (20, 200):
        with watched(f"{count} mapped tasks"):
            in_a_flow(lambda: nothing.map(range(count)).result())  # noqa: B023
    for ranks in (4, 32):
        with watched(f"{ranks} CPU ranks"):
            in_a_flow(lambda: nothing.with_options(workers=ranks, gpus_per_worker=0, cpus_per_worker=0)())  # noqa: B023
    for kind, count in (("reports", 300_000), ("lines", 100_000), ("checkpoints", 200)):
        for amount in (count, count * 10):
            with watched(f"{amount} {kind}"):
                in_a_flow(lambda: pour(**{kind: amount}))  # noqa: B023


def overhead(options):
    """The CPU time that a reporting gang of one node costs each process that is not a rank."""

    def shares(processes):
        before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
        time.sleep(30)
        return {name: (sum(process.cpu_times()[:2]) - before[name]) / 30 for name, process in processes.items()}

    below = psutil.Process().children()
    shared = {"flow": psutil.Process(), "Prefect server": next(p for p in below if "uvicorn" in p.cmdline())}
    time.sleep(10)
    idle = shares(shared)
    with trial(gpusafe, report_each=True) as run:
        run.launch_seconds()
        launcher = psutil.Process(run.events("first")[0]["pid"]).parent()
        time.sleep(50)  # By then the artifacts are updated at their slowest.
        before = run.steps()[0]
        busy = shares(shared | {"launcher": launcher, "agent": run.processes()[-1]})
        print(f"\nShare of a core, while 2 ranks make {(run.steps()[0] - before) / 30:.0f} reports a second each")
    for name, share in busy.items():
        print(
            f"  {name:<15} {share:.2%}" + (f", and {idle[name]:.2%} with no gang" if name in idle else ""), flush=True
        )


def nodes(options):
    """What the flow process pays for each node and each rank, on a cluster of 8 Ray nodes on this machine."""
    print("\nThe flow process, while each rank makes 10 reports and prints 1 line a second")
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "num_gpus": 0, "include_dashboard": False})
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.shutdown)
        for _ in range(8):
            cluster.add_node(num_cpus=32, num_gpus=0, object_store_memory=100_000_000)
        stack.enter_context(GPUSafeTaskRunner(address=cluster.address, init_kwargs=QUIET_RAY))
        for count, ranks in ((1, 1), (1, 8), (8, 1), (8, 8)):
            tick = gpu_task("workload:tick", workers=count * ranks, workers_per_node=ranks, gpus_per_worker=0)
            with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
                running = pool.submit(in_a_flow, lambda: tick.with_options(backend=None)(folder))  # noqa: B023
                while len(os.listdir(folder)) < count * ranks and not running.done():
                    time.sleep(0.5)
                assert not running.done(), running.result()
                time.sleep(5)
                with watched(f"{count} x {ranks} ranks"):
                    time.sleep(30)
                Path(folder, "stop").touch()
                running.result()


def cold_start(options):
    seconds = table()
    for _ in range(options.rounds):
        began = time.time()
        with trial(gpusafe) as run:
            seconds["gpusafe"].append(run.first_step_after(began))
    show("Cold start, from calling the flow, with its embedded Ray, to the first step", "s", seconds, [])


def sampling(options):
    """The agent's sampler alone, at its highest rate."""
    vendor = vendor_here(os.environ)
    gpus = vendor.inventory(int(ray.cluster_resources()["GPU"]))
    sampler = Sampler("node", vendor.readings(gpus))
    (thread,) = (each for each in threading.enumerate() if each.name == "gpusafe-sampler")
    time.sleep(30)
    seconds = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    readings = sum(len(sample.gpus) for sample in sampler.take())
    sampler.close()
    print(f"\nSampling {len(gpus)} GPUs took {seconds / 30:.3%} of a core, for {readings} readings in 30 s", flush=True)
