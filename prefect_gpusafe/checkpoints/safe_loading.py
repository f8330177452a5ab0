"""Reads a loop's tree without running code from it. Importing this imports torch.

`torch.load(weights_only=True)` would refuse the whole file for one object of the user's in any part. Here, an inert
stand-in takes the place of each class that is not allowed, and only a part that holds one is refused.
"""

import pickle
import types
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import StorageError

Allowed = Iterable[Callable[..., Any]]  # classes, or the functions that their pickles name

_DATA = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "_codecs": "encode",
    "collections": "Counter OrderedDict defaultdict deque",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "torch": "Size Tensor device",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "torch._utils": "_rebuild_parameter _rebuild_qtensor _rebuild_sparse_tensor _rebuild_tensor_v2 _rebuild_tensor_v3",
    "prefect_gpusafe.checkpoints.loop_files": "CountedEpoch Reference",
}
_OLD_NAMES = {"__builtin__": "builtins", "long": "int", "unicode": "str", "xrange": "range"}  # in pickle's protocol 2


class _Refused:
    """Stands for a class that is not allowed, and for its objects. It drops whatever the pickle gives it."""

    name = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *args: Any, **kwargs: Any) -> "_Refused":
        return self


def load(file: Path, allowed: Allowed) -> Any:
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise StorageError(f"{file} is a TorchScript program, and no loop has saved it.")
    given = (
        entry[0] if isinstance(entry, tuple) else entry for entry in (*allowed, *torch.serialization.get_safe_globals())
    )
    opted_in = {(cls.__module__, cls.__qualname__): cls for cls in given}

    class Unpickler(pickle._Unpickler):  # Only the one in Python lets an opcode be replaced.
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) in opted_in:
                return opted_in[module, name]
            is_constant = module == "torch" and isinstance(vars(torch).get(name), torch.dtype | torch.qscheme)
            if is_constant or _OLD_NAMES.get(name, name) in _DATA.get(_OLD_NAMES.get(module, module), "").split():
                return super().find_class(module, name)
            return type("Refused", (_Refused,), {"name": f"{module}.{name}"})

        def build_unless_shared(self: Any) -> None:
            if isinstance(self.stack[-2], type | types.FunctionType):
                raise StorageError(f"{file} would change a class or a function, and no loop has saved it.")
            self.load_build()

        dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: build_unless_shared}

    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.load(file, "cpu", pickle_module=module, weights_only=False)


def require_allowed(part: Any, name: str) -> None:
    """Raises if a part holds a stand-in, at any depth."""
    refused, seen, work = set(), {}, [part]
    while work:
        if id(value := work.pop()) in seen or isinstance(value, str | bytes | int | float):
            continue
        seen[id(value)] = value
        if isinstance(value, _Refused) or (isinstance(value, type) and issubclass(value, _Refused)):
            refused.add(value.name)
        elif not isinstance(value, type | types.FunctionType):
            work += getattr(value, "__dict__", {}).values()
            work += [*value.values(), getattr(value, "default_factory", None)] if isinstance(value, Mapping) else ()
            is_array_of_objects = getattr(getattr(value, "dtype", None), "hasobject", False)
            is_container = type(value).__module__ in ("builtins", "collections") and isinstance(value, Iterable)
            work += value.flat if is_array_of_objects else value if is_container or isinstance(value, list) else ()
    if refused:
        raise StorageError(
            f"{name!r} holds objects of {', '.join(sorted(refused))}, and loading those could run any code. If you "
            f"trust the checkpoint, import them and pass allow=[{', '.join(sorted(refused))}]."
        )
