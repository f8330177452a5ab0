"""The loop that users hold. It knows where the training stands, and what must happen between two steps."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ...errors import GPUSafeError
from ..random_state import get_random_state
from ..saving import Saver
from ..setting import Setting
from .batches import Batches
from .checkpointer import Checkpointer, Position
from .resuming import Resume, find_resume
from .state import State
from .weighting import weighted

REPORT_SECONDS = 0.2


@contextlib.contextmanager
def resumable(parts: Mapping[str, Any], saver: Saver, setting: Setting) -> Iterator["Loop"]:
    state, line = State(parts), saver.lines.begin_fit()
    with saver.channel.saving_on_request(), contextlib.ExitStack() as stack:
        checkpointer = stack.enter_context(contextlib.closing(Checkpointer(state, saver, setting, line)))
        resume = find_resume(state, saver, setting, line)
        if resume and setting.snapshot:
            checkpointer.adopt_costs(resume.costs)
        state.watch_optimizers(stack)
        saver.channel.note_sigterm_first()
        loop = Loop(state, checkpointer, resume, saver, setting)
        yield loop
        loop._leave()


class Loop:
    """Get it from `current_rank().resumable(...)`. All ranks must use it in the same way."""

    def __init__(
        self, state: State, checkpointer: Checkpointer, resume: Resume | None, saver: Saver, setting: Setting
    ) -> None:
        self._state, self._checkpointer, self._call_id = state, checkpointer, setting.call_id
        self._most_ranks = setting.elastic[1] if setting.elastic else 0
        self._channel, self._rank, self._world_size = saver.channel, saver.rank, saver.world_size
        self._resume = resume  # until the user's code has come back to the place at which it was saved
        self._at = resume.position if resume else Position()
        self._ended = self._at.ended_by == setting.call_id
        self._at = replace(self._at, ended_by=None)
        self._iterators = 0
        self._epoch: int | None = None  # the one under way
        self._epochs = 0  # that were asked for
        self._inner = self._inner_before = 0  # the iterators within this epoch, and within the one before it
        self._in_step = self._left_early = self._trained = False
        self._stopped = self._unchecked_save = False
        self._saved: tuple[Any, ...] | None = None  # the fingerprint of the last save, until the next step
        self._metrics: Mapping[str, Any] | None = None  # of that save
        self._total: int | None = None
        self._report_due = 0.0

    @property
    def step(self) -> int:
        """The step under way, from 1. Before the first, the restored step, or 0."""
        return self._at.step

    def steps(self, count: int) -> Iterator[int]:
        """Yields 1 to `count`, starting after the restored step."""
        count = operator.index(count)
        return self._iterate(
            lambda start: ((taken, taken) for taken in range(start + 1, count + 1)), lambda start: max(0, count - start)
        )

    def batches(
        self, dataset: Any, batch_size: int, *, shuffle: bool = True, seed: int = 0, **loader_options: Any
    ) -> Iterator[Any]:
        """This rank's part of each batch of the epoch. `batch_size` counts over all ranks. Each batch is one step."""
        size, seed = operator.index(batch_size), operator.index(seed)
        batches = Batches(dataset, size, shuffle, self._rank, self._world_size, loader_options, self._most_ranks)

        def load(start: int) -> Iterator[tuple[Any, int]]:
            loaded = batches.load((seed, self._at.epoch, self._at.iterator), start)
            if self._most_ranks:
                return weighted(loaded, start, batches.split, self._state, self._channel.warn_once)
            return loaded

        return self._iterate(load, batches.count, loads_data=True)

    def epochs(self, count: int) -> Iterator[int]:
        """Yields 0 to `count` - 1, starting at the restored epoch."""
        if self._epoch is not None:
            raise GPUSafeError("loop.epochs() cannot be used within an epoch.")
        own, self._epochs = self._next_iterator(), count
        if self._is_past(own):
            return
        within = self._resume is not None and len(self._at.iterator) == 2 and self._at.iterator[:1] == own
        if within and self._stop_requested():
            within = False
        if not within:
            self._arrive()
        self._channel.training_has_begun()
        first = self._at.epoch if self._at.iterator[:1] == own else 0
        for epoch in range(first, count):
            if not self._resume:
                if self._stopped:
                    return
                self._at = Position(self.step, epoch, own)
                if not self._between_steps():
                    return
                self._saved = self._metrics = None
            self._epoch, self._inner, self._left_early = epoch, 0, False
            try:
                yield epoch
            except GeneratorExit:
                self._at = self._at if self._left_early or self._stopped else self._position()
                self._left_early = True
                raise
            finally:
                self._epoch, self._inner_before = None, self._inner
            self._arrive()
            if self._stopped or self._left_for_a_stop():
                return
            self._at, self._left_early = Position(self.step, epoch + 1, own), False
            self._trained = self._trained or not self._inner
            self._check_last_save()

    def save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """A checkpoint now. All ranks call it, last in a step or an epoch, which then counts as done."""
        if self._resume or self._ended:  # this code has run before
            return
        if self._stopped:  # what has run since the stop saw only part of an epoch
            self._checkpointer.save_again(self.step, metrics)
        else:
            self._save(self._position(), metrics)
            self._unchecked_save = self._in_step or self._position() != self._at

    def _iterate(
        self,
        load: Callable[[int], Iterator[tuple[Any, int]]],
        count: Callable[[int], int | None],
        *,
        loads_data: bool = False,
    ) -> Generator[Any]:
        """`load` and `count` are told how much has been taken. `load` yields each item with that number after it."""
        if self._in_step:
            raise GPUSafeError("loop.steps() and loop.batches() cannot be used within a step. Use a DataLoader there.")
        own = self._next_iterator()
        if self._is_past(own):
            return
        self._arrive()
        start = self._at.taken if self._at.iterator == own else 0
        self._at, self._left_early = replace(self._at, iterator=own, taken=start), False
        self._expect(count)
        self._channel.training_has_begun()
        stopwatch = self._channel.stopwatch
        loading = functools.partial(stopwatch.timing, "data") if loads_data else contextlib.nullcontext
        with loading():
            items = load(start)
        left = count(start)
        first = True
        while left != 0:
            if not self._between_steps(opens_epoch=first and self._epoch is not None):
                return
            with loading():
                item = next(items, None)
            if item is None:
                return
            self._at = Position(self.step + 1, self._at.epoch, own, item[1])
            self._begin_step()
            try:
                yield item[0]
            except GeneratorExit:
                self._left_early = True
                raise
            finally:
                self._in_step = False
            self._check_last_save()
            first, left = False, left and left - 1

    def _next_iterator(self) -> tuple[int, ...]:
        if self._epoch is None:
            self._iterators += 1
            return (self._iterators,)
        self._inner += 1
        return self._iterators, self._inner

    def _is_past(self, iterator: tuple[int, ...]) -> bool:
        """Whether it has nothing to yield, since the loop has stopped, or resumes at a later one."""
        if self._stopped or self._ended or self._left_for_a_stop():
            return True
        return self._resume is not None and iterator < self._at.iterator[: len(iterator)]

    def _arrive(self) -> None:
        resume, self._resume = self._resume, None
        if resume:
            resume.finish()
            self._saved = self._fingerprint()

    def _begin_step(self) -> None:
        self._in_step = self._trained = True
        self._saved = self._metrics = None
        self._state.stepped = set()
        self._channel.step = self.step

    def _between_steps(self, *, opens_epoch: bool = False) -> bool:
        """Whether to go on. It does not stop before an epoch's first batch, which the code behind them may need."""
        self._report()
        if not opens_epoch and self._stop_requested():
            return False
        if self._channel.take("save") or (opens_epoch and self._unchecked_save):  # that save took the epoch for done
            self._save(self._at, self._metrics)
            self._unchecked_save = False
        elif not self._trained:
            self._checkpointer.begin()
        elif not opens_epoch:
            self._checkpointer.after_step(self._at, meet_now=self._channel.take("snapshot"))
        return True

    def _stop_requested(self) -> bool:
        if self._channel.poll():
            self._arrive()
            self._stop(save=True)
        return self._stopped

    def _stop(self, *, save: bool) -> None:
        if save and self._changed():
            self._save(self._at, self._metrics)
        self._stopped = True
        if self._channel.is_due("interrupt"):
            raise SystemExit("Interrupted, after a last checkpoint.")

    def _left_for_a_stop(self) -> bool:
        """The user's own code has asked should_stop(), and has left an iterator, perhaps in the middle of a step."""
        if self._left_early and self._channel.told_to_stop and not self._stopped:
            self._stop(save=not self._channel.is_due("interrupt") or self._step_was_finished())
        return self._stopped

    def _step_was_finished(self) -> bool:
        return len(self._at.iterator) == 1 and all(self._checkpointer.peers.gather(bool(self._state.stepped)))

    def _leave(self) -> None:
        self._report_due = 0
        self._report()
        self._channel.step = None
        if self._resume:
            self._arrive()
        elif self._stopped or self._left_for_a_stop():
            return
        elif self._left_early and any(self._checkpointer.peers.gather(self._channel.preempted)):
            raise SystemExit("Interrupted.")  # SIGTERM may be why it left, so this must not count as the end
        elif self._left_early or self._changed():
            self._save(replace(self._at, ended_by=self._call_id), self._metrics)

    def _position(self) -> Position:
        """Behind an epoch's last iterator, the epoch counts as done."""
        if self._epoch is not None and not self._in_step and self._inner >= self._inner_before:
            return Position(self.step, self._epoch + 1, self._at.iterator[:1])
        return self._at

    def _save(self, position: Position, metrics: Mapping[str, Any] | None) -> None:
        self._checkpointer.save(position, metrics)
        self._saved, self._metrics = self._fingerprint(), metrics

    def _check_last_save(self) -> None:
        """A resume from a save skips the rest of its step or epoch, so that rest must have changed nothing."""
        if self._unchecked_save and self._changed():
            if self._rank == 0:
                self._channel.warn_once(
                    "The state or the random state changed after loop.save(), so it is saved again. Call loop.save() "
                    "last in a step or an epoch."
                )
            self._save(self._at, self._metrics)
        self._unchecked_save = False

    def _changed(self) -> bool:
        return self._saved is None or any(self._checkpointer.peers.gather(self._fingerprint() != self._saved))

    def _fingerprint(self) -> tuple[Any, ...]:
        random = [value.tolist() if isinstance(value, torch.Tensor) else value for value in get_random_state()]
        return self._state.capture().fingerprint(), random

    def _expect(self, count: Callable[[int], int | None]) -> None:
        left, each = count(self._at.taken), count(0)
        later_epochs = 0 if self._epoch is None else self._epochs - self._epoch - 1
        self._total = None if left is None or each is None else self.step + left + each * later_epochs

    def _report(self) -> None:
        if (now := time.monotonic()) >= self._report_due:
            self._report_due = now + REPORT_SECONDS
            if self.step:
                self._channel.report(self.step, self._total, {})
            elif self._trained:  # in epochs that have no steps
                self._channel.report(self._at.epoch, self._epochs, {})
