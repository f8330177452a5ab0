"""Proves that this process has not started CUDA, without starting it."""

import contextlib
import ctypes
import os
from pathlib import Path

_NOT_INITIALIZED = 3


def cuda_is_untouched() -> bool:
    """Torch's own flags cannot tell: `torch.cuda.is_available()` locks the mask and leaves them false."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has just ended
            if (thread / "comm").read_bytes().startswith(b"cuda"):  # left even by a failed cuInit
                return False
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) == "/dev/kfd":  # ROCm's runtime opens it when it starts
                return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return True
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _NOT_INITIALIZED)
