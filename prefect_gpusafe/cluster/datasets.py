"""Ray Data's datasets among a call's arguments: what identifies one, and its shards for each attempt.

Ray promises neither a dataset's plan nor the actor behind its shards.
"""

import contextlib
import re
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray import cloudpickle

from ..errors import PayloadError

# These attributes of a plan say how it is run, or what has been learned of it. Both may differ on a flow's retry.
_NOT_ABOUT_THE_ROWS = re.compile(
    "cache|uuid|context|stats|parallelism|num_outputs|output_dependencies|filesystem|indexer|partitioner|compute"
    "|remote_args|fragments|ratio|batch_size$"
)
DEEPEST = 8


@contextlib.contextmanager
def shards_of(datasets: Sequence[Any], nodes: Sequence[str], *, in_order: bool) -> Iterator[list[list[bytes]]]:
    """Yields, for each dataset, the pickled iterator of each rank. `nodes` has the id of each rank's node."""
    with contextlib.ExitStack() as stack:
        pickled = []
        for dataset in datasets:
            if ray.util.client.ray.is_connected():
                raise PayloadError(
                    "Ray Data does not run over ray://. Run the flow on a node with the address HOST:6379, or pass "
                    "the data's path."
                )
            own = type(dataset).copy(dataset, _deep_copy=True)
            own.context.execution_options.preserve_order |= in_order
            shards = own.streaming_split(len(nodes), equal=True, locality_hints=list(nodes))
            stack.callback(_end, shards[0]._coord_actor)
            pickled.append(list(map(cloudpickle.dumps, shards)))
        yield pickled


def _end(coordinator: Any) -> None:
    """A handle that was pickled would keep the actor, and its tasks, until the flow ends."""
    with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
        if ray.is_initialized():
            ray.kill(coordinator)


def leaves_no_cpu(cpus: float) -> bool:
    """Returns whether a gang that held these CPUs would starve a dataset's tasks."""
    return bool(ray.cluster_resources().get("CPU", 0) - cpus < 1)


def describe(dataset: Any, digest: Callable[[Any], bytes]) -> Any:
    """Returns plain values that are the same whenever the same code makes the dataset: its sources and its steps."""

    def plain(value: Any, depth: int) -> Any:
        kind = type(value)
        if depth > DEEPEST or isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):
            return kind.__name__
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {str(key): plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, types.FunctionType):
            cells = () if value.__module__.startswith("ray.") else value.__closure__ or ()
            constants = [item for item in value.__code__.co_consts if not isinstance(item, types.CodeType)]
            return value.__qualname__, plain([constants, value.__defaults__, [*map(_content, cells)]], depth + 1)
        if kind.__module__.startswith("ray.data") and hasattr(value, "__dict__") and not isinstance(value, type):
            attributes = {name: item for name, item in vars(value).items() if not _NOT_ABOUT_THE_ROWS.search(name)}
            bundles = attributes.pop("input_data", None) or attributes.pop("_input_data", None)
            inputs = [plain(earlier, depth) for earlier in attributes.pop("_input_dependencies", ())]
            return kind.__name__, inputs, plain(attributes, depth + 1), bundles and _sums_of_columns(bundles, digest)
        try:
            return digest(value)
        except Exception:  # Only cloudpickle may be able to send it.
            return kind.__qualname__

    return plain(dataset._logical_plan.dag, 0)


def _content(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # It is empty.
        return cell.cell_contents
    return None


def _sums_of_columns(bundles: Sequence[Any], digest: Callable[[Any], bytes]) -> dict[str, int]:
    """Digests rows that are in memory, whatever their order and their blocks."""
    from pandas.util import hash_array
    from ray.data.block import BlockAccessor

    sums = Counter[str]()
    for block in (ray.get(ref) for bundle in bundles for ref in bundle.block_refs):
        columns: Any = BlockAccessor.for_block(block).to_numpy()
        for name, column in columns.items():
            if column.dtype.kind in "biuf":
                sums[name] += int(hash_array(column.ravel(), categorize=False).sum())
            else:
                sums[name] += sum(int.from_bytes(digest(item)[:8]) for item in column.tolist())
    return {name: total % (1 << 64) for name, total in sums.items()}
