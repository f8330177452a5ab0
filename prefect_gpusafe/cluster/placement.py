"""Reserves a gang's resources: which sizes and shapes are tried in what order, and the error if none can fit."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
from ..controller.waiter import SLICE_SECONDS, Waiter
from ..errors import DeviceError, PlacementError
from .agents import RayReservation
from .connection import LINK
from .grants import Grants
from .queue import QUEUE, Ticket
from .view import alive_hosts, can_grow, free_resources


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
            host.place(gpu.slot)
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
