"""What goes into a script's task, and what comes out."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint
from ..checkpoints.checkpoint import reference_to
from ..checkpoints.manager import CheckpointManager
from ..common.metrics import Value
from ..common.redaction import secrets_in
from ..errors import PayloadError
from ..protocol.assignment import SCRIPT_FOLDER
from ..task.payload import Arguments
from ..task.targets import FOLDER
from .call import Call, Source, read_source


@dataclass(frozen=True)
class ScriptResult:
    """The result of a `gpu_script` task."""

    folder: str  # the path or URL of what the script left in $PREFECT_GPUSAFE_FOLDER
    checkpoint: Checkpoint | None  # the newest, if it saved any through current_rank()


class ScriptCall(Call):
    def _read_source(self) -> Source:
        """Reads the script. As in a shell that has changed to `cwd`, it is looked for there first."""
        if (cwd := self.options.cwd) is None or str(FOLDER) in cwd:
            return read_source(self.target)
        folder = Path(cwd).expanduser()
        if not folder.is_dir():
            return Source(problem=PayloadError(f"The script's cwd {cwd!r} is no folder in {os.getcwd()}."))
        if self.target.module:
            return Source()
        within = folder / (self.target.file or "")
        return read_source(replace(self.target, file=str(within)) if within.is_file() else self.target)

    def result(self, packed: bytes, checkpoints: CheckpointManager) -> ScriptResult:
        newest = next(map(reference_to, checkpoints.kept()), None)
        return ScriptResult(f"{checkpoints.folder}/{SCRIPT_FOLDER}", newest)

    def plain_arguments(self, arguments: Arguments) -> dict[str, Value]:
        return {}  # the words of an argv have no names by which a secret could be told

    def secrets(self, arguments: Arguments) -> tuple[str, ...]:
        return tuple(secrets_in(arguments[0]))

    def labels(self, args: tuple[Any, ...]) -> list[str]:
        return [str(number) for number in range(1, len(args) + 1)]

    def _for_ranks(self, arguments: Arguments) -> Arguments:
        """Turns each argument into text, except a Checkpoint, which the rank turns into a local path."""
        args, kwargs = arguments
        if kwargs:
            name = next(iter(kwargs))
            raise PayloadError(f'A script takes its argv by position. Write "--{name}", value instead of {name}=value.')
        words = [word for value in args for word in (value if isinstance(value, list | tuple) else [value])]
        for word in words:
            if not isinstance(word, str | int | float | os.PathLike | Checkpoint):
                raise PayloadError(
                    f"A {type(word).__name__} cannot be a script's argument. Give text, a number, a path or a "
                    "Checkpoint. Secrets go in env."
                )
        return tuple(word if isinstance(word, Checkpoint) else str(word) for word in words), {}
