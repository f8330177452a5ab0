"""The connected Ray cluster: what it has, what is free, and the search for a gang's reservation.

`Placement` decides which sizes and shapes are tried in what order, and makes the error if none can fit.
"""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..common.timeouts import TIMEOUTS
from ..controller.events import Sink
from ..controller.resources import (
    Host,
    ResourceRequest,
    Shape,
    free_part,
    largest,
    preferences,
    shapes,
    shares,
    totals_for,
    why_not,
)
from ..controller.transport import NodeLostError, Reservation
from ..controller.waiter import SLICE_SECONDS, Waiter
from ..devices.gpu import hung
from ..errors import DeviceError, PlacementError
from ..protocol.board import Board
from . import ray_private, survey
from .agents import RayNode, RayReservation, is_ready
from .connection import LINK
from .grants import Grants
from .queue import QUEUE, Ticket

_ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
_has_autoscaler = ray.remote(**_ON_HEAD)(ray_private.has_autoscaler)
_free_resources = ray.remote(num_cpus=0)(ray_private.free_resources)
_driver_trouble = ray.remote(num_cpus=0)(survey.driver_trouble)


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


@dataclass(frozen=True)
class PlacementConfig:
    runtime_env: dict[str, Any]
    embedded: bool  # Other flows on this machine then have Rays of their own.
    expect_nodes: bool  # a cluster that is too small is waited for


class Placement:
    """One search for a reservation."""

    def __init__(
        self, request: ResourceRequest, config: PlacementConfig, waiter: Waiter, emit: Sink, avoid: Collection[str]
    ) -> None:
        """The places in `avoid` come last."""
        self._request, self._config, self._waiter, self._avoid = request, config, waiter, set(avoid)
        self._smallest = request.sizes()[-1]
        self._grants = Grants(config.runtime_env, config.embedded, waiter, emit)
        self._hosts: list[Host] = []
        waiter.on_check += [functools.partial(LINK.require, LINK.generation), QUEUE.sync]

    def reserve(self) -> RayReservation:
        with contextlib.closing(self._grants), QUEUE.ticket(self._request, self._usable_hosts()) as ticket:
            while True:
                self._waiter.check()
                if not ticket.hosts:
                    self._wait_for_nodes(ticket)
                elif not self._shapes(self._smallest, taken := QUEUE.taken_hosts(ticket)):
                    self._wait_for_turn(ticket, taken)
                elif reservation := self._try_each(ticket, taken):
                    return reservation
                elif self._usable_hosts():
                    self._wait_while_busy(ticket)
                ticket.hosts = self._usable_hosts()

    def broken_for_good(self) -> set[str]:
        return {
            host.gpu_id(gpu.slot)
            for host in self._hosts
            for gpu in self._grants.broken[host.id].values()
            if gpu.fault and not gpu.fault.transient
        }

    @functools.cached_property
    def _can_grow(self) -> bool:
        return not self._config.embedded and can_grow(self._waiter)

    def _usable_hosts(self) -> list[str]:
        """Returns the hosts on which the gang could have ranks, once they are idle."""
        self._hosts = alive_hosts()
        fitting = (shape for size in self._request.sizes() for shape in self._shapes(size, ()))
        return sorted({host.id for shape in fitting for host in shape.hosts})

    def _unusable(self, without: Collection[str]) -> dict[str, int]:
        broken = self._grants.broken
        return {host.id: len(broken[host.id].keys() | host.slots_among(without)) for host in self._hosts}

    def _shapes(self, size: ResourceRequest, without: Collection[str]) -> list[Shape]:
        return shapes(size, [host for host in self._hosts if host.id not in without], self._unusable(without))

    def _free_workers(self) -> int:
        free = free_resources()
        hosts = [free_part(host, free[host.id], self._request) for host in self._hosts if host.id in free]
        return largest(self._request, hosts, {})

    def _sizes(self, without: Collection[str]) -> Iterator[ResourceRequest]:
        """The largest is always tried, since Ray's count of what is free lags behind a release."""
        fitting = [size for size in self._request.sizes() if self._shapes(size, without)]
        yield from fitting[:1]
        free = max(self._free_workers(), self._smallest.workers) if fitting[1:] else 0
        yield from (size for size in fitting[1:] if size.workers <= free)

    def _choices(self, taken: set[str]) -> Iterator[tuple[ResourceRequest, set[str]]]:
        """An elastic gang would rather be smaller than use a place to avoid."""
        preferred = [taken | places for places in preferences(self._avoid | self._grants.silent)]
        for size in self._sizes(preferred[-1]):
            yield from ((size, without) for without in preferred)
        if preferred[-1] != taken:
            yield from ((size, taken) for size in self._sizes(taken))

    def _try_each(self, ticket: Ticket, taken: set[str]) -> RayReservation | None:
        grants = self._grants
        only_one = not (self._request.least or self._avoid or grants.silent or self._shapes(self._smallest, taken)[1:])
        seconds = TIMEOUTS.placement_round if only_one else TIMEOUTS.short_placement_round
        self._waiter.reason = self._waiter.reason if grants.claimed else f"{self._smallest} to be free"
        grants.claimed.clear()
        unusable = self._unusable(())
        for size, without in self._choices(taken):
            for shape in self._shapes(size, without | grants.claimed):
                if reservation := grants.try_shape(size, shape, without, ticket, seconds):
                    return reservation
                self._waiter.check()
                # A broken GPU was found, so the largest size that fits is now another.
                if self._unusable(()) != unusable:
                    return None
        return None

    def _wait_for_turn(self, ticket: Ticket, taken: set[str]) -> None:
        self._waiter.reason = f"{self._smallest}, behind tasks that asked earlier"

        def moves_up(seconds: float) -> bool:
            with QUEUE.changed:
                return QUEUE.changed.wait_for(lambda: QUEUE.taken_hosts(ticket) != taken, seconds)

        self._waiter.until(moves_up, TIMEOUTS.placement_round)

    def _wait_while_busy(self, ticket: Ticket) -> None:
        if self._grants.claimed:
            self._waiter.reason = f"{self._smallest} to be free, which another flow on this machine holds"
            self._waiter.sleep(random.SystemRandom().uniform(1, 2) * TIMEOUTS.short_placement_round)
        elif self._can_grow:
            self._waiter.reason = f"{self._smallest} to be free, or for the cluster to grow"
            self._ask_autoscaler(ticket, until=lambda: self._free_workers() > 0)
        else:
            self._waiter.sleep(SLICE_SECONDS / 4)

    def _wait_for_nodes(self, ticket: Ticket) -> None:
        """Raises unless a node may yet come that the gang fits."""
        self._waiter.reason = ""
        if shapes(self._smallest, self._hosts, {}):
            raise self._device_error(self._hosts)
        if not (self._config.expect_nodes or self._can_grow):
            raise PlacementError(why_not(self._smallest, self._hosts))
        self._waiter.reason = f"the cluster to grow, as it is too small for {self._smallest}"
        self._ask_autoscaler(ticket, until=lambda: bool(self._usable_hosts()))

    def _ask_autoscaler(self, ticket: Ticket, until: Callable[[], bool]) -> None:
        """Asks the autoscaler for nodes. Which shape it can provide is not known, so each is asked for in turn."""
        request = self._smallest
        for ranks in shares(request):
            with contextlib.ExitStack() as held:
                group = self._grants.ask(held, [totals_for(request, ranks)] * (request.workers // ranks), (), ticket)
                for _ in range(math.ceil(TIMEOUTS.autoscaler_round)):
                    if self._grants.granted(group, 1) or until():
                        self._waiter.sleep(SLICE_SECONDS)
                        return

    def _device_error(self, hosts: Sequence[Host]) -> DeviceError:
        findings = "".join(
            f"\n- {host.name}, GPU {gpu.id or gpu.slot}{f' ({gpu.uuid})' if gpu.uuid else ''}: {gpu.fault.text}"
            for host in hosts
            for gpu in self._grants.broken[host.id].values()
            if gpu.fault
        )
        for_good = {host.id: len(host.slots_among(self.broken_for_good())) for host in hosts}
        return DeviceError(
            f"Too few usable GPUs are left for {self._smallest}:{findings}",
            retryable=bool(shapes(self._smallest, hosts, for_good)),
        )


class RayCluster:
    def __init__(self, config: PlacementConfig) -> None:
        self._config = config
        self._generation: int | None = None  # the generation of the connection in use
        self._broken: set[str] = set()  # the places of GPUs that will not mend by themselves

    def connect(self, waiter: Waiter) -> None:
        self._generation = None
        self._generation = LINK.wait(waiter)

    def connection_lost(self) -> bool:
        return self._generation is not None and not LINK.holds(self._generation)

    def hosts(self) -> list[Host]:
        LINK.require(LINK.generation)
        return alive_hosts()

    def driver_trouble(self) -> list[str]:
        """A node that cannot run the question, as a head without this package, has no say."""
        hosts, found = self.hosts(), []
        strategies = [NodeAffinitySchedulingStrategy(host.id, soft=False) for host in hosts]
        answers = [_driver_trouble.options(scheduling_strategy=strategy).remote() for strategy in strategies]
        ready, _ = ray.wait(answers, num_returns=len(answers), timeout=TIMEOUTS.examination)
        for host, answer in zip(hosts, answers, strict=True):
            with contextlib.suppress(ray.exceptions.RayError):
                trouble = ray.get(answer) if answer in ready else hung("NVML", TIMEOUTS.examination).text
                found += [f"On {host.name}: {trouble}"] if trouble else []
        return found

    def reserve(self, request: ResourceRequest, avoid: Collection[str], waiter: Waiter, emit: Sink) -> RayReservation:
        placement = Placement(request, self._config, waiter, emit, avoid)
        reservation = placement.reserve()
        self._broken |= placement.broken_for_good()
        # A cluster that has fitted the gang will probably get its nodes back.
        self._config = replace(self._config, expect_nodes=True)
        return reservation

    def room(self, request: ResourceRequest, held: Reservation, without: Collection[str]) -> int:
        hosts, free, wanted = self.hosts(), free_resources(), QUEUE.wanted_hosts(request)
        held_nodes = {node.host.id: cast(RayNode, node) for node in held.nodes}
        if wanted & held_nodes.keys():  # what the gang gave back would go to that one first
            return 0
        usable, unusable = [], {}
        for host in hosts:
            if host.id in free and host.id not in (*without, *wanted):
                part = free_part(host, free[host.id], request, held.ranks_per_node if host.id in held_nodes else 0)
                left_out = host.slots_among({*without, *self._broken})
                gpus = part.gpus - len(left_out)
                if host.id in held_nodes and request.gpus:
                    gpus = min(gpus, host.gpus - len(left_out | _unusable_slots(held_nodes[host.id], request.share)))
                usable.append(part)
                unusable[host.id] = part.gpus - max(0, gpus)
        return largest(request, usable, unusable)


def _unusable_slots(node: RayNode, share: float) -> set[int]:
    """Ray takes a GPU for free that is broken, or that a process outside it holds."""
    others = sorted(set(range(node.host.gpus)) - {gpu.slot for gpu in node.gpus})
    with contextlib.suppress(NodeLostError):
        if is_ready((reply := node.unusable(others, share)).ref, TIMEOUTS.reach_cluster):
            return set(reply.result())
    return set(others)
