"""The weights that a fit trains, and the check that they are still finite."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import gpu_work
from .loop.tensors import dense_parts
from .modes import default_modes

_JUDGED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Trained:
    """What a fit was given."""

    holders: Mapping[str, nn.Module | torch.Tensor]
    optimizers: Mapping[str, Optimizer]
    state: Callable[[], dict[str, Any]]  # Each part's tree, with tensors that are views of the live ones.

    def optimized(self) -> list[torch.Tensor]:
        return [
            one for optimizer in self.optimizers.values() for group in optimizer.param_groups for one in group["params"]
        ]

    def weights(self) -> dict[str, torch.Tensor]:
        """Returns the parameters that train by their names, also those that only an optimizer has."""
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for name, holder in self.holders.items():
            pairs = holder.named_parameters(name) if isinstance(holder, nn.Module) else [(name, holder)]
            named |= {id(one): (key, one) for key, one in pairs if one.requires_grad}
        for index, one in enumerate(self.optimized()):
            if one.requires_grad or one.grad is not None:
                named.setdefault(id(one), (f"parameter {index} of the optimizer", one))
        return dict(named.values())


class FiniteCheck:
    """Sums each weight on its own device. A NaN or an infinity anywhere in a weight shows in its sum."""

    def __init__(self, trained: Trained) -> None:
        """Looks at the weights before any restore.

        One that the code builds with infinities, as a mask may be, is allowed them.
        """
        gpu_work.finish()  # Lightning has DDP broadcast the weights on a side stream, and does not wait for that.
        self._trained, self._infinite = trained, set[str]()
        self._infinite = {name for name, total in self._start_sums()() if total.isinf()}

    def start(self) -> Callable[[], str | None]:
        """Queues the work. The function waits for it, and gives the name of a weight that is not finite."""
        sums = self._start_sums()

        def first_that_is_not_finite() -> str | None:
            return next((name for name, total in sums() if total.isnan() or name not in self._infinite), None)

        return first_that_is_not_finite

    @default_modes()
    def _start_sums(self) -> Callable[[], list[tuple[str, torch.Tensor]]]:
        """The function gives only the sums that are not finite."""
        by_device: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
        for name, weight in self._trained.weights().items():
            for part in dense_parts(weight):
                if part.dtype in _JUDGED and part.untyped_storage().nbytes():
                    total = part.sum(dtype=torch.float32 if part.dtype == torch.float16 else None)
                    by_device.setdefault(part.device, []).append((name, total))
        names = [name for on_device in by_device.values() for name, _ in on_device]
        on_host = [
            torch.stack([one for _, one in on_device]).to("cpu", non_blocking=True) for on_device in by_device.values()
        ]
        events = [torch.cuda.current_stream(one).record_event() for one in by_device if one.type == "cuda"]

        @default_modes()
        def wait() -> list[tuple[str, torch.Tensor]]:
            for event in events:
                if not event.query():
                    event.synchronize()
            sums = torch.cat(on_host) if on_host else torch.zeros(0)
            return [(names[index], sums[index]) for index in (~sums.isfinite()).nonzero().flatten().tolist()]

        return wait
