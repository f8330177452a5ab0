"""The weights that a fit trains, and the check that they and what goes with them are still finite."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..common import torch_private
from ..rank import gpu_work
from ..rank.modes import default_modes
from ..state.checksums import checksums
from ..state.tensors import JUDGED, dense_parts, sum_of

SAMPLED_ELEMENTS = 16


@dataclass(frozen=True)
class Trained:
    """What a fit was given."""

    holders: Mapping[str, nn.Module | torch.Tensor]
    optimizers: Mapping[str, Optimizer]
    state: Callable[[], dict[str, Any]]  # Each part's tree, with tensors that are views of the live ones.

    def optimized(self) -> list[torch.Tensor]:
        return [
            parameter
            for optimizer in self.optimizers.values()
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]

    def weights(self) -> dict[str, torch.Tensor]:
        """Returns the parameters that train by their names, also those that only an optimizer has."""
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for name, holder in self.holders.items():
            pairs = holder.named_parameters(name) if isinstance(holder, nn.Module) else [(name, holder)]
            named |= {id(weight): (key, weight) for key, weight in pairs if weight.requires_grad}
        for index, parameter in enumerate(self.optimized()):
            if parameter.requires_grad or parameter.grad is not None:
                named.setdefault(id(parameter), (f"parameter {index} of the optimizer", parameter))
        return dict(named.values())

    def buffers(self) -> dict[str, torch.Tensor]:
        """Returns those that a checkpoint holds."""
        return {
            f"{prefix}.{name}": buffer
            for root, holder in self.holders.items()
            if isinstance(holder, nn.Module)
            for prefix, module in holder.named_modules(prefix=root)
            for name, buffer in torch_private.buffers_of(module).items()
            if buffer is not None and name not in torch_private.transient_buffers_of(module)
        }

    def optimizer_states(self) -> dict[str, torch.Tensor]:
        return {
            f"the {key} of {name}'s parameter {index}": value
            for name, optimizer in self.optimizers.items()
            for index, state in enumerate(getattr(getattr(optimizer, "optim", optimizer), "state", {}).values())
            for key, value in (state.items() if isinstance(state, dict) else ())
            if isinstance(value, torch.Tensor) and key != "step"
        }

    @functools.cached_property
    def has_hidden_random_state(self) -> bool:
        """Whether an RNN has dropout under cuDNN, which keeps that state where no restore reaches it."""
        modules = (
            module for holder in self.holders.values() if isinstance(holder, nn.Module) for module in holder.modules()
        )
        with_dropout = (module for module in modules if isinstance(module, nn.RNNBase) and module.dropout)
        return any(torch_private.weights_of_rnn(module)[0].is_cuda for module in with_dropout)

    @default_modes()
    def checksums(self) -> set[tuple[int, ...]]:
        """Returns those of the weights, and of the tensors that were given by themselves."""
        tensors = [*self.weights().values(), *self.holders.values()]
        return set(checksums([part for tensor in tensors for part in dense_parts(tensor)]))

    @contextlib.contextmanager
    def left_unchanged(self) -> Iterator[None]:
        """Puts the weights and the buffers back after the block, from copies on the host."""
        with default_modes():
            parts = [part for tensor in (self.weights() | self.buffers()).values() for part in dense_parts(tensor)]
            copies = [part.to("cpu", copy=True) for part in parts]
        try:
            yield
        finally:
            with default_modes():
                for part, copy in zip(parts, copies, strict=True):
                    part.copy_(copy)


def some_of(weights: list[torch.Tensor], most: int) -> list[torch.Tensor]:
    """Returns evenly spread ones, with the last among them."""
    return weights[:: -math.ceil(len(weights) / most) or 1]


@default_modes()
def sample_of(weights: list[torch.Tensor]) -> torch.Tensor | None:
    """Copies a few elements of each, on their device."""
    parts = [part for weight in weights for part in dense_parts(weight) if part.is_contiguous() and part.numel()]
    parts = [part for part in parts if part.untyped_storage().nbytes()]  # FSDP frees what it has gathered.
    samples = [_spread_elements(part) for part in parts if part.device == parts[0].device and part.is_floating_point()]
    return torch.cat(samples) if samples else None


def _spread_elements(tensor: torch.Tensor) -> torch.Tensor:
    stride = tensor.numel() // SAMPLED_ELEMENTS | 1
    return tensor.as_strided((min(SAMPLED_ELEMENTS, math.ceil(tensor.numel() / stride)),), (stride,)).float()


class FiniteCheck:
    """Reduces each tensor to its largest magnitude, on its own device and many to a kernel.

    A weight must be finite. A buffer or an optimizer's state may well hold an infinity, but no NaN.
    """

    def __init__(self, trained: Trained, *, is_built_finite: bool = False) -> None:
        """Looks at the tensors before any restore, unless an earlier attempt has found them all finite.

        Each may keep as many other values as the code has built it with.
        """
        gpu_work.finish()  # Lightning has DDP broadcast the weights on a side stream, and does not wait for that.
        self._trained, self._allowed = trained, dict[str, int]()
        suspects = [] if is_built_finite else self._start()()
        for name, part, is_weight in self._parts() if suspects else ():
            if name in suspects:
                self._allowed[name] = max(self._allowed.get(name, 0), int(_faults(part, is_weight)))

    @property
    def allows_any(self) -> bool:
        return bool(self._allowed)

    def start(self) -> Callable[[], str | None]:
        """Queues the work. The function waits for it, and gives the name of a tensor that is at fault."""
        suspects = self._start()
        return lambda: next(iter(suspects()), None)

    def _parts(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        weights = self._trained.weights()
        for name, tensor in (weights | self._trained.buffers() | self._trained.optimizer_states()).items():
            for part in dense_parts(tensor):
                if part.dtype in JUDGED and part.numel() and part.untyped_storage().nbytes():
                    yield name, part, name in weights

    @default_modes()
    def _start(self) -> Callable[[], list[str]]:
        """Queues the check. The function that it returns waits, and gives the names of all tensors at fault."""
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, str, bool, torch.Tensor]]] = {}
        for index, (name, part, is_weight) in enumerate(self._parts()):
            if name in self._allowed:
                part = torch.where(_faults(part, is_weight) > self._allowed[name], torch.nan, 0.0)
            groups.setdefault((part.device, part.dtype), []).append((index, name, is_weight, part))
        judged = [member[:3] for group in groups.values() for member in group]
        on_host = [_magnitudes([part for *_, part in group]).to("cpu", non_blocking=True) for group in groups.values()]
        gpus = {device for device, _ in groups if device.type == "cuda"}
        events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

        @default_modes()
        def wait() -> list[str]:
            for event in events:
                if not event.query():
                    event.synchronize()
            numbers = torch.cat(on_host) if on_host else torch.zeros(0)
            suspects = (~numbers.isfinite()).nonzero().flatten().tolist()
            at_fault = sorted(judged[index] for index in suspects if judged[index][2] or numbers[index].isnan())
            return [name for _, name, _ in at_fault]

        return wait


def _magnitudes(parts: list[torch.Tensor]) -> torch.Tensor:
    """Returns each tensor's largest magnitude, or NaN. On a CPU it returns zeros if a quicker sum is finite."""
    if parts[0].is_cpu and all(math.isfinite(sum_of(part)) for part in parts):
        return torch.zeros(len(parts))
    return torch.stack(torch_private.norms(parts, math.inf))


def _faults(part: torch.Tensor, is_weight: bool) -> torch.Tensor:
    """Counts the values that are not finite. An infinity that has turned into NaN counts once more."""
    return part.isnan().sum() + (~part.isfinite()).sum() * is_weight
