"""Lets the ranks exchange values, whatever process group they have, and off the GPU."""

import functools
import itertools
import operator
import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from .channel import Channel
from .links import Link, meet
from .rendezvous import store_address

T = TypeVar("T")

_numbers = itertools.count()  # All ranks first use their instances of Peers in the same order.


class Peers:
    """The other ranks. Every method is collective, and a barrier. One thread at a time may use an instance.

    Values are combined up a binary tree of the ranks, and the result comes down it. So a rank exchanges six messages,
    however many ranks there are.
    """

    def __init__(self, rank: int, world_size: int, timeout_seconds: float, channel: Channel | None = None) -> None:
        """A `channel` is told of each exchange, which blame and the stall clock then count as a collective."""
        self.rank, self.world_size = rank, world_size
        self._timeout_seconds, self._channel = timeout_seconds, channel
        # A cached_property would not do, since in Python 3.11 all instances share its lock.
        self._tree: tuple[Link | None, list[Link]] | None = None

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks. What a rank receives grows with their number."""
        by_rank = self.reduce({self.rank: value}, operator.or_)
        return [by_rank[rank] for rank in range(self.world_size)]

    def any(self, value: bool) -> bool:
        return self.reduce(value, operator.or_)

    def all(self, value: bool) -> bool:
        return self.reduce(value, operator.and_)

    def from_first(self, name: str, make: Callable[[], T]) -> T:
        """Returns a small value that rank 0 makes. It is no barrier: rank 0 waits for nobody."""
        if self.rank:
            return pickle.loads(self._store.get(name))  # type: ignore[no-any-return]
        value = make()
        if self.world_size > 1:
            self._store.set(name, pickle.dumps(value))
        return value

    def barrier(self) -> None:
        self.any(False)

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        if self.world_size == 1:
            return value
        if not self._channel:
            return self._exchange(value, combine)
        self._channel.peer_exchanges += 1
        with self._channel.waiting_for_peers():
            return self._exchange(value, combine)

    def for_another_thread(self) -> "Peers":
        return Peers(self.rank, self.world_size, self._timeout_seconds)

    def ring(self, distance: int) -> tuple[Link, Link]:
        """Returns new links to the rank that far after this one, and from the rank that far before it."""
        import torch.distributed as dist

        after, before = ((self.rank + step) % self.world_size for step in (distance, -distance))
        outgoing, [incoming] = meet(dist.PrefixStore("ring", self._store), self.rank, after, [before])
        assert outgoing
        return outgoing, incoming

    def _exchange(self, value: T, combine: Callable[[T, T], T]) -> T:
        parent, children = self._tree = self._tree or self._connect()
        for child in children:
            value = combine(value, child.receive())
        if parent:
            parent.send(value)
            value = parent.receive()
        for child in children:
            child.send(value)
        return value

    def _connect(self) -> tuple[Link | None, list[Link]]:
        children = range(2 * self.rank + 1, min(2 * self.rank + 3, self.world_size))
        return meet(self._store, self.rank, (self.rank - 1) // 2 if self.rank else None, children)

    @functools.cached_property
    def _store(self) -> Any:
        import torch.distributed as dist

        client = dist.TCPStore(*store_address(), timeout=timedelta(seconds=self._timeout_seconds))
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps its store
        return dist.PrefixStore(f"gpusafe/{restart}/{next(_numbers)}", client)
