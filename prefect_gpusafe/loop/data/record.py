"""What a loop saves of its data, beside its position: where the last pass stands."""

import hashlib
import pickle
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...proofs.changes import changed
from ...proofs.digests import BatchDigest
from ...rank.modes import default_modes
from ...state.random_state import set_random_state
from ..position import Position
from . import parts

REMEMBERED_ITERATORS = 16

PassKey = tuple[int, tuple[int, ...]]  # the epoch, and the iterator's numbers
# The digest of a carrier's first state with its number among those that began alike, and its loader's length
_Key = tuple[tuple[bytes, int], int | None]


@dataclass
class PassRecord:
    """A *pass* is one iteration over a loader."""

    place: PassKey
    seeds: tuple[int, int, int]
    carried: list[bytes]  # the states of the carriers when the pass began
    ranks: int
    length: int | None  # the length of the shortest loader
    taken: int = 0  # batches
    has_ended: bool = False
    first_samples: list[int] = field(default_factory=list)  # by which a resume checks the sampler's order
    # How far the sampler has come, which is beyond the batches taken if the loader reads ahead:
    drawn: int = 0  # requests
    sampler_has_ended: bool = False
    shared_generators: tuple[int, ...] = ()  # the indices of the loader's generators that a step has drawn from
    # Where all ranks share one order of the samples:
    taken_samples: int | None = None
    global_batch: int | None = None
    is_split_anew: bool = False
    # The *anchor* is a recent batch, by which a resume that reads batches checks its place.
    anchor: int | None = None  # how many came before it
    mark: BatchDigest = field(default_factory=list)  # Stored checkpoints have the digest under this name.
    loader_state: bytes | None = None  # the loader's own state just before the anchor
    own_end: int | None = None  # the number of this rank's batches, once it has none left and others do
    gpu_draw: tuple[int, list[bytes]] | None = None  # the first batch that drew on a GPU, and the state before it


class _Layout2:
    """Layout 2 has no variables. It knows a loader's generators by the state in which they were first seen."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.carried: dict[_Key, bytes] = {key: state for key, state in saved.get("carried", ()) if state}
        self.lead_in: bytes | None = saved.get("lead_in")  # the random state before the code that leads to the position

    def restore_carriers(self, carriers: list[Any], length: int | None) -> None:
        """Restores each generator, which is found by a digest of its first state.

        Two loaders may share a generator, so the loader's length only decides between generators that began alike.
        """
        seen = Counter[bytes]()
        for carrier in carriers if self.carried else ():
            seen[state := parts.state_of(carrier)] += 1
            first = hashlib.sha256(state).digest()[:16], seen[state]
            alike = [key for key in self.carried if key[0] == first]
            if (first, length) in alike or len(alike) == 1:
                parts.set_state(carrier, self.carried.pop((first, length) if (first, length) in alike else alike[0]))

    def restore_random_state(self) -> None:
        if self.lead_in:
            with default_modes():
                set_random_state(pickle.loads(self.lead_in))


class DataState:
    """The loop's record of its data, which is saved and restored with the state that the loop was given."""

    def __init__(self) -> None:
        self.last_pass: PassRecord | None = None
        self.layout_2 = _Layout2({})
        self.first_batch: dict[str, Any] | None = None  # its place, its request and its mark, of the last pass
        self.has_trained = False  # There has been a backward pass, in any attempt.
        self.was_restored = self.code_sets_epoch = False
        self.reads_a_shard = False  # The pass under way is over a shard of Ray Data's, and cannot be taken up again.
        self.is_checked = True  # A resume must give the batches that were to come.
        self._facts: dict[tuple[int, ...], tuple[int, dict[str, int]]] = {}  # each iterator's line and data

    def state(self) -> dict[str, Any]:
        last_pass = self.last_pass and vars(self.last_pass).copy()
        return {
            "last_pass": last_pass,
            "first_batch": self.first_batch,
            "has_trained": self.has_trained,
            "carried": list(self.layout_2.carried.items()),
            "facts": list(self._facts.items()),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.last_pass = saved["last_pass"] and PassRecord(**saved["last_pass"])
        self.first_batch, self.has_trained = saved.get("first_batch"), saved.get("has_trained", False)
        self.layout_2, self.was_restored, self._facts = _Layout2(saved), True, dict(saved["facts"])

    def note_facts(self, at: Position, facts: dict[str, int], *, is_same_code: bool) -> dict[str, tuple[int, int]]:
        """Returns the old and the new value of each that has changed since this iterator's last pass.

        In the same code, an iterator of that number in another line is another one, as a validation in some epochs is.
        """
        line = at.sites[-1][0]
        old_line, old = self._facts.pop(at.iterator, (line, {}))
        self._facts = dict([*self._facts.items(), (at.iterator, (line, facts))][-REMEMBERED_ITERATORS:])
        return {} if is_same_code and old_line != line else changed(old, facts)
