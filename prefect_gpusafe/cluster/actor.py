"""The agent as a Ray actor."""

import time

import psutil
import ray

from .. import __version__
from ..messages import Command, Draining, Event, Launch
from ..node.agent import Agent
from ..timeouts import Timeouts
from . import ray_private

DRAIN_CHECK_SECONDS = 1


class AgentActor(Agent):
    def __init__(self, name: str, declared_gpus: int, timeouts: Timeouts) -> None:
        ray_private.restore_oom_score()
        super().__init__(name, declared_gpus, ray_private.node_environment(), timeouts)
        self._drain_check_due = 0.0

    def version(self) -> str:
        return __version__

    def send(self, command: Command, after: None = None) -> None:
        """`after` is the result of the previous call, which makes Ray keep the order."""
        super().send(command)

    def poll(self) -> list[Event] | None:
        events = super().poll()
        if events is None or time.monotonic() < self._drain_check_due:
            return events
        self._drain_check_due = time.monotonic() + DRAIN_CHECK_SECONDS
        return [Draining(self._name), *events] if ray_private.draining() else events

    def _environment(self) -> dict[str, str]:
        env = super()._environment()
        if "OMP_NUM_THREADS" not in psutil.Process().environ():  # Ray sets it from the agent's own 0 CPUs
            env.pop("OMP_NUM_THREADS", None)
        return env

    def _working_folder(self, launch: Launch) -> str | None:
        shipped = "working_dir" in ray.get_runtime_context().runtime_env
        return None if shipped else super()._working_folder(launch)
