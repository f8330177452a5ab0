"""Runs the workload under each launcher, with restarts, and follows it through its journal."""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil
from prefect import flow

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

HERE = Path(__file__).parent
RESTARTS = 100
FILES = "journal", "counter", "stop"
QUIET_RAY = {"log_to_driver": False, "logging_level": logging.ERROR}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def in_a_flow(work, runner=None):
    return flow(name="benchmark", task_runner=runner or GPUSafeTaskRunner())(work)()


def gpusafe(config, ranks, calling):
    options = {"retries": RESTARTS, "keep_checkpoints": 2, "env": {"BENCHMARK": config["folder"]}}
    options |= {"backend": "auto" if "module" in config else "gloo", "preload": config.get("preload")}
    if "module" in config:
        task = gpu_task(f"{config['module']}:{config['way']}", workers=ranks, **options)
    elif "way" in config:
        task = gpu_task(f"large_state:{config['way']}", workers=ranks, gpus_per_worker=0, **options)
    else:
        task = gpu_task("workload:under_gpusafe", workers=ranks, **options)

    @flow(task_runner=GPUSafeTaskRunner(storage=config["folder"]))
    def benchmark():
        calling()
        task.submit(config).result()

    benchmark()


def torchrun(config, ranks, calling):
    # Without this variable, restarted gloo ranks can hang.
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "BENCHMARK": config["folder"]}
    flags = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={RESTARTS}"
    module = config.get("module", "large_state" if "way" in config else "workload")
    if module == "large_state":  # Its tensors are on the CPU.
        env["CUDA_VISIBLE_DEVICES"] = ""
    script = HERE / f"{module}.py"
    calling()
    command = [sys.executable, "-m", "torch.distributed.run", *flags, script, json.dumps(config)]
    subprocess.run(command, env=env, check=True, **QUIET)


def bare(config, ranks, calling):
    calling()
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        shared |= {"OMP_NUM_THREADS": "1", "BENCHMARK": config["folder"]}
        command = [sys.executable, HERE / "workload.py", json.dumps(config)]
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        processes = [subprocess.Popen(command, env=os.environ | shared | place, **QUIET) for place in places]
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.02)
        if not any(statuses):
            return
        for process in processes:
            process.kill()
            process.wait()


def ray_train(config, ranks, calling):
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    trainer = TorchTrainer(
        lambda config: __import__(config.get("module", "workload")).under_ray_train(config),
        train_loop_config=config,
        torch_config=TorchConfig(backend="nccl" if "module" in config else "gloo"),
        scaling_config=train.ScalingConfig(num_workers=ranks, use_gpu=True),
        run_config=train.RunConfig(
            storage_path=config["folder"],
            failure_config=train.FailureConfig(max_failures=RESTARTS),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    )
    calling()
    trainer.fit()


class Trial:
    def __init__(self, launcher, folder, ranks):
        self.launcher, self.folder, self.ranks = launcher, folder, ranks
        self.called = self.running = None

    def events(self, kind):
        lines = Path(self.folder, "journal").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def first_step_after(self, moment):
        """Waits until every rank has made a first step since then, and returns how long that took."""
        while len(firsts := [event for event in self.events("first") if event["time"] > moment]) < self.ranks:
            assert not self.running.done(), self.running.result()
            time.sleep(0.05)
        return max(event["time"] for event in firsts) - moment

    def launch_seconds(self):
        self.first_step_after(0)
        return self.first_step_after(self.called)

    def last_rank(self):
        return [event["pid"] for event in self.events("first") if event["rank"] == self.ranks - 1][-1]

    def kill_a_rank(self):
        os.kill(self.last_rank(), signal.SIGKILL)
        return time.time()

    def steps(self):
        """How many rank 0 has made, and when it made the last."""
        return numpy.fromfile(Path(self.folder, "counter"))

    def steps_per_second(self, seconds):
        before = self.steps()
        time.sleep(seconds)
        steps, took = self.steps() - before
        return steps / took

    def processes(self):
        """The ranks and all that the launcher adds on their node, with this package's Ray actors."""
        everything = psutil.process_iter(["environ"])
        marked = [process for process in everything if (process.info["environ"] or {}).get("BENCHMARK") == self.folder]
        below = psutil.Process().children(recursive=True) if self.launcher is gpusafe else []
        return marked + [process for process in below if process.name().startswith("ray::Agent")]

    @contextlib.contextmanager
    def frozen(self):
        with contextlib.ExitStack() as stack:
            for process in (process for process in self.processes() if not process.name().startswith("ray::")):
                process.suspend()
                stack.callback(process.resume)
            yield


@contextlib.contextmanager
def trial(launcher, ranks=2, **config):
    """The workload runs until the block ends. Afterwards, `.done` holds its timings."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        this = Trial(launcher, folder, ranks)
        config |= {"folder": folder} | {name: f"{folder}/{name}" for name in FILES}
        numpy.zeros(2).tofile(config["counter"])
        Path(config["journal"]).touch()
        this.running = pool.submit(launcher, config, ranks, lambda: setattr(this, "called", time.time()))
        try:
            yield this
        finally:
            Path(config["stop"]).touch()
        this.running.result()
        this.done = this.events("done")[-1]
