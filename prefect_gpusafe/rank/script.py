"""Runs an unmodified torchrun script as `python` would, in a rank that has not imported torch."""

import importlib.abc
import importlib.machinery
import os
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint
from ..targets import ScriptTarget


def run_as_main(target: ScriptTarget, arguments: tuple[Any, ...]) -> None:
    argv = [str(value.path if isinstance(value, Checkpoint) else value) for value in arguments]
    if target.module:
        sys.path.insert(0, os.getcwd())
        sys.argv = ["-m", *argv]
        runpy.run_module(target.module, run_name="__main__", alter_sys=True)
        return
    file = str(target.locate())
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    sys.argv = [target.file or file, *argv]
    # runpy.run_path would put the old __main__ back before the script's threads and exit handlers end.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, main.__loader__ = file, importlib.machinery.SourceFileLoader("__main__", file)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


class AfterTorch(importlib.abc.MetaPathFinder):
    """Calls back once the script has imported torch, so that variables which it sets first still count."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def install(self) -> None:
        if "torch" in sys.modules:
            self._callback()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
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
