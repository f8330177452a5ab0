"""Watches the given optimizers, to know whether gradients are pending, and what a resume needs of them.

Gradients are *pending* from a backward pass until the optimizer steps. Wrappers such as FSDP2 and DeepSpeed keep them
in places of their own. So a loop resumes only where none are pending.

Most code leaves the gradients that a step has *used* where they are, and clears them before its next backward pass.
They are as large as the model, so they are saved only if the code has been seen to keep them. A resume puts stand-ins
in their place, and fails if one of those reaches a step.
"""

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import TensorWeakRef, WeakTensorKeyDictionary

from ..common import torch_private
from ..common.torch_private import version_of
from ..errors import StorageError
from .tensors import local_shard

# In a saved state, these stand for a gradient that is zero, and for one that a step has used.
ZEROS, USED = "zeros", "used"
PATIENCE = 1024  # An optimizer that has not stepped for this many boundaries is not accumulating.

StepHook = Callable[[Optimizer], None]

_stand_in_versions = WeakTensorKeyDictionary()  # All loops share it, since the next step may be a later loop's.


class Clearing(enum.Enum):
    """What the code does with the gradients between a step and the next backward pass."""

    UNKNOWN = enum.auto()
    SETS_TO_NONE = enum.auto()
    ZEROES = enum.auto()
    KEEPS = enum.auto()


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _untraced(function: Callable[..., None]) -> Callable[..., None]:
    """Keeps torch.compile out of a hook. Until something has imported the compiler, that would take seconds."""
    return torch.compiler.disable(function) if torch_private.COMPILER in sys.modules else function


@contextlib.contextmanager
def around_optimizer_steps(before: Sequence[StepHook], after: Sequence[StepHook]) -> Iterator[None]:
    """Calls these in their order at the step of every optimizer, whether the loop was given it or not."""

    def hook(calls: Sequence[StepHook]) -> Callable[..., None]:
        def call_each(optimizer: Optimizer, *_: Any) -> None:
            for call in calls:
                call(optimizer)

        return _untraced(call_each)

    with contextlib.ExitStack() as stack:
        stack.enter_context(register_optimizer_step_post_hook(hook(after)))
        if before:
            stack.enter_context(register_optimizer_step_pre_hook(hook(before)))
        yield


class _Seen:
    """Some parameters' gradients at one moment. It does not keep them alive."""

    def __init__(self, of: Iterable[torch.Tensor]) -> None:
        gradients = ((id(parameter), parameter.grad) for parameter in of)
        self._seen = {
            key: (TensorWeakRef(gradient), version_of(gradient)) for key, gradient in gradients if gradient is not None
        }

    def still_holds(self, parameter: torch.Tensor) -> bool:
        """Returns whether the parameter has the very gradient that it had then, unchanged."""
        seen, gradient = self._seen.get(id(parameter)), parameter.grad
        return gradient is not None and seen is not None and seen[0]() is gradient and seen[1] == version_of(gradient)


def stand_in(parameter: torch.Tensor) -> torch.Tensor:
    """Makes a gradient of negative zeros.

    They add nothing to a sum, and they show a `zero_()` even if that goes through `.data`.
    """
    gradient = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()).neg_()
    _stand_in_versions[gradient] = version_of(gradient)
    return gradient


def _has_stand_in(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None and _stand_in_versions.get(parameter.grad) == version_of(parameter.grad)


class _StandIns:
    """The parameters whose gradients are still the stand-ins of a restore, or sums that began with those."""

    def __init__(self, of: list[torch.Tensor]) -> None:
        self.left, self._seen = {id(parameter): parameter for parameter in of}, _Seen(of)
        self._backward_ran = False
        self.may_have_been_read = False  # A backward pass has added to one, and no other optimizer has stepped since.

    def are_untouched(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self.left and not self._backward_ran and self._seen.still_holds(parameter)

    def before_backward(self) -> None:
        self.left = {
            key: parameter
            for key, parameter in self.left.items()
            if self._seen.still_holds(parameter) and _has_bits(parameter)
        }

    def after_backward(self) -> None:
        self._seen, self._backward_ran = _Seen(self.left.values()), True
        self.may_have_been_read |= bool(self.left)

    def reached_a_step(self) -> bool:
        if not self._backward_ran:  # After a backward pass, a change is no clearing: it may be clipping.
            self.before_backward()
        return any(parameter.grad is not None for parameter in self.left.values())


def _has_bits(parameter: torch.Tensor) -> bool:
    assert parameter.grad is not None
    return bool(local_shard(parameter.grad).flatten().contiguous().view(torch.uint8).any())


class _Watch:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, stand_ins = optimizer, list(filter(_has_stand_in, parameters(optimizer)))
        self.stand_ins = _StandIns(stand_ins) if stand_ins else None  # They last until the first step after a restore.
        self.pending_for = 0  # boundaries
        self.has_stepped = False  # The optimizer has stepped since the last boundary.
        self.has_unused = False  # A backward pass has run since its last step.
        self.clearing = Clearing.UNKNOWN
        self.discards = False  # The last gradients that were pending were cleared, and not used.
        self.at_step: _Seen | None = None
        self.at_boundary = self._seen()

    def with_gradients(self) -> list[torch.Tensor]:
        return [parameter for parameter in parameters(self.optimizer) if parameter.grad is not None]

    def note_step(self) -> None:
        if not self.has_unused:  # The code has set the gradients itself, or has used them twice.
            self._learn_clearing()
        self.has_stepped, self.has_unused, self.at_step = True, False, self._seen()

    def note_backward(self, *, first_since_boundary: bool) -> None:
        if self.stand_ins:
            self.stand_ins.before_backward()
        if not self.has_unused:
            self._learn_clearing()
        elif first_since_boundary:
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
        self.has_stepped, self.at_boundary = False, self._seen()

    def to_save(self) -> dict[int, Any]:
        params = parameters(self.optimizer)
        saved = {
            index: self._to_save(parameter) for index, parameter in enumerate(params) if parameter.grad is not None
        }
        if self.clearing is Clearing.SETS_TO_NONE:  # One small stand-in is enough to show whether that goes on.
            used = sorted((params[index].numel(), index) for index, gradient in saved.items() if gradient is USED)
            for _, index in used[1:]:
                del saved[index]
        return saved

    def _to_save(self, parameter: torch.Tensor) -> Any:
        gradient = parameter.grad
        if gradient is None or gradient.layout != torch.strided:
            return gradient
        if self.stand_ins and self.stand_ins.are_untouched(parameter):
            return USED
        if self.at_step and self.at_step.still_holds(parameter):
            return gradient if self.clearing is Clearing.KEEPS else USED
        return gradient if self.has_unused or not self.at_step else ZEROS

    def _learn_clearing(self) -> None:
        """Notes how the code has cleared its gradients since the last step.

        Code that has kept used gradients once may do so again.
        """
        if self.at_step and self.clearing is not Clearing.KEEPS:
            left = self.with_gradients()
            kept = any(map(self.at_step.still_holds, left))
            self.clearing = Clearing.KEEPS if kept else Clearing.ZEROES if left else Clearing.SETS_TO_NONE

    def _seen(self) -> _Seen:
        return _Seen(parameters(self.optimizer))


class Gradients:
    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._watches = {name: _Watch(optimizer) for name, optimizer in optimizers.items()}
        self._backward_ran = False  # A backward pass has run since the last boundary.
        self.updates = 0  # the backward passes and the steps of any optimizer, given or not
        self._others_step = self._others_are_pending = False  # Those are the optimizers that were not given.

    @contextlib.contextmanager
    def watching_backward(self) -> Iterator[None]:
        backward = torch_private.BACKWARD.find()
        before, after = _untraced(self._before_backward), _untraced(self._after_backward)

        @functools.wraps(backward)
        def watched_backward(*args: Any, **kwargs: Any) -> None:
            before()
            backward(*args, **kwargs)
            after()

        # Tensor.backward() calls this function, and torch has no hook for the start of a backward pass.
        undo = torch_private.BACKWARD.apply(lambda _: watched_backward)
        try:
            yield
        finally:
            undo()

    @property
    def are_watched(self) -> bool:
        return bool(self._watches)

    @property
    def are_pending(self) -> bool:
        """Whether gradients were pending at the last boundary."""
        pending = any(0 < watch.pending_for <= PATIENCE for watch in self._watches.values())
        return pending or (self._others_step and self._others_are_pending and not self._watches)

    @property
    def any_stepped(self) -> bool:
        """Whether any optimizer has stepped since the last boundary."""
        return any(watch.has_stepped for watch in self._watches.values())

    def note_boundary(self) -> None:
        another_stepped = self.any_stepped
        for watch in self._watches.values():
            watch.note_boundary(backward_ran=self._backward_ran, another_stepped=another_stepped)
        self._backward_ran = False

    def to_save(self, name: str) -> dict[int, Any]:
        """Returns, by index, the gradient, ZEROS or USED for each parameter that needs a gradient after a resume."""
        return self._watches[name].to_save()

    def note_restored(self) -> None:
        """Forgets whatever the replay did."""
        self._watches = {name: _Watch(watch.optimizer) for name, watch in self._watches.items()}
        self._backward_ran = False

    def _after_backward(self) -> None:
        for watch in self._watches.values():
            if watch.stand_ins:
                watch.stand_ins.after_backward()

    def _before_backward(self) -> None:
        for watch in self._watches.values():
            watch.note_backward(first_since_boundary=not self._backward_ran)
        self._backward_ran = self._others_are_pending = True
        self.updates += 1

    def note_step(self, optimizer: Optimizer) -> None:
        """Notes an optimizer's step.

        A wrapper such as SAM lets another optimizer make the step, on the same parameter groups.
        """
        self.updates, self._others_step, self._others_are_pending = self.updates + 1, True, False
        for name, watch in self._watches.items():
            if watch.optimizer is optimizer or watch.optimizer.param_groups is optimizer.param_groups:
                stand_ins, watch.stand_ins = watch.stand_ins, None
                if stand_ins and (stand_ins.reached_a_step() or stand_ins.may_have_been_read):
                    raise StorageError(
                        f"The first step of {name} after the resume may use gradients that were left from the step "
                        "before it. The checkpoint lacks those, since the code had not kept any until then. So the "
                        f"training could end with other weights. Call {name}.zero_grad() after each step.",
                        retryable=True,
                    )
                watch.note_step()
            elif watch.stand_ins:
                watch.stand_ins.may_have_been_read = False
