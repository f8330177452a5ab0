"""Gets Ray to grant one shape: its bundles, and on each node enough different, healthy GPUs."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..common.timeouts import TIMEOUTS
from ..controller.events import GpuPassedOver, Sink
from ..controller.resources import Host, ResourceRequest, Shape, bundle_for
from ..controller.transport import NodeLostError
from ..controller.waiter import Waiter
from ..devices.gpu import CLAIMED, Gpu
from . import ray_private
from .agents import RayNode, RayReply, RayReservation, is_ready
from .connection import LINK
from .queue import QUEUE, Ticket


class Grants:
    """Gets GPUs from Ray for one placement, and remembers what its tries have found."""

    def __init__(self, runtime_env: dict[str, Any], embedded: bool, waiter: Waiter, emit: Sink) -> None:
        self._runtime_env, self._embedded, self._waiter, self._emit = runtime_env, embedded, waiter, emit
        self._generation = LINK.generation
        self._nodes: dict[str, RayNode] = {}
        self._granted: set[str] = set()  # the ids of placement groups
        self._met_claims = False
        self.broken: defaultdict[str, dict[int, Gpu]] = defaultdict(dict)  # by host and slot
        self.claimed: set[str] = set()  # the places of GPUs that other flows on this machine hold
        self.silent: set[str] = set()  # the hosts whose agent has died

    def close(self) -> None:
        for node in self._nodes.values():
            node.close()

    def try_shape(
        self, request: ResourceRequest, shape: Shape, without: Collection[str], ticket: Ticket, seconds: float
    ) -> RayReservation | None:
        """Holds either everything or, when it returns, nothing.

        A bundle keeps each GPU that Ray put in it, even one that another flow holds and may soon give up. So once such
        a GPU has been met, the bundles have none, and each share is asked for by itself.
        """
        if not self._met_claims:
            reservation = self._try(request, shape, without, ticket, seconds, gpus_in_bundles=True)
            if reservation or not self._met_claims:
                return reservation
        return self._try(request, shape, without, ticket, seconds, gpus_in_bundles=False)

    def _try(
        self,
        request: ResourceRequest,
        shape: Shape,
        without: Collection[str],
        ticket: Ticket,
        seconds: float,
        *,
        gpus_in_bundles: bool,
    ) -> RayReservation | None:
        ranks = shape.ranks_per_node
        with contextlib.ExitStack() as held:
            bundle = bundle_for(request if gpus_in_bundles else replace(request, gpus=0), ranks)
            bundles = [bundle] * (request.workers // ranks)
            if len(shape.hosts) == len(bundles):  # Ray has no choice, so the agents can start while it decides.
                for host in shape.hosts:
                    self._node(host)
            group = self.ask(held, bundles, shape.hosts, ticket)
            if not self.granted(group, seconds):
                return None
            placed = placement_group_table(group)["bundles_to_node_id"]
            indices = {node_id: index for index, node_id in placed.items()}
            hosts = [host for host in shape.hosts if host.id in indices]
            if len(hosts) < len(placed):  # a node has just died
                return None
            gpus = bundle.get("GPU")
            probes = [_probe(group, indices[host.id], gpus, host) if gpus else None for host in hosts]
            nodes = [self._node(host) for host in hosts]
            # An agent's first examination starts CUDA in a new process, which all nodes do at once.
            surveys = {node: node.examine([], request.share) for node in nodes if request.gpus and nodes[1:]}
            try:
                for index, node in enumerate(nodes):
                    node.wait_until_up(self._waiter.saying(f"the agent to start on {node.host.name}"))
                    if node in surveys:
                        self._await_driver(node, surveys[node])
                    count, unwanted = request.gpu_count(ranks), node.host.slots_among(without)
                    found = not count or self._collect(
                        node, probes[index], count, request.share, unwanted, held, ticket
                    )
                    if not found or (gpus_in_bundles and self._met_claims):
                        if self._embedded:
                            node.release_claims(waiting=bool(self.claimed)).wait(self._waiter, TIMEOUTS.examination)
                        return None
            except NodeLostError:
                self._nodes.pop(node.host.id).close()
                self.silent.add(node.host.id)
                return None
            if not self._still_holds(ticket):
                return None
            for node in nodes:
                del self._nodes[node.host.id]
            return RayReservation(nodes, ranks, held.pop_all(), self._generation)

    def ask(
        self, held: contextlib.ExitStack, bundles: list[dict[str, float]], hosts: Sequence[Host], ticket: Ticket
    ) -> PlacementGroup:
        """Asks for a placement group on these hosts, or on any. An autoscaler sees only a request that names none."""
        LINK.require(self._generation)
        among = [{"ray.io/node-id": f"in({','.join(host.id for host in hosts)})"}] * len(bundles) if hosts else None
        group: PlacementGroup = placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=among)

        @held.callback
        def remove() -> None:
            with contextlib.suppress(ValueError):
                ticket.groups.remove(group.id.hex())
            with contextlib.suppress(ConnectionError):
                LINK.require(self._generation)
                remove_placement_group(group)
                if group.id.hex() not in self._granted:
                    _refresh(hosts)

        ticket.groups.append(group.id.hex())
        QUEUE.sync(now=True)
        return group

    def granted(self, group: PlacementGroup, seconds: float) -> bool:
        if self._waiter.until(functools.partial(is_ready, group.ready()), seconds):
            self._granted.add(group.id.hex())
        return group.id.hex() in self._granted

    def _still_holds(self, ticket: Ticket) -> bool:
        """Returns whether the ticket's placement groups still exist.

        If this process was frozen meanwhile, another has removed its groups. From now on, none may.
        """
        groups, ticket.groups = ticket.groups, []
        QUEUE.sync(now=True)
        return _all_created(groups)

    def _collect(
        self,
        node: RayNode,
        probe: Any,
        count: int,
        share: float,
        unwanted: set[int],
        held: contextlib.ExitStack,
        ticket: Ticket,
    ) -> bool:
        """Adds one share after another until the node has `count` different, healthy GPUs.

        Ray cannot be asked for a certain GPU. It packs fractions onto one, and offers a broken one
        again and again, so unwanted grants are held as placeholders until the wanted ones have come.
        """
        node.gpus, unwanted = [], unwanted | self.broken[node.host.id].keys()
        with contextlib.ExitStack() as placeholders:
            keep = contextlib.ExitStack()
            while True:
                known = {gpu.slot for gpu in node.gpus} | unwanted
                if (slots := self._slots(node, probe, ticket) if probe else []) is None:
                    return False
                for gpu in self._examine(node, [slot for slot in slots if slot not in known], share):
                    if gpu.fault:
                        unwanted.add(gpu.slot)
                    else:
                        node.gpus.append(gpu)
                        held.enter_context(keep.pop_all())
                if len(node.gpus) == count:
                    return True
                if node.host.gpus - len(unwanted) < count:
                    return False
                keep = contextlib.ExitStack()
                placeholders.callback(keep.close)
                group = self.ask(keep, [{"GPU": share}], [node.host], ticket)
                if not self.granted(group, TIMEOUTS.short_placement_round):
                    return False
                probe = _probe(group, 0, share, node.host)

    def _slots(self, node: RayNode, probe: Any, ticket: Ticket) -> list[int] | None:
        """Returns the slots that Ray gave a probe.

        Returns None if the probe's group was removed, since it would never answer.
        """

        def answered_or_removed(seconds: float) -> bool:
            return is_ready(probe, seconds) or not _all_created(ticket.groups)

        waiter = self._waiter.saying("a Ray worker to start")
        if not waiter.until(answered_or_removed, TIMEOUTS.first_answer):
            raise NodeLostError(f"No Ray worker has started within {TIMEOUTS.first_answer:g} s.")
        return node.reply(probe).result() if _all_created(ticket.groups) else None

    def _examine(self, node: RayNode, slots: list[int], share: float) -> list[Gpu]:
        if not slots:
            return []
        reply = node.claim(slots, share) if self._embedded else node.examine(slots, share)
        for gpu in (gpus := self._await_driver(node, reply)):
            if gpu.fault == CLAIMED:
                self.claimed.add(node.host.gpu_id(gpu.slot))
                self._met_claims = True
            elif gpu.fault:
                self.broken[node.host.id][gpu.slot] = gpu
                self._emit(GpuPassedOver(node.host.name, gpu.id, gpu.fault.text))
        return gpus

    def _await_driver(self, node: RayNode, reply: RayReply) -> list[Gpu]:
        waiter = self._waiter.saying(f"the driver on {node.host.name} to answer")
        return list(reply.wait(waiter, TIMEOUTS.examination))

    def _node(self, host: Host) -> RayNode:
        if host.id not in self._nodes:
            self._nodes[host.id] = RayNode(host, self._runtime_env, embedded=self._embedded)
        return self._nodes[host.id]


# Without max_calls=0, Ray would end the worker after a task that held a GPU.
_granted_slots = ray.remote(num_cpus=0, max_calls=0)(ray_private.granted_slots)


def _probe(group: PlacementGroup, bundle: int, gpus: float, host: Host) -> Any:
    """Returns a reference to the bundle's slots. If it has all of the host's, no worker need start to ask for them."""
    if gpus == host.gpus:
        return ray.put(list(range(host.gpus)))
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    return _granted_slots.options(num_gpus=gpus, scheduling_strategy=strategy).remote()


def _all_created(groups: Sequence[str]) -> bool:
    tables = (placement_group_table(PlacementGroup(ray.PlacementGroupID.from_hex(group))) for group in groups)
    return all(table["state"] == "CREATED" for table in tables)


def _refresh(hosts: Sequence[Host]) -> None:
    """Runs an empty task on each host.

    A request that fits a node's total but none of its GPUs leaves Ray's count too low until a task runs there.
    """
    for host in hosts:
        strategy = NodeAffinitySchedulingStrategy(host.id, soft=False)
        _granted_slots.options(memory=1, scheduling_strategy=strategy).remote()
