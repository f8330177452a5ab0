"""Helpers that run flows on real Prefect and Ray, and read back what a user would see."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import ray
from prefect import flow

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
TARGETS = ROOT / "tests" / "targets"
ISOLATED = "LOOPBACK_ISOLATED" in os.environ


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def marked(mark):
    """The live processes whose environment has MARK=mark."""
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == str(mark)]


def all_free():
    """Whether Ray counts every CPU and GPU as free, and holds no reservation."""
    total, free = ray.cluster_resources(), ray.available_resources()
    held = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    return not held and all(abs(total.get(name, 0) - free.get(name, 0)) < 1e-3 for name in ("CPU", "GPU"))


@contextlib.contextmanager
def background(*command, log, **options):
    """A process that is killed, with those below it, when the block ends."""
    with open(log, "ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [] if process.poll() is not None else psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
        process.wait()


def python(*arguments, env=None, cwd=None, prefix=(), check=True):
    done = subprocess.run(
        list(map(str, [*prefix, sys.executable, *arguments])),
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class Server(contextlib.ExitStack):
    """A Prefect server that can be taken down and brought back."""

    def __init__(self, port, home):
        super().__init__()
        self.port, self.home, self.url = port, home, f"http://127.0.0.1:{port}/api"

    def __enter__(self):
        host = "0.0.0.0" if ISOLATED else "127.0.0.1"  # the nodes of test clusters come over a bridge
        env = os.environ | {"PREFECT_HOME": str(self.home), "PREFECT_API_URL": self.url}
        command = BIN / "prefect", "server", "start", "--no-ui", "--host", host, "--port", self.port
        self.enter_context(background(*command, log=f"{self.home}/server.log", env=env))
        eventually(self._healthy, 120)
        return self

    def _healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/ready").is_success


def request(method, path, url=None, /, **body):
    def answer():  # the server says 503 while SQLite is locked
        response = httpx.request(method, f"{url or os.environ['PREFECT_API_URL']}/{path}", json=body, timeout=60)
        return response.status_code != 503 and response

    response = eventually(answer).raise_for_status()
    return response.content and response.json()


def read(kind, url=None, **filters):
    return request("POST", f"{kind}/filter", url, **filters)


def task_runs(flow_run_id, count, url=None):
    """A flow run's task runs by task name, once the API has their final states."""

    def final():
        runs = read("task_runs", url, flow_runs={"id": {"any_": [str(flow_run_id)]}})
        ended = [run for run in runs if run["state_type"] not in ("PENDING", "RUNNING", "SCHEDULED")]
        return len(ended) >= count and {run["name"].rpartition("-")[0] or run["name"]: run for run in ended}

    return eventually(final)


def artifacts_of(task_run_id, url=None):
    found = read("artifacts", url, artifacts={"task_run_id": {"any_": [str(task_run_id)]}})
    return {artifact["key"].rpartition("-")[2]: artifact["data"] for artifact in found}


def unquoted(cell):
    return re.sub(r"^(`+) (.*) \1$", r"\2", cell).replace("\\|", "|")


def rows(markdown):
    """The first table of an artifact."""
    lines = [line for line in markdown.partition("####")[0].splitlines() if line.startswith("| ")]
    header, _, *body = [[unquoted(cell) for cell in line[2:-2].split(" | ")] for line in lines]
    return [dict(zip(header, row, strict=True)) for row in body]


@dataclass
class Ran:
    state: object
    errors: list  # of the tries that were retried, or would have been

    @property
    def result(self):
        return self.state.result()

    @property
    def error(self):
        assert self.state.is_failed(), self.state
        return self.state.result(raise_on_failure=False)

    @property
    def id(self):
        return str(self.state.state_details.task_run_id)

    @property
    def artifacts(self):
        return artifacts_of(self.id)

    @property
    def records(self):
        def whole():
            found = []
            while page := read("logs", logs={"task_run_id": {"any_": [self.id]}}, offset=len(found)):
                found += page
            return any(log["message"].startswith("Finished in state") for log in found) and found

        return eventually(whole)

    @property
    def logs(self):
        return "\n".join(log["message"] for log in self.records)


def train(target, *args, runner=None, kwargs=None, **options):
    """Submits one GPU task in a flow. Unless told otherwise it has no GPU and, to save time, no preload."""
    errors, states = [], []

    def note(task, task_run, state):
        errors.append(state.data)
        return True

    task = gpu_task(target, **{"gpus_per_worker": 0, "preload": [], "retry_condition_fn": note} | options)

    @flow(task_runner=runner or GPUSafeTaskRunner())
    def one_task():
        states.append(task.submit(*args, **kwargs or {}, return_state=True))

    one_task()
    return Ran(states[0], errors)
