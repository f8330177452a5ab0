"""Takes digests of a fit's steps, by which the controller compares a step with another run of the same step.

The digest of a batch is a small sample of its values, which tells one batch from another at almost no cost.
"""

import dataclasses
import functools
import itertools
import math
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..checkpoints.loop_files import leaves
from ..common import torch_private
from ..protocol.step_digests import RandomDigests, StepDigest
from ..rank.modes import default_modes
from ..rank.reports import Readbacks
from ..state.random_state import torch_generators
from ..state.tensors import dense_parts
from .weights import Trained, sample_of, some_of

DIGESTED_VALUES, DIGESTED_ELEMENTS = 32, 256

BatchDigest = list[int | torch.Tensor]  # A checksum for each value, negative for text. For one on a GPU, the sample.

PROBED_WEIGHTS = 4
SKETCH_SIZE, RUNS_PER_TENSOR = 256, 16
DIGESTED_METRICS, DIGESTED_VARIABLES = 32, 512


@default_modes()
def digest_of(batch: Any) -> BatchDigest:
    """Returns a batch's digest, without waiting for a GPU."""
    return list(itertools.islice(_sampled(batch, depth=4), DIGESTED_VALUES))


@default_modes()
def settled(digest: BatchDigest) -> tuple[int, ...]:
    """Turns a digest into numbers that can be compared, wherever the batch's tensors were. It waits for the GPU."""
    return tuple(_checksum(value.cpu()) if isinstance(value, torch.Tensor) else value for value in digest)


def _sampled(value: Any, depth: int) -> Iterator[int | torch.Tensor]:
    if type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta):
        sample = value.detach()[_grid(value.shape)].clone(memory_format=torch.contiguous_format).flatten()
        yield _checksum(sample) if sample.is_cpu else sample
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield zlib.crc32(value[_grid(value.shape)].tobytes())
    elif isinstance(value, str | bytes):
        yield -zlib.crc32(repr(value[:DIGESTED_ELEMENTS]).encode())
    elif isinstance(value, int | float):
        yield zlib.crc32(repr(value).encode())
    elif depth:
        for inner in _values_within(value):
            yield from itertools.islice(_sampled(inner, depth - 1), DIGESTED_VALUES // 2)


def _grid(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Returns slices that pick about DIGESTED_ELEMENTS elements.

    They give a view in any layout, where `flatten` might copy the whole batch.
    """
    per_axis = math.ceil(DIGESTED_ELEMENTS ** (1 / max(1, len(shape))))
    steps = (max(1, size // per_axis) for size in shape)
    return tuple(slice(step // 2, None, step) for step in steps)


def _values_within(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, list | tuple) else ()


def _checksum(sample: torch.Tensor) -> int:
    return zlib.crc32(sample.view(torch.uint8).numpy().tobytes()) if sample.numel() else 0


class _Outcome(NamedTuple):
    """What a step has done so far."""

    random: RandomDigests
    on_host: dict[Any, Any]  # It gets the change of the weights and the batch's digest, once the GPU has come so far.
    versions: list[int]  # of the probed weights


class StepDigester:
    """A step's digest begins with `begin_step`. Nothing here waits for a GPU, but for `whole_state`.

    Code that reads its loss leaves the GPU idle at a boundary, but not at its optimizer's step. So that is where a
    step is measured, if the caller tells of it. Any other is measured between its boundaries.
    """

    def __init__(self, trained: Trained, fit_id: int, readbacks: Readbacks) -> None:
        self._trained, self._fit_id, self._readbacks = trained, fit_id, readbacks
        self._batch: BatchDigest = []
        self._metrics: dict[str, Any] = {}
        self._probed: list[torch.Tensor] = []
        self._before: torch.Tensor | None = None
        self._updates = 0  # the optimizers' steps in the step under way, or in the last one that was digested
        self._outcome: _Outcome | None = None
        self.is_open = False
        self.variables: Callable[[], Mapping[str, Any]] = dict

    def begin_step(self, batch: Any) -> None:
        """A framework calls it again for each further batch of the step."""
        if not self.is_open:
            weights = self._trained.optimized() or list(self._trained.weights().values())
            weights = [] if self._trained.has_hidden_random_state else weights
            self._probed = some_of(weights, PROBED_WEIGHTS)
            self._before = None if self._updates else sample_of(self._probed)
            self._batch, self._metrics, self._updates, self._outcome, self.is_open = [], {}, 0, None, True
        self._batch += [] if batch is None else digest_of(batch)

    def before_update(self) -> None:
        self._updates, self._outcome = self._updates + 1, None
        if self._updates == 1:
            self._before = sample_of(self._probed)

    def after_update(self) -> None:
        """A step with several updates is measured at its end, since it may have hundreds."""
        self._outcome = self._measure() if self._updates == 1 else None

    def cancel_step(self) -> None:
        self.is_open = False

    @default_modes()
    def note_metrics(self, metrics: Mapping[Any, Any]) -> None:
        for name, value in list(metrics.items())[:DIGESTED_METRICS]:
            if type(value) is torch.Tensor and value.numel() == 1 and not value.is_complex():
                self._metrics[str(name)] = value.detach().clone()
            elif isinstance(value, int | float | np.floating | np.integer):
                self._metrics[str(name)] = value

    def end_step(self, step: int, deliver: Callable[[StepDigest], None], *, with_state: bool = False) -> None:
        """`deliver` is called once the GPU has come to this point, perhaps on another thread."""
        outcome, self.is_open = self._outcome, False
        if not outcome or outcome.versions != self._versions():
            outcome = self._measure()
        rates = [group.get("lr") for optimizer in self._trained.optimizers.values() for group in optimizer.param_groups]
        state, plain = self.whole_state() if with_state else ({}, {})
        digest = StepDigest(
            self._fit_id,
            step,
            rates=tuple(float(rate) for rate in rates if isinstance(rate, int | float)),
            random=outcome.random,
            state=state,
            plain=plain,
        )
        complete = functools.partial(_complete, digest, deliver, outcome.on_host)
        self._readbacks.when_on_host(self._metrics, complete, may_wait=True)
        self._batch, self._metrics, self._before, self._probed, self._outcome = [], {}, None, [], None

    @default_modes()
    def _measure(self) -> _Outcome:
        after, before = sample_of(self._probed), self._before
        change = after - before if after is not None and before is not None and after.shape == before.shape else None
        outcome = _Outcome(_random_digests(), {}, self._versions())
        self._readbacks.when_on_host(dict(enumerate(self._batch)) | {"change": change}, outcome.on_host.update)
        return outcome

    def _versions(self) -> list[int]:
        return [0 if weight.is_inference() else torch_private.version_of(weight) for weight in self._probed]

    @default_modes()
    def whole_state(self) -> tuple[dict[str, tuple[float, ...]], dict[str, int]]:
        """Returns a sketch of each part's tensors, and a digest of its other values.

        The part "" is the trained weights.
        """
        state = {"": _sketch([part for weight in self._trained.weights().values() for part in dense_parts(weight)])}
        plain = {}
        for name, tree in self._trained.state().items():
            values = [value for _, value in sorted(leaves(tree).items(), key=lambda leaf: repr(leaf[0]))]
            state[name] = _sketch([part for value in values for part in dense_parts(value)])
            simple = [value for value in values if isinstance(value, int | float | str | list | tuple | np.number)]
            plain[name] = zlib.crc32(repr(simple).encode())
        for name, value in itertools.islice(self.variables().items(), DIGESTED_VARIABLES):
            if isinstance(value, torch.Tensor | float):
                state[f"the variable `{name}`"] = (value,) if isinstance(value, float) else _sketch(dense_parts(value))
            else:
                plain[f"the variable `{name}`"] = zlib.crc32(repr(value).encode())
        return state, plain


@default_modes()
def _complete(
    digest: StepDigest, deliver: Callable[[StepDigest], None], measured: dict[Any, Any], metrics: dict[str, Any]
) -> None:
    if not measured:  # It was dropped from a full backlog.
        return
    change = measured.pop("change")
    deliver(
        digest._replace(
            batch=settled(list(measured.values())),
            metrics={name: float(value) for name, value in metrics.items()},
            change=() if change is None else tuple(change.tolist()),
        )
    )


def _random_digests() -> RandomDigests:
    of_numpy: Any = np.random.get_state()
    of_torch = b"".join(generator.get_state().numpy().tobytes() for generator in torch_generators())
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
        [torch.cat([piece for piece in pieces if piece.device == device]).cpu() for device in _devices(pieces)]
    )
    on_host = on_host.nan_to_num(0, 0, 0)  # A mask's infinities would hide all else.
    buckets = torch.arange(len(on_host)) % SKETCH_SIZE
    return tuple(
        torch.zeros(min(len(on_host), SKETCH_SIZE), dtype=torch.float64).index_add(0, buckets, on_host).tolist()
    )


def _devices(tensors: list[torch.Tensor]) -> list[torch.device]:
    return list(dict.fromkeys(tensor.device for tensor in tensors))
