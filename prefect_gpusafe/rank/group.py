"""Makes a function's process group, and lets the function make others after it."""

import itertools
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ..messages import RankInfo, RankOptions


def join_group(options: RankOptions, info: RankInfo) -> None:
    import torch
    import torch.distributed as dist

    _give_each_group_its_own_keys()
    timeout = timedelta(seconds=options.collective_timeout_seconds)
    # What a subgroup or a device mesh gets, unless it is given a timeout. NCCL's own is 10 minutes.
    vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    if options.backend:
        backend = options.backend.replace("auto", "nccl" if info.gpus else "gloo")
        # A group that is bound to a device connects at once, but refuses tensors on any other.
        device = torch.device("cuda", info.local_rank) if len(info.gpus) == 1 and "nccl" in backend else None
        dist.init_process_group(backend, timeout=timeout, device_id=device)


def _give_each_group_its_own_keys() -> None:
    """The store outlives a destroyed group, so the next one would read the addresses of the last."""
    import torch.distributed as dist

    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    from_environment, numbers = handlers["env"], itertools.count()

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, world_size in from_environment(url, **options):
            yield dist.PrefixStore(f"group-{next(numbers)}", store), rank, world_size

    handlers["env"] = rendezvous
