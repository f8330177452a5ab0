"""A GPU task's options, checked in the flow process when the task is defined."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from ..common.redaction import WELL_KNOWN_CREDENTIALS, named_as_secrets
from .rank_options import Amount, Count, RankOptions, Seconds

SMALLEST_FRACTION = 0.01
_OWNED = re.compile(
    r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|MASTER_(ADDR|PORT)"
    r"|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
)


class TaskOptions(BaseModel, RankOptions, frozen=True):
    """docs/reference.md describes each field."""

    model_config = ConfigDict(hide_input_in_errors=True, title="the GPU task")

    workers_per_node: Count | None = None
    gpus_per_worker: Amount | Literal["auto"] = 1
    cpus_per_worker: Amount | None = None
    accelerator_type: str | None = None
    resources: dict[str, Amount] = {}
    runtime_env: dict[str, Any] = {}
    env: dict[str, Any] = Field(default={}, repr=False)
    placement_timeout_seconds: Seconds | None = 24 * 3600
    stall_timeout_seconds: Seconds | None = 1800
    max_preemptions: NonNegativeInt = 3
    keep_checkpoints: Count | None = None
    keep_best: tuple[str, Literal["min", "max"]] | None = None
    checkpoint_key: str | None = None
    resume_from: str | None = None
    time_budget_seconds: Seconds | None = None
    on_nan: Literal["fail", "skip", "ignore"] = "fail"
    cwd: str | None = None
    resume_args: tuple[str, ...] = ()

    @field_validator("resources", "runtime_env", "env", mode="before")
    @classmethod
    def _none_is_empty(cls, value: object) -> object:
        return {} if value is None else value

    @field_validator("gpus_per_worker", "backend", "integration", "results", "on_nan", "on_difference", mode="before")
    @classmethod
    def _ignore_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("time_budget_seconds", "save_every_seconds", mode="before")
    @classmethod
    def _duration(cls, value: object) -> object:
        return value.total_seconds() if isinstance(value, timedelta) else value

    @field_validator("workers", mode="wrap")
    @classmethod
    def _size_or_range(cls, value: object, validate: Callable[[object], Any]) -> object:
        try:
            workers = validate(value)
        except ValidationError:
            raise ValueError(f"{value!r} must be a whole number greater than 0, or a pair (least, most)") from None
        if isinstance(workers, tuple) and workers[0] > workers[1]:
            raise ValueError(f"the pair is (least, most), so write {workers[::-1]}")
        return workers[0] if isinstance(workers, tuple) and workers[0] == workers[1] else workers

    @field_validator("checkpoint_key")
    @classmethod
    def _not_blank(cls, key: str | None) -> str | None:
        if key is not None and not key.strip():
            raise ValueError("it is empty, as an unset variable would be: give a name, or None")
        return key

    @field_validator("cwd", mode="before")
    @classmethod
    def _path(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("resume_from", mode="before")
    @classmethod
    def _checkpoint_or_its_folder(cls, value: object) -> object:
        """Empty text, as from a flow's parameter that was left blank, chooses none."""
        uri = getattr(value, "uri", value)
        if not isinstance(uri, str | os.PathLike | None):
            raise ValueError(f"it is a {type(value).__name__}: give a Checkpoint, or the folder or URL of one")
        return os.fspath(uri or "").strip().rstrip("/") or None

    @field_validator("resume_args", mode="before")
    @classmethod
    def _words(cls, value: object) -> object:
        if isinstance(value, list | tuple):
            return [str(word) if isinstance(word, int | float | os.PathLike) else word for word in value]
        return shlex.split(value) if isinstance(value, str) else value or ()

    @field_validator("preload", mode="before")
    @classmethod
    def _names_in_one_text(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("preload")
    @classmethod
    def _modules(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for name in names or ():
            if not all(map(str.isidentifier, name.strip().split("."))):
                raise ValueError(f"{name!r} is no module: write it as after `import`, such as 'transformers.trainer'")
        return names and tuple(map(str.strip, names))

    @field_validator("gpus_per_worker")
    @classmethod
    def _whole_or_fraction(cls, gpus: float | str) -> float | str:
        if isinstance(gpus, float) and gpus % 1 and not SMALLEST_FRACTION <= gpus < 1:
            raise ValueError(f"{gpus:g} must be a whole number, or a fraction from {SMALLEST_FRACTION} to 1")
        return gpus

    @field_validator("resources")
    @classmethod
    def _custom_only(cls, resources: dict[str, float]) -> dict[str, float]:
        if {"CPU", "GPU"} & resources.keys():
            raise ValueError("ask for CPUs and GPUs with cpus_per_worker and gpus_per_worker")
        return resources

    @field_validator("env")
    @classmethod
    def _variables(cls, env: dict[str, Any]) -> dict[str, Any]:
        for name, value in env.items():
            if _OWNED.fullmatch(name):
                raise ValueError(
                    f"{name} is set for each rank from its reservation, so leave it out. "
                    "To limit or order a node's GPUs, set the variable where Ray is started."
                )
            if not name or "=" in name or "\0" in name:
                raise ValueError(f"{name!r} cannot be the name of a variable")
            if not (isinstance(value, str | int | float | os.PathLike) or is_secret(value)):
                raise ValueError(f"{name} is a {type(value).__name__}: give text, a number or a Secret")
        return env

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.most_workers - self.most_workers % (self.workers_per_node or 1) < self.least_workers:
            raise ValueError(
                f"nodes get equal shares, so workers={self.workers} must be a multiple of "
                f"workers_per_node={self.workers_per_node}"
            )
        if self.gpus_per_worker == 0 and self.backend == "nccl":
            raise ValueError("NCCL needs GPUs: leave backend out, or raise gpus_per_worker")
        return self

    @property
    def least_workers(self) -> int:
        return self.workers[0] if isinstance(self.workers, tuple) else self.workers

    @property
    def most_workers(self) -> int:
        return self.workers[1] if isinstance(self.workers, tuple) else self.workers

    def identity(self) -> str:
        """Returns the options that change what is trained, for cache keys and checkpoint folders."""
        identity = repr((self.workers, sorted(self.identifying_env().items())))
        identity += "" if self.cwd is None else f" in {self.cwd}"
        return f"{identity} from {self.resume_from.rpartition('/')[2]}" if self.resume_from else identity

    def identifying_env(self) -> dict[str, str]:
        """Returns all variables but the credentials, since a new token makes no other training.

        A value that may be a secret is hashed.
        """
        env = {name: value for name, value in self.plain_env().items() if name not in WELL_KNOWN_CREDENTIALS}
        hidden = named_as_secrets(env)
        return {
            name: hashlib.sha256(os.fsencode(value)).hexdigest() if value in hidden else value
            for name, value in env.items()
        }

    def plain_env(self) -> dict[str, str]:
        """Returns the variables whose values are not secret objects."""
        return {name: str(value) for name, value in self.env.items() if not is_secret(value)}

    def secret_env(self) -> dict[str, str]:
        """Returns the variables whose values are secret objects, with those values revealed."""
        return {
            name: str(value.get_secret_value() if hasattr(value, "get_secret_value") else value.get())
            for name, value in self.env.items()
            if is_secret(value)
        }


def is_secret(value: object) -> bool:
    """Returns whether this is a pydantic secret, or a Prefect Secret block, which holds one as `value`."""
    return hasattr(getattr(value, "value", value), "get_secret_value")
