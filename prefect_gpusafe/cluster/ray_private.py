"""Every use of something that Ray does not promise, each with its reason. docs/architecture.md names their tests."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import psutil
import ray


@contextlib.contextmanager
def loopback_only(dashboard: bool) -> Iterator[None]:
    """For the life of an embedded Ray: keeps it on loopback, off the network and out of the home folder."""
    from ray._private import node, ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    tokens = AuthenticationTokenLoader.instance()
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        stack.callback(tokens.reset_cache)
        for name, value in variables.items():
            stack.callback(_put_variable, name, os.environ.get(name))
            _put_variable(name, value)
        tokens.reset_cache()
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        if not dashboard:  # even when it is switched off, it asks the cloud metadata addresses where it is
            stack.enter_context(mock.patch.object(node.Node, "start_api_server", return_value=None))
        yield


def _put_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def granted_slots() -> list[int]:
    """In a task: the numbers of its GPUs. The public ids are already looked up in a mask that hooks can change."""
    resources = ray._private.worker.global_worker.core_worker.resource_ids()  # type: ignore[attr-defined]
    return sorted({slot for name, held in resources.items() if re.match("GPU(_group_|$)", name) for slot, _ in held})


def node_environment() -> dict[str, str]:
    """In a worker: what its node was started with, whatever Ray, a runtime_env or a hook has set since."""
    return psutil.Process(int(os.environ["RAY_RAYLET_PID"])).environ()


def draining() -> bool:
    """In a worker: whether Ray is about to give up this node."""
    return ray.get_runtime_context().get_node_id() in ray._private.state.state.get_draining_nodes()


def has_autoscaler() -> bool:
    """In a worker: whether nodes are added on demand. Every cluster has a monitor, but most only watch."""
    from ray.autoscaler.v2 import sdk, utils
    from ray.experimental import internal_kv

    if utils.is_autoscaler_v2(fetch_from_server=True):
        state = sdk.get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())
        return any(node.instance_id for node in state.node_states)
    status = json.loads(internal_kv._internal_kv_get("__autoscaling_status") or "{}")
    kinds = status.get("autoscaler_report", {}).get("active_nodes", {})
    return any(not re.fullmatch("node_[0-9a-f]{56}", kind) for kind in kinds)


def walk_shipped(folder: Path, excludes: Sequence[str], visit: Callable[[Path], None]) -> None:
    """Visits what Ray would upload. Ray itself reads and zips all of it before it looks at the size."""
    from ray._private import ray_constants
    from ray._private.runtime_env import packaging

    patterns = [*ray_constants.get_runtime_env_default_excludes(), *excludes]
    packaging._dir_travel(folder, [packaging._get_excludes(folder, patterns)], visit, True, logger=mock.Mock())
