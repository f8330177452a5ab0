"""Looks into a user's loader: for its samplers, its random generators and its own state.

A loader is any iterable of batches. Its *parts* are the loaders, samplers and datasets that it holds, at any depth.
"""

import gc
import inspect
import io
import pickle
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ...common import torch_private
from ...rank.modes import default_modes
from ...state.adapters.base import is_stateful

MOST_PARTS = 256
MOST_MEMBERS = 64  # A longer list holds data, and no parts.

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DATA = (str, bytes, range, torch.Tensor, np.ndarray, torch.nn.Module, type, types.ModuleType)


def parts_of(loader: Any) -> list[Any]:
    """Lists the loader and the objects within it, such as samplers, in an order that every process finds."""
    found, queue = {id(loader): loader}, [loader]
    for part in queue:
        for inner in _members(part):
            if id(inner) not in found and len(found) < MOST_PARTS and _may_be_a_part(inner):
                found[id(inner)] = inner
                queue.append(inner)
    return queue


def _members(part: Any) -> Iterable[Any]:
    if isinstance(part, types.GeneratorType):
        return list(part.gi_frame.f_locals.values()) if part.gi_frame else ()
    if torch_private.is_loader_iterator(part):
        return [torch_private.requests_of(part)]
    if isinstance(part, list | tuple | dict):
        return () if len(part) > MOST_MEMBERS else part.values() if isinstance(part, dict) else part
    if _package(part) == "itertools" or type(part) in (zip, map, filter, enumerate):
        return gc.get_referents(part)
    if _package(part) == "datasets":  # Its inner iterables belong to one pass.
        return ()
    is_loader = isinstance(part, DataLoader)
    return [
        value
        for name, value in getattr(part, "__dict__", {}).items()
        if not (is_loader and name == torch_private.ITERATOR)
    ]


def _may_be_a_part(value: Any) -> bool:
    if isinstance(value, _DATA) or (isinstance(value, list | tuple | dict) and not value):
        return False
    return isinstance(value, GENERATORS) or any(
        hasattr(type(value), name) for name in ("__iter__", "__next__", "__getitem__")
    )


def _package(part: Any) -> str:
    return type(part).__module__.partition(".")[0]


def is_torch_loader(part: Any) -> bool:
    """Returns whether it is a real DataLoader. Accelerate's wrapper passes `isinstance`, and is none."""
    return issubclass(type(part), DataLoader)


def has_state_dict(part: Any) -> bool:
    """Returns whether its `state_dict` can be called without arguments.

    Some streams have a `state_dict` that only their own loader can call, since it takes the loader's counts.
    """
    if not (is_stateful(part) and not isinstance(part, _DATA) and getattr(part, "use_stateful_dataloader", True)):
        return False
    try:
        inspect.signature(part.state_dict).bind()
    except TypeError:
        return False
    return True


def begins_anew(part: Any) -> bool:
    """Returns whether each pass over a part begins at its start, unless the part was just given a state."""
    return isinstance(part, DataLoader) or _package(part) in ("datasets", "torchdata")


def forget_loaded_states(parts: list[Any]) -> None:
    """Clears the loaded states of the parts that begin anew.

    Torchdata keeps such a state until its next pass, and Hugging Face for good.
    """
    for part in filter(begins_anew, filter(has_state_dict, parts)):
        if is_torch_loader(part) or _package(part) == "datasets":
            part.load_state_dict({})
        for name in vars(part).keys() & {"next_iter_state", "next_yielded"}:
            setattr(part, name, None)


def carriers(parts: list[Any]) -> list[Any]:
    """Returns the parts that carry a state from one pass into the next."""
    return [part for part in parts if isinstance(part, GENERATORS) or (has_state_dict(part) and not begins_anew(part))]


def state_of(part: Any) -> bytes:
    match part:
        case torch.Generator() | np.random.RandomState():
            return dumps(part.get_state())
        case np.random.Generator():
            return dumps(part.bit_generator.state)
        case random.SystemRandom():
            return dumps(None)
        case random.Random():
            return dumps(part.getstate())
    return dumps(part.state_dict())


def set_state(part: Any, saved: bytes) -> None:
    with default_modes():
        state = pickle.loads(saved)
    match part:
        case torch.Generator() | np.random.RandomState():
            part.set_state(state)
        case np.random.Generator():
            part.bit_generator.state = state
        case random.SystemRandom():
            pass
        case random.Random():
            part.setstate(state)
        case _:
            part.load_state_dict(state)


class _Pickler(pickle.Pickler):
    """Equal states give equal bytes. Torch would write each tensor's address."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.dtype in (torch.uint8, torch.int64):
            return torch.tensor, (value.numpy(),)
        return NotImplemented


def dumps(state: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(state)
    return buffer.getvalue()
