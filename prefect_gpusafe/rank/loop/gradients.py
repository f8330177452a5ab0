"""Watches the given optimizers, to know whether gradients are pending, and what a resume needs of them.

Gradients are *pending* from a backward pass until the optimizer steps. Wrappers such as FSDP2 and DeepSpeed keep them
in places of their own, and the code counts them in its local variables. So a loop resumes only where none are pending.
"""

import contextlib
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import TensorWeakRef

ZEROS = "zeros"  # In a saved state, it stands for a gradient whose values do not matter, or are zero.
PATIENCE = 1024  # An optimizer that has not stepped for this many boundaries is not accumulating.


class Clearing(enum.Enum):
    """What the code does with the gradients between a step and the next backward pass."""

    UNKNOWN = enum.auto()
    SETS_TO_NONE = enum.auto()
    ZEROES = enum.auto()
    KEEPS = enum.auto()


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Seen:
    """An optimizer's gradients at one moment. It does not keep them alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        gradients = ((id(one), one.grad) for one in parameters(optimizer))
        self._marks = {key: (TensorWeakRef(one), one._version) for key, one in gradients if one is not None}

    def still_holds(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter has the very gradient that it had then, unchanged."""
        mark, gradient = self._marks.get(id(parameter)), parameter.grad
        return gradient is not None and mark is not None and mark[0]() is gradient and mark[1] == gradient._version


class _Watch:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.pending_for = 0  # boundaries
        self.has_stepped = False  # since the last boundary
        self.has_unused = False  # A backward pass has run since its last step.
        self.clearing = Clearing.UNKNOWN
        self.discards = False  # The last gradients that were pending were cleared, and not used.
        self.at_step: _Seen | None = None
        self.at_boundary = _Seen(optimizer)

    def with_gradients(self) -> list[torch.Tensor]:
        return [one for one in parameters(self.optimizer) if one.grad is not None]

    def note_step(self) -> None:
        self.has_stepped, self.has_unused, self.at_step = True, False, _Seen(self.optimizer)

    def note_backward(self, *, first_since_boundary: bool) -> None:
        if self.at_step and not self.has_unused:
            left = self.with_gradients()
            kept = any(map(self.at_step.still_holds, left))
            self.clearing = Clearing.KEEPS if kept else Clearing.ZEROES if left else Clearing.SETS_TO_NONE
        elif first_since_boundary and self.has_unused:
            self.discards = not any(map(self.at_boundary.still_holds, self.with_gradients()))
        self.has_unused = True

    def note_boundary(self, *, backward_ran: bool, another_stepped: bool) -> None:
        if self.has_stepped:
            pending = False
        elif not all(map(self.at_boundary.still_holds, self.with_gradients())):
            # As in a GAN, gradients may be a by-product of another optimizer's pass, and are cleared before use.
            pending, self.has_unused = not (another_stepped and self.discards), True
        else:  # A backward pass that left no trace, and that no other optimizer has used, may have hidden them.
            pending = self.pending_for > 0 or (backward_ran and not another_stepped)
        self.pending_for = self.pending_for + 1 if pending else 0
        self.has_stepped, self.at_boundary = False, _Seen(self.optimizer)

    def to_save(self, parameter: torch.Tensor) -> Any:
        gradient = parameter.grad
        if gradient is None or gradient.layout != torch.strided:
            return gradient
        if not (self.at_step and self.at_step.still_holds(parameter)):
            return gradient if self.has_unused or not self.at_step else ZEROS
        # The last step has used it, so all that matters is what the code does with it next.
        return {Clearing.KEEPS: gradient, Clearing.SETS_TO_NONE: None}.get(self.clearing, ZEROS)


class Gradients:
    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._watches = {name: _Watch(optimizer) for name, optimizer in optimizers.items()}
        self._backward_ran = False  # since the last boundary

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if not self._watches:
            yield
            return
        backward = torch.autograd.backward
        note_backward = torch.compiler.disable(self._note_backward)

        @functools.wraps(backward)
        def watched_backward(*args: Any, **kwargs: Any) -> None:
            note_backward()
            backward(*args, **kwargs)

        # Tensor.backward() calls this function, and torch has no hook for the start of a backward pass.
        torch.autograd.backward = watched_backward
        try:
            with register_optimizer_step_post_hook(torch.compiler.disable(self._note_step)):
                yield
        finally:
            torch.autograd.backward = backward

    @property
    def are_watched(self) -> bool:
        return bool(self._watches)

    @property
    def are_pending(self) -> bool:
        """At the last boundary."""
        return any(0 < watch.pending_for <= PATIENCE for watch in self._watches.values())

    @property
    def any_stepped(self) -> bool:
        """Since the last boundary."""
        return any(watch.has_stepped for watch in self._watches.values())

    def note_boundary(self) -> None:
        another_stepped = self.any_stepped
        for watch in self._watches.values():
            watch.note_boundary(backward_ran=self._backward_ran, another_stepped=another_stepped)
        self._backward_ran = False

    def to_save(self, name: str) -> dict[int, Any]:
        """For each parameter that must have a gradient after a resume, by its index: the gradient, or ZEROS."""
        watch = self._watches[name]
        saved = enumerate(map(watch.to_save, parameters(watch.optimizer)))
        return {index: gradient for index, gradient in saved if gradient is not None}

    def note_restored(self) -> None:
        """Whatever the replay did is forgotten."""
        self._watches = {name: _Watch(watch.optimizer) for name, watch in self._watches.items()}
        self._backward_ran = False

    def _note_backward(self) -> None:
        for watch in self._watches.values():
            watch.note_backward(first_since_boundary=not self._backward_ran)
        self._backward_ran = True

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        """A wrapper such as SAM lets another optimizer make the step, on the same parameter groups."""
        for watch in self._watches.values():
            if watch.optimizer is optimizer or watch.optimizer.param_groups is optimizer.param_groups:
                watch.note_step()
