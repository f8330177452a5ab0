"""Prepares a rank for distributed training: it proves and sets its device, and joins the process group."""

import itertools
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ..errors import DeviceError
from ..protocol.messages import RankInfo, RankOptions


def require_gpu_build() -> None:
    import torch

    if not torch.backends.cuda.is_built():
        raise DeviceError(
            f"The task asks for GPUs, but torch {torch.__version__} is a CPU build. "
            "Install a CUDA or ROCm build on that node, or pass gpus_per_worker=0."
        )


def verify_device(info: RankInfo, share: float, *, select: bool) -> None:
    """Proves by UUID that the rank's GPUs are those that Ray granted, and selects the first.

    Without `select`, the choice among the proved devices is left to the user's script.
    """
    import torch

    mask = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}"
    try:
        for ordinal, granted in info.gpus:  # This comes before set_device, which would make a context on a wrong GPU.
            found = f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"
            if found != granted:
                raise DeviceError(
                    f"Ray granted {granted}, but cuda:{ordinal} is {found} ({mask}). The script, or something "
                    "such as sitecustomize, changes the mask or CUDA_DEVICE_ORDER. Remove that."
                )
        if select:
            torch.cuda.set_device(info.local_rank)
        if share < 1:
            torch.cuda.set_per_process_memory_fraction(share, info.local_rank)
    except (RuntimeError, AssertionError) as error:
        remedy = "Leave that mask as the task sets it, and run `prefect-gpusafe doctor` to check the driver."
        if "system not yet initialized" in str(error):
            remedy = "Fabric Manager is missing or not ready. Check `systemctl status nvidia-fabricmanager`."
        raise DeviceError(
            f"Torch {torch.__version__} cannot use {info.gpus[0][1]} ({mask}): {error}\n{remedy}", retryable=True
        ) from error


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
