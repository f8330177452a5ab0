"""Runs an unmodified torchrun script as `python` would, in a rank that has not imported torch."""

import importlib.machinery
import os
import runpy
import sys
import types
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint
from ..errors import PayloadError
from ..targets import ScriptTarget, with_folder


def enter_working_folder(target: ScriptTarget, cwd: str | None) -> ScriptTarget:
    """Returns the target as it is found from there."""
    if cwd is None:
        return target
    if target.file:
        target = replace(target, file=str(target.locate()))
    folder = _expanded(cwd)
    if folder != cwd:
        os.makedirs(folder, exist_ok=True)
    try:
        os.chdir(os.path.expanduser(folder))
    except OSError as error:
        raise PayloadError(f"The script's cwd cannot be entered from {os.getcwd()}: {error}") from error
    return target


def _expanded(text: str) -> str:
    return with_folder(text, os.environ["PREFECT_GPUSAFE_FOLDER"])


def run_as_main(target: ScriptTarget, arguments: tuple[Any, ...]) -> None:
    argv = [str(value.path) if isinstance(value, Checkpoint) else _expanded(str(value)) for value in arguments]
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
