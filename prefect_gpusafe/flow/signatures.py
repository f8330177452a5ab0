"""What a type checker knows of a GPU task's call, `submit` and `map`.

Python's types cannot say "each argument, or a future of it". So a call that has a future among its first two arguments,
or has `wait_for` or `return_state`, keeps only the type of its result. `map` checks its first two arguments.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from prefect import Task
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture, PrefectFutureList
from prefect.utilities.annotations import unmapped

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


class GPUFutureList(PrefectFutureList[R]):
    """Only a type. `map` gives Prefect's own list, which holds a `GPUFuture` for each call."""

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
