"""What a loop saves of its data, beside its position: where the last pass stands, and what passes carry on."""

import hashlib
import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from ...changes import changed
from ...marking import BatchMark
from ...modes import default_modes
from ...random_state import get_random_state, set_random_state
from ..position import Position
from . import parts

REMEMBERED_CARRIERS, REMEMBERED_ITERATORS = 64, 16

Place = tuple[int, tuple[int, ...]]  # the epoch, and the iterator's numbers
# The digest of a carrier's first state with its number among those that began alike, and its loader's length
_Key = tuple[tuple[bytes, int], int | None]


@dataclass
class PassRecord:
    """A *pass* is one iteration over a loader."""

    place: Place
    seeds: tuple[int, int, int]
    carried: list[bytes]  # the states of the carriers when the pass began
    ranks: int
    length: int | None  # the length of the shortest loader
    taken: int = 0  # batches
    has_ended: bool = False
    first_samples: list[int] = field(default_factory=list)  # by which a resume checks the sampler's order
    # Where all ranks share one order of the samples:
    taken_samples: int | None = None
    global_batch: int | None = None
    is_split_anew: bool = False
    # The *anchor* is a recent batch, by which a resume that reads batches checks its place.
    anchor: int | None = None  # how many came before it
    mark: BatchMark = field(default_factory=list)
    loader_state: bytes | None = None  # the loader's own state just before the anchor


class Carried:
    """Keeps what loaders carry from one pass into the next, such as the state of a sampler's generator.

    A new process has new objects, so a carrier is known by the state in which it was first seen.
    """

    def __init__(self, saved: dict[_Key, bytes | None]) -> None:
        """None stands for a carrier that the code makes anew for each pass."""
        self._latest, self._unclaimed = dict(saved), {key for key, state in saved.items() if state}
        self._in_use: dict[_Key, Any] = {}

    def begin_pass(self, carriers: list[Any], length: int | None) -> bool:
        """Restores each carrier that this process sees for the first time. Returns whether there was one."""
        self._latest, self._in_use = self.states(), {}
        unclaimed, seen, left_in = len(self._unclaimed), Counter[bytes](), defaultdict(list)
        for key in self._latest.keys() - self._unclaimed:
            left_in[self._latest[key]].append(key)
        for carrier in carriers:
            state = parts.state_of(carrier)
            seen[state] += 1
            new = (hashlib.sha256(state).digest()[:16], seen[state]), length
            if known := left_in[state].pop() if left_in[state] else self._claim(carrier, new):
                self._in_use[known] = carrier
            elif new in self._latest:
                self._latest[new] = None
            else:
                self._in_use[new] = carrier
        return len(self._unclaimed) < unclaimed

    def states(self) -> dict[_Key, bytes | None]:
        states = {key: one for key, one in self._latest.items() if key not in self._in_use}
        states |= {key: parts.state_of(carrier) for key, carrier in self._in_use.items()}
        return dict(list(states.items())[-max(REMEMBERED_CARRIERS, len(self._in_use)) :])

    def _claim(self, carrier: Any, key: _Key) -> _Key | None:
        """Two loaders may share a generator. So the loader's length decides only between two that began alike."""
        alike = [one for one in self._unclaimed if one[0] == key[0]]
        if key not in alike and (len(alike) != 1 or key in self._latest):
            return None
        self._unclaimed.remove(key := key if key in alike else alike[0])
        parts.set_state(carrier, self._latest[key] or b"")
        return key


class DataState:
    """The loop's record of its data, which is saved and restored with the state that the loop was given."""

    def __init__(self) -> None:
        self.last_pass: PassRecord | None = None
        self.carried = Carried({})
        self.version = 0  # It rises when a pass has ended, which may have changed what is carried.
        self._lead_in: bytes | None = None
        self._facts: dict[tuple[int, ...], tuple[int, dict[str, int]]] = {}  # each iterator's line and data

    def state(self) -> dict[str, Any]:
        last_pass = self.last_pass and vars(self.last_pass).copy()
        return {
            "last_pass": last_pass,
            "carried": list(self.carried.states().items()),
            "lead_in": self._lead_in,
            "facts": list(self._facts.items()),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.last_pass = saved["last_pass"] and PassRecord(**saved["last_pass"])
        self.carried, self._lead_in = Carried(dict(saved["carried"])), saved["lead_in"]
        self._facts = dict(saved["facts"])

    def note_facts(self, at: Position, facts: dict[str, int], *, is_same_code: bool) -> dict[str, tuple[int, int]]:
        """Returns the old and the new value of each that has changed since this iterator's last pass.

        In the same code, an iterator of that number in another line is another one, as a validation in some epochs is.
        """
        line = at.sites[-1][0]
        old_line, old = self._facts.pop(at.iterator, (line, {}))
        self._facts = dict([*self._facts.items(), (at.iterator, (line, facts))][-REMEMBERED_ITERATORS:])
        return {} if is_same_code and old_line != line else changed(old, facts)

    def note_lead_in(self, *, in_replay: bool) -> None:
        """The code sets out for its next iterator, and may shuffle its data on the way.

        So a replay gets the random state with which the code had set out for the iterator that is sought.
        """
        if not in_replay:
            self._lead_in = parts.dumps(get_random_state())
        elif self._lead_in:
            with default_modes():
                set_random_state(pickle.loads(self._lead_in))
