"""Pickles a captured tree, with a reference in the place of each of the loop's own objects."""

import hashlib
import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from ..checkpoints.loop_files import Reference
from ..common import torch_private

References = Mapping[int, Reference]  # by the id of each live object that must not be pickled as a copy


class _HoldsAStorage(Exception):
    pass


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], references: References, protocol: int | None = None) -> None:
        super().__init__(file, protocol)
        self._references = references

    def reducer_override(self, value: Any) -> Any:
        if _is_storage(value):
            raise _HoldsAStorage
        return (Reference, (self._references[id(value)].key,)) if id(value) in self._references else NotImplemented


class _AlreadyPickled:
    def __init__(self, file: IO[bytes], protocol: int) -> None:
        self.dump = file.write


def start_save(tree: Any, references: References) -> Callable[[], bytes]:
    """Pickles the tree as it is now. The returned function gives what `torch.save` would have written, on any thread.

    Torch's search for storages calls Python for every value, and few trees hold any. So it is tried without that first.
    """
    try:
        _Pickler(plain := io.BytesIO(), references, torch.serialization.DEFAULT_PROTOCOL).dump(tree)
    except _HoldsAStorage:

        class WithSearch(_Pickler):
            def __init__(self, file: IO[bytes], protocol: int) -> None:
                super().__init__(file, references, protocol)

        saved = _saved_with(WithSearch, tree)
        return lambda: saved
    return lambda: _saved_with(_AlreadyPickled, plain.getvalue())


def _saved_with(pickler: type, value: Any) -> bytes:
    torch.save(value, file := io.BytesIO(), pickle_module=types.SimpleNamespace(__name__="pickle", Pickler=pickler))
    return file.getvalue()


def digest(value: Any, references: References, storages: list[torch.Tensor], *, by_value: bool) -> bytes:
    """Returns a digest of a tree. The bytes of a tensor within another object are left out, and added to `storages`."""
    pickler = _Digester(file := io.BytesIO(), references)
    pickler.fast, pickler.storages = by_value, storages
    pickler.dump(value)
    return hashlib.sha256(file.getvalue()).digest()


class _Digester(_Pickler):
    storages: list[torch.Tensor]

    def reducer_override(self, value: Any) -> Any:
        if not _is_storage(value):
            return super().reducer_override(value)
        storage = torch_private.untyped(value) if isinstance(value, torch.TypedStorage) else value
        self.storages.append(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        return int, (len(self.storages),)


def _is_storage(value: Any) -> bool:
    return isinstance(value, torch.TypedStorage | torch.UntypedStorage)
