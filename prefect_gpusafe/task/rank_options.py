"""The options of a GPU task that its nodes and ranks need. Those import no pydantic, so `TaskOptions` checks these."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal


class _Constraints:
    """Does for a number what pydantic's `Field` does."""

    def __init__(self, **constraints: object) -> None:
        self._constraints = constraints

    def __get_pydantic_core_schema__(self, source: type, schema_of: Callable[[type], Any]) -> Any:
        return schema_of(source) | self._constraints


Count = Annotated[int, _Constraints(gt=0)]
Seconds = Annotated[float, _Constraints(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, _Constraints(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True)
class RankOptions:
    workers: Count | tuple[Count, Count] = 1
    preload: tuple[str, ...] | None = None  # The launcher imports these modules after torch.
    backend: str | None = "auto"
    collective_timeout_seconds: Seconds = 3600
    grace_seconds: Amount = 30
    save_every_seconds: Seconds | None = 300
    integration: Literal["huggingface", "lightning"] | None = None
    on_difference: Literal["fail", "continue"] = "fail"
    results: Literal["first", "all"] = "first"

    @property
    def most_elastic_workers(self) -> int:
        """The most ranks of an elastic gang, or 0 for a gang of a fixed size."""
        return self.workers[1] if isinstance(self.workers, tuple) else 0

    def for_ranks(self) -> "RankOptions":
        """Returns these options alone, without those of a subclass."""
        return RankOptions(**{option.name: getattr(self, option.name) for option in fields(RankOptions)})


OUTSIDE_A_TASK = RankOptions(backend=None, collective_timeout_seconds=1800, save_every_seconds=None)
