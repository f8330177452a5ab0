"""The flow process's handle on one node's agent."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import __version__
from ..devices.gpu import Gpu
from ..errors import PayloadError, PlacementError, RankError
from ..timeouts import TIMEOUTS
from .agent import Agent
from .shapes import Host
from .waiter import Waiter


class NodeGone(Exception):
    """The agent died, or its node did."""


# One thread polls while others bring commands. The agent holds no resources: the reservation does.
_OPTIONS: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 4, "enable_task_events": False}
_Agent: Any = ray.remote(**_OPTIONS)(Agent)


class Node:
    def __init__(self, host: Host, runtime_env: dict[str, Any]) -> None:
        self.host = host
        self.gpus: list[Gpu] = []  # those that the gang was granted, in the order of the mask once it is final
        self.mask = ""
        self.lost = False
        strategy = NodeAffinitySchedulingStrategy(host.id, soft=False)
        try:
            self.agent = _Agent.options(scheduling_strategy=strategy, runtime_env=runtime_env).remote(
                host.gpus, TIMEOUTS
            )
        except (ValueError, TypeError) as error:
            raise PayloadError(f"Ray refuses the task's runtime_env: {error}") from error

    def wait_until_up(self, waiter: Waiter) -> None:
        try:
            version = self.result(self.agent.version.remote(), waiter)
        except NodeGone as error:
            if missing := re.findall("No module named '.*?'", str(error)):
                raise PayloadError(f"{missing[-1]} on {self.host.name}. Install prefect-gpusafe there.") from error
            if getattr(error.__cause__, "actor_init_failed", False):  # and would fail again
                raise PlacementError(f"The agent cannot start on {self.host.name}: {error}") from error
            raise
        if version != __version__:
            raise PayloadError(
                f"{self.host.name.capitalize()} has prefect-gpusafe {version}, but the flow has {__version__}. "
                "Install one version everywhere."
            )

    def examine(self, slots: Sequence[int], share: float, waiter: Waiter) -> list[Gpu]:
        gpus: list[Gpu] = self.result(self.agent.examine.remote(slots, share), waiter)
        return gpus

    def result(self, ref: Any, waiter: Waiter) -> Any:
        waiter.ready([ref])
        try:
            return ray.get(ref)
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise PayloadError(f"The runtime_env cannot be set up on {self.host.name}: {error}") from error
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) and "No module named" not in str(error):
                raise RankError(f"The agent failed on {self.host.name}: {error}") from error
            raise NodeGone(str(error)) from error

    def close(self) -> None:
        """Returns when the node's processes are gone, or when it does not answer."""
        with contextlib.suppress(ray.exceptions.RayError):
            if self.mask and not self.lost:
                ray.wait([self.agent.close.remote()], timeout=TIMEOUTS.close_node)
            ray.kill(self.agent)
