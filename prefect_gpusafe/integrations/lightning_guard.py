"""Stops a Lightning Trainer or Fabric that would ignore its task's ranks. Lightning adds it to each by entry point."""

import functools
import importlib
import os
from typing import Any, NoReturn

from ..common.host import SCRATCH_VARIABLE
from ..errors import PayloadError


def for_lightning() -> list[Any]:
    return _trainer_guards("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _trainer_guards("pytorch_lightning")


def for_fabric() -> list[Any]:
    _guard_fabric("lightning.fabric")
    return []


def for_lightning_fabric() -> list[Any]:
    _guard_fabric("lightning_fabric")
    return []


def _trainer_guards(package: str) -> list[Any]:
    if SCRATCH_VARIABLE not in os.environ:  # This process is no rank.
        return []

    class RankGuard(importlib.import_module(package).Callback):  # type: ignore[misc]
        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            if stage == "fit":
                _require_all_ranks("Trainer", trainer)

    _refuse_spawning("Trainer", package)
    return [RankGuard()]


@functools.cache
def _guard_fabric(package: str) -> None:
    """Checks where training begins, since a Fabric of one process may predict. No callback is called there."""
    if SCRATCH_VARIABLE not in os.environ:
        return
    fabric_type = importlib.import_module(package).Fabric

    def guarded(method: Any, first_optimizer: int) -> Any:
        @functools.wraps(method)
        def check_first(fabric: Any, *args: Any, **kwargs: Any) -> Any:
            if args[first_optimizer:]:
                _require_all_ranks("Fabric", fabric)
            return method(fabric, *args, **kwargs)

        return check_first

    fabric_type.setup = guarded(fabric_type.setup, 1)
    fabric_type.setup_optimizers = guarded(fabric_type.setup_optimizers, 0)
    fabric_type.backward = guarded(fabric_type.backward, 0)
    _refuse_spawning("Fabric", package)


def _require_all_ranks(kind: str, trainer: Any) -> None:
    if trainer.world_size != int(os.environ["WORLD_SIZE"]):
        _refuse(kind, f"{type(trainer.strategy).__name__} with {trainer.world_size} process(es)")


def _refuse_spawning(kind: str, package: str) -> None:
    """Spawned processes would hang in the rendezvous before any callback runs."""
    spawner = importlib.import_module(f"{package}.strategies.launchers.multiprocessing")._MultiProcessingLauncher
    spawner.launch = lambda *args, **kwargs: _refuse(kind, "processes that it spawns itself")


def _refuse(kind: str, what: str) -> NoReturn:
    raise PayloadError(
        f"This {kind} would not train on the task's {os.environ['WORLD_SIZE']} ranks together: it has {what}. Pass "
        "**trainer_options() from prefect_gpusafe.integrations.lightning, or set strategy='ddp', devices and "
        "num_nodes to match."
    )
