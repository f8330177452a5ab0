"""The files of a loop's checkpoint, which docs/formats.md defines. Importing this imports torch."""

import contextlib
import functools
import io
import math
import mmap
import os
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import StorageError, suggestion
from . import opening, safe_loading
from .snapshots import Entry, Header, RankFiles, read_header

LAYOUT = 3
TENSOR = "__tensor__"  # A dict with this key stands for a tensor. It holds that tensor's key, or None if it has parts.
LEAST_SHARED_FILE = 64 << 20  # What all ranks have in common is spread over their files, once there is this much.

TreePath = tuple[Any, ...]


@dataclass(frozen=True)
class Reference:
    """Stands for one of the loop's own objects within another, such as the optimizer within a scheduler."""

    key: tuple[Any, ...]  # the part's name, and for a module's parameter its index

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """A restore copies the tree with the live objects in the memo."""
        return memo.get("live objects", {}).get(self.key, self)


class CountedEpoch(int):
    """An epoch that the loop has given to a `set_epoch`, and not the user's code. Stored variables name this class."""


def find_class(module: str, name: str) -> type | None:
    """Also finds a class that a function has defined, for which stored variables name this function.

    If it has been defined more than once, the last one counts.
    """
    with contextlib.suppress(ImportError, AttributeError):
        if isinstance(found := pkgutil.resolve_name(f"{module}:{name}") if "<" not in name else None, type):
            return found
    return next((one for one in _subclasses(object) if (one.__module__, one.__qualname__) == (module, name)), None)


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for one in reversed(direct):
        yield one
        yield from _subclasses(one)


@dataclass(frozen=True)
class SavedRank:
    """What one rank saved. The tensors may be views of a file or of snapshot memory, so they are only to be read."""

    tree: dict[str, Any]
    tensors: Mapping[str, torch.Tensor]
    checkpoint: "LoopCheckpoint | None" = None  # A snapshot needs no other rank's state, as it is from the same gang.

    def block(
        self, stub: dict[str, Any], path: TreePath, offset: tuple[int, ...], size: tuple[int, ...]
    ) -> torch.Tensor:
        """Returns a block of the whole tensor, which may have been sharded otherwise."""
        saved = self.tensors[stub[TENSOR]]
        if "offset" not in stub:
            return saved[tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))]
        if (stub["offset"], tuple(saved.shape)) == (offset, size):
            return saved
        if not self.checkpoint:
            raise StorageError(f"{stub[TENSOR]} is sharded otherwise than in the last attempt. Shard it the same way.")
        return self.checkpoint.region(path, offset, saved.new_empty(size))

    def all_ranks(self) -> list["SavedRank"]:
        assert self.checkpoint
        return [self.checkpoint.of_rank(rank) for rank in range(self.checkpoint.world_size)]


def write_rank(
    folder: Path, rank: int, world_size: int, tree: bytes, tensors: Mapping[str, torch.Tensor], common: Collection[str]
) -> None:
    """One rank's files. The tensors of the `common` keys are the same on all ranks, and each is written by one."""
    total = sum(tensors[key].nbytes for key in common)
    share, written, writers = max(LEAST_SHARED_FILE, total // world_size + 1), 0, {}
    for key in sorted(common):
        writers[key] = written // share
        written += tensors[key].nbytes
    (folder / f"state-{rank}.pt").write_bytes(tree)
    local_tensors = {key: tensor for key, tensor in tensors.items() if key not in writers}
    files = {key: f"shared-{writer}.pt" for key, writer in writers.items()}
    torch.save({"tensors": local_tensors, "shared": files}, folder / f"tensors-{rank}.pt")
    if shared := {key: tensors[key] for key, writer in writers.items() if writer == rank}:
        torch.save(shared, folder / f"shared-{rank}.pt")


def write_snapshot(folder: Path, files: RankFiles, header: Header) -> None:
    common = [entry.key for entry in header.entries if entry.shared]
    write_rank(folder, header.part.rank, header.part.writers, header.tree, _snapshot_tensors(files, header), common)


def read_snapshot(files: RankFiles, map_location: Any) -> SavedRank:
    header = read_header(files.header)
    assert header
    tree = torch.load(io.BytesIO(header.tree), map_location=map_location, weights_only=False)
    return SavedRank(tree, _snapshot_tensors(files, header))


def _snapshot_tensors(files: RankFiles, header: Header) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file, shared in ((files.local, False), (files.shared, True)):
        entries = [entry for entry in header.entries if entry.shared == shared]
        memory = None
        if end := max((entry.offset + entry.size for entry in entries if entry.size), default=0):
            with open(file, "r+b") as opened:
                memory = mmap.mmap(opened.fileno(), end)
        tensors |= {entry.key: _view(memory, entry) for entry in entries}
    return tensors


def _view(memory: mmap.mmap | None, entry: Entry) -> torch.Tensor:
    dtype = getattr(torch, entry.dtype)
    if not entry.size:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    count = entry.size // dtype.itemsize
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=entry.offset).view(entry.shape)


class LoopCheckpoint:
    """Reads a checkpoint, each file at most once and only when it is needed."""

    def __init__(self, local_file: Callable[[str], Path], allowed: safe_loading.Allowed | None = None) -> None:
        """Without `allowed`, it trusts the checkpoint with any class, as a resume must."""
        self._local_file, self._allowed = local_file, None if allowed is None else tuple(allowed)
        self._loaded: dict[str, Any] = {}
        self.world_size: int = self._tree(0)["world_size"]

    @classmethod
    def in_folder(cls, folder: Path, allowed: safe_loading.Allowed | None = None) -> "LoopCheckpoint":
        if not (folder / "state-0.pt").exists():
            raise StorageError(
                f"The checkpoint in {folder} was not saved by me.resumable(). It holds "
                f"{', '.join(sorted(os.listdir(folder))[:5])}. Load its files yourself, from .path."
            )
        return cls(folder.joinpath, allowed)

    @classmethod
    def offered_at(cls, uri: str) -> "LoopCheckpoint":
        """Opens a checkpoint that the nodes have verified.

        From an object store, it downloads only the files that are read.
        """
        if opening.is_fetched_by_file(uri):
            return cls(functools.partial(opening.downloaded_file, uri))
        return cls.in_folder(opening.local_folder(uri, verified=True))

    def of_rank(self, rank: int, map_location: Any = "cpu") -> SavedRank:
        """`map_location` places the tensors that were pickled within other objects."""
        return SavedRank(self._tree(rank, map_location), self._tensors(rank), self)

    def region(self, path: TreePath, offset: tuple[int, ...], block: torch.Tensor) -> torch.Tensor:
        """Fills a block of the sharded tensor at this place in the ranks' trees, from the shards that overlap it."""
        for rank in range(self.world_size):
            stub = self.node(path, rank)
            size = stub["size"] if "size" in stub else self._tensor(rank, stub[TENSOR]).shape
            starts = [max(ours, theirs) for ours, theirs in zip(offset, stub["offset"], strict=True)]
            ends = [min(a + n, b + m) for a, n, b, m in zip(offset, block.shape, stub["offset"], size, strict=True)]
            if all(start < end for start, end in zip(starts, ends, strict=True)):
                shard = self._tensor(rank, stub[TENSOR])
                block[_slices(starts, ends, offset)] = shard[_slices(starts, ends, stub["offset"])]
        return block

    def description(self, name: str) -> dict[str, Any]:
        """Returns what the loop noted about a part. Raises if the checkpoint does not hold that part."""
        if name not in (parts := self._tree(0)["state"]):
            raise KeyError(
                f"The checkpoint has {', '.join(map(repr, parts))}, but no {name!r}.{suggestion(name, parts)}"
            )
        description: dict[str, Any] = self._tree(0)["kinds"][name]
        if problem := description.get("problem"):
            raise StorageError(f"The checkpoint does not hold {name!r}: {problem}")
        return description

    def state_dict(self, name: str) -> Any:
        def of_rank(rank: int) -> Any:
            safe_loading.require_allowed(part := self.node(("state", name), rank), name)
            return fill(part, ("state", name), functools.partial(self.whole, rank=rank))

        others = range(1, self.world_size) if self.description(name).get("partitioned") else ()
        state = of_rank(0)
        for rank in others:
            state["state"] = dict(sorted((state["state"] | of_rank(rank)["state"]).items()))
        return state

    def node(self, path: TreePath, rank: int = 0) -> Any:
        """Returns what stands at this place in a rank's tree, with stubs for its tensors."""
        return functools.reduce(lambda node, step: node[step], path, self._tree(rank))

    def whole(self, stub: dict[str, Any], path: TreePath, rank: int = 0) -> torch.Tensor:
        """Returns a copy of the tensor, put together from its shards."""
        if stub.get("lazy"):
            return torch.nn.UninitializedBuffer()
        if "parts" in stub:
            parts = {name: self.whole(part, (*path, "parts", name), rank) for name, part in stub["parts"].items()}
            return rebuild(stub, parts, stub["shape"])
        saved = self._tensor(rank, stub[TENSOR])
        if "offset" in stub:
            saved = self.region(path, (0,) * len(stub["shape"]), saved.new_empty(stub["shape"]))
        return rebuild(stub, saved if "offset" in stub else saved.clone(), tuple(saved.shape))

    def origin(self, path: TreePath) -> tuple[tuple[int, str], int]:
        """Returns where a dense tensor's first element is stored, and the whole tensor's size in bytes.

        Tied tensors share that place.
        """
        stub = self.node(path)
        first = self._tensor(0, stub[TENSOR])
        keys = ((rank, self.node(path, rank)[TENSOR]) for rank in range(self.world_size if "offset" in stub else 1))
        place = next((key for key in keys if self._tensor(*key).numel()), (0, stub[TENSOR]))
        return place, math.prod(stub.get("shape", first.shape)) * first.itemsize

    def unmap(self) -> None:
        """Gives back the memory of what has been read from the tensors' files."""
        self._loaded = {name: one for name, one in self._loaded.items() if name.startswith("state-")}

    def _tree(self, rank: int, map_location: Any = "cpu") -> dict[str, Any]:
        name = f"state-{rank}.pt"
        if map_location == "cpu" and name in self._loaded:
            return self._loaded[name]  # type: ignore[no-any-return]
        if self._allowed is None:
            tree = _migrated(torch.load(self._local_file(name), map_location, weights_only=False))
        else:
            tree = _migrated(safe_loading.load(self._local_file(name), self._allowed))
        if map_location == "cpu":
            self._loaded[name] = tree
        return tree

    def _tensors(self, rank: int) -> dict[str, torch.Tensor]:
        index = self._mapped(f"tensors-{rank}.pt")
        return {key: self._tensor(rank, key) for key in (*index["tensors"], *index["shared"])}

    def _tensor(self, rank: int, key: str) -> torch.Tensor:
        index = self._mapped(f"tensors-{rank}.pt")
        return index["tensors"][key] if key in index["tensors"] else self._mapped(index["shared"][key])[key]  # type: ignore[no-any-return]

    def _mapped(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = torch.load(self._local_file(name), "cpu", weights_only=True, mmap=True)
        return self._loaded[name]


def _migrated(tree: dict[str, Any]) -> dict[str, Any]:
    if tree["layout"] > LAYOUT:
        raise StorageError("The checkpoint is from a later release. Upgrade prefect-gpusafe.")
    for name, flags in tree.pop("training").items() if tree["layout"] == 1 else ():
        tree["kinds"][name]["training"] = flags
    return tree


def rebuild(stub: dict[str, Any], content: Any, size: tuple[int, ...]) -> torch.Tensor:
    """Makes a tensor of the class that the stub names, from a plain tensor or from a wrapper subclass's parts."""
    if "parts" in stub:
        stride = torch.empty(size, device="meta").stride()
        return stub["class"].__tensor_unflatten__(content, stub["context"], torch.Size(size), stride)  # type: ignore[no-any-return]
    if "class" in stub:
        content = content.as_subclass(stub["class"])
        vars(content).update(stub["attributes"])
    return content  # type: ignore[no-any-return]


def _slices(starts: list[int], ends: list[int], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start - zero, end - zero) for start, end, zero in zip(starts, ends, origin, strict=True))


def is_stub(value: object) -> bool:
    return type(value) is dict and TENSOR in value


def fill(tree: Any, path: TreePath, tensor_for: Callable[[dict[str, Any], TreePath], Any]) -> Any:
    """Returns a copy of the tree, with a tensor in the place of each stub."""
    return map_leaves(tree, path, lambda leaf, where: tensor_for(leaf, where) if is_stub(leaf) else leaf)


def leaves(tree: Any) -> dict[TreePath, Any]:
    found: dict[TreePath, Any] = {}
    map_leaves(tree, (), lambda leaf, path: found.update({path: leaf}))
    return found


def map_leaves(tree: Any, path: TreePath, change: Callable[[Any, TreePath], Any]) -> Any:
    """Goes into dicts, lists and tuples, but not into objects of other classes. A list of numbers is one leaf."""
    kind = type(tree)
    if kind in (dict, OrderedDict) and not is_stub(tree):
        return kind((key, map_leaves(value, (*path, key), change)) for key, value in tree.items())
    if kind in (list, tuple) and not set(map(type, tree)) <= {int, float, str}:
        return kind(map_leaves(value, (*path, index), change) for index, value in enumerate(tree))
    return change(tree, path)
