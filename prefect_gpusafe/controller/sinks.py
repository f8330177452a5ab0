"""The sinks that need no Prefect, and the limit on what the ranks may print to the log.

A sink is called with every event, in the controller's thread.
"""

import logging
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from ..checkpoints.manager import CheckpointManager
from ..common.bounded import Bucket
from ..protocol import messages
from ..protocol.messages import Event
from . import events

_LEVEL = re.compile(r"\b(CRITICAL|ERROR|WARNING)\b|\w(Warning): ")
_ERROR = re.compile(r"\b(CRITICAL|ERROR|FATAL)\b|^Traceback |^[\w.]*(Error|Exception)\b")

LINE_CHARACTERS = 400  # a longer line counts as several
BURST_LINES, LINES_PER_SECOND = 1000, 10
BURST_ERRORS, ERRORS_PER_SECOND = 200, 1
LAST_LINES, LAST_LINES_OF_RANK = 200, 20
NOTICE_SECONDS = BAR_SECONDS = 60

Line = tuple[int, str]  # a logging level, and the text


class OutputLimit:
    def __init__(self, logs_command: str | None = None) -> None:
        self._remedy = f"This shows all lines: {logs_command}" if logs_command else "Print less, or on one rank only."
        self._lines, self._errors = Bucket(BURST_LINES, LINES_PER_SECOND), Bucket(BURST_ERRORS, ERRORS_PER_SECOND)
        self._last: defaultdict[int, deque[str | None]] = defaultdict(lambda: deque(maxlen=LAST_LINES_OF_RANK))
        self._dropped, self._notice_due = 0, 0.0
        self._bars = Bucket(1, 1 / BAR_SECONDS)

    def add(self, rank: int, text: str, now: float, *, backed_up: bool = False) -> list[Line]:
        """Returns what to log now. While the log is `backed_up`, only errors get through."""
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

    def takes_a_bar(self, now: float) -> bool:
        return self._bars.take(1, now)

    def end_attempt(self) -> list[Line]:
        """Returns one record for each rank, with those of its last lines that were dropped."""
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
    found = None if line.startswith(("INFO:", "DEBUG:")) else _LEVEL.search(line, 0, 120)
    return logging.getLevelNamesMapping()[(found[1] or found[2]).upper()] if found else logging.INFO


class LogSink:
    def __init__(
        self,
        logger: logging.Logger | logging.LoggerAdapter[Any],
        backed_up: Callable[[], bool] = lambda: False,
        logs_command: str | None = None,
    ) -> None:
        """`backed_up` says whether too many records are still on their way."""
        self._logger, self._backed_up, self._output = logger, backed_up, OutputLimit(logs_command)
        self._notices: set[object] = set()

    def __call__(self, event: Event) -> None:
        log = self._logger
        match event:
            case messages.Output(rank, text, is_bar) if not is_bar or self._output.takes_a_bar(time.monotonic()):
                for level, line in self._output.add(rank, text, time.monotonic(), backed_up=self._backed_up()):
                    log.log(level, "%s", line)
            case events.AttemptEnded():
                for level, line in self._output.end_attempt():
                    log.log(level, "%s", line)
                if event.failed_save:
                    log.error("The last save may have failed. %s", event.failed_save)
            case messages.Ready(safe_to_fork=False):
                log.info("Python, torch or preload starts CUDA or a thread: ranks start afresh each time.")
            case events.DeviceKindChosen(on_gpu=True):
                log.info("The cluster has GPUs: each rank gets one.")
            case events.DeviceKindChosen(on_gpu=False):
                log.info("The cluster has no GPU: training on CPU.")
            case events.Waiting(reason):
                log.info("Waiting for %s.", reason)
            case events.GpuPassedOver(node, gpu, fault):
                log.info("Passing over GPU %s of %s: %s", gpu, node, fault)
            case events.Moving(reason):
                log.warning("%s, so the gang moves.", reason)
            case events.SlowRank(rank, percent, cause):
                why = f"Likely cause: {cause}." if cause else "Compare its data, its GPU and its host with the others'."
                log.warning("Rank %d is %d%% slower than the others, which wait for it. %s", rank, percent, why)
            case events.Resized(before, after):
                log.info("The gang %s from %d ranks to %d.", "grows" if after > before else "shrinks", before, after)
            case messages.Notice(_, text) if (topic := text.partition(":")[0]) not in self._notices:
                self._notices.add(topic)
                log.log(logging.WARNING if event.is_warning else logging.INFO, "%s", text)
            case events.Asking(action, reason):
                log.info("%s, so the ranks are asked to %s.", reason, "save" if action == "save" else "save and stop")
            case events.NotListening():
                log.warning(
                    "The ranks are in no loop or fit, and have not called should_stop(), so they go on for now."
                )
            case events.ResumeAgrees(step):
                log.info("The resumed run has done step %d again, and it agrees with its first run.", step)
            case messages.ResumeDiffers(verdict="wrong" | "harmless") if event.parts not in self._notices:
                self._notices.add(event.parts)
                log.log(logging.WARNING if event.verdict == "wrong" else logging.INFO, "%s", event.text)
            case messages.Reused():
                log.info("The training under this checkpoint_key had finished, so the task gives that model again.")
            case events.Restarting(cause, weights_are_not_finite=True):
                log.warning("%s Restarting, which uses no retry.", cause)
            case events.Restarting(cause, None):
                log.info("%s Restarting, which uses no retry.", cause.partition("\n")[0])
            case events.Restarting(cause, preemptions, limit):
                log.warning("%s Restarting after preemption %d of %d.", cause.partition("\n")[0], preemptions, limit)


class RehearsalLogSink(LogSink):
    """A rehearsal's restarts are planned, and its own comparison sees more than that of redone steps."""

    def __call__(self, event: Event) -> None:
        if not isinstance(event, events.Restarting | events.Moving | events.ResumeAgrees | messages.ResumeDiffers):
            super().__call__(event)


class ResumeLogSink:
    """Says which checkpoint an attempt was offered, and whether the user's code opened it."""

    def __init__(self, logger: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        self._logger = logger
        self._attempt = 0
        self._unopened: int | None = None  # the step of the offered checkpoint
        self._offered_uri = ""
        self._opened: set[int] = set()

    def __call__(self, event: Event) -> None:
        match event:
            case events.Launching(number, offered):
                self._attempt, self._unopened, self._opened = number, offered.step if offered else None, set()
                if offered:
                    self._offered_uri = offered.uri
                    self._logger.info("Attempt %d is offered the checkpoint of step %d.", number, offered.step)
                elif event.has_resume_args:
                    self._logger.info("Attempt %d gets the resume_args, to go on from the script's own files.", number)
                else:
                    self._logger.info("Attempt %d starts with no checkpoint to resume.", number)
            case messages.Resumed(_, step) if step not in self._opened:
                self._logger.info("Attempt %d starts from the checkpoint of step %d.", self._attempt, step)
                self._unopened = None
                self._opened.add(step)
            case messages.Saved(marker) if marker.part.uri == self._offered_uri:
                pass  # the last attempt's snapshot has reached the storage
            case messages.Saved() | events.AttemptEnded("succeeded") if self._unopened is not None:
                self._logger.warning(
                    "Attempt %d did not open the checkpoint of step %d, so that work was not used. To go on from "
                    "it, load it from current_rank().latest_checkpoint().path.",
                    self._attempt,
                    self._unopened,
                )
                self._unopened = None


class CheckpointSink:
    def __init__(self, checkpoints: CheckpointManager) -> None:
        self._checkpoints = checkpoints

    def __call__(self, event: Event) -> None:
        if isinstance(event, messages.Saved):
            self._checkpoints.record(event.marker)
        elif isinstance(event, messages.PositionSaved):
            self._checkpoints.record_position(event.part)
        elif isinstance(event, messages.Dropped):
            self._checkpoints.record_dropped(event.part, event.names)
