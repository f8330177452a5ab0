"""The random state of a process, as values that a safe `torch.load` accepts."""

import random
from typing import Any

import numpy as np
import torch

from .gpu_work import own_gpus
from .modes import default_modes


@default_modes()
def get_random_state() -> list[Any]:
    """Python's, NumPy's, torch's on the CPU, and then that of each of this rank's GPUs, or one None."""
    name, keys, *rest = np.random.get_state()
    gpus: list[Any] = [torch.cuda.get_rng_state(gpu) for gpu in own_gpus()]
    return [random.getstate(), (name, np.asarray(keys).tolist(), *rest), torch.get_rng_state(), *(gpus or [None])]


@default_modes()
def set_random_state(state: list[Any]) -> None:
    python, numpy, cpu, *gpus = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torch.as_tensor(cpu, dtype=torch.uint8, device="cpu"))
    for gpu, saved in zip(own_gpus(), gpus, strict=False):
        if saved is not None:
            torch.cuda.set_rng_state(torch.as_tensor(saved, dtype=torch.uint8, device="cpu"), gpu)
