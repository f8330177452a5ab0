"""Loads the user's code in a rank: a function's file, which may also define a flow, or a script.

It can also step in when that code imports a module, so that variables which the code sets first still count.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import logging
import os
import runpy
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from ..checkpoints import Checkpoint
from ..common import torch_private
from ..errors import PayloadError
from ..protocol.assignment import Job
from ..task.targets import ScriptTarget, Target, missing_guard, with_folder

Surrounding = Callable[[], contextlib.AbstractContextManager[None]]

warn: Callable[[str], None] = warnings.warn  # A rank's own process sends it to the task's log instead.

_NOT_USERS = ("<", sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), f"{Path(__file__).parents[1]}/")
_STARTERS = (
    ("prefect.flows", "Flow", ("__call__", "serve", "deploy")),
    ("prefect.task_runners", "TaskRunner", ("__enter__",)),  # A GPU task that is called outside a flow enters a runner.
)


def is_users_file(file: str) -> bool:
    """Returns whether a module's file is neither Python's, nor an installed package's, nor this package's."""
    return not (file.startswith(_NOT_USERS) or "-packages/" in file)


def after_import(name: str, callback: Callable[[], None]) -> None:
    @contextlib.contextmanager
    def calling_back() -> Iterator[None]:
        yield
        callback()

    if name in sys.modules:
        callback()
    else:
        around_import([name], calling_back)


def patch_after_import(name: str, patch: Callable[[], object], harm: str) -> None:
    """Applies an optional patch once its module is imported. If torch has moved the target, it only warns."""

    def try_patch() -> None:
        try:
            patch()
        except torch_private.Moved as moved:
            warn(f"{harm} {moved}")

    after_import(name, try_patch)


def around_import(names: Collection[str], surrounding: Surrounding) -> None:
    """Runs each of these modules within the context manager, when it is first imported."""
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


@contextlib.contextmanager
def no_flow_may_start(target: Target) -> Iterator[None]:
    """Refuses a flow that starts on import, since that would start more ranks, without end."""
    importing, undo = True, contextlib.ExitStack()

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise missing_guard(target.locate())

    def block(module: str, kind: str, methods: tuple[str, ...]) -> None:
        owner = getattr(sys.modules[module], kind)
        for method in methods if importing else ():
            undo.callback(setattr, owner, method, vars(owner)[method])
            setattr(owner, method, refuse)

    with undo:
        for starter in _STARTERS:
            after_import(starter[0], functools.partial(block, *starter))
        try:
            yield
        finally:
            importing = False


def import_target(job: Job) -> Any:
    """A module that the flow has imported sees the flow's command line here too, and so parses the same values.

    Any other code sees none, since the flow's arguments were not meant for it.
    """

    @contextlib.contextmanager
    def flows_command_line() -> Iterator[None]:
        before, sys.argv = sys.argv, [sys.argv[0], *job.target.argv]
        try:
            yield
        finally:
            sys.argv = before

    sys.argv = [job.target.file or job.target.module or ""]
    around_import(job.modules_of_flow, flows_command_line)
    with flows_command_line() if job.module_in_flow else contextlib.nullcontext():
        return job.target.import_module()


def show_logging() -> None:
    """Lets INFO records out without a root handler, which would turn the user's basicConfig off."""
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    logging.getLogger().setLevel(logging.INFO)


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
