"""Stops a Lightning Trainer that would ignore its task's ranks. Lightning adds it to every Trainer by entry point."""

import importlib
import os
from typing import Any, NoReturn

from ..errors import PayloadError


def for_lightning() -> list[Any]:
    return _guards("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _guards("pytorch_lightning")


def _guards(package: str) -> list[Any]:
    if "PREFECT_GPUSAFE_SCRATCH" not in os.environ:  # not in a rank
        return []
    ranks = int(os.environ["WORLD_SIZE"])

    def refuse(what: str) -> NoReturn:
        raise PayloadError(
            f"This Trainer would not train on the task's {ranks} ranks together: it has {what}. Pass "
            "**trainer_options() from prefect_gpusafe.integrations.lightning, or set strategy='ddp', devices and "
            "num_nodes to match."
        )

    class RankGuard(importlib.import_module(package).Callback):  # type: ignore[misc]
        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            if stage == "fit" and trainer.world_size != ranks:
                refuse(f"{type(trainer.strategy).__name__} with {trainer.world_size} process(es)")

    # Spawned processes would hang in the rendezvous before any callback runs.
    spawner = importlib.import_module(f"{package}.strategies.launchers.multiprocessing")._MultiProcessingLauncher
    spawner.launch = lambda *args, **kwargs: refuse("processes that it spawns itself")
    return [RankGuard()]
