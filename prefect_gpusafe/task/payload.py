"""Arguments and results as opaque bytes: packed at one end, and opened only at the other."""

import contextlib
import io
import operator
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

import cloudpickle

from ..errors import PayloadError
from .targets import is_flow_module

LIMIT_BYTES = 2 << 30
TARGET_MODULE = "gpusafe_target_module"  # In a rank, this is a second name for the target's module.

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def pack_arguments(arguments: Arguments, flow_module: str | None = None) -> bytes:
    """Classes and functions of `flow_module` become those of the same name in the target's module."""
    buffer = io.BytesIO()
    with _explained("The arguments"):
        _ByReference(_Limited(buffer.write, "The arguments"), flow_module).dump(arguments)
    return buffer.getvalue()


def check_arguments(arguments: Arguments, flow_module: str | None = None) -> list[Any]:
    """Refuses what `pack_arguments` would refuse. Returns Ray Data's datasets among them, which travel apart."""
    with _explained("The arguments"):
        (pickler := _ByReference(_Limited(len, "The arguments"), flow_module)).dump(arguments)
    return pickler.datasets


def is_dataset(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def read_arguments(file: IO[bytes], open_shard: Callable[[int], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return open_shard if found is shard_of_dataset else found

    return Unpickler(file).load()


def write_result(result: object, file: IO[bytes], module: types.ModuleType, in_flow: str | None, writers: int) -> None:
    """The flow process has the target's `module` under the name `in_flow`. If it has not, its classes travel whole."""
    if not in_flow:
        cloudpickle.register_pickle_by_value(module)
    renamed = {module.__name__: in_flow} if in_flow and in_flow != module.__name__ else {}
    with _explained("The result"):
        _Result(_Limited(file.write, "The result", writers), renamed).dump(result)


def read_results(packed: bytes) -> list[Any]:
    """Unpickles the ranks' results, which stand one after the other."""
    results, stream = [], io.BytesIO(packed)
    try:
        while stream.tell() < len(packed):
            results.append(pickle.load(stream))
    except Exception as error:
        raise PayloadError(
            f"The flow process cannot unpickle the result: {error!r}. Return plain values or a Checkpoint, "
            "or install the result's packages beside the flow."
        ) from error
    return results


class _Limited:
    def __init__(self, write: Callable[[Any], object], what: str, sharers: int = 1) -> None:
        self._write, self._what, self._sharers, self._size = write, what, sharers, 0

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._size += view.nbytes
        if self._size * self._sharers > LIMIT_BYTES:
            share = "this rank's share of " if self._sharers > 1 else ""
            raise PayloadError(
                f"{self._what} would take more than {share}the limit of {LIMIT_BYTES >> 30} GiB. "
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


def _is_importable_name(name: str) -> bool:
    return all(map(str.isidentifier, name.split(".")))


def shard_of_dataset(number: int) -> NoReturn:
    """Stands in the pickle for a dataset. `read_arguments` puts another function in its place."""
    raise PayloadError(f"Only a rank has a shard of dataset {number}.")


def _in_module(module: str, name: str) -> Any:
    return operator.attrgetter(name)(sys.modules[module])


class _Result(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, sink: _Limited, renamed: dict[str, str]) -> None:
        super().__init__(sink, protocol=5)
        self._renamed = renamed

    def reducer_override(self, value: Any) -> Any:
        _refuse_shards(value)
        _refuse_gpu_memory(value)
        named = isinstance(value, type | types.FunctionType) and _is_importable_name(value.__qualname__)
        if named and (module := self._renamed.get(value.__module__)):
            return _in_module, (module, value.__qualname__)
        return super().reducer_override(value)


class _ByReference(pickle.Pickler):
    def __init__(self, sink: _Limited, flow_module: str | None) -> None:
        super().__init__(sink, protocol=5)
        self._flow_module = flow_module
        self.datasets: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        _refuse_gpu_memory(value)
        if is_dataset(value):
            self.datasets.append(value)
            return shard_of_dataset, (len(self.datasets) - 1,)
        if isinstance(value, type | types.FunctionType):
            module, name = value.__module__, value.__qualname__
            if module == self._flow_module and "<" not in name:
                return _in_module, (TARGET_MODULE, name)
            if "<" in name or is_flow_module(module):
                raise PayloadError(
                    f"An argument holds {name} of {module}, which a rank cannot import. Define it at the top "
                    "level of the training function's file or of another module, or pass plain data."
                )
            if module not in sys.modules:  # it came whole in a result, and pickle would import its module
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return NotImplemented
