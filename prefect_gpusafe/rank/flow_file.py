"""Lets a rank import a file that also defines a flow, without becoming a Prefect process."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from ..messages import Job
from ..targets import Target, missing_guard
from .after_import import after_import, around_import

_STARTERS = (
    ("prefect.flows", "Flow", ("__call__", "serve", "deploy")),
    ("prefect.task_runners", "TaskRunner", ("__enter__",)),  # as a GPU task that is called outside a flow does
)


@contextlib.contextmanager
def no_flow_may_start(target: Target) -> Iterator[None]:
    """A flow that started on import would start more ranks, without end."""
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
    root = logging.getLogger()

    def undo_prefects_setup() -> None:
        root.handlers = [one for one in root.handlers if not type(one).__module__.startswith("prefect.")]
        root.setLevel(logging.INFO)

    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    root.setLevel(logging.INFO)
    after_import("prefect.main", undo_prefects_setup)
