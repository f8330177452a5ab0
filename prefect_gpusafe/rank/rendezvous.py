"""Lets code choose its own MASTER_PORT, as it may under plain Python.

Torchrun's variables tell torch that a store is already there. At any other port, all would wait for it for ever.
"""

import functools
import itertools
import multiprocessing.spawn
import os
import sys
from typing import Any, NamedTuple
from unittest import mock

from .importing import after_import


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

    def patch_torch() -> None:
        import torch.distributed as dist

        module: Any = sys.modules["torch.distributed.rendezvous"]
        create = module._create_c10d_store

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

        module._create_c10d_store = create_store

    after_import("torch", patch_torch)
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {__name__: _InTheChild(launcher)}


class _InTheChild:
    """A spawned process unpickles it before any of the user's code."""

    def __init__(self, launcher: Address) -> None:
        self._launcher = launcher

    def __reduce__(self) -> tuple[Any, ...]:
        return allow_other_ports, (self._launcher, None)
