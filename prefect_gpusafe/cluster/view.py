"""What the cluster has, what is free, and whether it can grow. Some of that only a worker can ask."""

import contextlib
import functools
from typing import Any

import ray

from ..common.timeouts import TIMEOUTS
from ..controller.resources import Host
from ..controller.waiter import Waiter
from ..protocol.board import Board
from . import ray_private
from .agents import is_ready

_ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
_has_autoscaler = ray.remote(**_ON_HEAD)(ray_private.has_autoscaler)
_free_resources = ray.remote(num_cpus=0)(ray_private.free_resources)


def alive_hosts() -> list[Host]:
    hosts = [Host(n["NodeID"], n["NodeManagerAddress"], n["Resources"]) for n in ray.nodes() if n["Alive"]]
    return sorted(hosts, key=lambda host: (host.address, host.id))


def cluster_board() -> Board:
    return Board(lambda name: ray_private.SharedValues(f"gpusafe-{name}", TIMEOUTS.reach_cluster))


def can_grow(waiter: Waiter) -> bool:
    answer = _has_autoscaler.remote()
    if waiter.until(functools.partial(is_ready, answer), TIMEOUTS.examination):
        with contextlib.suppress(ray.exceptions.RayError):  # the head need not have this package
            return bool(ray.get(answer))
    return False


def free_resources() -> dict[str, dict[str, float]]:
    """Returns the free resources of each node that takes new work, by its id.

    The answer may lag by a moment, and is empty if no worker answers.
    """
    with contextlib.suppress(ray.exceptions.RayError):
        return dict(ray.get(_free_resources.remote(), timeout=TIMEOUTS.close_node))
    return {}
