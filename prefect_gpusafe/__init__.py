"""Multi-GPU PyTorch training as a dependable Prefect task.

The exports load on first use, so that a rank pays for neither Prefect nor Ray.
"""

import importlib
from typing import TYPE_CHECKING

from .common import amd_mask
from .errors import DeviceError, GPUSafeError, PayloadError, PlacementError, RankError, StorageError

if TYPE_CHECKING:
    from .checkpoints import Checkpoint
    from .cli.auditing import audit
    from .controller.rehearsal import Rehearsal
    from .controller.usage.monitor import Usage
    from .flow.earlier_runs import list_checkpoints, prune_checkpoints
    from .flow.futures import GPUFuture
    from .flow.runner import GPUSafeTaskRunner
    from .flow.scripts import ScriptResult
    from .flow.tasks import GPUTask, gpu_script, gpu_task
    from .loop.loop import Loop
    from .rank.current import Rank, current_rank
    from .state.adapters.modules import trainable
    from .task.targets import FOLDER

__version__ = "0.2.0"

__all__ = [
    "FOLDER",
    "Checkpoint",
    "DeviceError",
    "GPUFuture",
    "GPUSafeError",
    "GPUSafeTaskRunner",
    "GPUTask",
    "Loop",
    "PayloadError",
    "PlacementError",
    "Rank",
    "RankError",
    "Rehearsal",
    "ScriptResult",
    "StorageError",
    "Usage",
    "audit",
    "current_rank",
    "gpu_script",
    "gpu_task",
    "list_checkpoints",
    "prune_checkpoints",
    "trainable",
]

_MODULES = {
    "FOLDER": ".task.targets",
    "Checkpoint": ".checkpoints",
    "GPUFuture": ".flow.futures",
    "GPUSafeTaskRunner": ".flow.runner",
    "GPUTask": ".flow.tasks",
    "Loop": ".loop.loop",
    "Rank": ".rank.current",
    "Rehearsal": ".controller.rehearsal",
    "ScriptResult": ".flow.scripts",
    "Usage": ".controller.usage.monitor",
    "audit": ".cli.auditing",
    "current_rank": ".rank.current",
    "gpu_script": ".flow.tasks",
    "gpu_task": ".flow.tasks",
    "list_checkpoints": ".flow.earlier_runs",
    "prune_checkpoints": ".flow.earlier_runs",
    "trainable": ".state.adapters.modules",
}


def _load(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    except AttributeError as error:  # Python would drop it, and say only that the name cannot be imported.
        raise ImportError(f"{name} cannot be loaded, since importing a dependency has failed: {error}") from error


amd_mask.spell_out_for_ray()


if not TYPE_CHECKING:  # A type checker would otherwise let any name be imported.
    __getattr__ = _load
