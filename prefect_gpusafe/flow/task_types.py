"""What a type checker knows of a GPU task: its options, its call, `submit` and `map`.

Python's types cannot say "each argument, or a future of it". So a call that has a future among its first two arguments,
or has `wait_for` or `return_state`, keeps only the type of its result. `map` checks its first two arguments.
`task/options.py` checks the options' values when the task is defined.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from prefect import Task
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture, PrefectFutureList
from prefect.tasks import TaskOptions as PrefectOptions
from prefect.utilities.annotations import unmapped

from ..checkpoints import Checkpoint
from .futures import GPUFuture

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
B = TypeVar("B")
First = TypeVar("First", contravariant=True)
Second = TypeVar("Second", contravariant=True)

if TYPE_CHECKING:
    _Future = PrefectFuture[Any]
    _Mapped: TypeAlias = Iterable[A | PrefectFuture[A]] | A | PrefectFuture[Any] | unmapped

    class _TakesOne(Protocol[First]):
        @property
        def _signature(self) -> Callable[Concatenate[First, ...], Any]: ...

    class _TakesTwo(Protocol[First, Second]):
        @property
        def _signature(self) -> Callable[Concatenate[First, Second, ...], Any]: ...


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
    on_difference: Literal["fail", "continue"]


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


class GPUFutureList(PrefectFutureList[R]):
    """The type of what `map` returns. That is Prefect's own list, which holds a `GPUFuture` for each call."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[GPUFuture[R]]: ...
        def __getitem__(self, index: int) -> GPUFuture[R]: ...  # type: ignore[override]


class TaskSignatures(Task[P, R]):
    if TYPE_CHECKING:

        @property
        def _signature(self) -> Callable[P, R]: ...  # mypy cannot take the first argument's type from P itself

        @overload  # type: ignore[override, no-overload-impl]
        def __call__(self, *args: Any, return_state: Literal[True], **kwargs: Any) -> State[R]: ...
        @overload
        def __call__(self, *args: Any, wait_for: Any, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(self, first: _Future, /, *args: Any, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, first: object, second: _Future, /, *args: Any, **kwargs: Any) -> R: ...

        @overload  # type: ignore[override, no-overload-impl]
        def submit(  # type: ignore[overload-overlap]
            self, *args: Any, return_state: Literal[True], **kwargs: Any
        ) -> State[R]: ...
        @overload
        def submit(self, *args: Any, wait_for: Any, **kwargs: Any) -> GPUFuture[R]: ...
        @overload
        def submit(self, *args: P.args, **kwargs: P.kwargs) -> GPUFuture[R]: ...
        @overload
        def submit(self, first: _Future, /, *args: Any, **kwargs: Any) -> GPUFuture[R]: ...
        @overload
        def submit(self, first: object, second: _Future, /, *args: Any, **kwargs: Any) -> GPUFuture[R]: ...

        @overload  # type: ignore[override, no-overload-impl]
        def map(self, *args: Any, return_state: Literal[True], **kwargs: Any) -> list[State[R]]: ...
        @overload
        def map(self, **kwargs: Any) -> GPUFutureList[R]: ...
        @overload
        def map(self: "_TakesOne[A]", first: _Mapped[A], /, **kwargs: Any) -> GPUFutureList[R]: ...
        @overload
        def map(
            self: "_TakesTwo[A, B]",
            first: _Mapped[A],
            second: _Mapped[B],
            /,
            *args: Any,
            **kwargs: Any,
        ) -> GPUFutureList[R]: ...
