"""What the package's own code shares within one rank. The user's code sees only `Rank`."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..common.redaction import Redactor, inherited_secrets
from ..errors import StorageError
from ..protocol.assignment import Assignment
from ..protocol.messages import ResumeDiffers
from .channel import Channel
from .fit_ids import FitIds
from .known_checkpoints import KnownCheckpoints
from .peers import Peers
from .reports import Readbacks
from .saving import Saver


class RankContext:
    def __init__(self, assignment: Assignment, channel: Channel) -> None:
        job, attempt = assignment.job, assignment.attempt
        self.assignment, self.channel = assignment, channel
        self.rank, self.world_size = assignment.info.rank, assignment.info.world_size
        self.folder = job.checkpoint_folder
        self.began = time.time()  # this attempt, on this node
        self.code: Path | None = None  # the target's file
        self.on_report: Callable[[Mapping[Any, Any]], None] | None = None  # A loop hears of its steps' metrics.
        self.redact = Redactor(os.environ[name] for name in assignment.secret_variables)
        self.redact.add(inherited_secrets(dict(os.environ)))
        self.readbacks = Readbacks()
        # These are for the training's thread. Any other thread needs its own.
        self.peers = Peers(self.rank, self.world_size, job.options.collective_timeout_seconds, channel)
        self.known = KnownCheckpoints(channel, job, attempt.offered)
        self.fit_ids = FitIds(self.known, self.peers, job.target)
        self.saver = Saver(assignment, channel, self.known, self.fit_ids.labels, self.redact)
        if attempt.nan.recheck_until:
            fit_id, step = attempt.nan.recheck_until
            channel.defers_finish = not (fit_id in attempt.offered and attempt.offered[fit_id].progress >= step)

    def note_difference(self, step: int, parts: tuple[str, ...], text: str) -> None:
        """Reports evidence that the training differs from an undisturbed one, and raises if `on_difference` says so."""
        self.channel.send(ResumeDiffers(self.rank, step, parts, text, "wrong"))
        if self.assignment.job.options.on_difference == "fail":
            self.channel.refuse(StorageError(f'{text} With on_difference="continue", the task goes on all the same.'))
