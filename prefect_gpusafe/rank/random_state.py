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
    (version, words, gauss), (name, keys, *rest) = random.getstate(), np.random.get_state()
    # As bytes, the two states take a tenth of the time to pickle that their 1,250 numbers would.
    python, numpy = (version, _packed(words), gauss), (name, _packed(keys), *rest)
    gpus: list[Any] = [torch.cuda.get_rng_state(gpu) for gpu in own_gpus()]
    return [python, numpy, torch.get_rng_state(), *(gpus or [None])]


@default_modes()
def set_random_state(state: list[Any]) -> None:
    python, numpy, cpu, *gpus = state
    random.setstate((python[0], tuple(_unpacked(python[1])), python[2]))
    name, keys, place, has_gauss, gauss = numpy
    np.random.set_state((name, np.array(_unpacked(keys), dtype=np.uint32), place, has_gauss, gauss))
    torch.set_rng_state(torch.as_tensor(cpu, dtype=torch.uint8, device="cpu"))
    for gpu, saved in zip(own_gpus(), gpus, strict=False):
        if saved is not None:
            torch.cuda.set_rng_state(torch.as_tensor(saved, dtype=torch.uint8, device="cpu"), gpu)


def _packed(words: Any) -> bytes:
    return np.asarray(words, dtype="<u4").tobytes()


def _unpacked(words: Any) -> list[int]:
    """An older release stored the numbers themselves."""
    return list(np.frombuffer(words, dtype="<u4").tolist() if isinstance(words, bytes) else words)
