"""Takes marks of a fit's steps, by which the controller compares a step with another run of the same step."""

import functools
import math
import random
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..checkpoints.loop_files import leaves
from ..protocol.step_marks import RandomDigests, StepMark
from .loop.data.batch_marks import Mark, mark_of, settled
from .loop.tensors import dense_parts
from .modes import default_modes
from .random_state import torch_generators
from .reports import Readbacks
from .weights import Trained

PROBED_WEIGHTS, PROBED_ELEMENTS = 4, 16
SKETCH_SIZE, RUNS_PER_TENSOR = 256, 16
MARKED_METRICS = 32


class Marker:
    """A step's mark begins with `begin_step`. Nothing here waits for a GPU, but for `whole_state`."""

    def __init__(self, trained: Trained, fit_id: int, readbacks: Readbacks) -> None:
        self._trained, self._fit_id, self._readbacks = trained, fit_id, readbacks
        self._batch: Mark = []
        self._metrics: dict[str, Any] = {}
        self._probed: list[torch.Tensor] = []
        self._before: torch.Tensor | None = None
        self.is_open = False

    def begin_step(self, batch: Any) -> None:
        """A framework calls it again for each further batch of the step."""
        if not self.is_open:
            self._batch, self._metrics, self.is_open = [], {}, True
            weights = self._trained.optimized() or list(self._trained.weights().values())
            self._probed = weights[:: -math.ceil(len(weights) / PROBED_WEIGHTS) or 1]
            self._before = self._probe()
        self._batch += mark_of(batch)

    def cancel_step(self) -> None:
        self.is_open = False

    @default_modes()
    def note_metrics(self, metrics: Mapping[Any, Any]) -> None:
        for name, value in list(metrics.items())[:MARKED_METRICS]:
            if type(value) is torch.Tensor and value.numel() == 1 and not value.is_complex():
                self._metrics[str(name)] = value.detach().clone()
            elif isinstance(value, int | float | np.floating | np.integer):
                self._metrics[str(name)] = value

    @default_modes()
    def end_step(self, step: int, deliver: Callable[[StepMark], None], *, with_state: bool = False) -> None:
        """`deliver` is called once the GPU has come to this point, perhaps on another thread."""
        after, before, self.is_open = self._probe(), self._before, False
        change = after - before if after is not None and before is not None and after.shape == before.shape else None
        rates = [group.get("lr") for one in self._trained.optimizers.values() for group in one.param_groups]
        state, plain = self.whole_state() if with_state else ({}, {})
        mark = StepMark(
            self._fit_id,
            step,
            rates=tuple(float(rate) for rate in rates if isinstance(rate, int | float)),
            random=_random_digests(),
            state=state,
            plain=plain,
        )
        values: dict[Any, Any] = {("batch", index): one for index, one in enumerate(self._batch)}
        values |= {("metric", name): one for name, one in self._metrics.items()} | {("change", 0): change}
        self._batch, self._metrics, self._before, self._probed = [], {}, None, []
        self._readbacks.when_on_host(values, functools.partial(_complete, mark, deliver))

    @default_modes()
    def whole_state(self) -> tuple[dict[str, tuple[float, ...]], dict[str, int]]:
        """Returns a sketch of each part's tensors, and a digest of its other values.

        The part "" is the trained weights.
        """
        state = {"": _sketch([part for one in self._trained.weights().values() for part in dense_parts(one)])}
        plain = {}
        for name, tree in self._trained.state().items():
            values = [one for _, one in sorted(leaves(tree).items(), key=lambda leaf: repr(leaf[0]))]
            state[name] = _sketch([part for one in values for part in dense_parts(one)])
            simple = [one for one in values if isinstance(one, int | float | str | list | tuple | np.number)]
            plain[name] = zlib.crc32(repr(simple).encode())
        return state, plain

    @default_modes()
    def _probe(self) -> torch.Tensor | None:
        """Samples a few elements of a few weights."""
        parts = [part for one in self._probed for part in dense_parts(one) if part.is_contiguous() and part.numel()]
        parts = [one for one in parts if one.device == parts[0].device and one.is_floating_point()]
        samples = [one.view(-1)[:: one.numel() // PROBED_ELEMENTS | 1][:PROBED_ELEMENTS].float() for one in parts]
        return torch.cat(samples) if samples else None


@default_modes()
def _complete(mark: StepMark, deliver: Callable[[StepMark], None], values: dict[Any, Any]) -> None:
    batch = [one for (kind, _), one in values.items() if kind == "batch"]
    change = values["change", 0]
    deliver(
        mark._replace(
            batch=zlib.crc32(repr(settled(batch)).encode()),
            metrics={name: float(one) for (kind, name), one in values.items() if kind == "metric"},
            change=() if change is None else tuple(change.tolist()),
        )
    )


def _random_digests() -> RandomDigests:
    of_numpy: Any = np.random.get_state()
    of_torch = b"".join(one.get_state().numpy().tobytes() for one in torch_generators())
    return RandomDigests(
        zlib.crc32(of_torch), hash(random.getstate()[1]), zlib.crc32(of_numpy[1].tobytes(), of_numpy[2])
    )


def _sketch(tensors: list[torch.Tensor]) -> tuple[float, ...]:
    """Returns a short vector that is linear in all elements. So two sketches are about as far apart as their tensors.

    Each tensor gives the sums of some runs of its elements, and the first element of each run.
    """
    pieces = []
    for tensor in tensors:
        if tensor.numel() and not tensor.is_complex():
            flat = tensor.flatten()
            for run in flat.split(math.ceil(len(flat) / RUNS_PER_TENSOR)):
                run = run if run.dtype == torch.float64 else run.float()
                pieces.append(torch.stack([run.sum() / math.sqrt(len(run)), run[0]]).double())
    if not pieces:
        return ()
    on_host = torch.cat(
        [torch.cat([one for one in pieces if one.device == device]).cpu() for device in _devices(pieces)]
    )
    on_host = on_host.nan_to_num(0, 0, 0)  # A mask's infinities would hide all else.
    buckets = torch.arange(len(on_host)) % SKETCH_SIZE
    return tuple(
        torch.zeros(min(len(on_host), SKETCH_SIZE), dtype=torch.float64).index_add(0, buckets, on_host).tolist()
    )


def _devices(tensors: list[torch.Tensor]) -> list[torch.device]:
    return list(dict.fromkeys(one.device for one in tensors))
