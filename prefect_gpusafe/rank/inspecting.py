"""What a rank shows when a person looks into it: the stacks of its threads, and a profile of its next steps."""

import itertools
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common import torch_private
from ..common.host import process_scratch
from ..protocol.messages import Event, Profile, Profiled, TraceWritten
from ..task.targets import INTERNAL_FILES

_BEFORE_USERS_CODE = (*INTERNAL_FILES, runpy.__file__)


def stacks_of_threads() -> dict[str, str]:
    """Returns each thread's stack by its name, except for this package's own threads. No thread is interrupted."""
    frames = sys._current_frames()
    stacks: dict[str, str] = {}
    for thread in threading.enumerate():
        if thread.ident in frames and not thread.name.startswith("gpusafe-"):
            stack = traceback.extract_stack(frames[thread.ident])
            users = list(itertools.dropwhile(lambda frame: frame.filename.startswith(_BEFORE_USERS_CODE), stack))
            name = f"{thread.name} ({len(stacks)})" if thread.name in stacks else thread.name
            stacks[name] = "".join(traceback.format_list(users or stack)).rstrip()
    return stacks


class Profiler:
    """Runs torch's profiler from one step to a later one. An error goes to the person who asked, and to nobody else.

    A fit tells its steps. Outside one, an optimizer's steps count, or without any, the reports.
    """

    def __init__(self, rank: int, send: Callable[[Event], None]) -> None:
        self._rank, self._send = rank, send
        self._wanted: Profile | None = None
        self._recording: Any = None  # torch's profiler
        self._source: object = None  # Only the steps from this source count.
        self._steps = 0
        self._follows_optimizers = False

    def request(self, command: Profile, *, is_in_fit: bool) -> None:
        """The channel's thread calls this."""
        if self._recording:
            self._refuse(command, "The rank is already recording a profile. Wait until that is done.")
        elif not (optimizers := sys.modules.get("torch.optim.optimizer")):
            self._refuse(command, "The rank has not imported torch yet.")
        else:
            self._wanted = command
            # The training's thread may be going through other hooks, so these are never changed.
            if not (is_in_fit or self._follows_optimizers or torch_private.has_global_step_hooks()):
                self._follows_optimizers = True
                optimizers.register_optimizer_step_post_hook(self._after_optimizer_step)

    def note_step(self, source: object) -> None:
        """The source is "fit", "report" or an optimizer's id."""
        if not self._wanted or threading.current_thread() is not threading.main_thread():
            return
        if not self._recording:
            self._source, self._steps = source, 0
            self._start(self._wanted)
        elif source == self._source:
            self._steps += 1
            if self._steps >= self._wanted.steps:
                self.finish()
        elif source == "fit" or (self._source == "report" and source != "report"):
            self._source = source

    def finish(self) -> None:
        """Stops the recording and writes the trace, also where the steps have run out early."""
        command, recording = self._wanted, self._recording
        if not (command and recording) or threading.current_thread() is not threading.main_thread():
            return
        try:
            recording.stop()
            recording.export_chrome_trace(str(file := Path(process_scratch(), f"trace-{command.request}.json")))
            self._send(TraceWritten(self._rank, command.request, file, self._steps))
        except Exception as error:
            self._refuse(command, f"torch's profiler failed: {error!r}")
        self._wanted = self._recording = None

    def _start(self, command: Profile) -> None:
        torch = sys.modules["torch"]
        try:
            if torch_private.is_profiling():
                raise RuntimeError("the training runs a profiler of its own, and torch allows only one")
            kinds = torch.profiler.ProfilerActivity
            on_gpu = torch.cuda.is_initialized() and kinds.CUDA in torch.profiler.supported_activities()
            recording = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU])
            recording.start()
            self._recording = recording
        except Exception as error:
            self._wanted = None
            self._refuse(command, f"torch's profiler did not start: {error}.")

    def _after_optimizer_step(self, optimizer: object, *_: object) -> None:
        if not sys.modules["torch"].compiler.is_compiling():
            self.note_step(id(optimizer))

    def _refuse(self, command: Profile, problem: str) -> None:
        self._send(Profiled(self._rank, command.request, problem=problem))
