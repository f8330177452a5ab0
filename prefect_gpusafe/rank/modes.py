"""Keeps torch's global modes, which the user's code may have set, away from this package's own tensors."""

import contextlib
from collections.abc import Iterator

import torch

from ..common import torch_private


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Sets torch's modes aside.

    Within the block, a new tensor is an ordinary one on the CPU, and no mode sees or changes what is done to it.

    It also serves as a decorator. Calls into the user's objects belong outside it, since they may rely on a mode.
    """
    with contextlib.ExitStack() as stack:
        for _ in range(torch_private.count_function_modes()):  # torch.set_default_device() is one of these modes.
            stack.callback(torch_private.push_function_mode, torch_private.pop_function_mode())
        if torch_private.count_dispatch_modes():
            stack.enter_context(torch_private.without_dispatch_modes())
        if torch_private.default_device() != "cpu":  # torch.set_default_tensor_type() changes it without a mode.
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(without_autograd())
        elif torch.is_grad_enabled():
            stack.enter_context(torch.no_grad())
        yield


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """Turns autograd off.

    It also leaves inference mode, whose tensors could never be updated or trained with outside it.
    """
    with torch.inference_mode(False), torch.no_grad():
        yield
