"""Finds what a loop resumes from, in the node's memory or in the storage, and restores it."""

import random

import numpy as np
import torch

from ...checkpoints.format import is_key_folder
from ...checkpoints.loop_files import LoopCheckpoint, read_snapshot
from ...errors import StorageError
from ..random_state import set_random_state
from ..saving import Saver
from ..setting import Setting
from .checkpointer import Position
from .restoring import Restorer
from .state import State


class Resume:
    """Restores at once. The code up to the place of the save then runs again, and `finish` undoes what that changed."""

    def __init__(self, state: State, restorer: Restorer, rank: int) -> None:
        self._state, self._restorer, self._rank = state, restorer, rank
        self.position = Position(**restorer.tree["position"])
        self.costs: tuple[float, ...] = restorer.tree["costs"]
        restorer.restore(list(state.parts))
        self._set_random_state()
        self._restored = state.fingerprints()

    def finish(self) -> None:
        if changed := [name for name, now in self._state.fingerprints().items() if now != self._restored[name]]:
            self._restorer.restore(changed)
        self._set_random_state()

    def _set_random_state(self) -> None:
        set_random_state(self._restorer.tree["random"])
        if self._rank >= self._restorer.tree["world_size"]:  # a new rank must not draw what another one does
            seed = (random.getrandbits(32) + self._rank) % 2**32
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)


def find_resume(state: State, saver: Saver, setting: Setting, line: int) -> Resume | None:
    if not (last := saver.lines.newest(line)):
        _refuse_other_work(saver, setting, line)
        return None
    with saver.channel.busy("start"):
        if setting.memory and last.uri == setting.snapshot and (slot := setting.memory.find(last.uri)) is not None:
            files, local_rank = None, setting.info.local_rank
            saved = read_snapshot(setting.memory.slots[slot], local_rank, setting.memory.headers(slot)[local_rank])
        else:
            files = LoopCheckpoint(last.path)
            saved = files.of_rank(saver.rank % files.world_size)
        return Resume(state, Restorer(state, saved, files, f"The checkpoint of step {last.step}"), saver.rank)


def _refuse_other_work(saver: Saver, setting: Setting, line: int) -> None:
    if line == 1 and setting.attempt == 1 and is_key_folder(saver.folder) and (other := saver.lines.unopened(0)):
        raise StorageError(
            f"The checkpoint of step {other.step} under this checkpoint_key was not saved by resumable(), so the loop "
            "cannot resume from it. Nothing was overwritten. Load me.latest_checkpoint() before the loop to start "
            "from its weights, or use another key."
        )
