"""Names the checkpoint folder of a call, so that the same call finds it again after any kind of retry.

The name rests on a digest that equal values share, however they came to be. A pickle will not do for that. It also
records which parts are one object, a dict's order, and an array's layout in memory.
"""

import copyreg
import hashlib
import io
import pickle
import re
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from prefect.context import FlowRunContext, TaskRunContext

from ..checkpoints import Checkpoint, resume_plan, storage
from ..checkpoints.format import key_folder, slug
from ..checkpoints.markers import scan
from ..cluster import datasets
from ..common.torch_private import untyped
from ..errors import StorageError
from ..task import payload
from ..task.payload import Arguments
from ..task.targets import is_flow_module
from .call import Call

COMPARED_CALLS = 20

_counting = threading.Lock()
# For a flow run and a folder, it holds a try of the flow that left checkpoints there.
_saved_in: dict[tuple[object, str], int] = {}

_ATOMS = {type(None), bool, int, float, complex, str, bytes}


@dataclass(frozen=True)
class Identity:
    folder: str
    call_id: str  # Under a key, it tells this call from others that use the folder.
    parts: dict[str, str]  # a short digest of each thing that makes the call what it is, by name

    def note_saved(self) -> None:
        if (flow := FlowRunContext.get()) and flow.flow_run:
            _saved_in.setdefault((flow.flow_run.id, self.folder), flow.flow_run.run_count)

    def saved_in_earlier_try(self) -> bool:
        """Returns whether this process has seen an earlier try of the flow run save in the folder."""
        run = getattr(FlowRunContext.get(), "flow_run", None)
        return run is not None and _saved_in.get((run.id, self.folder), run.run_count) < run.run_count


def identify(name: str, call: Call, arguments: Arguments, root: str, warn: Callable[[str], None]) -> Identity:
    """Task run ids do not survive a flow retry, and a count alone would swap calls that come in another order."""
    options, (args, kwargs) = call.options, arguments
    keyed = options.checkpoint_key and _key_folder(root, options.checkpoint_key)
    positional, named = list(map(digest, args)), {key: digest(value) for key, value in kwargs.items()}
    by_value = digest((name, str(call.target), options.identity(), positional, named))
    parts = {"the target": digest(str(call.target)), "workers": digest(options.workers), "cwd": digest(options.cwd)}
    parts |= {f"env {key}": digest(value) for key, value in options.identifying_env().items()}
    parts |= {
        f"argument {key}": value
        for key, value in (dict(zip(call.labels(args), positional, strict=True)) | named).items()
    }
    parts = {key: digest[:8] for key, digest in parts.items()}

    flow, task = FlowRunContext.get(), TaskRunContext.get()
    assert task
    if not (flow and flow.flow_run):
        return Identity(keyed or f"{root}/{task.task_run.id}/{slug(name)}", str(task.task_run.id), parts)
    run_folder = f"{root}/{flow.flow_run.id}"
    if flow.detached:  # This is a Ray worker, where no count of the flow's calls is kept.
        return Identity(keyed or f"{run_folder}/{slug(name)}-{task.task_run.id}", str(task.task_run.id), parts)
    stem = f"{slug(name)}-{by_value[:16]}"
    # Calls that run side by side come here in any order, so only those that could swap their folders share a count.
    current = f"{stem}-{_count(flow, f'{stem} in {keyed}' if keyed else stem)}"
    call_id = f"{flow.flow_run.id}/{current}"
    if keyed:
        return Identity(keyed, call_id, parts)
    existing = storage.names(run_folder)
    if flow.flow_run.run_count > 1 and current not in existing:
        unclaimed = [folder for folder in existing if _is_unclaimed_call(folder, name, flow)]
        folders = [f"{run_folder}/{entry}" for entry in sorted(unclaimed)[:COMPARED_CALLS]]
        _warn_of_other_calls(folders, parts | resume_plan.origin_mark(options.resume_from), warn)
    return Identity(f"{run_folder}/{current}", call_id, parts)


def next_turn(key: str | None) -> tuple[int, ...]:
    """Returns the flow run's try, and counts that try's calls under the key. It is empty where none are counted."""
    if not (key and (flow := FlowRunContext.get()) and flow.flow_run and not flow.detached):
        return ()
    return flow.flow_run.run_count, _count(flow, key_folder(key))


def _key_folder(root: str, key: str) -> str:
    folder, padded = f"{root}/{key_folder(key)}", f"{root}/keys/{quote(key, safe='')}"
    if key != key.strip() and scan(padded).stored:
        raise StorageError(
            f"Spaces around a checkpoint_key do not count, but {padded} has checkpoints. Rename that to {folder}."
        )
    return folder


def _count(flow: FlowRunContext, stem: str) -> int:
    with _counting:  # this mapping starts empty on every try of the flow
        count = flow.task_run_dynamic_keys[stem] = int(flow.task_run_dynamic_keys.get(stem, 0)) + 1
    return count


def _is_unclaimed_call(folder: str, name: str, flow: FlowRunContext) -> bool:
    """Returns whether the folder belongs to this task, and to no call that this try of the flow has made."""
    match = re.fullmatch(rf"({slug(name)}-[0-9a-f]{{16}})-(\d+)", folder)
    return match is not None and int(match[2]) > int(flow.task_run_dynamic_keys.get(match[1], 0))


def _warn_of_other_calls(folders: Sequence[str], parts: dict[str, str], warn: Callable[[str], None]) -> None:
    differences = {}
    for folder in folders:
        if newest := next((stored for stored in scan(folder).stored if stored.complete), None):
            theirs = newest.markers[0].part.call or parts  # an older marker does not say
            differences[folder] = sorted(key for key in parts | theirs if parts.get(key) != theirs.get(key))
    if differences:
        folder, names = min(differences.items(), key=lambda item: len(item[1]))
        warn(
            f"This call starts afresh, although an earlier try of the flow left checkpoints of the same task in "
            f"{folder}. That call differs in {', '.join(names) or 'its arguments or options'}. If both are one "
            "training, persist the results of the tasks that make its arguments, or give it a checkpoint_key."
        )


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
        if payload.is_dataset(value):
            return _hash("dataset", [self.digest(datasets.describe(value, lambda part: _Digester().digest(part)))])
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
        raw = untyped(value) if isinstance(value, torch.TypedStorage) else value
        return "storage", torch.empty(0, dtype=torch.uint8).set_(raw)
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
