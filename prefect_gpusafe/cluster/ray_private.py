"""Every use of something that Ray does not promise, each with its reason. docs/architecture.md names their tests."""

import contextlib
import functools
import json
import os
import re
import secrets
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray


@contextlib.contextmanager
def loopback_only(dashboard: bool) -> Iterator[None]:
    """Keeps an embedded Ray on loopback, off the network and out of the home folder, for as long as it lives."""
    from ray._private import node, ray_constants, services
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    tokens = AuthenticationTokenLoader.instance()
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    variables["RAY_worker_niceness"] = os.environ.get("RAY_worker_niceness", "0")  # noqa: SIM112
    variables["RAY_AUTH_MODE"] = os.environ.get("RAY_AUTH_MODE", "token")  # Older releases have no token by default.
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        stack.callback(tokens.reset_cache)
        stack.callback(Config.initialize, "")  # This reads the variables again.
        for name, value in variables.items():
            stack.callback(_put_variable, name, os.environ.get(name))
            _put_variable(name, value)
        Config.initialize("")
        tokens.reset_cache()
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Under `uv run`, the workers would otherwise run in a temporary copy of the project.
        stack.enter_context(mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # Prefect stops a flow by signalling its process group, and the ranks need Ray for their last save.
        in_own_session = functools.partial(services.ConsolePopen, start_new_session=True)
        stack.enter_context(mock.patch.object(services, "ConsolePopen", in_own_session))
        if not dashboard:  # even when it is switched off, it asks the cloud metadata addresses where it is
            stack.enter_context(mock.patch.object(node.Node, "start_api_server", return_value=None))
        yield


@contextlib.contextmanager
def outliving_the_raylet() -> Iterator[None]:
    """Ray ends a driver whose raylet is dead, which it takes to be so if its parent is process 1, as under systemd.

    Told a raylet's id, it looks at that process instead.
    """
    before = os.environ.get("RAY_RAYLET_PID")
    os.environ["RAY_RAYLET_PID"] = str(os.getpid())
    try:
        yield
    finally:
        _put_variable("RAY_RAYLET_PID", before)


def no_crash_handler() -> contextlib.AbstractContextManager[object]:
    """Ray takes SIGTERM for a crash, and aborts its driver 3 seconds later, while the ranks are still saving."""
    from ray._private import ray_constants

    return mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def _put_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def granted_slots() -> list[int]:
    """Returns the numbers of this Ray task's GPUs.

    The public ids are already looked up in a mask that hooks can change.
    """
    resources = ray._private.worker.global_worker.core_worker.resource_ids()  # type: ignore[attr-defined]
    return sorted({slot for name, held in resources.items() if re.match("GPU(_group_|$)", name) for slot, _ in held})


def node_environment() -> dict[str, str]:
    """Returns the variables that this worker's node was started with, whatever has changed them since."""
    return psutil.Process(int(os.environ["RAY_RAYLET_PID"])).environ()


def with_usual_niceness(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """A worker gives itself a niceness of 15, which its children inherit and only root could take back."""
    variables = runtime_env.get("env_vars", {})
    return runtime_env | {"env_vars": {"RAY_worker_niceness": "0"} | variables}


def restore_oom_score() -> None:
    """Gives this worker its raylet's OOM score.

    Ray marks a worker as the first that the kernel is to kill, and its children inherit that.
    """
    with contextlib.suppress(OSError):  # A sandbox may have no such file.
        of_node = Path(f"/proc/{os.environ['RAY_RAYLET_PID']}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(of_node)


def draining() -> bool:
    """Returns whether Ray is about to give up this worker's node."""
    return ray.get_runtime_context().get_node_id() in ray._private.state.state.get_draining_nodes()


def has_autoscaler() -> bool:
    """Returns whether nodes are added on demand. It runs in a worker on the head.

    Most clusters have a monitor that only watches. KubeRay starts none where its autoscaler runs in another container.
    """
    from ray.autoscaler.v2 import sdk, utils
    from ray.experimental import internal_kv

    session = os.path.basename(ray._private.worker.global_worker.node.get_session_dir_path())  # type: ignore[union-attr]
    for process in psutil.process_iter(["cmdline"]):
        command = " ".join(process.info["cmdline"] or ())
        if re.search(r"autoscaler/\w+/monitor\.py", command) and session in command:
            return "--autoscaling-config" in command
    if utils.is_autoscaler_v2(fetch_from_server=True):
        return sdk.get_cluster_status(ray.get_runtime_context().gcs_address).stats.autoscaler_version != "0"
    return bool(internal_kv._internal_kv_get("__autoscaling_status"))


def free_resources() -> dict[str, dict[str, float]]:
    """Returns the free resources of each node that takes new work, by its id. It runs in a worker."""
    state = ray._private.state.state
    draining = state.get_draining_nodes()
    return {node: free for node, free in state.available_resources_per_node().items() if node not in draining}


def embedded_processes() -> list[subprocess.Popen[bytes]]:
    """Returns the processes without which the Ray that this process has started is dead."""
    processes = ray._private.worker._global_node.all_processes  # type: ignore[attr-defined]
    return [info.process for name in ("raylet", "gcs_server") for info in processes[name]]


class _ClosingWorker:
    """Stands in for the core worker, and fails with an AttributeError from the moment that it is shut down."""

    def __init__(self, core_worker: Any) -> None:
        self._core_worker = core_worker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core_worker, name)

    def shutdown_driver(self) -> None:
        core_worker, self._core_worker = self._core_worker, None
        core_worker.shutdown_driver()


def shutdown() -> None:
    """Shuts Ray down, while other threads may still hold its objects.

    Within `ray.shutdown()`, Ray ends the whole process if another thread so much as drops an ObjectRef.
    """
    worker: Any = ray._private.worker.global_worker
    if hasattr(worker, "core_worker"):
        worker.core_worker = _ClosingWorker(worker.core_worker)
    node = worker.node
    started = [info.process for infos in node.all_processes.values() for info in infos] if node else []
    ray.shutdown()
    for process in started:  # Older releases kill these processes, and leave them as zombies.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)


def client_has_given_up() -> Callable[[], bool]:
    """Returns a function that tells whether Ray's client has lost its connection for good.

    Over ray://, Ray mends short breaks itself. After a longer one, every call fails.
    """
    worker = ray.util.client.ray.get_context().client_worker
    return lambda: bool(worker and (worker._in_shutdown or worker.data_client._in_shutdown))


def no_automatic_start() -> contextlib.AbstractContextManager[object]:
    """Keeps Ray from starting by itself.

    Between a break and the next connection, any call would start a Ray of its own.
    """
    from ray._private import auto_init_hook

    return mock.patch.object(auto_init_hook, "enable_auto_connect", False)


class SharedValues:
    """Ray's key-value store, which all flows of a cluster reach without a worker.

    Ray ends a process whose call has waited a minute for the head. `seconds` makes such a call fail before that.
    """

    def __init__(self, namespace: str, seconds: float | None = None) -> None:
        self._namespace, self._seconds = namespace.encode(), seconds

    def put(self, key: str, value: object) -> None:
        self._call("put", key.encode(), json.dumps(value).encode(), overwrite=True)

    def delete(self, key: str) -> None:
        self._call("del", key.encode(), del_by_prefix=False)

    def read(self) -> dict[str, Any]:
        values = {key.decode(): self._call("get", key) for key in self._call("keys", b"")}
        return {key: json.loads(value) for key, value in values.items() if value}

    def _call(self, operation: str, *arguments: bytes, **options: bool) -> Any:
        from ray.experimental import internal_kv

        if ray.util.client.ray.is_connected():
            function = getattr(internal_kv, "_internal_kv_list" if operation == "keys" else f"_internal_kv_{operation}")
            return function(*arguments, namespace=self._namespace, **options)
        function = getattr(internal_kv.internal_kv_get_gcs_client(), f"internal_kv_{operation}")
        return function(*arguments, namespace=self._namespace, timeout=self._seconds, **options)


def walk_shipped(folder: Path, excludes: Sequence[str], visit: Callable[[Path], None]) -> None:
    """Visits what Ray would upload. Ray itself reads and zips all of it before it looks at the size."""
    from ray._private.runtime_env import packaging

    packaging._dir_travel(folder, [packaging._get_excludes(folder, list(excludes))], visit, True, logger=mock.Mock())
