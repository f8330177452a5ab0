"""Multi-GPU PyTorch training as a dependable Prefect task.

The exports load on first use, so that a rank pays for neither Prefect nor Ray.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import DeviceError, GPUSafeError, PayloadError, PlacementError, RankError, StorageError

if TYPE_CHECKING:
    from .checkpoints import Checkpoint
    from .cli.auditing import audit
    from .controller.usage.monitor import Usage
    from .flow.listing import list_checkpoints
    from .flow.runner import GPUSafeTaskRunner
    from .flow.scripts import ScriptResult
    from .flow.tasks import gpu_script, gpu_task
    from .rank.context import current_rank
    from .targets import FOLDER

__version__ = "0.1.0"

__all__ = [
    "FOLDER",
    "Checkpoint",
    "DeviceError",
    "GPUSafeError",
    "GPUSafeTaskRunner",
    "PayloadError",
    "PlacementError",
    "RankError",
    "ScriptResult",
    "StorageError",
    "Usage",
    "audit",
    "current_rank",
    "gpu_script",
    "gpu_task",
    "list_checkpoints",
]

_MODULES = {
    "FOLDER": ".targets",
    "Checkpoint": ".checkpoints",
    "GPUSafeTaskRunner": ".flow.runner",
    "ScriptResult": ".flow.scripts",
    "Usage": ".controller.usage.monitor",
    "audit": ".cli.auditing",
    "current_rank": ".rank.context",
    "gpu_script": ".flow.tasks",
    "gpu_task": ".flow.tasks",
    "list_checkpoints": ".flow.listing",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
