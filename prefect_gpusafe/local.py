"""The local transport: the controller's protocol with neither Ray nor Prefect, for tests and bare machines.

It is not public, and it is no scheduler. It reserves nothing, so two gangs on it get the same GPUs.
The agents live in this process. The reapers, launchers and ranks are the usual processes.
"""

import concurrent.futures
import contextlib
import os
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from .controller.events import GpuPassedOver, Sink
from .controller.resources import Host, ResourceRequest
from .controller.waiter import Waiter
from .devices.gpu import Gpu
from .errors import DeviceError, PlacementError
from .messages import Command, Event, Launch
from .node.agent import Agent
from .timeouts import TIMEOUTS


class LocalNode:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.gpus: list[Gpu] = []
        self._agent = Agent(host.name, host.gpus, dict(os.environ), TIMEOUTS)
        self._pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="gpusafe-agent")

    def examine(self, slots: Sequence[int], share: float) -> Future[list[Gpu]]:
        return self._pool.submit(self._agent.examine, slots, share)

    def set_up(self, launch: Launch, gpus: Sequence[Gpu], address: str | None) -> Future[str]:
        return self._pool.submit(self._agent.set_up, launch, gpus, address)

    def deliver(self, arguments: bytes) -> Future[None]:
        return self._pool.submit(self._agent.deliver, arguments)

    def send(self, command: Command) -> None:
        self._agent.send(command)

    def poll(self) -> Future[list[Event] | None]:
        return self._pool.submit(self._agent.poll)

    def fetch_result(self) -> Future[bytes]:
        return self._pool.submit(self._agent.fetch_result)

    def close(self) -> None:
        self._agent.close()  # which ends a poll
        self._pool.shutdown()
        self._agent.close()  # in case that a set-up was still under way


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
    def __init__(self, *, nodes: int = 1, gpus: int = 0) -> None:
        """This machine stands for `nodes` nodes, each with a loopback address of its own and the same `gpus` GPUs."""
        self._hosts = [Host(str(index), f"127.0.0.{index + 1}", {"GPU": gpus}) for index in range(nodes)]

    def hosts(self) -> list[Host]:
        return self._hosts

    def reserve(self, request: ResourceRequest, avoid: Collection[str], waiter: Waiter, emit: Sink) -> LocalReservation:
        ranks = request.per_node or request.workers
        hosts = sorted(self._hosts, key=lambda host: host.id in avoid)[: request.workers // ranks]
        if len(hosts) * ranks < request.workers or hosts[0].gpus < request.gpu_count(ranks):
            raise PlacementError(f"The local transport has too few nodes or GPUs for {request}.")
        reservation = LocalReservation([LocalNode(host) for host in hosts], ranks)
        with contextlib.ExitStack() as on_error:
            on_error.callback(reservation.release, ())
            for node in reservation.nodes if request.gpus else ():
                node.gpus = _healthy_gpus(node, request.gpu_count(ranks), request.share, emit)
            on_error.pop_all()
        return reservation


def _healthy_gpus(node: LocalNode, count: int, share: float, emit: Sink) -> list[Gpu]:
    healthy = []
    for gpu in node.examine(range(node.host.gpus), share).result():
        if gpu.fault:
            emit(GpuPassedOver(node.host.name, gpu.id, gpu.fault.text))
        else:
            healthy.append(gpu)
    if len(healthy) < count:
        raise DeviceError(f"The task needs {count} GPUs on {node.host.name}, but {len(healthy)} are usable.")
    return healthy[:count]
