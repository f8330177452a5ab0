"""The kinds of object that torch and NumPy have: modules, loaders, random generators, tensors and arrays."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ....common import torch_private
from ....common.torch_private import BUFFERS, CHILDREN, HOOK_TABLES, ITERATOR, PARAMETERS
from ....rank.interpreter import EMPTY
from ....state.random_state import random_state_kept
from ....state.tensors import is_dense, is_dtensor
from ...data import parts
from ...data.tap import is_beginning_a_pass
from ..values import SMALL_BYTES, Pickled
from .base import Attributes, Kind, Members, View, set_item

_MODULE_TABLES = (PARAMETERS, BUFFERS, CHILDREN)
_HOOKING = ("torch.", "deepspeed.", "accelerate.", "transformers.", "peft.", "prefect_gpusafe.")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class Modules(Attributes):
    def members(self, value: Any, view: View) -> Members:
        if view.is_new:
            return super().members(value, view)
        attributes, hides = vars(value), self.only_public
        found: Members = {
            f".{name}": attributes[name]
            for name in attributes
            if name not in _MODULE_INTERNALS and not (hides and name[0] == "_")
        }
        for table in _MODULE_TABLES:
            for name, member in attributes[table].items():
                found[table, name] = member
        for table in HOOK_TABLES:
            for number, key in enumerate(_own_hooks(attributes[table]) if attributes[table] else ()):
                found[table, number] = attributes[table][key]
        return found

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        hooks = {table: _own_hooks(vars(value).get(table, {})) for table in HOOK_TABLES}
        for (table, name), member in ((key, member) for key, member in members.items() if isinstance(key, tuple)):
            if table not in hooks:
                set_item(vars(value)[table], name, member)
            elif name < len(hooks[table]):
                set_item(vars(value)[table], hooks[table][name], member)
            elif member is not EMPTY:
                getattr(value, HOOK_TABLES[table])(member)

    @staticmethod
    def is_managed(module: Any, key: Any, view: View) -> bool:
        """Whether `resumable` keeps this entry, or FSDP swaps it. Either way it is not the code that changes it."""
        if not isinstance(key, tuple) or key[0] not in (PARAMETERS, BUFFERS):
            return False
        if key[0] == BUFFERS:
            return id(module) in view.given and key[1] not in torch_private.transient_buffers_of(module)
        return id(module) in view.given or is_dtensor(torch_private.parameters_of(module).get(key[1]))


def _own_hooks(table: Mapping[int, Any]) -> list[int]:
    """Returns the keys of a layer's hooks but torch's own, which come and go with its first pass or with FSDP's."""
    return [key for key, hook in table.items() if not str(getattr(hook, "__module__", "")).startswith(_HOOKING)]


class Stateful(Attributes):
    """A library's object that says through `state_dict` what matters."""

    def members(self, value: Any, view: View) -> Members:
        found = super().members(value, view)
        with contextlib.suppress(Exception):  # It may have no state yet, or need arguments.
            found |= {} if view.is_new else {"state": value.state_dict()}
        return found

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        if "state" in members:
            value.load_state_dict(members["state"])


class Loaders(Attributes):
    """A DataLoader.

    A DataLoader with `persistent_workers` draws a seed only when it starts them. So a resume starts them at once.
    """

    def members(self, value: Any, view: View) -> Members:
        found = super().members(value, view)
        found.pop(".next_iter_state", None)  # Torchdata puts a restored state there.
        if view.is_new:
            return found | {f".{ITERATOR}": None, "has_workers": vars(value).get(ITERATOR) is not None}
        return found | {"has_workers": value.persistent_workers and torch_private.iterator_of(value) is not None}

    def write(self, value: Any, members: Members, view: View) -> None:
        super().write(value, members, view)
        lacks_workers = value.persistent_workers and torch_private.iterator_of(value) is None
        if members.get("has_workers") and lacks_workers and not is_beginning_a_pass(value):
            carriers = [(carrier, parts.state_of(carrier)) for carrier in parts.carriers(parts.parts_of(value))]
            with random_state_kept():
                torch_private.start_workers(value)
            for carrier, state in carriers:
                parts.set_state(carrier, state)


class Generators(Kind):
    """A random generator."""

    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        source = value.device.type if isinstance(value, torch.Generator) else None
        source = type(value.bit_generator).__name__ if isinstance(value, np.random.Generator) else source
        return {"state": parts.state_of(value), "source": source}

    def write(self, value: Any, members: Members, view: View) -> None:
        if "state" in members:
            parts.set_state(value, members["state"])

    def make(self, cls: Any, members: Members, view: View) -> Any:
        if issubclass(cls, np.random.Generator):
            return cls(getattr(np.random, members["source"])())
        return cls(members["source"]) if issubclass(cls, torch.Generator) else cls()


class Tensors(Kind):
    """A tensor. The gradients of the given optimizers are saved with those, and only while they are needed."""

    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        if id(value) in view.optimized or not value.is_leaf:
            return {}
        return {".requires_grad": value.requires_grad, ".grad": value.grad}

    def tensor(self, value: Any, view: View) -> torch.Tensor | None:
        if id(value) in view.given or nn.parameter.is_lazy(value) or value.is_meta:
            return None
        is_freed = is_dense(value) and value.numel() and not value.untyped_storage().nbytes()  # as FSDP leaves them
        return None if is_freed else value

    def write(self, value: Any, members: Members, view: View) -> None:
        for key, member in members.items():
            if value.is_leaf and member is not EMPTY and not value.is_inference():
                setattr(value, key[1:], member)


class Arrays(Kind):
    can_be_made = True

    def members(self, value: Any, view: View) -> Members:
        if value.nbytes <= SMALL_BYTES or value.dtype.hasobject:
            return {"values": Pickled.of(np.asarray(value))}
        return {"shape": torch.Size(value.shape), "dtype": value.dtype}

    def tensor(self, value: Any, view: View) -> torch.Tensor | None:
        if value.nbytes <= SMALL_BYTES or value.dtype.hasobject or not (value.flags.writeable or view.is_new):
            return None
        return torch.from_numpy(np.require(value, requirements=["C", "W", "E"]).reshape(-1).view(np.uint8))

    def write(self, value: Any, members: Members, view: View) -> None:
        if "values" in members and value.flags.writeable and value.shape == members["values"].shape:
            value[...] = members["values"]

    def make(self, cls: Any, members: Members, view: View) -> Any:
        return members["values"].copy() if "values" in members else np.empty(members["shape"], members["dtype"])


class StandIns(Kind):
    """What `loop.batches` has returned. It may be all that still leads to a loader, and to that one's generator."""

    must_be_built = True

    def members(self, value: Any, view: View) -> Members:
        return {"loader": value._loader} if not view.is_new or view.is_old(value._loader) else {}
