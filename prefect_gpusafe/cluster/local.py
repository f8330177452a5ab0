"""The local transport: the controller's protocol with neither Ray nor Prefect, for tests and bare machines.

It is not public, and it is no scheduler. It reserves nothing, so two gangs on it get the same GPUs.
The agents live in this process. The reapers, launchers and ranks are the usual processes.
"""

import concurrent.futures
import contextlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from ..common.timeouts import TIMEOUTS
from ..controller.events import GpuPassedOver, Sink
from ..controller.resources import Host, ResourceRequest, largest, preferences, shapes
from ..controller.waiter import Waiter
from ..devices import vendor_here
from ..devices.gpu import Gpu
from ..errors import DeviceError, PlacementError
from ..node.agent import Agent
from ..protocol.assignment import Launch
from ..protocol.messages import Command, Event


class LocalNode:
    def __init__(self, host: Host, env: Mapping[str, str]) -> None:
        self.host, self._env = host, env
        self.gpus: list[Gpu] = []
        self._agent = Agent(host.name, host.gpus, dict(os.environ), TIMEOUTS)
        self._pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="gpusafe-agent")

    def examine(self, slots: Sequence[int], share: float) -> Future[list[Gpu]]:
        return self._pool.submit(self._agent.examine, slots, share)

    def set_up(self, launch: Launch, gpus: Sequence[Gpu], address: str | None) -> Future[str]:
        return self._pool.submit(self._agent.set_up, replace(launch, env={**launch.env, **self._env}), gpus, address)

    def deliver(self, arguments: bytes) -> Future[None]:
        return self._pool.submit(self._agent.deliver, arguments)

    def send(self, command: Command) -> None:
        self._agent.send(command)

    def poll(self) -> Future[list[Event] | None]:
        return self._pool.submit(self._agent.poll)

    def fetch_result(self) -> Future[bytes]:
        return self._pool.submit(self._agent.fetch_result)

    def close(self) -> None:
        self._agent.close()  # This ends a poll that is under way.
        self._pool.shutdown()
        self._agent.close()  # A set-up may still have been under way at the first call.


@dataclass(frozen=True)
class LocalReservation:
    nodes: list[LocalNode]
    ranks_per_node: int

    def deliver(self, arguments: bytes) -> list[Future[None]]:
        return [node.deliver(arguments) for node in self.nodes]

    def wait(self, replies: Sequence[Any], seconds: float) -> set[Future[Any]]:
        return concurrent.futures.wait(replies, seconds, concurrent.futures.FIRST_COMPLETED).done

    def release(self, lost: Collection[str]) -> None:
        for node in self.nodes:
            node.close()


class LocalCluster:
    def __init__(
        self, *, nodes: int = 1, gpus: int = 0, cpus: int = 1024, env: Sequence[Mapping[str, str]] = ()
    ) -> None:
        """This machine stands for `nodes` nodes, each with a loopback address of its own and the same `gpus` GPUs.

        `env` holds more variables for each node.
        """
        self._env = {str(index): variables for index, variables in enumerate(env)}
        resources = {"GPU": gpus, "CPU": cpus, "memory": 1}
        self.alive = [Host(str(index), f"127.0.0.{index + 1}", resources) for index in range(nodes)]

    def hosts(self) -> list[Host]:
        return self.alive

    def driver_trouble(self) -> list[str]:
        return list(filter(None, [vendor_here(os.environ).trouble()]))

    def connect(self, waiter: Waiter) -> None:
        pass

    def connection_lost(self) -> bool:
        return False

    def room(self, request: ResourceRequest, held: object, without: Collection[str]) -> int:
        return largest(request, *self._hosts_without(without))

    def reserve(self, request: ResourceRequest, avoid: Collection[str], waiter: Waiter, emit: Sink) -> LocalReservation:
        sizes = request.sizes()
        choices = [*itertools.product(sizes, preferences(avoid)), *itertools.product(sizes, [frozenset[str]()])]
        for size, without in choices:
            for shape in shapes(size, *self._hosts_without(without)):
                hosts = shape.hosts[: size.workers // shape.ranks_per_node]
                return _reserve(size, [LocalNode(host, self._env.get(host.id, {})) for host in hosts], without, emit)
        raise PlacementError(f"The local transport has too few nodes or GPUs for {request}.")

    def _hosts_without(self, places: Collection[str]) -> tuple[list[Host], dict[str, int]]:
        hosts = [host for host in self.alive if host.id not in places]
        return hosts, {host.id: len(host.slots_among(places)) for host in hosts}


def _reserve(
    request: ResourceRequest, nodes: list[LocalNode], without: Collection[str], emit: Sink
) -> LocalReservation:
    ranks = request.workers // len(nodes)
    reservation = LocalReservation(nodes, ranks)
    with contextlib.ExitStack() as on_error:
        on_error.callback(reservation.release, ())
        for node in reservation.nodes if request.gpus else ():
            slots = sorted(set(range(node.host.gpus)) - node.host.slots_among(without))
            node.gpus = _healthy(node.examine(slots, request.share).result(), request.gpu_count(ranks), node.host, emit)
        on_error.pop_all()
    return reservation


def _healthy(gpus: Sequence[Gpu], count: int, host: Host, emit: Sink) -> list[Gpu]:
    healthy = [gpu for gpu in gpus if not gpu.fault]
    for gpu in gpus:
        if gpu.fault:
            emit(GpuPassedOver(host.name, gpu.id, gpu.fault.text))
    if len(healthy) < count:
        findings = "".join(f"\n- GPU {gpu.id}: {gpu.fault.text}" for gpu in gpus if gpu.fault)
        raise DeviceError(f"The task needs {count} GPUs on {host.name}, but {len(healthy)} are usable.{findings}")
    return healthy[:count]
