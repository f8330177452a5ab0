"""What all vendors share: a GPU as Ray hands it out, its faults, and the order of a mask."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..common.timeouts import TIMEOUTS
from ..errors import plural

Environment = Mapping[str, str]

NEEDS_AMDSMI = 'Ray counts AMD cards only with the amdsmi package: pip install "prefect-gpusafe[amd]".'
MASK_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}  # To HIP, an empty mask is no mask.


@dataclass(frozen=True)
class Fault:
    text: str  # the cause and the remedy
    transient: bool = False  # another process is in the way and may go, or the driver is not ready yet


CLAIMED = Fault("Another flow on this machine holds it.", transient=True)


@dataclass(frozen=True)
class Gpu:
    slot: int  # Ray's number for it on its node
    id: str  # how a mask spells it
    uuid: str = ""
    name: str = ""
    fault: Fault | None = None


POWER_CAP = "power cap"  # A healthy GPU under load gives this reason for its clock all the time.


@dataclass(frozen=True)
class Reading:
    """A GPU's load at one moment. What the driver does not tell is None."""

    utilization: float | None = None  # in percent
    memory_bytes: int | None = None
    watts: float | None = None
    celsius: float | None = None
    throttled: tuple[str, ...] = ()  # the reasons
    processes: int = 0
    megahertz: float | None = None  # the clock of the multiprocessors


class Vendor(Protocol):
    def inventory(self, declared: int) -> list[Gpu]:
        """Returns the GPU behind each slot, with a fault where there is none."""

    def examine(self, gpu: Gpu, share: float) -> Gpu:
        """Returns the GPU with its name, and with what now keeps a rank from using that share of it."""

    def readings(self, gpus: Sequence[Gpu]) -> Iterator[dict[str, Reading]]:
        """Yields, each time that it is asked, the load of the GPUs that answer, by UUID."""

    def mask(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """Returns the variables under which a process sees these GPUs, in this order, and no other."""

    def driver_version(self) -> str | None: ...

    def trouble(self, built_for: str | None = None) -> str | None:
        """Returns what is wrong with an installed driver, also for a torch that was built for this CUDA version."""


def arrange(gpus: int, ranks: int) -> list[tuple[int, ...]]:
    """Returns each rank's ordinals in a mask of this many GPUs, so that `cuda:LOCAL_RANK` is its first GPU."""
    return [tuple(range(rank, gpus, ranks)) for rank in range(ranks)]


def mask_order(slots: Sequence[int], ranks: int) -> list[int]:
    """Gives each rank neighbouring GPUs, and puts every rank's first one at the front."""
    ordered, each = sorted(slots), len(slots) // ranks
    return [slot for position in range(each) for slot in ordered[position::each]]


def with_masks(env: Environment, masks: Environment) -> dict[str, str]:
    """Returns the environment with these mask variables and no others."""
    kept = {name: value for name, value in env.items() if name not in MASK_VARIABLES}
    return kept | {name: value for name, value in masks.items() if name in MASK_VARIABLES}


def hides_all_gpus(env: Environment) -> bool:
    """A mask ends at its first entry that can name no device, such as -1. AMD's own mask wins over CUDA's."""
    mask = env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))
    return mask is not None and not re.match(r"\s*(\+?\d|GPU-|MIG-)", mask)


def undeclared(declared: int, seen: int, masks: Environment) -> Fault:
    under = " ".join(f"{name}={masks[name]!r}" for name in MASK_VARIABLES[:3] if name in masks)
    return Fault(
        f"Ray declares {declared} {plural('GPU', declared)} on this node, but the driver sees {seen}"
        + (f" under {under}. Correct that mask, or start" if under else ". Start")
        + f" the node with --num-gpus={seen}."
    )


def hung(library: str, seconds: float) -> Fault:
    return Fault(f"{library} has not answered for {seconds:g} s. Look for Xid errors in `dmesg`, and reboot the node.")


def ask_runtime(arguments: Sequence[str], masks: Environment) -> Any:
    """Runs a throwaway Python that may start the GPU runtime, and returns the JSON on its last line."""
    try:
        probe = subprocess.run(
            [sys.executable, *arguments],
            env=with_masks(os.environ, masks),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUTS.device_probe,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer within {TIMEOUTS.device_probe} s"}
    if probe.returncode:
        return {"error": probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"}
    return json.loads(probe.stdout.splitlines()[-1])
