"""Decides which kind a value is of, and whether its code is the user's or a library's."""

import argparse
import collections
import enum
import functools
import io
import pickle
import random
import site
import sys
import sysconfig
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ...checkpoints import Checkpoint
from ...state.adapters.base import is_stateful
from ..data import parts
from ..data.stand_in import LoopLoader
from . import iterators, kinds
from .kinds import Kind, View
from .values import imported, name_of

# The objects of these packages belong to their process: trackers, logs, connections, threads and the like.
_OF_THE_PROCESS = iterators.PROGRESS_BARS | {
    *("wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune", "neptune_scale", "clearml", "aim"),
    *("trackio", "swanlab", "dvclive", "optuna", "matplotlib", "loguru", "structlog", "prefect", "ray", "fsspec"),
    *("logging", "threading", "_thread", "multiprocessing", "concurrent", "asyncio", "subprocess", "socket", "ssl"),
    *("queue", "tempfile", "contextlib", "weakref", "os", "mmap", "sqlite3", "csv", "_csv", "typing", "_pytest"),
    *("torch.cuda.streams", "torch.cuda.graphs", "torch.distributed.device_mesh", "torch.profiler"),
    *("torch.autograd.profiler", "torch.utils.hooks", "torch.utils.tensorboard", "accelerate.tracking"),
    "prefect_gpusafe",
}
# These keep what a process has set up in private attributes. Only their public ones count.
_FRAMEWORKS = frozenset(
    {"torch", "torchdata", "accelerate", "deepspeed", "transformers", "datasets", "peft", "lightning"}
    | {"lightning_fabric", "pytorch_lightning"}
)
_KEPT_WHOLE = (torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)  # A GradScaler's state_dict waits for the GPU.
_NAMED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_OF_ANY_PACKAGE: list[tuple[Any, Kind | None]] = [
    (torch.Tensor, kinds.TENSOR),
    (LoopLoader, kinds.STAND_IN),
    (_NAMED, kinds.NAMED),
    ((types.MethodType, functools.partial), kinds.BOUND),
    ((np.memmap, weakref.ref, *weakref.ProxyTypes), kinds.HANDLE),
    (np.ndarray, kinds.ARRAY),
    (kinds.RANDOM_TYPES, kinds.RANDOM),
    ((io.BytesIO, io.StringIO, Checkpoint), None),
    (io.IOBase, iterators.READER),
    (types.GeneratorType, iterators.GENERATOR),
]
_CONTAINERS: list[tuple[Any, Kind | None]] = [
    (dict, kinds.ENTRIES),
    ((list, set, collections.deque), kinds.ITEMS),
    ((tuple, frozenset), kinds.TUPLE),
    (DataLoader, kinds.LOADER),
    ((types.SimpleNamespace, argparse.Namespace, *_KEPT_WHOLE), kinds.OBJECT),
]
_IS_HEAP_TYPE = 1 << 9
_LIBRARIES = tuple({sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()})


class Classifier:
    def __init__(self) -> None:
        self.own_packages: set[str] = set()  # They count as the user's, even where they are installed.
        self._by_type: dict[type, Kind | None] = {}
        self._by_module: dict[str, bool] = {}

    def is_users(self, module: str) -> bool:
        """Returns whether a module is the user's. This package is told by its name, since its path may be any."""
        if module not in self._by_module:
            package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
            is_elsewhere = file is not None and not file.startswith(_LIBRARIES) and "-packages/" not in file
            self._by_module[module] = not _is_of_the_process(module) and (is_elsewhere or package in self.own_packages)
        return self._by_module[module]

    def kind_of(self, value: Any, view: View) -> Kind | None:
        """Returns how a value is looked into and restored, or None if only pickle can do that."""
        cls = type(value)
        if cls not in self._by_type:
            self._by_type[cls] = self._of_type(cls, value)
        kind = self._by_type[cls]
        if id(value) in view.given and not isinstance(value, nn.Module | torch.Tensor | DataLoader):
            return kinds.HANDLE
        if kind is kinds.ENTRIES:
            return kind if kinds.has_plain_keys(value) else kinds.ITEMS
        if kind is kinds.NAMED:
            return self._of_named(value, view)
        if kind is kinds.RANDOM and any(value is generator for generator in _global_generators()):
            return kinds.HANDLE
        if kind is iterators.READER:
            return _of_file(value)
        return self._of_iterator(value, view) if kind in (iterators.GENERATOR, iterators.HALF_READ) else kind

    def cannot_be_pickled(self, cls: type) -> None:
        self._by_type[cls] = kinds.HANDLE

    def _of_type(self, cls: type, value: Any) -> Kind | None:
        module = str(cls.__module__)
        is_users, is_framework = self.is_users(module), module.partition(".")[0] in _FRAMEWORKS
        if issubclass(cls, nn.Module):
            return kinds.MODULE if is_users else kinds.LIBRARY_MODULE
        if known := [kind for bases, kind in _OF_ANY_PACKAGE if issubclass(cls, bases)]:
            return known[0]
        if any(
            map(_is_of_the_process, {module, *(str(base.__module__) for base in cls.__mro__ if not _is_mixin(base))})
        ):
            return kinds.HANDLE
        if known := [kind for bases, kind in _CONTAINERS if issubclass(cls, bases)]:
            return known[0]
        is_python = all(_is_written_in_python(base) for base in cls.__mro__[:-1])
        if is_users and is_python:
            return kinds.OBJECT
        if is_stateful(cls) and not parts.begins_anew(value) and not module.startswith(("accelerate", "deepspeed")):
            return kinds.STATEFUL
        if iterators.is_iterator(value):
            return iterators.BUILT_IN.get(cls, iterators.HALF_READ)
        if not is_python:
            return None
        return kinds.LIBRARY_OBJECT if is_framework or not _holds_only_data(value) else kinds.OBJECT

    def _of_named(self, value: Any, view: View) -> Kind:
        if isinstance(value, types.BuiltinFunctionType):
            is_method = not isinstance(value.__self__, types.ModuleType | type | None)
            return kinds.BOUND if is_method else kinds.NAMED
        if view.is_new and imported(*name_of(value)) is value:
            return kinds.NAMED
        if isinstance(value, types.FunctionType) and self.is_users(str(value.__globals__.get("__name__"))):
            return kinds.INNER_FUNCTION if view.is_new and id(value.__code__) in view.codes.names else kinds.FUNCTION
        is_users_class = isinstance(value, type) and self.is_users(str(value.__module__))
        return kinds.CLASS if is_users_class and not issubclass(value, enum.Enum) else kinds.NAMED

    def _of_iterator(self, value: Any, view: View) -> Kind:
        owners = iterators.owners_of(value)
        if any(id(owner) in view.given and not isinstance(owner, nn.Module | torch.Tensor) for owner in owners):
            return kinds.HANDLE  # A loader that was given keeps its own place.
        if view.is_new and iterators.has_ended(value):
            return iterators.ENDED
        if not isinstance(value, types.GeneratorType) or not value.gi_frame:
            return iterators.HALF_READ
        if str(value.gi_frame.f_globals.get("__name__")).startswith("prefect_gpusafe."):
            return kinds.HANDLE
        return iterators.GENERATOR if iterators.GENERATOR.keeps(value) else iterators.HALF_READ


def _is_of_the_process(module: str) -> bool:
    names = module.split(".")
    return module.startswith("torch._") or any(".".join(names[:end]) in _OF_THE_PROCESS for end in (1, 2, 3))


def _is_mixin(cls: type) -> bool:
    return cls.__module__ in ("typing", "contextlib", "os")


def _is_written_in_python(cls: type) -> bool:
    return not isinstance(vars(cls).get("__new__"), types.BuiltinMethodType) and bool(cls.__flags__ & _IS_HEAP_TYPE)


def _global_generators() -> tuple[Any, ...]:
    """Returns the global generators, which are saved with the process's random state and not as variables."""
    return torch.default_generator, *torch.cuda.default_generators, np.random.rand.__self__, random.random.__self__  # type: ignore[attr-defined]


def _of_file(file: Any) -> Kind:
    if file.closed or file.writable() or not file.seekable() or file is sys.stdin:
        return kinds.HANDLE
    return iterators.READER if iterators.READER.keeps(file) else iterators.HALF_READ


def _holds_only_data(value: Any) -> bool:
    """Returns whether a library's object is free of locks, connections and open files, which pickle refuses."""

    class Trial(pickle.Pickler):
        def persistent_id(self, inner: Any) -> int | None:
            is_long = type(inner) in (list, dict) and len(inner) > 1000
            return 0 if is_long or isinstance(inner, (torch.Tensor, np.ndarray, nn.Module, *_NAMED)) else None

    try:
        Trial(io.BytesIO()).dump(value)
    except Exception:  # A class may refuse in any way.
        return False
    return True
