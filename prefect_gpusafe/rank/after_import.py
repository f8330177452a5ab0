"""Calls back once the user's code has imported a module, so that variables which it sets first still count."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any


def after_import(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]  # another of these may come before it
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_call_back(module: types.ModuleType) -> None:
                load(module)
                sys.meta_path.remove(self)
                self._callback()

            loader.exec_module = load_and_call_back
        return spec
