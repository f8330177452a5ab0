"""Ray tasks that describe their node's GPUs and versions, as for `doctor`. They start neither CUDA nor torch."""

import importlib.util
import runpy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import __version__
from ..controller.resources import Host
from ..devices import vendor_here
from ..devices.amd import Amd
from ..devices.gpu import NEEDS_AMDSMI, Gpu, Vendor, with_masks
from . import ray_private

MOST_GPUS = 64


@dataclass(frozen=True)
class Survey:
    address: str
    declared: int
    seen: int = 0
    masks: dict[str, str] = field(default_factory=dict)
    gpus: list[Gpu] = field(default_factory=list)
    driver: str | None = None
    torch: str | None = None
    package: str | None = None
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def survey(host: Host, idle: bool) -> Survey:
    """Unless the cluster is `idle`, a GPU that some process holds may rightly be in use."""
    inherited = ray_private.node_environment()
    vendor, torch = vendor_here(inherited), _torch_build()
    found = [gpu for gpu in vendor.inventory(MOST_GPUS) if gpu.uuid]
    undeclared = [gpu for gpu in found if gpu.slot >= host.gpus]
    gpus = [vendor.examine(gpu, 1) for gpu in vendor.inventory(host.gpus) + undeclared]
    findings: list[str] = []
    notes: list[str] = []
    for gpu in gpus:
        if gpu.fault:
            harmless = gpu.slot >= host.gpus or (gpu.fault.transient and not idle)
            (notes if harmless else findings).append(f"GPU {gpu.id or gpu.slot}: {gpu.fault.text}")
    if undeclared:
        notes.append(
            f"Ray does not use {len(undeclared)} of the GPUs. To use all, start it with --num-gpus={len(found)}."
        )
    if not (host.gpus or found):
        notes.append('There is no GPU here. Tasks can train with gpus_per_worker=0 or "auto".')
    if not torch:
        (findings if host.gpus else notes).append("Torch is not installed, so no rank can run here. Install it.")
    elif host.gpus and not (torch.get("cuda") or torch.get("hip")):
        findings.append("Torch is a CPU build, and cannot use the GPUs. Install a CUDA or ROCm build.")
    if (trouble := vendor.trouble(torch.get("cuda"))) and trouble not in "".join(findings):
        findings.append(trouble)
    if not host.gpus and (uncounted := _uncounted(vendor)):
        findings.append(uncounted)
    masks = with_masks({}, inherited)
    version = torch.get("__version__")
    return Survey(
        host.address, host.gpus, len(found), masks, gpus, vendor.driver_version(), version, __version__, findings, notes
    )


def driver_trouble() -> str | None:
    """Returns why Ray has found no GPU on this node, if it should have."""
    vendor = vendor_here(ray_private.node_environment())
    return vendor.trouble() or _uncounted(vendor)


def _uncounted(vendor: Vendor) -> str | None:
    is_meant_for_amd = isinstance(vendor, Amd) and _torch_build().get("hip")
    return NEEDS_AMDSMI if is_meant_for_amd and not importlib.util.find_spec("amdsmi") else None


def _torch_build() -> dict[str, Any]:
    spec = importlib.util.find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
