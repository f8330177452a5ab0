"""Sets a rank's device, and proves by UUID that it is the one that Ray granted."""

import os

from ..errors import DeviceError
from ..messages import RankInfo


def require_gpu_build() -> None:
    import torch

    if not torch.backends.cuda.is_built():
        raise DeviceError(
            f"The task asks for GPUs, but torch {torch.__version__} is a CPU build. "
            "Install a CUDA or ROCm build on that node, or pass gpus_per_worker=0."
        )


def verify_device(info: RankInfo, share: float, *, select: bool) -> None:
    """Without `select`, the choice among the proved devices is left to the user's script."""
    import torch

    mask = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}"
    try:
        for ordinal, granted in info.gpus:  # before set_device, which would make a context on a wrong GPU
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
