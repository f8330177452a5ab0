"""What the callbacks share: the checkpoints of one fit."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..checkpoints import Checkpoint
from ..checkpoints.writing import files_in
from ..errors import GPUSafeError, PayloadError, StorageError
from ..proofs.changes import Changes, Circumstances
from ..proofs.watching import Watcher
from ..proofs.weights import Trained
from ..rank.adopting import copy_local_share
from ..rank.current import Rank, context_of, current_rank
from ..rank.fit import Decision, Fit, StopReason
from ..state.settings import Settings

T = TypeVar("T")

EXTRAS_FOLDER = "gpusafe"  # This folder of a checkpoint holds what the framework does not save.

_meant_for: dict[Path, int] = {}  # the fit for which `resume_folder` gave each folder


def resume_folder(telltale: str) -> Path | None:
    """Returns the folder that the next fit resumes from.

    The first fit also takes a checkpoint from outside any fit, if that has the file `telltale`.
    """
    context = context_of(current_rank())
    known, (fit_id, _, is_stale) = context.known, context.fit_ids.choose()
    last = None if is_stale else known.newest(fit_id) or (known.newest(0) if fit_id == 1 else None)
    is_chosen = last is not None and last == known.chosen
    folder = last.path if last else None
    if not (folder and (folder / telltale).exists()):
        if is_chosen:
            raise StorageError(
                f"The checkpoint that resume_from names has no {telltale}, so this framework did not save it, and "
                "cannot resume from it. Choose another, or load its weights in your code."
            )
        return None
    _meant_for[folder] = fit_id
    return folder


def say(me: Rank, text: str) -> None:
    """Says once, on rank 0, what holds on all ranks."""
    if me.rank == 0:
        context_of(me).channel.say_once(text)


def rehearsal_folder(me: Rank) -> Path | None:
    """Returns the folder in which a framework writes during a rehearsal.

    In its own folder, it could replace the checkpoints of a real run.
    """
    assignment = context_of(me).assignment
    return assignment.scratch / f"rehearsal-{assignment.attempt.token}" if assignment.attempt.rehearsal else None


class FrameworkFit(Fit):
    """One call of a framework's `fit` or `train`. The framework writes the files, and they are copied from there."""

    watcher: Watcher
    changes: Changes
    circumstances: dict[str, Any]

    def __init__(self, me: Rank, resumed_folder: Path | None) -> None:
        super().__init__(context_of(me))
        self._me, self._is_timed = me, False
        if resumed_folder and _meant_for.get(resumed_folder, self.fit_id) != self.fit_id:
            raise PayloadError(
                f"Fit {self.fit_id} of this task was given the checkpoint of fit {_meant_for[resumed_folder]}, and "
                "would train nothing. Call resume_path() anew just before each fit."
            )

    @property
    def newest(self) -> Checkpoint | None:
        return self.context.known.newest(self.fit_id)

    @property
    def must_finish(self) -> bool:
        """Returns whether the ranks were asked to finish before the first step."""
        return self.stop_reason is StopReason.FINISH

    def go_on_from(self, saved: dict[str, Any] | None, step: int, settings: Settings, facts: Mapping[str, int]) -> None:
        """Lets the code's new settings win, once the framework has restored its state.

        `saved` is the checkpoint's `circumstances`. It is {} for one that has none, and None without a checkpoint.
        """
        now = Circumstances.now(self.context, [self.context.code], settings)
        now.facts |= facts
        self.changes, self._was_restored = Changes(self.context), saved is not None and self.newest is not None
        if saved is not None:
            offers = self.context.known.offers
            offer = offers.get(self.fit_id) or offers.get(0)
            origin = self.context.known.origin(offer) if offer else "another call"
            before = Circumstances(**saved) if saved else Circumstances({}, {}, {})
            self.changes = now.go_on_from(before, step, self.context, settings, origin)
            settings.apply()
            self.changes.say()
        self.circumstances = vars(now)

    @property
    def has_the_same_data(self) -> bool:
        """Whether each rank should get the very batches that it would have got without the restart."""
        return not (self.changes.is_deliberate or self.changes.is_resized)

    def watch(self, trained: Trained, step: int) -> None:
        self.watcher = Watcher(self, trained)
        self.watcher.begin(step, self.changes, is_from_storage=self._was_restored)

    def refuse_empty_data(self) -> None:
        self.context.channel.refuse(
            GPUSafeError(
                "The training has made no step, since its loader has no batch. Check that the data is there, that "
                "each rank gets some, and that drop_last leaves a batch."
            )
        )

    def at_boundary(
        self,
        commit: Callable[[], None],
        *,
        is_due: bool,
        ends_early: bool,
        can_resize: Callable[[int], bool],
    ) -> None:
        """Calls `commit` if the framework has a save due or one is asked for, and stops if that is asked for."""
        if self.has_stopped:
            return
        decision = self.decide(can_resize=can_resize)
        if ends_early:
            self.exit_if_ended_by_sigterm()
        if is_due or decision in (Decision.SAVE, Decision.STOP):
            self.watcher.require_finite()
            self._is_timed = not is_due and decision is Decision.SAVE
            commit()
            self._is_timed = False
            self.watcher.note_kept()
        if decision is Decision.STOP:
            self.stop()

    def say(self, text: str) -> None:
        say(self._me, text)

    def gather(self, value: T) -> list[T]:
        return self.context.peers.gather(value)

    def private_name(self) -> str:
        """Returns a name for a temporary folder that all ranks share."""
        return f"saving-{self.context.assignment.attempt.token}"

    def save(
        self, step: int, metrics: Mapping[str, Any], *, has_ended: bool, resize: str
    ) -> AbstractContextManager[Path]:
        """`resize` says how well another number of ranks could go on from it: "exact", "rounded" or "lossy"."""
        job = self.context.assignment.job
        position = {
            "ended_by": job.call_id if has_ended else None,
            "resize": resize if job.options.most_elastic_workers else "exact",
        }
        part = self.context.saver.next_part(step, True, metrics, self.fit_id)
        return self.context.saver.save_part(replace(part, position=position, is_timed=self._is_timed))

    def copy_in(self, source: Path, folder: Path, *, skip: tuple[str, ...] = ()) -> None:
        """Copies a framework's files into a checkpoint. All ranks call it, within `save`."""
        copy_local_share(source, folder, self.context, skip=skip)

    def copy_out(self, source: Path, folder: Path, *, skip: tuple[str, ...] = ()) -> None:
        """Puts a checkpoint's files on each node, whether or not the nodes share `folder`. All ranks call it."""
        for name, file in files_in(source).items() if self._me.local_rank == 0 else ():
            if not name.startswith(skip):
                draft = folder / f"{name}.draft-{self._me.rank}"
                draft.parent.mkdir(parents=True, exist_ok=True)
                os.replace(shutil.copyfile(file, draft), folder / name)
        self.gather(None)


def settings_of(model: nn.Module, optimizers: Iterable[Any], others: Iterable[Any]) -> Settings:
    """`others` are schedulers and callbacks. None of them has been restored yet."""
    parts = {
        f"optimizer {index}" if index else "the optimizer": optimizer for index, optimizer in enumerate(optimizers)
    }
    for other in others:
        name = f"the {type(other).__name__}"
        parts[f"{name} {len(parts)}" if name in parts else name] = other
    return Settings({"the model": model} | parts)


def trained_by(model: nn.Module, optimizers: Iterable[Any]) -> Trained:
    """An optimizer's own state is the framework's to keep. Its parameters may be master weights, as under DeepSpeed."""
    named = {f"optimizer {index}" if index else "optimizer": optimizer for index, optimizer in enumerate(optimizers)}

    def state() -> dict[str, Any]:
        optimized = [group["params"] for optimizer in named.values() for group in optimizer.param_groups]
        return {"model": [*model.parameters(), *model.buffers(), optimized]}

    return Trained({"model": model}, named, state)
