"""The options of a GPU task as a type checker sees them. `options.py` checks them when the task is defined."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

from prefect.tasks import TaskOptions as PrefectOptions

from ..checkpoints import Checkpoint


class CommonOptions(PrefectOptions, total=False):
    workers: int | tuple[int, int]
    workers_per_node: int | None
    gpus_per_worker: float | Literal["auto"]
    cpus_per_worker: float | None
    accelerator_type: str | None
    resources: Mapping[str, float] | None
    runtime_env: Mapping[str, Any] | None
    env: Mapping[str, object] | None
    placement_timeout_seconds: float | None
    stall_timeout_seconds: float | None
    grace_seconds: float
    max_preemptions: int
    keep_checkpoints: int | None
    keep_best: tuple[str, Literal["min", "max"]] | None
    checkpoint_key: str | None
    resume_from: Checkpoint | str | os.PathLike[str] | None
    save_every_seconds: float | timedelta | None
    time_budget_seconds: float | timedelta | None
    integration: Literal["huggingface", "lightning"] | None
    on_nan: Literal["fail", "skip", "ignore"]


class FunctionOptions(CommonOptions, total=False):
    """`results` is left out, since it changes the type of the task."""

    preload: str | Sequence[str] | None
    backend: str | None
    collective_timeout_seconds: float


class ScriptOptions(CommonOptions, total=False):
    cwd: str | os.PathLike[str] | None
    resume_args: str | Sequence[str | float | os.PathLike[str]] | None


class AllOptions(FunctionOptions, ScriptOptions, total=False):
    pass
