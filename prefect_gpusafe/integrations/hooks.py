"""Hooks into a framework's objects, for the moments at which it calls no callback."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object for a while, even one that a DataLoader would not let change."""
    before = vars(owner).copy()
    object.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            object.__setattr__(owner, name, before[name])
        else:
            object.__delattr__(owner, name)


def hooked(
    owner: object, method: str, *, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
) -> AbstractContextManager[None]:
    """Runs code before or after a method."""
    original = getattr(owner, method)

    def with_hooks(*args: Any, **kwargs: Any) -> Any:
        before()
        result = original(*args, **kwargs)
        after()
        return result

    return replaced(owner, method, with_hooks)


def tapped(
    owner: object, method: str, tap: Callable[[Any], object], *, argument: bool = False
) -> AbstractContextManager[None]:
    """Shows `tap` what a method returns, or with `argument`, the first thing that it is given."""
    original = getattr(owner, method)

    def with_tap(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        tap(args[0] if argument else result)
        return result

    return replaced(owner, method, with_tap)
