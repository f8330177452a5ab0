"""Restores a loop's state from what its fit was offered, and checks that the restore has taken."""

import contextlib
import copy
import pickle
import random
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..checkpoints.loop_files import LoopCheckpoint, SavedRank, TreePath, fill, is_stub, leaves, read_snapshot
from ..checkpoints.resume_plan import Offer
from ..errors import StorageError
from ..proofs.changes import Circumstances
from ..rank import gpu_work
from ..rank.context import RankContext
from ..rank.modes import default_modes, without_autograd
from ..state.adapters.base import SavedPart
from ..state.adapters.optimizers import MasterWeightsAdapter
from ..state.checksums import KnownChecksums, checksums, pieces_of
from ..state.gradients import USED, ZEROS, parameters, stand_in
from ..state.random_state import set_random_state
from ..state.tensors import SavedTensor, to_local_gpu
from .position import Position
from .state import Fingerprint, State
from .variables.leaves import carried_from, differing, digests_of, leaves_of

_MISSING = object()
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.ndarray, np.generic)


class Restorer:
    """Restores the state when the loop is entered. The replay may change the state again, and `arrive` undoes that."""

    position: Position
    pace: dict[str, Any]  # what the last attempt has measured
    circumstances: Circumstances  # those of the save

    def __init__(self, state: State, context: RankContext) -> None:
        self._state, self._context = state, context
        self._replay = contextlib.ExitStack()
        self._adapters_replay = self._replay.enter_context(contextlib.ExitStack())

    def open(self, offer: Offer, fit_id: int) -> None:
        self._saved, self._source = self._open(offer, fit_id), f"The checkpoint of step {offer.checkpoint.step}"
        self._replay.callback(delattr, self, "_saved")  # Its files stay mapped for as long as it lives.
        self.is_resized = self._saved.tree["world_size"] != self._context.world_size
        self.is_new_rank = self._context.rank >= self._saved.tree["world_size"]
        self.position = Position.from_json(offer.position or self._saved.tree["position"])
        self.is_from_memory = offer.in_memory
        self.pace = self._saved.tree.get("pace", {}) if offer.in_memory else {}
        # Of the first layout's, only the number of ranks and the arguments are known.
        ranks = {"the number of ranks": self._saved.tree["world_size"]}
        known = {"facts": ranks, "arguments": dict(offer.checkpoint.parameters), "digests": {}}
        self.circumstances = Circumstances(**self._saved.tree.get("circumstances") or known)

    def begin(self) -> None:
        self._refuse_misfit()
        if data := self._saved.tree.get("data"):  # The first layout had none.
            on_host = fill(data, ("data",), lambda *stub: SavedTensor(self._saved, *stub).new(torch.device("cpu")))
            self._state.data.restore(on_host)
        if "files" in self._saved.tree:
            self._state.files.restore(self._saved.tree["files"])
        self.variables = _with_tensors(self._saved.tree.get("variables"), ("variables",), self._saved)
        self._replay.callback(delattr, self, "variables")
        self._restored = self._restore(self._state.adapters)
        for adapter in self._state.adapters.values():
            self._adapters_replay.enter_context(adapter.replaying())

    def arrive(self, *, undoes_replay: bool) -> None:
        """Ends the replay. The variables can be read until `close`. All ranks call it."""
        with self._adapters_replay:
            if undoes_replay:
                self.undo_replay()

    def undo_replay(self) -> None:
        """Restores again what the code has changed since. All ranks call it."""
        self._state.phases.undo_rewind()
        now = self._fingerprint_as_restored(None)
        # A load may be collective, so all ranks restore the same parts.
        if changed := self._context.peers.reduce(now.changed_parts(self._restored), set.union):
            together = self._state.settings.names_of_optimizing_parts
            self._restored = self._restore(changed | together if changed & together else changed)
        self._state.set_up.apply()
        self._state.phases.apply()

    def fingerprint_on_arrival(self) -> Fingerprint:
        """Returns the fingerprint just after `arrive`, which has checked the parts. It reads only the variables."""
        return self._fingerprint(None, parts_as_in=self._restored)

    def _fingerprint(self, read: KnownChecksums | None, parts_as_in: Fingerprint | None = None) -> Fingerprint:
        """Returns that of the state as it is now, and leaves the random state as it was restored."""
        restored = self._state.settled_capture()
        self._set_random_state()  # last, since a loader's state_dict() may draw from it
        return self._state.fingerprint(restored, read, parts_as_in=parts_as_in)

    def close(self) -> None:
        self._replay.close()

    def _open(self, offer: Offer, fit_id: int) -> SavedRank:
        checkpoint, assignment = self._context.known.newest(fit_id), self._context.assignment
        memory, local_rank = assignment.memory, assignment.info.local_rank
        assert checkpoint
        uri = checkpoint.uri  # Asking for it tells the controller that this attempt resumes.
        if memory and offer.in_memory and (slot := memory.find(uri, local_rank)) is not None:
            self._replay.callback(memory.pin(slot).unlink)  # A fit within the replay must not overwrite it.
            return read_snapshot(memory.files(slot, local_rank), to_local_gpu)
        files = LoopCheckpoint.in_folder(checkpoint.path) if offer.in_memory else LoopCheckpoint.offered_at(uri)
        return files.of_rank(self._context.rank % files.world_size, to_local_gpu)

    def _refuse_misfit(self) -> None:
        saved, adapters = self._saved.tree["kinds"], self._state.adapters
        if problem := next(
            (description["problem"] for description in saved.values() if "problem" in description), None
        ):
            raise StorageError(f"{self._source} cannot be resumed from: {problem} Nothing was overwritten.")
        # The first layout had none of a wrapper's inner parts.
        optional = {name for name in adapters if "." in name} if self._saved.tree["layout"] == 1 else set()
        for name in adapters:
            if name not in saved and name not in optional:
                raise self._misfit(f"{name} is not in the checkpoint")
        for name in saved:
            if name not in adapters:
                raise self._misfit(f"the checkpoint has {name}, which was not given")
        for name, description in saved.items():
            if description["kind"] != (kind := adapters[name].describe()["kind"]):
                raise self._misfit(f"{name} was saved as {description['kind']}, but is {kind} now")
            for misfit in adapters[name].misfits(self._part(name)):
                raise self._misfit(misfit)

    def _restore(self, names: Collection[str]) -> Fingerprint:
        gpu_work.finish()
        read = KnownChecksums()
        for name, adapter in self._state.adapters.items():
            if name in names and name in self._saved.tree["kinds"]:
                self._restore_part(name, read)
            elif name in names and isinstance(adapter, MasterWeightsAdapter):
                adapter.part.refresh_fp32_params()
                self._context.channel.warn_once(
                    f"{self._source} is from an older release, and lacks the state of "
                    f"{name.partition('.')[0]}'s optimizer."
                )
        self._state.phases.note_loaded()
        self._state.settings.apply(names)
        return self._fingerprint_as_restored(read)

    def _fingerprint_as_restored(self, read: KnownChecksums | None) -> Fingerprint:
        """Restores the gradients and the random state, which any code may have changed, and returns the fingerprint."""
        for name in self._state.optimizers:
            self._restore_gradients(name)
        self._state.gradients.note_restored()
        return self._fingerprint(read)

    def refuse_variables_that_differ_by_rank(self, ignored: Collection[str]) -> None:
        """Raises on a resize if ranks saved different values, which would then count twice or not at all."""
        if not (self.is_resized and self.variables):
            return
        records = [_with_tensors(saved.tree, ("variables",), saved) for saved in self._saved.of_each_rank("variables")]
        earlier = carried_from(leg for record in records for leg in record["legs"])
        if self.variables["has_left"]:  # A later call goes on from the end of the last iterator.
            ignored = [*ignored, *self.variables["legs"][-1]["results"]]
            records = [record["legs"][-1]["end"]["record"] for record in records]
        else:
            records = [record["at"] for record in records]
        by_rank = [leaves_of(record, only_carried=True, ignored=ignored, earlier=earlier) for record in records]
        if names := differing(map(digests_of, by_rank)):
            raise StorageError(
                f"{self._source} is of {len(records)} ranks, and cannot be resumed from with "
                f"{self._context.world_size}: `{names[0]}` differs from rank to rank, so some of it would count twice "
                f"or not at all. Nothing was overwritten. Resume with {len(records)} ranks, or from the start of an "
                'epoch. If the variable does not matter to the training, call loop.ignore("its name").'
            )

    def _restore_part(self, name: str, read: KnownChecksums) -> None:
        """Adds to `read` what it reads for its check."""
        adapter, saved = self._state.adapters[name], self._part(name)
        before = _plain_values(adapter.state())
        try:
            with without_autograd():
                adapter.restore(saved)
        except (KeyError, ValueError, TypeError, IndexError) as error:
            raise self._misfit(f"{name}.load_state_dict() raised {error!r}") from error
        gpu_work.finish()
        problems = _not_taken(saved, before, adapter.state(), self._saved, read) if adapter.shows_its_restore else ()
        for path, problem in problems:
            raise StorageError(
                f"{self._source} was loaded, but the restore did not take: {'.'.join(map(str, (name, *path)))} "
                f"{problem}. The training would go on from another state. Make {name}.load_state_dict() restore all "
                "that state_dict() gives, or give resumable() the object that it wraps."
            )

    def _restore_gradients(self, name: str) -> None:
        stubs = self._saved.tree["gradients"].get(name, {})
        for index, parameter in enumerate(parameters(self._state.optimizers[name])):
            stub = stubs.get(index)
            with default_modes():
                if is_stub(stub):
                    saved = SavedTensor(self._saved, stub, ("gradients", name, index))
                    live = parameter.grad
                    parameter.grad = (
                        saved.copy_to(live)
                        if live is not None and saved.fits(live)
                        else saved.new(parameter.device, like=parameter)
                    )
                elif isinstance(stub, str) and stub == ZEROS:
                    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
                elif isinstance(stub, str) and stub == USED:
                    parameter.grad = stand_in(parameter)
                else:
                    parameter.grad = None if stub is None else stub.to(parameter.device, copy=True)

    def _part(self, name: str) -> SavedPart:
        description = self._saved.tree["kinds"][name]
        state = self._state_of(name, self._saved.tree["state"][name], self._saved)
        for other in (
            self._saved.of_each_rank("state", name) if description.get("partitioned") and self.is_resized else ()
        ):
            state["state"] |= self._state_of(name, other.tree, replace(other, tree={}))["state"]
        return SavedPart(state, description, self.is_resized, from_cpu=self._saved.tree["random"][3] is None)

    def _state_of(self, name: str, tree: Any, saved: SavedRank) -> Any:
        with default_modes():
            tree = copy.deepcopy(tree, {"live objects": self._state.live_objects()})  # type: ignore[dict-item]
        return _with_tensors(tree, ("state", name), saved)

    def _set_random_state(self) -> None:
        set_random_state(self._saved.tree["random"])
        if self.is_new_rank:  # A new rank must not draw what another one does.
            seed = (random.getrandbits(32) + self._context.rank) % 2**32
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)

    def _misfit(self, difference: str) -> StorageError:
        return StorageError(
            f"{self._source} does not fit the state that resumable() was given: {difference}. Nothing was overwritten. "
            "Give it the same state, or start afresh with a new flow run or another checkpoint_key."
        )


def _with_tensors(tree: Any, path: TreePath, saved: SavedRank) -> Any:
    return fill(tree, path, lambda stub, where: SavedTensor(saved, stub, where))


@default_modes()
def _not_taken(
    saved: SavedPart, before: dict[TreePath, Any], state: Any, source: SavedRank, read: KnownChecksums
) -> list[tuple[TreePath, str]]:
    """Lists what a restore has missed.

    Every tensor must be as it was saved. A plain value may change in a load, as a count of restarts does.

    So such a value is named only if the load has left it alone, and only with the same number of ranks.
    """
    live, after, wanted = leaves(state), _plain_values(state), _plain_values(saved.state)
    problems, pairs = [], []
    for path, leaf in leaves(saved.state).items():
        if isinstance(leaf, SavedTensor) and not leaf.is_lazy:
            now = live.get(path)
            if not isinstance(now, torch.Tensor):
                problems.append((path, "is missing"))
            elif (tuple(now.shape), now.dtype) != (leaf.shape, leaf.dtype):
                problems.append(
                    (path, f"was saved as {leaf.dtype} {leaf.shape}, but is {now.dtype} {tuple(now.shape)}")
                )
            else:
                pairs += [(path, *pair) for pair in leaf.pairs(now)]
        elif (
            path in wanted
            and not saved.resized
            and wanted[path] != after.get(path, _MISSING) == before.get(path, _MISSING)
        ):
            now = repr(live[path])[:80] if path in live else "missing"
            problems.append((path, f"was saved as {repr(leaf)[:80]}, but is still {now}"))
    nows, thens = [now for _, now, _ in pairs], [then for *_, then in pairs]
    found = checksums(nows), _noted_checksums(source).of(list(map(pieces_of, thens)))
    read.add(zip(nows, found[0], strict=True))
    differing = (path for (path, *_), now, then in zip(pairs, *found, strict=True) if now != then)
    return problems + [(path, "has other values than were saved") for path in differing]


def _noted_checksums(source: SavedRank) -> KnownChecksums:
    """Takes from a snapshot those that it has noted, since the host reads a large state far more slowly than a GPU."""
    noted, known = ((source.tensors[key], sums) for key, sums in source.checksums.items()), KnownChecksums()
    known.add((tensor, sums) for tensor, sums in noted if len(sums) == len(pieces_of(tensor)))
    return known


def _plain_values(state: Any) -> dict[TreePath, Any]:
    """Returns immutable copies of a state's plain leaves, for comparing. In them, NaN equals itself."""

    def frozen(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return pickle.dumps(value.tolist()) if value.dtype.hasobject else (value.shape, value.tobytes())
        if isinstance(value, list | tuple):
            return tuple(map(frozen, value))
        return "NaN" if value != value else value

    plain = {
        path: leaf for path, leaf in leaves(state).items() if isinstance(leaf, _PLAIN) or type(leaf) in (list, tuple)
    }
    return {path: frozen(leaf) for path, leaf in plain.items()}
