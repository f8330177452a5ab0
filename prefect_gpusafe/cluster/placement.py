"""Reserves a gang's resources: enough different, healthy GPUs on each of its nodes, or an error that says why not."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..controller.events import GpuPassedOver, Sink
from ..controller.protocol import NodeLostError
from ..controller.resources import Host, ResourceRequest
from ..controller.waiter import Waiter
from ..devices.gpu import Gpu
from ..errors import DeviceError, PlacementError
from ..timeouts import TIMEOUTS
from . import ray_private
from .node import RayNode, is_ready
from .placement_lock import placement_lock
from .reservation import RayReservation
from .shapes import Shape, bundle_for, shapes, shares, totals_for, why_not


def alive_hosts() -> list[Host]:
    hosts = [Host(n["NodeID"], n["NodeManagerAddress"], n["Resources"]) for n in ray.nodes() if n["Alive"]]
    return sorted(hosts, key=lambda host: (host.address, host.id))


def cluster_can_grow(waiter: Waiter) -> bool:
    answer = ray.remote(num_cpus=0)(ray_private.has_autoscaler).remote()
    waiter.until(functools.partial(is_ready, answer))
    return bool(ray.get(answer))


class RayCluster:
    """The connected cluster, for one task run."""

    def __init__(self, runtime_env: dict[str, Any], *, wait_for_nodes: bool) -> None:
        self._runtime_env, self._expect_nodes = runtime_env, wait_for_nodes

    def hosts(self) -> list[Host]:
        return alive_hosts()

    def reserve(self, request: ResourceRequest, avoid: Collection[str], waiter: Waiter, emit: Sink) -> RayReservation:
        placement = Placement(request, self._runtime_env, waiter, emit, avoid=avoid, expect_nodes=self._expect_nodes)
        reservation = placement.reserve()
        self._expect_nodes = True  # a cluster that has fitted the gang will probably get its nodes back
        return reservation


class Placement:
    """One search for a reservation."""

    def __init__(
        self,
        request: ResourceRequest,
        runtime_env: dict[str, Any],
        waiter: Waiter,
        emit: Sink,
        *,
        avoid: Collection[str],
        expect_nodes: bool,
    ) -> None:
        """Nodes in `avoid` come last. With `expect_nodes`, a cluster that is too small is waited for."""
        self._request, self._runtime_env, self._waiter, self._emit = request, runtime_env, waiter, emit
        self._avoid, self._expect_nodes = set(avoid), expect_nodes
        self._nodes: dict[str, RayNode] = {}
        self._broken: defaultdict[str, dict[int, Gpu]] = defaultdict(dict)

    def reserve(self) -> RayReservation:
        try:
            while not (reservation := self._while_it_fits()):
                self._wait_for_nodes()
            for node in reservation.nodes:
                del self._nodes[node.host.id]
            return reservation
        finally:
            for node in self._nodes.values():
                node.close()

    def _shapes(self, *, leaving_out: Collection[str] = ()) -> list[Shape]:
        hosts = [host for host in alive_hosts() if host.id not in leaving_out]
        return shapes(self._request, hosts, {node: len(gpus) for node, gpus in self._broken.items()})

    def _while_it_fits(self) -> RayReservation | None:
        if not self._shapes():
            return None
        self._waiter.reason = f"{self._request}, behind tasks that asked earlier"
        with placement_lock(self._request, self._waiter):
            while options := list(self._shapes(leaving_out=self._avoid) if self._avoid else ()) + self._shapes():
                for shape in options:
                    self._waiter.check()
                    if reservation := self._try(
                        shape, TIMEOUTS.short_placement_round if options[1:] else TIMEOUTS.placement_round
                    ):
                        return reservation
        return None

    def _wait_for_nodes(self) -> None:
        """Raises unless a node may yet come that the gang fits."""
        request, hosts = self._request, alive_hosts()
        self._waiter.reason = ""
        if shapes(request, hosts, {}):
            raise self._device_error(hosts)
        if not (self._expect_nodes or cluster_can_grow(self._waiter)):
            raise PlacementError(why_not(request, hosts))
        self._waiter.reason = f"the cluster to grow, as it is too small for {request}"
        for ranks in shares(request):  # which shape the autoscaler can provide is not known, so ask for each
            with contextlib.ExitStack() as held:
                self._create_group(held, [totals_for(request, ranks)] * (request.workers // ranks), ())
                for _ in range(math.ceil(TIMEOUTS.autoscaler_round)):
                    self._waiter.sleep(1)
                    if self._shapes():
                        return

    def _device_error(self, hosts: Sequence[Host]) -> DeviceError:
        broken = [(host, gpu) for host in hosts for gpu in self._broken[host.id].values()]
        permanent = {host.id: sum(not g.fault.transient for h, g in broken if h is host and g.fault) for host in hosts}
        findings = "".join(
            f"\n- {host.name}, GPU {gpu.id or gpu.slot}{f' ({gpu.uuid})' if gpu.uuid else ''}: {gpu.fault.text}"
            for host, gpu in broken
            if gpu.fault
        )
        return DeviceError(
            f"Too few usable GPUs are left for {self._request}:{findings}",
            retryable=bool(shapes(self._request, hosts, permanent)),
        )

    def _try(self, shape: Shape, seconds: float) -> RayReservation | None:
        """Holds either everything or, when it returns, nothing."""
        request, ranks = self._request, shape.ranks_per_node
        with contextlib.ExitStack() as held:
            self._waiter.reason = f"{request} to be free"
            group = self._create_group(held, [bundle_for(request, ranks)] * (request.workers // ranks), shape.hosts)
            if not self._waiter.until(functools.partial(is_ready, group.ready()), seconds):
                held.close()
                _refresh(shape.hosts)
                return None
            self._waiter.reason = ""
            placed = placement_group_table(group)["bundles_to_node_id"]
            bundles = {node_id: index for index, node_id in placed.items()}
            hosts = [host for host in shape.hosts if host.id in bundles]
            if len(hosts) < len(placed):  # a node has just died
                return None
            probes = [
                _probe(group, bundles[host.id], bundle_for(request, ranks)["GPU"]) for host in hosts if request.gpus
            ]
            nodes = [self._node(host) for host in hosts]
            try:
                for index, node in enumerate(nodes):
                    node.wait_until_up(self._waiter)
                    if request.gpus and not self._collect_gpus(node, probes[index], request.gpu_count(ranks), held):
                        self._avoid.add(node.host.id)
                        return None
            except NodeLostError:
                self._nodes.pop(node.host.id).close()
                self._avoid.add(node.host.id)
                self._waiter.reason = f"{node.host.name} to answer, or another node to be free"
                return None
            return RayReservation(nodes, ranks, held.pop_all())

    def _collect_gpus(self, node: RayNode, probe: Any, gpu_count: int, held: contextlib.ExitStack) -> bool:
        """Adds one share after another until the node has `gpu_count` different, healthy GPUs.

        Ray cannot be asked for a certain GPU. It packs fractions onto one, and offers a broken one
        again and again, so unwanted grants are held as placeholders until the wanted ones have come.
        """
        share, broken = self._request.share, self._broken[node.host.id]
        node.gpus = []
        with contextlib.ExitStack() as placeholders:
            keep = contextlib.ExitStack()
            while True:
                known = {gpu.slot for gpu in node.gpus} | broken.keys()
                new = [slot for slot in node.reply(probe).wait(self._waiter) if slot not in known]
                for gpu in node.examine(new, share).wait(self._waiter) if new else ():
                    if gpu.fault:
                        broken[gpu.slot] = gpu
                        self._emit(GpuPassedOver(node.host.name, gpu.id, gpu.fault.text))
                    else:
                        node.gpus.append(gpu)
                        held.enter_context(keep.pop_all())
                if len(node.gpus) == gpu_count:
                    return True
                if node.host.gpus - len(broken) < gpu_count:
                    return False
                keep = contextlib.ExitStack()
                placeholders.callback(keep.close)
                group = self._create_group(keep, [{"GPU": share}], [node.host])
                if not self._waiter.until(functools.partial(is_ready, group.ready()), TIMEOUTS.short_placement_round):
                    placeholders.close()
                    _refresh([node.host])
                    self._waiter.reason = f"{self._request} to be free"
                    return False
                probe = _probe(group, 0, share)

    def _node(self, host: Host) -> RayNode:
        if host.id not in self._nodes:
            self._nodes[host.id] = RayNode(host, self._runtime_env)
        return self._nodes[host.id]

    @staticmethod
    def _create_group(
        held: contextlib.ExitStack, bundles: list[dict[str, float]], hosts: Sequence[Host]
    ) -> PlacementGroup:
        among = [{"ray.io/node-id": f"in({','.join(host.id for host in hosts)})"}] * len(bundles) if hosts else None
        group: PlacementGroup = placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=among)
        held.callback(remove_placement_group, group)
        return group


# Without max_calls=0, Ray would end the worker after a task that held a GPU.
_granted_slots = ray.remote(num_cpus=0, max_calls=0)(ray_private.granted_slots)


def _probe(group: PlacementGroup, bundle: int, gpus: float) -> Any:
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    return _granted_slots.options(num_gpus=gpus, scheduling_strategy=strategy).remote()


def _refresh(hosts: Sequence[Host]) -> None:
    """A request that fits a node's total but none of its GPUs leaves Ray's count too low until a task runs there."""
    for host in hosts:
        strategy = NodeAffinitySchedulingStrategy(host.id, soft=False)
        _granted_slots.options(memory=1, scheduling_strategy=strategy).remote()
