"""Finds out whether this process has started CUDA, without starting it."""

import contextlib
import ctypes
import os
from pathlib import Path

_NOT_INITIALIZED = 3


def cuda_is_untouched() -> bool:
    """Torch's own flags cannot tell: `torch.cuda.is_available()` locks the mask and leaves them false."""
    return not (_has_a_driver_thread() or _has_devices())


def cuda_has_started() -> bool:
    """Accuses only on evidence. An open NVML, as after `torch.cuda.device_count()`, has a driver thread too."""
    return _has_devices() or (_has_a_driver_thread() and not _loaded("libnvidia-ml.so.1"))


def _has_a_driver_thread() -> bool:
    """Looks for the driver's thread, which is the only trace of a start that failed, as under an empty mask."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has just ended
            if (thread / "comm").read_bytes().startswith(b"cuda"):
                return True
    return False


def _has_devices() -> bool:
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) == "/dev/kfd":  # ROCm's runtime opens it when it starts
                return True
    driver = _loaded("libcuda.so.1")
    return bool(driver and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


def _loaded(library: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
