"""What torch knows of this rank's collectives. It has only private ways to ask."""

import contextlib
import json
import sys
from typing import Any

from ..protocol.messages import Collectives

LAST_COLLECTIVES = 12
_UNAVAILABLE = (KeyError, AttributeError, RuntimeError)  # no group yet or any more, or a backend that cannot tell


def count() -> dict[str, Collectives] | None:
    """Counts the collectives of every group. It asks the GPU nothing, so it answers while that hangs."""
    counts, backends = {}, _backends()
    status = _recorded("_dump_nccl_trace_json", entries=False).get("pg_status", {}) if backends else {}
    for name, backend in backends:
        with contextlib.suppress(*_UNAVAILABLE):
            kind, launched = backend.name(), backend._get_sequence_number_for_group()
            of_group = status.get(str(backend.uid), {}) if kind == "nccl" else {}
            reached = (max(0, int(of_group.get(f"last_{verb}_collective", 0))) for verb in ("started", "completed"))
            counts[f"{kind} {name}"] = Collectives(launched, *reached)
    return counts or None


def failed_groups() -> list[str]:
    """Returns the names of the NCCL groups in which the watchdog has seen a timeout or an error."""
    return [name for name, backend in _backends() if backend.name() == "nccl" and backend.get_error().value]


def _backends() -> list[tuple[str, Any]]:
    """Lists each backend of each group, with the group's name."""
    with contextlib.suppress(*_UNAVAILABLE):
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_names.items())
        return [(name, group._get_backend(device)) for group, name in groups for device in group._device_types]
    return []


def flight_record() -> str:
    """Returns the last collectives, as text."""
    lines = [
        f"  group {entry['process_group'][0]}, number {entry['collective_seq_id']}: {entry['profiling_name']} of "
        f"{str(entry['input_sizes'])[:80]}, {'done' if entry['retired'] else entry['state']}"
        for dump in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
        for entry in _recorded(dump, entries=True).get("entries", [])[-LAST_COLLECTIVES:]
    ]
    return "\n".join(["The flight recorder's last collectives:", *lines]) if lines else ""


def _recorded(dump: str, *, entries: bool) -> dict[str, Any]:
    with contextlib.suppress(*_UNAVAILABLE):
        return dict(json.loads(getattr(sys.modules["torch"]._C._distributed_c10d, dump)(entries, False)))
    return {}
