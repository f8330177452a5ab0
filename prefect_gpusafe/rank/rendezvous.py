"""Lets code choose its own MASTER_PORT, as it may under plain Python.

Torchrun's variables tell torch that a store is already there. At any other port, all would wait for it for ever.
"""

import functools
import itertools
import multiprocessing.spawn
import os
from typing import Any, NamedTuple
from unittest import mock

from ..common import torch_private
from .importing import patch_after_import


class Address(NamedTuple):
    host: str
    port: int


_of_launcher: Address | None = None


def store_address() -> Address:
    """Returns where the ranks' store is, whatever the code has done to the variables since the start."""
    return _of_launcher or Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def allow_other_ports(launcher: Address, gang_size: int | None) -> None:
    """A group of all ranks meets in the launcher's store. Any other hosts its own, as does one of spawned processes."""
    global _of_launcher
    _of_launcher, pid, numbers = launcher, os.getpid(), itertools.count()
    prepare = multiprocessing.spawn.get_preparation_data

    def with_other_ports(create: Any) -> Any:
        import torch.distributed as dist

        @functools.wraps(create)
        def create_store(host: str, port: int, rank: int, world_size: int, *more: Any, **options: Any) -> Any:
            if (host, port) == launcher:
                return create(host, port, rank, world_size, *more, **options)
            if port == launcher.port or (world_size == gang_size and os.getpid() == pid):
                with mock.patch.dict(os.environ, MASTER_ADDR=launcher.host, MASTER_PORT=str(launcher.port)):
                    store = create(*launcher, rank, world_size, *more, **options)
                return dist.PrefixStore(f"own-port-{next(numbers)}", store)
            with mock.patch.dict(os.environ, TORCHELASTIC_USE_AGENT_STORE="False"):
                return create(host, port, rank, world_size, *more, **options)

        return create_store

    harm = "A process group on another MASTER_PORT would hang."
    patch_after_import("torch", lambda: torch_private.CREATE_STORE.apply(with_other_ports), harm)
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {__name__: _InTheChild(launcher)}


class _InTheChild:
    """Tells a spawned process the launcher's store when it is unpickled, which is before any of the user's code."""

    def __init__(self, launcher: Address) -> None:
        self._launcher = launcher

    def __reduce__(self) -> tuple[Any, ...]:
        return allow_other_ports, (self._launcher, None)
