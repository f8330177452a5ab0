"""What goes into a script's task, and what comes out."""

import os
from dataclasses import dataclass
from typing import Any

from ..checkpoints import Checkpoint
from ..checkpoints.checkpoint import reference_to
from ..checkpoints.manager import CheckpointManager
from ..errors import PayloadError
from ..messages import SCRIPT_FOLDER
from ..payload import Arguments
from .call import Call


@dataclass(frozen=True)
class ScriptResult:
    folder: str  # the path or URL of what the script left in $PREFECT_GPUSAFE_FOLDER
    checkpoint: Checkpoint | None  # the newest, if it saved any through current_rank()


class ScriptCall(Call):
    def result(self, packed: bytes, checkpoints: CheckpointManager) -> ScriptResult:
        newest = next(map(reference_to, checkpoints.kept()), None)
        return ScriptResult(f"{checkpoints.folder}/{SCRIPT_FOLDER}", newest)

    def labels(self, args: tuple[Any, ...]) -> list[str]:
        return [str(number) for number in range(1, len(args) + 1)]

    def _for_ranks(self, arguments: Arguments) -> Arguments:
        """Text for each argument, but for a Checkpoint, which the rank turns into a local path."""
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
