"""Marks of batches: small samples of their values, which tell one batch from another at almost no cost."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...modes import default_modes

MARKED_VALUES, MARKED_ELEMENTS = 32, 256

Mark = list[int | torch.Tensor]  # A checksum for each value, or for one on a GPU the sample itself.


@default_modes()
def mark_of(batch: Any) -> Mark:
    """Returns a batch's mark, without waiting for a GPU."""
    return list(itertools.islice(_sampled(batch, depth=4), MARKED_VALUES))


@default_modes()
def settled(mark: Mark) -> tuple[int, ...]:
    """Turns a mark into numbers that can be compared, wherever the batch's tensors were. It waits for the GPU."""
    return tuple(_checksum(one.cpu()) if isinstance(one, torch.Tensor) else one for one in mark)


def _sampled(value: Any, depth: int) -> Iterator[int | torch.Tensor]:
    if type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta):
        sample = value.detach()[_grid(value.shape)].clone(memory_format=torch.contiguous_format).flatten()
        yield _checksum(sample) if sample.is_cpu else sample
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield zlib.crc32(value[_grid(value.shape)].tobytes())
    elif isinstance(value, str | bytes | int | float):
        yield zlib.crc32(repr(value[:MARKED_ELEMENTS] if isinstance(value, str | bytes) else value).encode())
    elif depth:
        for inner in _values_within(value):
            yield from itertools.islice(_sampled(inner, depth - 1), MARKED_VALUES // 2)


def _grid(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Returns slices that pick about MARKED_ELEMENTS elements.

    They give a view in any layout, where `flatten` might copy the whole batch.
    """
    per_axis = math.ceil(MARKED_ELEMENTS ** (1 / max(1, len(shape))))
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
