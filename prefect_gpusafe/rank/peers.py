"""Lets the ranks exchange values through the rendezvous store, whatever process group they have, and off the GPU."""

import functools
import itertools
import operator
import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from .channel import Channel
from .rendezvous import store_address

T = TypeVar("T")

VALUE_BYTES = 4 << 20  # The store refuses a value over 8 MiB.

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
        self._round = 0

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

    def _exchange(self, value: T, combine: Callable[[T, T], T]) -> T:
        self._round += 1
        children = range(2 * self.rank + 1, min(2 * self.rank + 3, self.world_size))
        for child in children:
            value = combine(value, self._receive(f"from-{child}"))
        if self.rank:
            self._send(f"from-{self.rank}", value)
            value = self._receive(f"to-{self.rank}")
        for child in children:
            self._send(f"to-{child}", value)
        return value

    def _send(self, name: str, value: object) -> None:
        """Sends a value in pieces. Each begins with a byte that says whether another follows."""
        data = pickle.dumps(value)
        for start in range(0, len(data), VALUE_BYTES):
            end = start + VALUE_BYTES
            self._store.set(f"{self._round}/{name}/{start}", bytes([end < len(data)]) + data[start:end])

    def _receive(self, name: str) -> Any:
        data = bytearray()
        while True:
            piece = self._store.get(key := f"{self._round}/{name}/{len(data)}")
            self._store.delete_key(key)
            data += piece[1:]
            if not piece[0]:
                return pickle.loads(data)

    @functools.cached_property
    def _store(self) -> Any:
        import torch.distributed as dist

        client = dist.TCPStore(*store_address(), timeout=timedelta(seconds=self._timeout_seconds))
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps its store
        return dist.PrefixStore(f"gpusafe/{restart}/{next(_numbers)}", client)
