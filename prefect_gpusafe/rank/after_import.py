"""Steps in when the user's code imports a module, so that variables which it sets first still count."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

Surrounding = Callable[[], contextlib.AbstractContextManager[None]]


def after_import(name: str, callback: Callable[[], None]) -> None:
    @contextlib.contextmanager
    def calling_back() -> Iterator[None]:
        yield
        callback()

    if name in sys.modules:
        callback()
    else:
        around_import([name], calling_back)


def around_import(names: Collection[str], surrounding: Surrounding) -> None:
    """Each of these modules runs within the context manager, when it is first imported."""
    if names:
        sys.meta_path.insert(0, _Finder(set(names), surrounding))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, names: set[str], surrounding: Surrounding) -> None:
        self._names, self._surrounding = names, surrounding

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._names:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]  # another of these may come before it
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_surrounded(module: types.ModuleType) -> None:
                with self._surrounding():
                    load(module)
                    self._forget(name)

            loader.exec_module = load_surrounded
        return spec

    def _forget(self, name: str) -> None:
        self._names.discard(name)
        if not self._names and self in sys.meta_path:
            sys.meta_path.remove(self)
