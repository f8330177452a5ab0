"""Measures this package and its peers in turn, and prints ratios with their spread: make benchmark"""

import argparse
import contextlib
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ |= {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL", "PYTHONPATH": str(Path(__file__).parent)}

import psutil
from launchers import bare, gpusafe, ray_train, torchrun, trial
from prefect import flow, task
from prefect.testing.utilities import prefect_test_harness
from prefect_ray import RayTaskRunner

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

RAY = {"num_cpus": 8, "log_to_driver": False, "logging_level": logging.ERROR}


def show(title, unit, samples, against):
    """Medians with their range. Each ratio is taken within a round, against that round's peer."""
    print(f"\n{title} ({unit})")
    for name, values in samples.items():
        line = f"  {name:<12} {spread(values)}"
        if name == next(iter(samples)):
            for peer in against:
                line += f"   {spread([a / b for a, b in zip(values, samples[peer], strict=True)])} x {peer}"
        print(line, flush=True)


def spread(values):
    return f"{statistics.median(values):.4g} [{min(values):.4g} to {max(values):.4g}]"


def table():
    return defaultdict(list)


def in_a_flow(work, runner=None):
    return flow(name="benchmark", task_runner=runner or GPUSafeTaskRunner())(work)()


def two_ranks(options):
    launch, recovery, report, rate = table(), table(), table(), table()
    for _ in range(options.rounds):
        for launcher in (gpusafe, bare, torchrun, ray_train):
            name = launcher.__name__
            reports = {gpusafe: 60, ray_train: 3}.get(launcher)
            with trial(launcher, reports=reports, throughput_steps=4000 * (launcher in (gpusafe, torchrun))) as run:
                launch[name].append(run.launch_seconds())
                time.sleep(1)
                recovery[name].append(run.first_step_after(run.kill_a_rank()))
            if reports:
                report[name].append(run.done["report_seconds"] * 1e6)
            if "steps_per_second" in run.done:
                rate[name].append(run.done["steps_per_second"])
    show("Launch, from the call to the first step", "s", launch, ["bare", "torchrun"])
    show("Recovery, from SIGKILL of a rank to the next first step", "s", recovery, ["torchrun"])
    show("Time that one report blocks, at 20 a second", "us", report, [])
    show("Throughput, with a report on every step", "steps/s", rate, ["torchrun"])


def eight_ranks(options):
    launch, memory = table(), table()
    for _ in range(options.rounds):
        for launcher in (gpusafe, torchrun):
            with trial(launcher, 8) as run:
                launch[launcher.__name__].append(run.launch_seconds())
                memory[launcher.__name__].append(run.pss_megabytes())
    show("Launch of 8 ranks", "s", launch, ["torchrun"])
    show("Memory of 8 ranks and their launcher", "MB of PSS", memory, ["torchrun"])


def heavy_import(options):
    recovery = table()
    for _ in range(options.rounds):
        for launcher in (gpusafe, torchrun):
            with trial(launcher, heavy=True) as run:
                run.launch_seconds()
                recovery[launcher.__name__].append(run.first_step_after(run.kill_a_rank()))
    show("Recovery when the training imports transformers", "s", recovery, ["torchrun"])


def kills(options):
    """One round, since it is long. The undisturbed rate is measured for a sixth of the time, and scaled."""
    print(f"\nSteps in {options.seconds} s from the first step, with a kill every 30 s and a save every 2000 steps")
    for launcher in (gpusafe, torchrun, ray_train):
        steps = []
        for seconds, interval in ((options.seconds / 6, options.seconds), (options.seconds, 30)):
            with trial(launcher, save_every=2000) as run:
                run.launch_seconds()
                end = time.time() + seconds
                for left in range(int(seconds) - interval // 2, 0, -interval) if interval == 30 else ():
                    time.sleep(max(0, end - left - time.time()))
                    run.kill_a_rank()
                time.sleep(end - time.time())
            steps.append(run.done["steps"] * options.seconds / seconds)
        print(
            f"  {launcher.__name__:<12} {steps[1]:.0f}, {steps[1] / steps[0]:.1%} of {steps[0]:.0f} undisturbed",
            flush=True,
        )


@contextlib.contextmanager
def slow_s3():
    """moto, which takes half a second over each request."""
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
            __import__("s3fs").S3FileSystem().mkdir("slow")
            yield env
        finally:
            server.kill()


def saves(options):
    seconds = table()
    with slow_s3() as env, tempfile.TemporaryDirectory() as folder:
        timed = gpu_task("workload:time_saves", gpus_per_worker=0, env=env)
        for _ in range(options.rounds):
            for name, storage in (("slow S3", "s3://slow"), ("disk", folder)):
                plain, ours = in_a_flow(lambda: timed(folder), GPUSafeTaskRunner(storage=storage))
                seconds[name].append(ours)
                seconds[f"plain ({name})"].append(plain)
    for name in ("slow S3", "disk"):
        pair = {"gpusafe": seconds[name], "plain": seconds[f"plain ({name})"]}
        show(f"Time that a save of 1 GB blocks, to {name}", "s", pair, ["plain"])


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
    used = f"{time.process_time() - cpu:5.1f} s of CPU, {peaks[0] / 1e6:.0f} MB, {peaks[1]} threads"
    print(f"  {title:<22} {time.perf_counter() - began:6.1f} s; the flow process: {used}", flush=True)


def growth(options):
    print("\nGrowth, in one round")
    rest = gpu_task("workload:rest", backend="gloo")
    pour = gpu_task("workload:pour", backend="gloo", keep_checkpoints=2)
    for count in (20, 200):
        with watched(f"{count} mapped tasks"):
            in_a_flow(lambda: rest.map([0] * count).result())  # noqa: B023
    for ranks in (4, 32):
        with watched(f"{ranks} CPU ranks"):
            in_a_flow(lambda: rest.with_options(workers=ranks, gpus_per_worker=0, cpus_per_worker=0)())  # noqa: B023
    for kind, count in (("reports", 300_000), ("lines", 100_000), ("checkpoints", 200)):
        for amount in (count, count * 10):
            with watched(f"{amount} {kind}"):
                in_a_flow(lambda: pour(**{kind: amount}))  # noqa: B023


def steering(options):
    """What one node costs the flow process while it trains, over what that process uses when idle."""

    def cpu_share():
        cpu = time.process_time()
        time.sleep(15)
        return (time.process_time() - cpu) / 15

    idle = cpu_share()
    with trial(gpusafe, throughput_steps=30_000) as run:
        run.launch_seconds()
        Path(run.folder, "stop").touch()
        busy = cpu_share()
    print(f"\nThe flow process uses {idle:.2%} of a core when idle, and {busy:.2%} steering one reporting node")


def cold_start(options):
    seconds = table()
    for _ in range(options.rounds):
        began = time.time()
        with trial(gpusafe) as run:
            seconds["gpusafe"].append(run.first_step_after(began))
    show("Cold start, from calling the flow, with its embedded Ray, to the first step", "s", seconds, [])


PARTS = [cold_start, growth, steering, ordinary, saves, eight_ranks, heavy_import, two_ranks, kills]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default, all of: {' '.join(part.__name__ for part in PARTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=300, help="of the run with kills")
    arguments = parser.parse_args()
    chosen = [{part.__name__: part for part in PARTS}[name] for name in arguments.parts] or PARTS
    with prefect_test_harness(server_startup_timeout=120):
        for part in chosen:
            with contextlib.nullcontext() if part is cold_start else GPUSafeTaskRunner(init_kwargs=RAY):
                part(arguments)
