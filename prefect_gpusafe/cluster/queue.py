"""Lets gangs reserve in the order of asking, so that small ones cannot starve a large one.

A gang that waits keeps later ones off the hosts that it could use, and off no others. Each flow process shows its
tickets in Ray's key-value store, with a count that goes up. Where that count stands still, the process is frozen or
dead, and whoever sees that takes its tickets and its half-made reservations away. Nothing but fairness rests on this.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from ..common.timeouts import TIMEOUTS
from ..controller.resources import ResourceRequest
from .connection import LINK
from .ray_private import SharedValues

SYNC_SECONDS = 0.5


@dataclass(eq=False)
class Ticket:
    kinds: str  # Only gangs that ask for the same kinds of resource queue behind each other.
    hosts: list[str]
    since: float = field(default_factory=time.time)
    groups: list[str] = field(default_factory=list)  # the ids of the placement groups that it has asked for


class Queue:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._name, self._count = secrets.token_hex(8), 0
        self._local: list[Ticket] = []
        self._others: list[Ticket] = []
        self._seen: dict[str, tuple[int, float]] = {}  # each other process's count, and since when
        self._synced_at = 0.0

    @contextlib.contextmanager
    def ticket(self, request: ResourceRequest, hosts: list[str]) -> Iterator[Ticket]:
        ticket, generation = Ticket(_kinds(request), hosts), LINK.generation
        try:
            with self.changed:
                self._local.append(ticket)
                self.sync(now=True)
            yield ticket
        finally:
            with self.changed:
                self._local.remove(ticket)
                self.changed.notify_all()
                if LINK.holds(generation):
                    self.sync(now=True)

    def taken_hosts(self, ticket: Ticket) -> set[str]:
        """Returns the hosts that earlier gangs wait for."""
        with self.changed:
            earlier = self._local[: self._local.index(ticket)] + [
                other for other in self._others if other.since < ticket.since
            ]
            return {host for other in earlier if other.kinds == ticket.kinds for host in other.hosts}

    def wanted_hosts(self, request: ResourceRequest) -> set[str]:
        """Returns the hosts that any gang of this kind waits for."""
        with self.changed:
            self.sync()
            return {
                host
                for ticket in self._local + self._others
                if ticket.kinds == _kinds(request)
                for host in ticket.hosts
            }

    def sync(self, *, now: bool = False) -> None:
        with self.changed:
            if not now and time.monotonic() < self._synced_at + SYNC_SECONDS:
                return
            values, self._count = SharedValues("gpusafe-queue"), self._count + 1
            if self._local:
                values.put(self._name, {"count": self._count, "tickets": list(map(asdict, self._local))})
            else:
                values.delete(self._name)
            entries = {name: entry for name, entry in values.read().items() if name != self._name}
            self._others, self._synced_at, seen = [], time.monotonic(), {}
            for name, entry in entries.items():
                count, since = self._seen.get(name, (None, 0))
                seen[name] = entry["count"], since if count == entry["count"] else self._synced_at
                tickets = [Ticket(**ticket) for ticket in entry["tickets"]]
                if self._synced_at < seen[name][1] + TIMEOUTS.frozen_flow:
                    self._others += tickets
                    continue
                values.delete(name)
                for group in (group for ticket in tickets for group in ticket.groups):
                    remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))
            self._seen = seen


def _kinds(request: ResourceRequest) -> str:
    return ",".join(["GPU" if request.gpus else "CPU", *sorted(request.resources)])


QUEUE = Queue()
