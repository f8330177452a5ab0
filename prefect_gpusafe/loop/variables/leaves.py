"""Lists the plain values and the tensors of a record by name, to compare it with that of another run or rank."""

import pickle
import zlib
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import torch

from ...rank.modes import default_modes
from ...state.checksums import checksums
from ...state.tensors import SavedTensor, dense_parts, is_dtensor
from . import kinds
from .recording import BUILT, PICKLE, RUN, VALUE
from .walking import name_of_path


def leaves_of(
    stored: dict[str, Any],
    *,
    only_carried: bool = False,
    ignored: Collection[str] = (),
    earlier: Collection[str] = (),
) -> dict[str, Any]:
    """Returns a record's values by name: what the steps have changed, `earlier`, and numbers set between passes.

    With `only_carried`, it returns only what a later step reads from an earlier one. Generators, loaders and the
    layers' attributes are then left out, since they differ by rank anyway.
    """
    found = {}
    for entry in pickle.loads(stored["nodes"]):
        is_per_rank = entry.get("in_module") or entry["kind"] in (kinds.RANDOM.name, kinds.LOADER.name)
        if only_carried and (is_per_rank or not entry["needed"]):
            continue
        if "tensor" in entry and (not entry.get("set_up") or entry["name"] in earlier):
            found[entry["name"]] = stored["tensors"][entry["tensor"]]
        for key, (tag, content) in entry.get("members", {}).items():
            is_dropped = only_carried and "scope" in entry and key not in entry["needed"]
            if tag not in (VALUE, RUN, PICKLE, BUILT) or is_dropped or key in ("order", ".requires_grad", ".grad"):
                continue
            name = name_of_path((entry["scope"], key)) if "scope" in entry else _member_name(entry["name"], key)
            if tag != BUILT or name in earlier or (not only_carried and type(content) in (int, float)):
                found[name] = stored["tensors"][content] if tag == RUN and isinstance(content, str) else content
    prefixes = tuple(name + mark for name in ignored for mark in ".[ ")
    return {name: leaf for name, leaf in found.items() if not f"{name} ".startswith(prefixes)}


def carried_from(legs: Iterable[dict[str, Any]]) -> set[str]:
    """Returns the names of what earlier epochs and passes have changed, and handed on to the present pass."""
    names: set[str] = set()
    for leg in legs:
        names |= carried_from(leg["inner"])
        for waypoint in (leg["epoch"], leg["end"]):
            if waypoint and waypoint["record"]:
                names |= leaves_of(waypoint["record"], only_carried=True, ignored=leg["results"]).keys()
    return names


def _member_name(owner: str, key: Any) -> str:
    spelled = name_of_path(((), " _", key)).removeprefix("_")
    return f"{owner}{spelled}" if spelled else f"{owner} ({key})"


@default_modes()
def digests_of(leaves: Mapping[str, Any]) -> dict[str, Hashable]:
    """Returns a digest of each leaf but sharded tensors, which a resume splits anew. It waits for the GPU."""
    leaves = {
        name: leaf for name, leaf in leaves.items() if not (is_dtensor(leaf) or getattr(leaf, "is_sharded", False))
    }
    on_host = {
        name: leaf.new(torch.device("cpu")) if isinstance(leaf, SavedTensor) else leaf for name, leaf in leaves.items()
    }
    parts = {name: dense_parts(leaf) for name, leaf in on_host.items() if isinstance(leaf, torch.Tensor)}
    sums = iter(checksums([part for dense in parts.values() for part in dense]))
    plain = {name: zlib.crc32(repr(leaf).encode()) for name, leaf in leaves.items() if name not in parts}
    return plain | {name: tuple(next(sums) for _ in dense) for name, dense in parts.items()}


def differing(by_rank: Iterable[Mapping[str, Hashable]]) -> list[str]:
    """Returns the names whose values differ between ranks. What only rank 0 has, such as a best score, does not."""
    first, *others = by_rank
    names = {name for other in others for name in other}
    return sorted(name for name in names if any(other.get(name) != first.get(name) for other in others))
