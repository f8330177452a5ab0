"""Arguments and results as opaque bytes: packed at one end, and opened only at the other."""

import contextlib
import hashlib
import io
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle

from .errors import PayloadError

LIMIT_BYTES = 2 << 30

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def pack_arguments(arguments: Arguments) -> bytes:
    buffer = io.BytesIO()
    with _explained("The arguments"):
        _ByReference(_Limited(buffer.write, "The arguments"), protocol=5).dump(arguments)
    return buffer.getvalue()


def fingerprint(value: object) -> str:
    """A digest of the value's pickle, which names older folders. It refuses what `pack_arguments` would refuse."""
    digest = hashlib.sha256()
    with _explained("The arguments"):
        _Canonical(_Limited(digest.update, "The arguments")).dump(value)
    return digest.hexdigest()


def write_result(result: object, file: IO[bytes], by_value: types.ModuleType | None) -> None:
    """Classes of the module `by_value` travel whole, so that the flow process need not import it."""
    if by_value:
        cloudpickle.register_pickle_by_value(by_value)
    with _explained("The result"):
        _Result(_Limited(file.write, "The result"), protocol=5).dump(result)


def read_result(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise PayloadError(
            f"The flow process cannot unpickle the result: {error!r}. Return plain values or a Checkpoint, "
            "or install the result's packages beside the flow."
        ) from error


class _Limited:
    def __init__(self, write: Callable[[Any], object], what: str) -> None:
        self._write, self._what, self._size = write, what, 0

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._size += view.nbytes
        if self._size > LIMIT_BYTES:
            raise PayloadError(
                f"{self._what} would take more than the limit of {LIMIT_BYTES >> 30} GiB. "
                "Write the data to storage, and pass its path or a Checkpoint."
            )
        self._write(view)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except PayloadError:
        raise
    except Exception as error:
        raise PayloadError(
            f"{what} cannot be pickled: {error}. Pass plain data, and make locks, open files and "
            "connections where they are used."
        ) from error


def _refuse_gpu_memory(value: object) -> None:
    torch = sys.modules.get("torch")
    kinds = (torch.Tensor, torch.UntypedStorage) if torch else ()
    if isinstance(value, kinds) and value.is_cuda:
        raise PayloadError(
            "A CUDA tensor cannot be an argument or a result: unpickling it would start CUDA on a GPU "
            "that the other process was not granted. Call .cpu() on it first."
        )


def _refuse_shards(value: object) -> None:
    if any(kind.__name__ in ("DTensor", "ShardedTensor") for kind in type(value).__mro__):
        raise PayloadError(
            f"The result holds a {type(value).__name__}, as FSDP's state_dict() does, and only rank 0's shard of it "
            "would come back. Return a Checkpoint, or call .full_tensor().cpu() on each tensor on all ranks."
        )


class _Result(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        _refuse_shards(value)
        _refuse_gpu_memory(value)
        return super().reducer_override(value)


class _ByReference(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        _refuse_gpu_memory(value)
        if isinstance(value, type | types.FunctionType):
            module, name = value.__module__, value.__qualname__
            if "<" in name or module == "__main__" or module.startswith("__prefect_loader"):
                raise PayloadError(
                    f"An argument holds {name} of {module}, which a rank cannot import. Define it at the "
                    "top level of a module other than the flow's script, or pass plain data."
                )
            if module not in sys.modules:  # it came whole in a result, and pickle would import its module
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return NotImplemented


class _Canonical(_ByReference):
    """Leaves out what differs between equal values: interning, set order, addresses, read-only flags."""

    def __init__(self, sink: _Limited) -> None:
        super().__init__(sink, protocol=5)
        self._sink = sink

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return value.encode(errors="surrogatepass")
        if kind is set or kind is frozenset:
            return "".join(sorted(map(fingerprint, value))).encode()
        if kind.__module__ == "torch.storage" and hasattr(value, "untyped"):
            torch = sys.modules["torch"]
            _refuse_gpu_memory(raw := getattr(value, "_untyped_storage", value))
            value = pickle.PickleBuffer(torch.empty(0, dtype=torch.uint8).set_(raw).numpy())
        if isinstance(value, pickle.PickleBuffer):
            self._sink.write(value)
            return b"buffer"
        return None
