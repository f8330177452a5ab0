"""What `loop.batches` returns."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LoopLoader(Generic[T]):
    """Stands in for a loader, with its length and its attributes. Each `for` over it is one pass of the loop."""

    _loader: Any
    _length: Callable[[], int]
    _new_pass: Callable[[], Iterator[T]]
    _asked: Iterator[T] | None  # the pass that `next` has begun

    def __init__(self, loader: Any, length: Callable[[], int], new_pass: Callable[[], Iterator[T]]) -> None:
        vars(self).update(_loader=loader, _length=length, _new_pass=new_pass, _asked=None)

    def __iter__(self) -> Iterator[T]:
        """Begins a pass. It keeps no reference to that, so a `break` closes the pass at once."""
        asked, vars(self)["_asked"] = self._asked, None
        return asked or self._new_pass()

    def __next__(self) -> T:
        asked = vars(self)["_asked"] = self._asked or self._new_pass()
        return next(asked)

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __repr__(self) -> str:
        return f"loop.batches({self._loader!r})"
