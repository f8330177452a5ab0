"""Writes one module of a loop's checkpoint as safetensors, a shard at a time. Importing this imports torch."""

import functools
import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from ..errors import StorageError
from . import storage
from .loop_files import LoopCheckpoint, TreePath, is_stub, leaves

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OF_AN_EXPORT = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class _Weight(NamedTuple):
    name: str
    path: TreePath
    size: int  # in bytes


def export(source: Path, name: str, destination: str | os.PathLike[str], max_shard_bytes: float) -> Path:
    """An earlier export in the folder is replaced once all new files are written. Other files stay."""
    checkpoint, folder = LoopCheckpoint.in_folder(source, allowed=()), _local_folder(destination, source)
    weights, tied = _weights(checkpoint, name)
    shards = _split(weights, max_shard_bytes)
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    files = files if len(shards) > 1 else [_SINGLE]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as drafts:
        for file, shard in zip(files, shards, strict=True):
            _write_shard(checkpoint, name, shard, Path(drafts, file), tied)
        if len(shards) > 1:
            places = {weight.name: file for file, shard in zip(files, shards, strict=True) for weight in shard}
            index = {"metadata": {"total_size": sum(weight.size for weight in weights)}, "weight_map": places}
            Path(drafts, _INDEX).write_text(json.dumps(index, indent=2))
            files.append(_INDEX)
        # An index goes first and comes last, so that no reader finds old and new shards together.
        for old in sorted(filter(_OF_AN_EXPORT.fullmatch, os.listdir(folder)), reverse=True):
            (folder / old).unlink()
        for file in files:
            Path(drafts, file).replace(folder / file)
    return folder


def _local_folder(destination: str | os.PathLike[str], source: Path) -> Path:
    if not storage.is_local(text := os.fspath(destination).strip().removeprefix("file://")):
        raise StorageError("export() writes to a folder on this machine. Export there, and upload that folder.")
    folder = Path(storage.normalize(text))
    if folder.resolve().is_relative_to(source.resolve()):
        raise StorageError(f"{folder} is within the checkpoint, which must not change. Give another folder.")
    return folder


def _weights(checkpoint: LoopCheckpoint, name: str) -> tuple[list[_Weight], dict[str, str]]:
    """Returns the weights to write, and for each tied one that is left out, the name under which it is written.

    Of tied tensors only the first is written, as `save_pretrained` does.
    """
    description = checkpoint.description(name)
    if description["kind"] != "module":
        raise StorageError(f"Only a module can be exported, and {name!r} is none. Read it with state_dict({name!r}).")
    if frozen := description.get("frozen"):
        raise _incomplete(name, f"the {len(frozen)} frozen tensors that trainable() did not store")
    weights, tied = [], {}
    first_names: dict[tuple[int, str], str] = {}
    for key, stub in checkpoint.node(("state", name)).items():
        if key.endswith("_extra_state") and not is_stub(stub):
            if stub is not None and stub != {}:
                raise _incomplete(name, f"{key}, which is no tensor")
            continue
        path = _plain_tensor(checkpoint, ("state", name, key))
        place, size = checkpoint.origin(path)
        if first_names.setdefault(place, key) == key:
            weights.append(_Weight(key, path, size))
        else:
            tied[key] = first_names[place]
    return weights, tied


def _incomplete(name: str, lacking: str) -> StorageError:
    return StorageError(
        f"An export of {name!r} would load as another model, since it would lack {lacking}. Build the model, call "
        f"model.load_state_dict(checkpoint.state_dict({name!r}), strict=False), and save it in its own way."
    )


def _plain_tensor(checkpoint: LoopCheckpoint, path: TreePath) -> TreePath:
    """Unwraps a subclass that holds only one tensor of its own size, as for float8 training."""
    stub = checkpoint.node(path)
    if is_stub(stub) and len(stub.get("parts", ())) == 1:
        inner = _plain_tensor(checkpoint, (*path, "parts", *stub["parts"]))
        if checkpoint.origin(inner)[1] == math.prod(stub["shape"]) * stub["dtype"].itemsize:
            return inner
    if not is_stub(stub) or "parts" in stub or stub.get("lazy"):
        raise StorageError(
            f"safetensors holds only plain, dense tensors, and {path[1]}.{path[2]} is none. Load state_dict() into "
            "your model, and save that in its own way."
        )
    return path


def _split(weights: list[_Weight], max_shard_bytes: float) -> list[list[_Weight]]:
    """Groups the weights into shards. A tensor that is larger than a shard gets one of its own."""
    shards: list[list[_Weight]] = [[]]
    filled = 0
    for weight in weights:
        if shards[-1] and filled + weight.size > max_shard_bytes:
            shards, filled = [*shards, []], 0
        shards[-1].append(weight)
        filled += weight.size
    return shards


def _write_shard(
    checkpoint: LoopCheckpoint, module: str, shard: list[_Weight], file: Path, tied: dict[str, str]
) -> None:
    stubs: dict[Any, Any] = {}  # as in the module's tree, but each leads to a plain tensor
    for weight in shard:
        *above, last = weight.path[2:]
        stub = {key: value for key, value in checkpoint.node(weight.path).items() if key != "class"}
        functools.reduce(lambda node, step: node.setdefault(step, {}), above, stubs)[last] = stub
    with torch.device("cpu"):
        tensors = {path[0]: value for path, value in leaves(checkpoint.whole(stubs, ("state", module))).items()}
    checkpoint.unmap()
    plain = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(plain, file, {alias: first for alias, first in tied.items() if first in plain} | {"format": "pt"})
