"""Shows a rank's failure once in the log. Prefect would repeat all of it for each try, the task and the flow.

The error itself, and so the states' messages, keep the whole text.
"""

import logging
import re
from typing import Any

from ..errors import RankError

# Prefect's lines hold an error's or a state's repr, in which a line ends with a backslash and an n.
_BEYOND_FIRST_LINE = re.compile(r"(RankError(?:\(['\"]|: ).*?)\\n.*(['\"]\))")
_PREFECTS_LINES = ("Task run failed", "Finished in state", "Encountered exception during execution")


class FailureLog:
    """One for each task run."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, error: RankError, logger: logging.LoggerAdapter[Any], *, is_final: bool) -> None:
        """It leaves out the paragraphs that an earlier attempt had too."""
        first, *others = str(error).split("\n\n")
        new = [paragraph for paragraph in others if paragraph not in self._shown]
        self._shown.update(new)
        if new or "\n" in first:
            logger.log(logging.ERROR if is_final else logging.INFO, "%s", "\n\n".join([first, *new]))


def _shorten(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith(_PREFECTS_LINES):
        record.msg, record.args = _BEYOND_FIRST_LINE.sub(r"\1\2", record.getMessage()), ()
        if record.exc_info and isinstance(record.exc_info[1], RankError):
            record.exc_info = None
    return True


for _name in ("prefect.task_runs", "prefect.flow_runs"):
    logging.getLogger(_name).addFilter(_shorten)
