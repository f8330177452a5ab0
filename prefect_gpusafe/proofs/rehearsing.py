"""A rank's part in a rehearsal: it begins from the common state, is disturbed as planned, and ends after its steps."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from ..checkpoints import storage
from ..protocol.messages import Returned
from ..protocol.step_digests import Disturbance, RehearsalPlan, StepKey
from ..rank import gpu_work

if TYPE_CHECKING:
    from ..rank.context import RankContext
    from ..rank.fit import Fit


class Rehearser:
    """A rank has one for all its fits."""

    def __init__(self, plan: RehearsalPlan, context: "RankContext") -> None:
        self._plan, self._context = plan, context
        self._updates = 0
        self._outermost: int | None = None
        self._kill_follows: int | None = None  # the next snapshot or save of this fit
        self._is_to_be_killed = False

    def begin_fit(self, fit_id: int, state: Callable[[], Any]) -> bool:
        """Returns whether it is the start of a run."""
        if self._outermost is not None:
            return False
        self._outermost = fit_id
        if self._plan.start and self._plan.seed is not None:
            self._share_start(self._plan.start, state())
        return self._plan.seed is not None

    def after_step(self, key: StepKey, fit: "Fit", *, is_update: bool) -> None:
        """Disturbs or ends the rank if the plan says so. The step's digest has been sent by then."""
        self._updates += is_update
        plan = self._plan
        if self._is_to_be_killed:  # One step is lost, as it would be at night.
            self._context.saver.commits.wait_until_done()
            self._die()
        if key == plan.last or self._updates >= plan.steps:
            self._end()
        if plan.disturbance and plan.disturbance[0] == key:
            self._disturb(plan.disturbance[1], fit)

    def note_kept(self, fit_id: int) -> None:
        self._is_to_be_killed |= self._kill_follows == fit_id

    def end_fit(self, fit_id: int) -> None:
        if fit_id == self._outermost:
            self._end()

    def _disturb(self, disturbance: Disturbance, fit: "Fit") -> None:
        if disturbance is Disturbance.PREEMPTION:
            self._context.peers.barrier()
            os.kill(os.getpid(), signal.SIGTERM)
            return
        self._kill_follows = fit.fit_id
        fit.keep_soon(in_memory=disturbance is Disturbance.KILL_AFTER_SNAPSHOT)

    def _die(self) -> None:
        self._context.peers.barrier()
        if self._context.rank == self._context.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    def _end(self) -> NoReturn:
        """Ends the process. No line of the user's code runs after that, not even a `finally`."""
        gpu_work.finish()
        self._context.saver.commits.wait_until_done()
        self._context.peers.barrier()
        self._context.channel.send(Returned(self._context.rank))
        os._exit(0)

    def _share_start(self, folder: str, state: Any) -> None:
        """Gives all runs the same first state, for code that takes its seeds from the clock or the system."""
        import torch

        from ..checkpoints.loop_files import leaves
        from ..rank.modes import default_modes
        from ..state.random_state import get_random_state, set_random_state
        from ..state.tensors import dense_parts

        name = f"start-{self._context.rank}.pt"
        file = self._context.assignment.scratch / name
        with default_modes(), self._context.channel.busy("start"):
            tensors = [part for leaf in leaves(state).values() for part in dense_parts(leaf)]
            if self._plan.writes_start:
                torch.save((tensors, get_random_state()), file)
                storage.upload(f"{folder}/{name}", file)
                return
            storage.download(folder, [name], file.parent)
            saved, random_state = torch.load(file, "cpu", mmap=True)
            for tensor, values in zip(tensors, saved, strict=True):
                tensor.copy_(values)
            set_random_state(random_state)


@functools.cache
def rehearser_of(plan: RehearsalPlan, context: "RankContext") -> Rehearser:
    return Rehearser(plan, context)
