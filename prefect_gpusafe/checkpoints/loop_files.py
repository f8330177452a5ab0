"""The files of a loop's checkpoint, which docs/formats.md defines. Importing this imports torch."""

import functools
import io
import mmap
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import StorageError, suggestion
from .snapshots import Entry, Header, SlotFiles

LAYOUT = 1
TENSOR = "__tensor__"  # a dict with this key stands for a tensor, and holds that tensor's key

TreePath = tuple[Any, ...]


@dataclass(frozen=True)
class RankState:
    """What one rank saved. The tensors may be views of a file or of snapshot memory, so they are only to be read."""

    tree: dict[str, Any]
    tensors: Mapping[str, torch.Tensor]


def write_rank(folder: Path, rank: int, tree: bytes, own: dict[str, torch.Tensor], elsewhere: dict[str, int]) -> None:
    """`elsewhere` gives, for each other key, the rank whose shared file has it."""
    (folder / f"state-{rank}.pt").write_bytes(tree)
    files = {key: f"shared-{writer}.pt" for key, writer in elsewhere.items()}
    torch.save({"tensors": own, "shared": files}, folder / f"tensors-{rank}.pt")


def write_shared(folder: Path, rank: int, tensors: dict[str, torch.Tensor]) -> None:
    if tensors:
        torch.save(tensors, folder / f"shared-{rank}.pt")


def write_snapshot(folder: Path, files: SlotFiles, local_rank: int, header: Header) -> None:
    """One rank's files. A node's first rank also writes what the node shares."""
    first = header.part.rank - local_rank
    own = [entry for entry in header.entries if not entry.shared]
    elsewhere = {one.key: 0 if one.key in header.on_first_node else first for one in header.entries if one.shared}
    write_rank(folder, header.part.rank, header.tree, _views(files.ranks[local_rank], own), elsewhere)
    if local_rank == 0:
        shared = [entry for entry in header.shared if first == 0 or entry.key not in header.on_first_node]
        write_shared(folder, first, _views(files.shared, shared))


def read_snapshot(files: SlotFiles, local_rank: int, header: Header) -> RankState:
    own = _views(files.ranks[local_rank], [entry for entry in header.entries if not entry.shared])
    shared = _views(files.shared, [entry for entry in header.entries if entry.shared])
    return RankState(torch.load(io.BytesIO(header.tree), map_location="cpu", weights_only=False), own | shared)


def _views(file: str, entries: list[Entry]) -> dict[str, torch.Tensor]:
    if not entries:
        return {}
    with open(file, "r+b") as opened:
        memory = mmap.mmap(opened.fileno(), max(entry.offset + entry.size for entry in entries))
    return {entry.key: _view(memory, entry) for entry in entries}


def _view(memory: mmap.mmap, entry: Entry) -> torch.Tensor:
    dtype = getattr(torch, entry.dtype)
    if not entry.size:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=entry.size // dtype.itemsize, offset=entry.offset).view(
        entry.shape
    )


class LoopCheckpoint:
    """Reads a checkpoint's folder, each file at most once and only as far as needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._load = functools.cache(self._load_file)
        if not (folder / "state-0.pt").exists():
            raise StorageError(
                f"The checkpoint in {folder} was not saved by me.resumable(). It holds "
                f"{', '.join(sorted(os.listdir(folder))[:5])}. Load its files yourself, from .path."
            )
        first = self._load("state-0.pt")
        if first["layout"] != LAYOUT:
            raise StorageError(f"The checkpoint in {folder} is from a later release. Upgrade prefect-gpusafe.")
        self.world_size: int = first["world_size"]

    def of_rank(self, rank: int) -> RankState:
        index = self._load(f"tensors-{rank}.pt")
        shared = {key: self._load(file)[key] for key, file in index["shared"].items()}
        return RankState(self._load(f"state-{rank}.pt"), index["tensors"] | shared)

    def region(self, path: TreePath, offset: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor:
        """A block of the sharded tensor at this place in the ranks' trees, put together from their shards."""
        block = None
        for state in self._all_ranks:
            stub = functools.reduce(lambda node, step: node[step], path, state.tree)
            shard = state.tensors[stub[TENSOR]]
            block = shard.new_empty(shape) if block is None else block
            starts = [max(ours, theirs) for ours, theirs in zip(offset, stub["offset"], strict=True)]
            ends = [min(a + n, b + m) for a, n, b, m in zip(offset, shape, stub["offset"], shard.shape, strict=True)]
            if all(start < end for start, end in zip(starts, ends, strict=True)):
                block[_slices(starts, ends, offset)] = shard[_slices(starts, ends, stub["offset"])]
        assert block is not None
        return block

    def state_dict(self, name: str) -> Any:
        first = self.of_rank(0)
        if name not in (parts := first.tree["state"]):
            raise KeyError(
                f"The checkpoint has {', '.join(map(repr, parts))}, but no {name!r}.{suggestion(name, parts)}"
            )

        def whole(stub: dict[str, Any], path: TreePath) -> torch.Tensor:
            if "offset" in stub:
                return self.region(path, (0,) * len(stub["shape"]), stub["shape"])
            return first.tensors[stub[TENSOR]].clone()

        return fill(parts[name], ("state", name), whole)

    @functools.cached_property
    def _all_ranks(self) -> list[RankState]:
        return [self.of_rank(rank) for rank in range(self.world_size)]

    def _load_file(self, name: str) -> Any:
        holds_objects = name.startswith("state-")
        return torch.load(self._folder / name, "cpu", weights_only=not holds_objects, mmap=not holds_objects)


def _slices(starts: list[int], ends: list[int], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start - zero, end - zero) for start, end, zero in zip(starts, ends, origin, strict=True))


def is_stub(value: object) -> bool:
    return type(value) is dict and TENSOR in value


def fill(tree: Any, path: TreePath, tensor_for: Callable[[dict[str, Any], TreePath], Any]) -> Any:
    """A copy of the tree, with a tensor in the place of each stub."""
    return map_leaves(tree, path, lambda leaf, where: tensor_for(leaf, where) if is_stub(leaf) else leaf)


def map_leaves(tree: Any, path: TreePath, change: Callable[[Any, TreePath], Any]) -> Any:
    """Goes into dicts, lists and tuples, but not into objects of other classes."""
    kind = type(tree)
    if kind in (dict, OrderedDict) and not is_stub(tree):
        return kind((key, map_leaves(value, (*path, key), change)) for key, value in tree.items())
    if kind in (list, tuple) and not set(map(type, tree)) <= {int, float, str}:
        return kind(map_leaves(value, (*path, index), change) for index, value in enumerate(tree))
    return change(tree, path)
