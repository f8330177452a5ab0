"""Turns a rank's raw output into log lines, in the launcher, with bounded memory and at a bounded rate."""

import re
from collections import deque

from ..common.bounded import Bucket
from ..common.redaction import Redactor
from ..common.text import printable
from ..protocol import watchdog

LINE_BYTES = 8000
BURST_CHARACTERS = 500_000
CHARACTERS_PER_SECOND = 10_000
LEAST_LINE_COST = 100
BAR_SECONDS = 10
TAIL_LINES = 20
VERDICT_LINES = 4

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00\x08]")
# NCCL's watchdog follows these with backtraces of any length, and the blame rests on them.
_VERDICT = re.compile(rf"{watchdog.GAVE_UP.pattern}|nccl[A-Z]\w+: ")
_FRAME = re.compile(r'frame #\d+: |  Binary file "')
_NOISE = "[c10d] The hostname of the client socket cannot be retrieved"  # torch wanted it only for a debug line
# tqdm's "45%|##  | 9/20" and "[00:03<00:04, 2.9it/s]", for bars that are printed on new lines
_BAR = re.compile(r"\d%\|[^|a-zA-Z]*\||\[[\d:]+:\d\d(<[\d:?]+)?, *[\d.?]+ ?(\w+/s|s/\w+)[],]")


class Log:
    """The lines of one rank. `take` hands over those that the rate limit let through, and `take_all` every one."""

    def __init__(self, redact: Redactor, now: float) -> None:
        self.redact = redact
        self._lines: list[str] = []
        self._all_lines: list[str] = []
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._verdicts: list[str] = []
        self._bucket = Bucket(BURST_CHARACTERS, CHARACTERS_PER_SECOND, time=now)
        self._dropped = 0
        self._bar, self._bar_due = "", now
        self._notice_due = now

    def add(self, raw: bytes, *, redrawn: bool = False, cut: int = 0) -> None:
        """`cut` is the number of bytes that followed, and were not kept."""
        text = _ESCAPES.sub("", raw.decode(errors="replace")).rstrip()
        if _NOISE in text:
            return
        text = printable(self.redact(text, limit=3 * len(text)))
        if cut:  # The cut may have split a secret, whose first part no longer matches.
            text = f"{text[: max(0, len(text) - self.redact.longest)]} [about {cut:,} more bytes dropped]"
        if not redrawn:
            self._all_lines.append(f"{text}\n")
        if not text:
            return
        if redrawn or _BAR.search(text):
            self._bar = text
            return
        if _VERDICT.search(text) and len(self._verdicts) < VERDICT_LINES:
            self._verdicts.append(text)
        if not _FRAME.match(text):
            self._tail.append(text)
        if self._bucket.take(max(len(text), LEAST_LINE_COST)):
            self._lines.append(text)
        else:
            self._dropped += 1

    def tail(self) -> str:
        return "\n".join([*(line for line in self._verdicts if line not in self._tail), *self._tail])

    def take_all(self) -> str:
        lines, self._all_lines = self._all_lines, []
        return "".join(lines)

    def take_bar(self, now: float, *, final: bool = False) -> str:
        if not (self._bar and (final or now >= self._bar_due)):
            return ""
        bar, self._bar, self._bar_due = self._bar, "", now + BAR_SECONDS
        return bar

    def take(self, now: float, *, final: bool = False) -> list[str]:
        self._bucket.refill(now)
        lines, self._lines = self._lines, []
        if self._dropped and (final or now >= self._notice_due):
            lines.append(f"WARNING: {self._dropped:,} lines of output came too fast, and were dropped.")
            if final and self._tail:
                lines.append(f"The last lines were:\n{self.tail()}")
            self._dropped, self._notice_due = 0, now + BAR_SECONDS
        return lines


class Stream:
    """Splits one of a rank's two streams into lines for its Log."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._partial = b""
        self._cut = 0

    def feed(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for line in lines:
            self._extend(line)
            self._end_line()
        self._extend(rest)

    def finish(self) -> None:
        if self._partial:
            self._end_line()

    def _end_line(self) -> None:
        self._log.add(self._partial, cut=self._cut)
        self._partial, self._cut = b"", 0

    def _extend(self, data: bytes) -> None:
        if self._cut and b"\r" not in data:
            self._cut += len(data)
            return
        line = self._partial + data
        # As on a terminal, text after a carriage return replaces what stood before it.
        if (start := line.rstrip(b"\r").rfind(b"\r")) >= 0:
            if len(drawn := line[:start].rpartition(b"\r")[2]) < LINE_BYTES:
                self._log.add(drawn, redrawn=True)
            line = line[start + 1 :]
        room = LINE_BYTES + self._log.redact.longest
        self._partial, self._cut = line[:room], max(0, len(line) - room)
