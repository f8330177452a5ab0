"""Tells whether what a loader's parts hold has changed since an earlier moment, and names what has.

A collator often holds the model or an `Accelerator`, and reads only their settings. So those are left out.
"""

import operator
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from ...common import torch_private
from . import kinds
from .values import Run, is_same
from .walking import Node, Path, Walk, name_of_path

Changed = Callable[[], str | None]  # It gives the name of something that has changed.

_LAUNCHING = ("accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning")

# An array has no version, so its bytes are compared: in all this many, and beyond that a sample of each array.
COMPARED_BYTES, SAMPLED_ELEMENTS = 8 << 20, 256


def watch_tensors(walk: Walk) -> Changed:
    """Watches a walk's tensors and large arrays for writes in place."""
    nodes = [node for node in _data_nodes(walk) if _has_content(node, walk)]
    values, paths = [node.value for node in nodes], [node.path for node in nodes]
    before = list(_versions(values))

    def changed() -> str | None:
        compared = zip(paths, before, _versions(values), strict=True)
        return next((name_of_path(path) for path, then, now in compared if then != now), None)

    return changed


def watch_everything(walk: Callable[[], Walk]) -> Changed:
    """Watches all that a walk finds but random generators. Each look takes a new walk."""
    before = _contents(walk())

    def changed() -> str | None:
        now = _contents(walk())
        paths = (path for path in before | now if not _is_same(before.get(path), now.get(path)))
        return next(map(name_of_path, paths), None)

    return changed


def _contents(walk: Walk) -> dict[Path, Any]:
    nodes = _data_nodes(walk)
    with_content = [node for node in nodes if _has_content(node, walk)]
    versions = zip(with_content, _versions([node.value for node in with_content]), strict=True)
    contents: dict[Path, Any] = {node.path: version for node, version in versions}
    for node in (node for node in nodes if node.members and node.kind is not kinds.RANDOM):
        path = node.path
        for key, member in node.members.items():
            contents.setdefault((*path, key), id(type(member.value)) if type(member) is Node else member)
    return contents


def _is_same(before: Any, now: Any) -> bool:
    if type(before) is Run and type(now) is Run:
        is_alike = (before.length, before.digest) == (now.length, now.digest)
        if before.holds_tensors or now.holds_tensors:
            return is_alike and all(map(operator.is_, before.items, now.items))
        return is_alike and (now.digest is not None or before.items == now.items)
    return is_same(before, now)


def _data_nodes(walk: Walk) -> list[Node]:
    found: dict[Node, None] = {}
    for node in walk.nodes:  # Each comes after its parent.
        if (node.parent is None or node.parent in found) and not _is_of_the_training(node.value):
            found[node] = None
    return list(found)


def _is_of_the_training(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, torch.nn.Module):
        return any(True for _ in value.parameters())
    is_of_a_launcher = str(cls.__module__).partition(".")[0] in _LAUNCHING and not hasattr(cls, "__iter__")
    return is_of_a_launcher or issubclass(cls, torch.optim.Optimizer)


def _has_content(node: Node, walk: Walk) -> bool:
    if node.kind is kinds.ARRAY:
        return "values" not in node.members and bool(node.value.flags.writeable)
    return node.kind is kinds.TENSOR and node.kind.tensor(node.value, walk.view) is not None


def _versions(values: list[Any]) -> Iterator[Hashable]:
    """A tensor's address does not count, since it moves to shared memory when a worker is spawned."""
    left = COMPARED_BYTES
    for value in values:
        if not isinstance(value, np.ndarray):
            yield None if value.is_inference() else torch_private.version_of(value)
        elif value.nbytes <= left:
            left -= value.nbytes
            yield zlib.crc32(value.tobytes())
        else:
            yield zlib.crc32(value.flat[:: value.size // SAMPLED_ELEMENTS | 1].tobytes())
