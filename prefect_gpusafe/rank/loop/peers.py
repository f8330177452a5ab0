"""Lets a loop's ranks exchange small values through the rendezvous store, whatever process group they have."""

import itertools
import os
import pickle
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ..channel import Channel

T = TypeVar("T")

_numbers = itertools.count()  # of the loops in this process


class Peers:
    def __init__(self, channel: Channel, world_size: int, timeout_seconds: float) -> None:
        self._channel, self._rank, self._world_size = channel, channel.rank, world_size
        self._round = 0
        if world_size > 1:
            address, timeout = os.environ["MASTER_ADDR"], timedelta(seconds=timeout_seconds)
            client = dist.TCPStore(address, int(os.environ["MASTER_PORT"]), timeout=timeout)
            restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps its store
            self._store: Any = dist.PrefixStore(f"gpusafe/{restart}/{next(_numbers)}", client)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It is a barrier too."""
        if self._world_size == 1:
            return [value]
        self._channel.own_collectives += 1
        self._channel.gathering = True
        try:
            return self._exchange(value)
        finally:
            self._channel.gathering = False

    def _exchange(self, value: T) -> list[T]:
        self._round += 1
        self._store.set(f"{self._round}/{self._rank}", pickle.dumps(value))
        if self._rank == 0:
            values = self._store.multi_get([f"{self._round}/{rank}" for rank in range(self._world_size)])
            self._store.set(f"{self._round}/all", pickle.dumps(values))
            self._store.delete_key(f"{self._round - 1}/all")  # which every rank has read by now
        else:
            values = pickle.loads(self._store.get(f"{self._round}/all"))
        self._store.delete_key(f"{self._round}/{self._rank}")
        return [pickle.loads(one) for one in values]
