"""A digest that equal values share, however they came to be. Pure.

A pickle will not do. It also records which parts are one object, a dict's order, and an array's layout in memory.
"""

import copyreg
import hashlib
import io
import pickle
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from ..checkpoints import Checkpoint
from ..task.targets import is_flow_module

_ATOMS = {type(None), bool, int, float, complex, str, bytes}


def digest(value: object) -> str:
    return _Digester().digest(value).hex()


class _Digester:
    def __init__(self) -> None:
        self._open: dict[int, int] = {}  # the depth of each object that contains the present one
        self._done: dict[int, tuple[object, bytes]] = {}  # it holds the object, so that its id is not used again

    def digest(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return _hash("atom", [_without_memo(value)])
        if id(value) in self._open:
            return _hash("cycle", [_without_memo(len(self._open) - self._open[id(value)])])
        if id(value) not in self._done:
            self._open[id(value)] = len(self._open)
            self._done[id(value)] = value, self._of_compound(value)
            del self._open[id(value)]
        return self._done[id(value)][1]

    def _of_compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is list or kind is tuple:
            flat = set(map(type, value)) <= _ATOMS
            return _hash("atoms", [_without_memo(value)]) if flat else _hash(kind.__name__, map(self.digest, value))
        if kind is set or kind is frozenset:
            return _hash("set", sorted(map(self.digest, value)))
        if kind is dict:
            return _hash("dict", sorted(self.digest(key) + self.digest(item) for key, item in value.items()))
        if kind is bytearray or kind is pickle.PickleBuffer:
            return _hash("buffer", [pickle.PickleBuffer(value).raw()])
        if isinstance(value, type | types.FunctionType):
            return _hash("name", [_without_memo((_module_of(value), value.__qualname__))])
        if isinstance(value, Checkpoint):
            return _hash("checkpoint", [_without_memo((value.step, value.uri))])
        return _hash("object", [self.digest(_array_content(value) or _reduced(value))])


def _module_of(value: Any) -> str:
    """Prefect's name for a deployed flow's file depends on the folder that it was cloned to."""
    return "__main__" if is_flow_module(value.__module__ or "") else value.__module__


def _hash(kind: str, parts: Iterable[bytes | memoryview]) -> bytes:
    total = hashlib.sha256(f"{kind}:".encode())
    for part in parts:
        total.update(part)
    return total.digest()


def _without_memo(value: object) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=3)  # the last without frames
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()


def _array_content(value: Any) -> tuple[Any, ...] | None:
    """Returns the content of an array, a tensor or a table.

    Their packages are loaded already if such a value exists.
    """
    numpy, torch, pandas = (sys.modules.get(name) for name in ("numpy", "torch", "pandas"))
    if numpy and type(value) in (numpy.ndarray, numpy.memmap):
        if value.dtype.names:  # the padding between its fields is undefined
            return "records", [(name, value[name]) for name in value.dtype.names]
        if value.dtype.hasobject:
            return "objects", value.shape, value.ravel().tolist()
        flat = numpy.ascontiguousarray(value, value.dtype.newbyteorder("=")).reshape(-1)
        return "array", flat.dtype.str, value.shape, pickle.PickleBuffer(flat.view(numpy.uint8))
    if torch and isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return "storage", torch.empty(0, dtype=torch.uint8).set_(getattr(value, "_untyped_storage", value))
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and _is_dense(value, torch):
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).reshape(-1)
        return "tensor", str(value.dtype), tuple(value.shape), value.requires_grad, flat.view(torch.uint8).numpy()
    if pandas and isinstance(value, pandas.DataFrame):
        return "table", value.columns, value.index, [column.array for _, column in value.items()]
    if pandas and isinstance(value, pandas.Series):
        return "series", value.name, value.index, value.array
    if pandas and isinstance(value, pandas.Index):
        return "index", list(value.names), value.to_flat_index().array
    if pandas and isinstance(value, pandas.api.extensions.ExtensionArray):
        if isinstance(value, pandas.Categorical):
            return "categories", value.categories, value.ordered, value.codes
        plain = isinstance(value, pandas.arrays.NumpyExtensionArray) or not hasattr(value.dtype, "na_value")
        return "column", str(value.dtype), value.to_numpy() if plain else value.astype(object).tolist()
    return None


def _is_dense(tensor: Any, torch: Any) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _reduced(value: Any) -> Any:
    """Returns the parts from which pickle would rebuild it."""
    reducer = copyreg.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(parts, str):
        return getattr(value, "__module__", None), parts
    maker, arguments, state, items, pairs = (*parts, None, None, None)[:5]
    if isinstance(value, set | frozenset):
        arguments = (set(value),)
    ordered = isinstance(value, OrderedDict) or not isinstance(value, dict)
    return maker, arguments, state, list(items or ()), list(pairs or ()) if ordered else dict(pairs or ())
