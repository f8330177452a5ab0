"""This package beside its peers. Each function is one part of the benchmark."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

from figures import show, table
from launchers import bare, gpusafe, in_a_flow, ray_train, torchrun, trial
from prefect import task
from prefect_ray import RayTaskRunner

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task


def two_ranks(options):
    launch, recovery, report = table(), table(), table()
    for _ in range(options.rounds):
        for launcher in (gpusafe, bare, torchrun, ray_train):
            name = launcher.__name__
            reports = {gpusafe: 60, ray_train: 3}.get(launcher)
            with trial(launcher, reports=reports) as run:
                launch[name].append(run.launch_seconds())
                time.sleep(1)
                recovery[name].append(run.first_step_after(run.kill_a_rank()))
            if reports:
                report[name].append(run.done["report_seconds"] * 1e6)
    show("Launch, from the call to the first step", "s", launch, ["bare", "torchrun"])
    show("Recovery, from SIGKILL of a rank to the next first step", "s", recovery, ["torchrun"])
    show("Time that one report blocks, at 20 a second", "us", report, [])


def alternating(runs):
    """The steps a second of two gangs, which each run while the other is frozen, since the machine's speed drifts."""
    slices, names = table(), list(runs)
    for run in runs.values():
        run.launch_seconds()
    for name, other in [names, names[::-1]] * 25:
        with runs[other].frozen():
            time.sleep(0.1)
            slices[name].append(runs[name].steps_per_second(1))
    return {name: statistics.mean(values) for name, values in slices.items()}


def throughput(options):
    rate = table()
    for _ in range(options.rounds):
        with trial(gpusafe, report_each=True) as ours, trial(torchrun) as theirs:
            for name, value in alternating({"gpusafe": ours, "torchrun": theirs}).items():
                rate[name].append(value)
    show("Throughput, with a report on every step", "steps/s", rate, ["torchrun"])


def eight_ranks(options):
    launch, memory = table(), table()
    for _ in range(options.rounds):
        for launcher in (gpusafe, torchrun):
            with trial(launcher, 8) as run:
                launch[launcher.__name__].append(run.launch_seconds())
                memory[launcher.__name__].append(sum(p.memory_full_info().pss for p in run.processes()) / 1e6)
    show("Launch of 8 ranks", "s", launch, ["torchrun"])
    show("Memory of 8 ranks and their launcher", "MB of PSS", memory, ["torchrun"])


def heavy_import(options):
    recovery = table()
    ways = {"gpusafe": (gpusafe, None), "gpusafe, with preload": (gpusafe, "transformers.trainer")}
    for _ in range(options.rounds):
        for name, (launcher, preload) in (ways | {"torchrun": (torchrun, None)}).items():
            with trial(launcher, heavy=True, preload=preload) as run:
                run.launch_seconds()
                recovery[name].append(run.first_step_after(run.kill_a_rank()))
    show("Recovery when the training imports transformers", "s", recovery, ["torchrun"])


@contextlib.contextmanager
def slow_s3():
    """moto, which takes half a second over each request."""
    import s3fs  # The parts for a GPU run without it.

    code = """if True:
        import time, werkzeug.serving as serving, moto.moto_server.werkzeug_app as moto
        app = moto.DomainDispatcherApplication(moto.create_backend_app)
        server = serving.make_server("127.0.0.1", 0, lambda *request: time.sleep(0.5) or app(*request))
        print(server.port, flush=True)
        server.serve_forever()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{int(server.stdout.readline())}",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        env |= {
            "AWS_ACCESS_KEY_ID": "benchmark",
            "AWS_SECRET_ACCESS_KEY": "benchmark",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        os.environ.update(env)
        try:
            s3fs.S3FileSystem().mkdir("slow")
            yield env
        finally:
            server.kill()


def saves(options):
    """On the disk, neither way always goes first. On S3 the plain one must, or the upload would slow it."""
    with slow_s3() as env:
        timed = gpu_task("workload:time_saves", gpus_per_worker=0, env=env)
        for place, order in (("slow S3", ["plain", "gpusafe"]), ("disk", ["plain", "gpusafe", "gpusafe", "plain"])):
            seconds = table()
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as folder:
                    runner = GPUSafeTaskRunner(storage=folder if place == "disk" else "s3://slow")
                    for way, took in in_a_flow(lambda: timed(folder, order), runner).items():  # noqa: B023
                        seconds[way].append(took)
            show(f"Time that a save of 1 GB blocks, to {place}", "s", seconds, ["plain"])


def ordinary(options):
    nothing, seconds = task(name="nothing")(lambda: None), table()

    def in_turn():
        nothing.submit().wait()  # starts the worker
        began = time.perf_counter()
        for _ in range(40):
            nothing.submit().wait()
        return (time.perf_counter() - began) / 40 * 1000

    for _ in range(options.rounds):
        for name, runner in (("gpusafe", GPUSafeTaskRunner()), ("prefect-ray", RayTaskRunner())):
            seconds[name].append(in_a_flow(in_turn, runner))
    show("An ordinary task, submitted and waited for", "ms", seconds, ["prefect-ray"])
