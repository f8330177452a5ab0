"""The files of a loop's checkpoint, which docs/formats.md defines. Importing this imports torch."""

import contextlib
import functools
import io
import itertools
import math
import mmap
import os
import pkgutil
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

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
    # A search of all classes would come last to the interpreter's own, such as that of functions.
    unnamed = (cls for cls in vars(types).values() if isinstance(cls, type))
    classes = itertools.chain(unnamed, _subclasses(object))
    return next((cls for cls in classes if (cls.__module__, cls.__qualname__) == (module, name)), None)


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for subclass in reversed(direct):
        yield subclass
        yield from _subclasses(subclass)


@dataclass(frozen=True)
class SavedRank:
    """What one rank saved. The tensors may be views of a file or of snapshot memory, so they are only to be read."""

    tree: dict[str, Any]
    tensors: Mapping[str, torch.Tensor]
    checkpoint: "LoopCheckpoint | None" = None  # A snapshot needs no other rank's state, as it is from the same gang.
    checksums: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # those that a snapshot has noted, by key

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

    def of_each_rank(self, *path: Any) -> Iterator["SavedRank"]:
        """Yields what each rank has saved at this place in its tree, as its tree, with only the tensors of that."""
        assert self.checkpoint
        return (self.checkpoint.branch(path, rank) for rank in range(self.checkpoint.world_size))


def write_rank(
    folder: Path, rank: int, world_size: int, tree: bytes, tensors: Mapping[str, torch.Tensor], common: Collection[str]
) -> None:
    """Writes one rank's files. The tensors of the `common` keys are the same on all ranks, so only one writes each."""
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
    common = [key for entry in header.entries if entry.shared for key in entry.shapes]
    write_rank(folder, header.part.rank, header.part.writers, header.tree, _snapshot_tensors(files, header), common)


def read_snapshot(files: RankFiles, map_location: Any) -> SavedRank:
    header = read_header(files.header)
    assert header
    tree = torch.load(io.BytesIO(header.tree), map_location=map_location, weights_only=False)
    noted = {key: entry.checksums for entry in header.entries if len(entry.shapes) == 1 for key in entry.shapes}
    return SavedRank(tree, _snapshot_tensors(files, header), checksums=noted)


def _snapshot_tensors(files: RankFiles, header: Header) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file, shared in ((files.local, False), (files.shared, True)):
        entries = [entry for entry in header.entries if entry.shared == shared]
        memory = None
        if end := max((entry.offset + entry.size for entry in entries if entry.size), default=0):
            with open(file, "r+b") as opened:
                memory = mmap.mmap(opened.fileno(), end)
        tensors |= {key: view for entry in entries for key, view in _views(memory, entry)}
    return tensors


def _views(memory: mmap.mmap | None, entry: Entry) -> Iterator[tuple[str, torch.Tensor]]:
    dtype, offset = getattr(torch, entry.dtype), entry.offset
    for key, shape in entry.shapes.items():
        if count := math.prod(shape):
            yield key, torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)
        else:
            yield key, torch.empty(shape, dtype=dtype, device="cpu")
        offset += count * dtype.itemsize


class _Shard(NamedTuple):
    """One rank's share of a tensor, with a link to that of an earlier rank. Tensors that are sharded alike share it."""

    rank: int
    offset: tuple[int, ...]
    size: tuple[int, ...]
    key: str | None  # None where it is the same as rank 0's
    before: "_Shard | None"


class LoopCheckpoint:
    """Reads a checkpoint's files when they are needed.

    A rank's tree and its index of tensors grow with the tensors, so it holds them for few ranks: rank 0, and those
    whose shards a block has been filled from.
    """

    def __init__(self, local_file: Callable[[str], Path], allowed: safe_loading.Allowed | None = None) -> None:
        """Without `allowed`, it trusts the checkpoint with any class, as a resume must."""
        self._local_file, self._allowed = local_file, None if allowed is None else tuple(allowed)
        self._mapped: dict[str, Any] = {}
        self._first_tree = self._read_tree(0, "cpu")
        self.world_size: int = self._first_tree["world_size"]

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
        index = self._held(f"tensors-{rank}.pt")
        tensors = {key: self._tensor(index, key) for key in (*index["tensors"], *index["shared"])}
        return SavedRank(self._read_tree(rank, map_location), tensors, self)

    def branch(self, path: TreePath, rank: int) -> SavedRank:
        node = self.node(path, rank)
        keys = [stub[TENSOR] for _, stub in _dense_stubs(node, path)]
        index = self._index(rank) if keys else {}
        return SavedRank(node, {key: self._tensor(index, key) for key in keys}, self)

    def region(self, path: TreePath, offset: tuple[int, ...], block: torch.Tensor) -> torch.Tensor:
        """Fills a block of the sharded tensor at this place in the ranks' trees, from the shards that overlap it."""
        shard = self._last_shards[path]
        while shard:
            if overlap := _overlap(offset, block.shape, shard.offset, shard.size):
                key = shard.key or self.node(path)[TENSOR]
                block[overlap[0]] = self._tensor(self._held(f"tensors-{shard.rank}.pt"), key)[overlap[1]]
            shard = shard.before
        return block

    def description(self, name: str) -> dict[str, Any]:
        """Returns what the loop noted about a part. Raises if the checkpoint does not hold that part."""
        if name not in (parts := self._first_tree["state"]):
            raise KeyError(
                f"The checkpoint has {', '.join(map(repr, parts))}, but no {name!r}.{suggestion(name, parts)}"
            )
        description: dict[str, Any] = self._first_tree["kinds"][name]
        if problem := description.get("problem"):
            raise StorageError(f"The checkpoint does not hold {name!r}: {problem}")
        return description

    def state_dict(self, name: str) -> Any:
        def of_rank(rank: int) -> Any:
            safe_loading.require_allowed(part := self.node(("state", name), rank), name)
            return self.whole(part, ("state", name), rank)

        others = range(1, self.world_size) if self.description(name).get("partitioned") else ()
        state = of_rank(0)
        for rank in others:
            state["state"] = dict(sorted((state["state"] | of_rank(rank)["state"]).items()))
        return state

    def node(self, path: TreePath, rank: int = 0) -> Any:
        """Returns what stands at this place in a rank's tree, with stubs for its tensors."""
        return _at(self._tree(rank), path)

    def whole(self, tree: Any, path: TreePath, rank: int = 0) -> Any:
        """Returns a rank's tree from this place with copies of its tensors. It reads each rank's shards in one go."""
        index, copies, sharded = self._index(rank), {}, []
        for where, stub in _dense_stubs(tree, path):
            saved = self._tensor(index, stub[TENSOR])
            copies[where] = saved.new_empty(stub["shape"]) if "offset" in stub else saved.clone()
            sharded += [where] if "offset" in stub else []
        for other in range(self.world_size if sharded else 0):
            others_tree, index = self._tree(other), self._index(other)
            for where in sharded:
                stub, copy = _at(others_tree, where), copies[where]
                shard = self._tensor(index, stub[TENSOR])
                if overlap := _overlap((0,) * copy.dim(), copy.shape, stub["offset"], shard.shape):
                    copy[overlap[0]] = shard[overlap[1]]
        return fill(tree, path, functools.partial(_built_from, copies))

    def origin(self, path: TreePath) -> tuple[tuple[int, str], int]:
        """Returns where a dense tensor's first element is stored, and the whole tensor's size in bytes.

        Tied tensors share that place.
        """
        stub = self.node(path)
        first = self._tensor(self._held("tensors-0.pt"), stub[TENSOR])
        place, size = (0, stub[TENSOR]), math.prod(stub.get("shape", first.shape)) * first.itemsize
        shard = self._last_shards[path] if size and not first.numel() else None
        while shard:
            place, shard = (shard.rank, shard.key or stub[TENSOR]), shard.before
        return place, size

    def unmap(self) -> None:
        """Gives back the memory of what has been read from the tensors' files."""
        self._mapped = {}

    @functools.cached_property
    def _last_shards(self) -> dict[TreePath, _Shard | None]:
        """Says where the shards of each tensor lie, from one pass over the ranks' trees."""
        keys = {path: stub[TENSOR] for path, stub in _dense_stubs(self._first_tree, ()) if "offset" in stub}
        last: dict[TreePath, _Shard | None] = dict.fromkeys(keys)
        for rank in range(self.world_size):
            tree, alike = self._tree(rank), dict[tuple[Any, ...], _Shard]()
            index = functools.cache(functools.partial(self._index, rank))  # The first layout has no sizes in its tree.
            for path, stub in _dense_stubs(tree, ()):
                if "offset" not in stub:
                    continue
                key, before = stub[TENSOR], last.get(path)
                size = tuple(stub["size"] if "size" in stub else self._tensor(index(), key).shape)
                facts = tuple(stub["offset"]), size, None if key == keys.get(path) else key
                if math.prod(size):
                    last[path] = alike.setdefault((id(before), *facts), _Shard(rank, *facts, before))
        return last

    def _tree(self, rank: int) -> dict[str, Any]:
        return self._read_tree(rank, "cpu") if rank else self._first_tree

    def _read_tree(self, rank: int, map_location: Any) -> dict[str, Any]:
        file = self._local_file(f"state-{rank}.pt")
        if self._allowed is None:
            return _migrated(torch.load(file, map_location, weights_only=False))
        return _migrated(safe_loading.load(file, self._allowed))

    def _index(self, rank: int) -> Any:
        return self._mapped.get(name := f"tensors-{rank}.pt") or self._map(name)

    def _tensor(self, index: dict[str, Any], key: str) -> torch.Tensor:
        return index["tensors"][key] if key in index["tensors"] else self._held(index["shared"][key])[key]  # type: ignore[no-any-return]

    def _held(self, name: str) -> Any:
        if name not in self._mapped:
            self._mapped[name] = self._map(name)
        return self._mapped[name]

    def _map(self, name: str) -> Any:
        return torch.load(self._local_file(name), "cpu", weights_only=True, mmap=True)


def _built_from(copies: Mapping[TreePath, torch.Tensor], stub: dict[str, Any], path: TreePath) -> torch.Tensor:
    if stub.get("lazy"):
        return torch.nn.UninitializedBuffer()
    if "parts" in stub:
        parts = fill(stub["parts"], (*path, "parts"), functools.partial(_built_from, copies))
        return rebuild(stub, parts, stub["shape"])
    return rebuild(stub, copies[path], tuple(copies[path].shape))


def _at(tree: Any, path: TreePath) -> Any:
    return functools.reduce(lambda node, step: node[step], path, tree)


def _dense_stubs(tree: Any, path: TreePath) -> Iterator[tuple[TreePath, dict[str, Any]]]:
    """Yields the stubs that name a stored tensor, also those within a wrapper's, each with its place."""
    for where, leaf in leaves(tree).items():
        if is_stub(leaf) and "parts" in leaf:
            yield from _dense_stubs(leaf["parts"], (*path, *where, "parts"))
        elif is_stub(leaf) and leaf[TENSOR] is not None:
            yield (*path, *where), leaf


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


def _overlap(
    offset: Sequence[int], size: Sequence[int], other_offset: Sequence[int], other_size: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Returns the slices of what two blocks have in common, within the first and within the other."""
    ours, theirs = [], []
    for first, length, other_first, other_length in zip(offset, size, other_offset, other_size, strict=True):
        start, end = max(first, other_first), min(first + length, other_first + other_length)
        if start >= end:
            return None
        ours.append(slice(start - first, end - first))
        theirs.append(slice(start - other_first, end - other_first))
    return tuple(ours), tuple(theirs)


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
