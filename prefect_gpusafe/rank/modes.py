"""Keeps torch's global modes, which the user's code may have set, away from this package's own tensors."""

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Sets torch's modes aside.

    Within the block, a new tensor is an ordinary one on the CPU, and no mode sees or changes what is done to it.

    It also serves as a decorator. Calls into the user's objects belong outside it, since they may rely on a mode.
    """
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):  # torch.set_default_device() is one of these modes.
            stack.callback(torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if torch._C._get_default_device() != "cpu":  # torch.set_default_tensor_type() changes it without a mode.
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(without_autograd())
        yield


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """Turns autograd off.

    It also leaves inference mode, whose tensors could never be updated or trained with outside it.
    """
    with torch.inference_mode(False), torch.no_grad():
        yield
