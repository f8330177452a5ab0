"""The values that have no identity, so a record holds them as they are: atoms, long runs of data, and pickles."""

import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import importlib
import io
import itertools
import marshal
import operator
import pickle
import re
import sys
import uuid
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, TypeVar, cast

import numpy as np
import torch

from ...checkpoints.loop_files import find_class

T = TypeVar("T")

LONG = 256  # A longer container is handled in one piece, if it holds only plain data or only tensors of one shape.
SMALL_BYTES = 1 << 20
SAMPLED = 16

_ATOMS = (
    *(type(None), type(...), int, float, complex, str, bytes, range, enum.Enum, PurePath, re.Pattern, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, np.generic, np.dtype),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers a function's answer for each class."""
    return cast(Callable[[type], T], functools.cache(function))


@by_class
def is_value(cls: type) -> bool:
    return issubclass(cls, (*_ATOMS, Run, Pickled))


def is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and is_value(type(first)) and bool(first == second))


@dataclass(eq=False)
class Run:
    """The items of a long container. A run that grew out of another shares its list, and differs in its length."""

    shared: list[Any]
    length: int
    digest: int | None = None  # of items that may change within
    has_grown: bool = False

    @property
    def items(self) -> list[Any]:
        return self.shared[: self.length]

    @property
    def holds_tensors(self) -> bool:
        return type(self.shared[0]) is torch.Tensor

    @classmethod
    def of(cls, items: Any, earlier: "Run | None", *, is_quick: bool) -> "Run | None":
        """Returns `earlier` if nothing has changed, and None for items that must be followed one by one.

        A quick look takes a list that has grown before to have been appended to, if a sample of its items says so.
        So the cost of an epoch's start does not grow with a list of all losses.
        """
        if earlier and type(items) is list and len(items) >= earlier.length == len(earlier.shared):
            is_sampled = is_quick and (earlier.has_grown or len(items) > earlier.length)
            stride = max(1, earlier.length // SAMPLED) if is_sampled else 1
            ours, theirs = (items, earlier.shared) if stride == 1 else (items[::stride], earlier.shared[::stride])
            if all(map(operator.is_, ours, theirs)) and (is_sampled or earlier.digest is None):
                if not (added := items[earlier.length :]):
                    return earlier
                if addition := cls._of_all([earlier.shared[0], *added]):
                    earlier.shared.extend(added)
                    is_flat = earlier.digest is None and addition.digest is None
                    return cls(earlier.shared, len(items), None if is_flat else -1, has_grown=True)
        run = cls._of_all(list(items))
        if run and earlier and (run.length, run.digest) == (earlier.length, earlier.digest):
            return earlier if run.digest is not None or all(map(is_same, run.shared, earlier.shared)) else run
        return run

    @classmethod
    def _of_all(cls, items: list[Any]) -> "Run | None":
        types = set(map(type, items))
        if types == {torch.Tensor}:
            layouts = {(item.shape, item.dtype, item.device, item.layout) for item in items}
            is_alike = len(layouts) == 1 and items[0].layout is torch.strided and items[0].nbytes <= 4096
            return cls(items, len(items)) if is_alike else None
        inner = set(map(type, itertools.chain.from_iterable(items))) if types == {tuple} else types
        if all(map(is_value, inner)):
            return cls(items, len(items))
        with contextlib.suppress(ValueError):  # Unlike pickle, marshal refuses every object of a class.
            return cls(items, len(items), zlib.crc32(marshal.dumps(items, 2)))
        return None


@dataclass(frozen=True)
class Pickled:
    """An object that is not written in Python, and so can only be looked at through its pickle."""

    digest: int
    small: bytes | None = field(compare=False)
    large: Any = field(compare=False)  # It is pickled again only if it has to be saved.

    @classmethod
    def of(cls, value: Any) -> "Pickled":
        data = dumps(value)
        return cls(zlib.crc32(data), *((data, None) if len(data) <= SMALL_BYTES else (None, value)))

    @property
    def data(self) -> bytes:
        return self.small or dumps(self.large)


def name_of(value: Any) -> tuple[str, str]:
    """Returns the module and the qualified name of a class, a function or a module."""
    if isinstance(value, type(sys)):
        return value.__name__, ""
    owner = getattr(value, "__objclass__", value)
    return str(getattr(owner, "__module__", None)), str(getattr(value, "__qualname__", "?"))


def imported(module: str, name: str) -> Any:
    """Returns what has this name, or None."""
    with contextlib.suppress(ImportError, AttributeError):
        return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))
    return None


class _Pickler(pickle.Pickler):
    def reducer_override(self, inner: Any) -> Any:
        is_local = isinstance(inner, type) and "<locals>" in inner.__qualname__
        return (find_class, name_of(inner)) if is_local else NotImplemented


def dumps(value: Any, *, by_value: bool = False) -> bytes:
    """Pickles a value. With `by_value`, equal values give equal bytes, and must have no cycle."""
    pickler = _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = by_value
    pickler.dump(value)
    return buffer.getvalue()
