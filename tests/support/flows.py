"""Helpers that run flows on real Prefect and Ray, and read back what a user would see."""

import contextlib
import functools
import os
from dataclasses import dataclass

import httpx
import ray
from prefect import flow
from processes import BIN, ISOLATED, background, eventually

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task


def all_free():
    """Whether Ray counts every CPU and GPU as free, and holds no reservation."""
    total, free = ray.cluster_resources(), ray.available_resources()
    held = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    return not held and all(abs(total.get(name, 0) - free.get(name, 0)) < 1e-3 for name in ("CPU", "GPU"))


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


@dataclass
class Ran:
    state: object
    errors: list  # the errors of the tries that were retried, or would have been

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


train_on_gpus = functools.partial(train, gpus_per_worker=1)
