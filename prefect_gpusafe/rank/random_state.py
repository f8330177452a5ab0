"""The random state of a process, as values that a safe `torch.load` accepts."""

import random
from typing import Any

import numpy as np
import torch


def get_random_state() -> list[Any]:
    name, keys, *rest = np.random.get_state()
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return [random.getstate(), (name, np.asarray(keys).tolist(), *rest), torch.get_rng_state(), gpu]


def set_random_state(state: list[Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(torch.as_tensor(state[2], dtype=torch.uint8, device="cpu"))
    if state[3] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.as_tensor(state[3], dtype=torch.uint8, device="cpu"))
