"""Bounds the output of all of a task run's ranks together. It has no effects, and is told the time."""

import logging
import re
from collections import defaultdict, deque

from ..rate import Bucket

_LEVEL = re.compile(r"\b(CRITICAL|ERROR|WARNING)\b|\w(Warning): ")
_ERROR = re.compile(r"\b(CRITICAL|ERROR|FATAL)\b|^Traceback |^[\w.]*(Error|Exception)\b")

LINE_CHARACTERS = 400  # a longer line counts as several
BURST_LINES, LINES_PER_SECOND = 1000, 10
BURST_ERRORS, ERRORS_PER_SECOND = 200, 1
LAST_LINES, LAST_LINES_OF_RANK = 200, 20
NOTICE_SECONDS = 60

Line = tuple[int, str]  # a logging level, and the text


class OutputLimit:
    def __init__(self, logs_command: str | None = None) -> None:
        self._remedy = f"This shows all lines: {logs_command}" if logs_command else "Print less, or on one rank only."
        self._lines, self._errors = Bucket(BURST_LINES, LINES_PER_SECOND), Bucket(BURST_ERRORS, ERRORS_PER_SECOND)
        self._last: defaultdict[int, deque[str | None]] = defaultdict(lambda: deque(maxlen=LAST_LINES_OF_RANK))
        self._dropped, self._notice_due = 0, 0.0

    def add(self, rank: int, text: str, now: float, *, backed_up: bool = False) -> list[Line]:
        """What to log now. While the log is `backed_up`, only errors get through."""
        cost = max(1, len(text) / LINE_CHARACTERS)
        passes = not backed_up and self._lines.take(cost, now)
        passes = passes or bool(_ERROR.search(text, 0, 120) and self._errors.take(cost, now))
        self._last[rank].append(None if passes else text)
        self._dropped += not passes
        lines = [(_level_of(text), f"[rank {rank}] {text}")] if passes else []
        if self._dropped and now >= self._notice_due:
            self._notice_due = now + NOTICE_SECONDS
            lines.append(self._notice())
        return lines

    def end_attempt(self) -> list[Line]:
        """Those of each rank's last lines that were dropped, in one record for each rank."""
        last = {rank: kept for rank, lines in sorted(self._last.items()) if (kept := list(filter(None, lines)))}
        self._last.clear()
        each = max(1, LAST_LINES // max(1, len(last)))
        lines = [self._notice()] if self._dropped else []
        for rank, kept in list(last.items())[:LAST_LINES]:
            lines.append((logging.INFO, f"[rank {rank}] Its last dropped lines were:\n" + "\n".join(kept[-each:])))
        return lines

    def _notice(self) -> Line:
        dropped, self._dropped = self._dropped, 0
        return logging.WARNING, (
            f"The ranks print faster than the log takes ({LINES_PER_SECOND} lines a second), so lines are dropped: "
            f"{dropped:,} since the last notice. {self._remedy}"
        )


def _level_of(line: str) -> int:
    found = _LEVEL.search(line, 0, 120)
    return logging.getLevelNamesMapping()[(found[1] or found[2]).upper()] if found else logging.INFO
