"""The connected Ray cluster, as one task run's controller sees it."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import cast

from ..common.timeouts import TIMEOUTS
from ..controller.events import Sink
from ..controller.resources import Host, ResourceRequest, free_part, largest
from ..controller.transport import NodeLostError, Reservation
from ..controller.waiter import Waiter
from .agents import RayNode, RayReservation, is_ready
from .connection import LINK
from .placement import Placement, PlacementConfig
from .queue import QUEUE
from .view import alive_hosts, free_resources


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
