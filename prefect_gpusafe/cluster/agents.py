"""A gang's agents as Ray actors: the actor, the controller's handle on it, and the reservation that holds them."""

import contextlib
import json
import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import __version__
from ..common.timeouts import TIMEOUTS, Timeouts
from ..controller.resources import Host
from ..controller.transport import NodeLostError
from ..controller.waiter import Waiter
from ..devices.gpu import Gpu
from ..errors import PayloadError, PlacementError, RankError
from ..node.agent import Agent
from ..protocol.assignment import RAY_VARIABLE, Launch
from ..protocol.messages import Command, Draining, Event, NodeLost
from . import ray_private
from .connection import LINK

DRAIN_CHECK_SECONDS = 1

# One thread polls while others bring commands. The agent holds no resources: the reservation does.
_OPTIONS: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 4, "enable_task_events": False}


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
        context = ray.get_runtime_context()
        # The crash handler would abort a rank that has joined Ray, 3 seconds into its last save.
        joining = {RAY_VARIABLE: json.dumps([context.gcs_address, dict(context.runtime_env)])}
        return env | joining | {"RAY_ADDRESS": context.gcs_address, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}

    def _working_folder(self, launch: Launch) -> tuple[str | None, bool]:
        if "working_dir" not in ray.get_runtime_context().runtime_env:
            return super()._working_folder(launch)
        return (launch.project.path, False) if launch.project and launch.project.is_here else (None, True)


_Agent: Any = ray.remote(**_OPTIONS)(AgentActor)


def _start_agent(host: Host, runtime_env: dict[str, Any]) -> Any:
    strategy = NodeAffinitySchedulingStrategy(host.id, soft=False)
    try:
        return _Agent.options(scheduling_strategy=strategy, runtime_env=runtime_env).remote(
            host.name, host.gpus, TIMEOUTS
        )
    except (ValueError, TypeError) as error:
        raise PayloadError(f"Ray refuses the task's runtime_env: {error}") from error


def is_ready(ref: Any, seconds: float) -> bool:
    return bool(ray.wait([ref], timeout=seconds)[0])


@dataclass(frozen=True, eq=False)
class RayReply:
    ref: Any
    node: str

    def result(self) -> Any:
        try:
            return ray.get(self.ref)
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise PayloadError(f"The runtime_env cannot be set up on {self.node}: {error}") from error
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) and "No module named" not in str(error):
                raise RankError(f"The agent failed on {self.node}: {error}") from error
            raise NodeLostError(str(error)) from error

    def wait(self, waiter: Waiter, limit: float = math.inf) -> Any:
        if not waiter.until(lambda seconds: is_ready(self.ref, seconds), limit):
            raise NodeLostError(f"Its agent has not answered for {limit:g} s.")
        return self.result()


class _PollReply(RayReply):
    def result(self) -> Any:
        try:
            return ray.get(self.ref)
        except ray.exceptions.RayError as error:
            return [NodeLost(self.node, f"Its agent is gone. {error}")]


class RayNode:
    def __init__(self, host: Host, runtime_env: dict[str, Any], *, embedded: bool) -> None:
        self.host = host
        self.gpus: list[Gpu] = []
        self._has_processes, self._generation = False, LINK.generation
        self._last_sent: Any = None
        # On a cluster, a spare agent would keep the autoscaler from giving up its node.
        self._uses_a_spare = embedded and not runtime_env
        spare = LINK.spare_agent.pop(repr(TIMEOUTS), None) if self._uses_a_spare else None
        runtime_env = runtime_env if embedded else ray_private.with_usual_niceness(runtime_env)
        self._agent = spare or _start_agent(host, runtime_env)

    def wait_until_up(self, waiter: Waiter) -> None:
        try:
            version = self.reply(self._agent.version.remote()).wait(waiter)
        except NodeLostError as error:
            if missing := re.findall("No module named '.*?'", str(error)):
                raise PayloadError(f"{missing[-1]} on {self.host.name}. Install prefect-gpusafe there.") from error
            if getattr(error.__cause__, "actor_init_failed", False):  # A new actor would fail in the same way.
                raise PlacementError(f"The agent cannot start on {self.host.name}: {error}") from error
            raise
        if version != __version__:
            raise PayloadError(
                f"{self.host.name.capitalize()} has prefect-gpusafe {version}, but the flow has {__version__}. "
                "Install one version everywhere."
            )

    def reply(self, ref: Any) -> RayReply:
        return RayReply(ref, self.host.name)

    def examine(self, slots: Sequence[int], share: float) -> RayReply:
        return self.reply(self._agent.examine.remote(slots, share))

    def claim(self, slots: Sequence[int], share: float) -> RayReply:
        return self.reply(self._agent.claim.remote(slots, share))

    def release_claims(self, *, waiting: bool) -> RayReply:
        return self.reply(self._agent.release_claims.remote(waiting))

    def unusable(self, slots: Sequence[int], share: float) -> RayReply:
        return self.reply(self._agent.unusable.remote(slots, share))

    def set_up(self, launch: Launch, gpus: Sequence[Gpu], address: str | None) -> RayReply:
        self._has_processes = True
        reply = self.reply(self._agent.set_up.remote(launch, gpus, address))
        if self._uses_a_spare and repr(TIMEOUTS) not in LINK.spare_agent:  # It starts while the launcher imports torch.
            LINK.spare_agent = {repr(TIMEOUTS): _start_agent(self.host, {})}
        return reply

    def deliver(self, arguments: Any) -> RayReply:
        return self.reply(self._agent.deliver.remote(arguments))

    def send(self, command: Command) -> None:
        LINK.require(self._generation)
        self._last_sent = self._agent.send.remote(command, after=self._last_sent)

    def poll(self) -> RayReply:
        return _PollReply(self._agent.poll.remote(), self.host.name)

    def fetch_result(self) -> RayReply:
        return self.reply(self._agent.fetch_result.remote())

    def close(self, *, lost: bool = False) -> None:
        """Returns when the node's processes are gone, or when it does not answer."""
        with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
            LINK.require(self._generation)
            if self._has_processes and not lost:
                is_ready(self._agent.close.remote(), TIMEOUTS.close_node)
            ray.kill(self._agent)


@dataclass(frozen=True)
class RayReservation:
    nodes: list[RayNode]
    ranks_per_node: int
    groups: contextlib.ExitStack
    generation: int  # the generation of the connection that made it

    def deliver(self, arguments: bytes) -> list[RayReply]:
        LINK.require(self.generation)
        stored = ray.put(arguments)  # All nodes read this one copy.
        return [node.deliver(stored) for node in self.nodes]

    def wait(self, replies: Sequence[Any], seconds: float) -> list[RayReply]:
        LINK.require(self.generation)
        by_ref = {reply.ref: reply for reply in replies}
        ready, waiting = ray.wait(list(by_ref), timeout=seconds)
        if ready and waiting:
            ready += ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
        return [by_ref[ref] for ref in ready]

    def release(self, lost: Collection[str]) -> None:
        if ray.is_initialized():  # Otherwise all has gone with the connection, and any call would start a new Ray.
            with self.groups as stack:
                for node in self.nodes:
                    stack.callback(node.close, lost=node.host.id in lost)
