"""The facts of an attempt that has ended. The policy says what follows from them."""

from dataclasses import dataclass, field

from ..checkpoints import Checkpoint
from ..errors import RankError


@dataclass(frozen=True)
class Preemption:
    node: str  # the name of the one on which the notice arrived first
    error: RankError
    draining: bool  # the notice came from the cluster, and not to a rank
    to_save: bool = False  # no machine is going: a save was asked for, and the code saves only when it stops
    to_grow: bool = False  # no machine is going: there is room for more ranks
    failed_save: str = ""  # what went wrong after the notice


@dataclass(frozen=True)
class Culprit:
    """Where a rank failed in a way that a faulty GPU or node could explain."""

    places: frozenset[str]  # its GPUs, or without any, its host
    name: str
    certain: bool = False  # none of the user's code had run


@dataclass(frozen=True)
class Outcome:
    error: Exception | None = None  # the first cause
    preemption: Preemption | None = None
    stacks: tuple[tuple[int, str], ...] = ()  # by rank
    suspects: frozenset[str] = frozenset()  # the ids of the hosts that were lost or preempted
    culprit: Culprit | None = None
    lost_capacity: bool = False  # a node or a GPU is gone, and the gang could go on without it
    stalled: bool = False
    disconnected: bool = False  # from the cluster
    failed_resume: Checkpoint | None = None  # the ranks opened it, and failed before they got any further
    result: bytes = field(default=b"", repr=False)

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.preemption is None
