"""What the callbacks share: one fit's line of checkpoints, and hooks into a framework's loop."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from ..checkpoints import Checkpoint
from ..checkpoints.writing import files_in
from ..errors import PayloadError
from ..rank.adopting import copy_own_share, gather
from ..rank.context import Rank, current_rank

T = TypeVar("T")

OWN_FOLDER = "gpusafe"  # within a checkpoint, for what the framework does not save

_meant_for: dict[Path, int] = {}  # the line for which `resume_folder` gave each folder


def resume_folder(telltale: str) -> Path | None:
    """For the next fit. The first also takes a checkpoint from outside any fit, if it has the file `telltale`."""
    lines = current_rank()._saver.lines
    line = lines.fits + 1
    last = lines.newest(line) or (lines.newest(0) if line == 1 else None)
    folder = last.path if last else None
    if not (folder and (folder / telltale).exists()):
        return None
    _meant_for[folder] = line
    return folder


class Fit:
    """One call of a framework's `fit` or `train`."""

    def __init__(self, me: Rank, resumed_folder: Path | None) -> None:
        self._me, self._saver = me, me._saver
        self._line = self._saver.lines.begin_fit()
        if resumed_folder and _meant_for.get(resumed_folder, self._line) != self._line:
            raise PayloadError(
                f"Fit {self._line} of this task was given the checkpoint of fit {_meant_for[resumed_folder]}, and "
                "would train nothing. Call resume_path() anew just before each fit."
            )

    @property
    def newest(self) -> Checkpoint | None:
        return self._saver.lines.newest(self._line)

    def poll(self) -> tuple[bool, bool]:
        """Between two steps: whether to stop, and whether a save is asked for."""
        stop = self._me._channel.poll()
        return stop, self._me._channel.take("save") or stop

    def must_finish(self) -> bool:
        """Before the first step: whether the ranks had been asked to finish already."""
        return self._me._channel.is_due("finish")

    def exit_if_interrupted(self) -> None:
        """After the last save. The lines behind the fit must not see a half-trained model."""
        if self._me._channel.is_due("interrupt"):
            raise SystemExit("Interrupted, after a last checkpoint.")

    def exit_if_sigterm_came(self) -> None:
        """Collective, where a fit ends early. A handler may be what ended it, so this must not count as the end."""
        if any(self.gather(self._me._channel.preempted)):
            raise SystemExit("Interrupted.")

    def gather(self, value: T) -> list[T]:
        return gather(value, self._me.world_size)

    def private_name(self) -> str:
        """For a temporary folder that all ranks share."""
        return f"saving-{self._saver.token}"

    def save(self, step: int, metrics: Mapping[str, Any]) -> AbstractContextManager[Path]:
        return self._saver.save(step, True, metrics, self._line)

    def copy_in(self, source: Path, folder: Path, *, skip: tuple[str, ...] = ()) -> None:
        """Collective, within `save`."""
        copy_own_share(source, folder, self._me.rank, self._me.world_size, self._me._began, skip=skip)

    def copy_out(self, source: Path, folder: Path, *, skip: tuple[str, ...] = ()) -> None:
        """Collective. Puts a checkpoint's files on each node, whether or not the nodes share `folder`."""
        for name, file in files_in(source).items() if self._me.local_rank == 0 else ():
            if not name.startswith(skip):
                draft = folder / f"{name}.draft-{self._me.rank}"
                draft.parent.mkdir(parents=True, exist_ok=True)
                os.replace(shutil.copyfile(file, draft), folder / name)
        self.gather(None)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object for a while."""
    own = vars(owner).copy()
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)


def hooked(
    owner: object, method: str, *, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
) -> AbstractContextManager[None]:
    """For the moments at which a framework calls no callback."""
    original = getattr(owner, method)

    def with_hooks(*args: Any, **kwargs: Any) -> Any:
        before()
        result = original(*args, **kwargs)
        after()
        return result

    return replaced(owner, method, with_hooks)
