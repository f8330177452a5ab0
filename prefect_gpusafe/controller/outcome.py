"""The facts of an attempt that has ended. The policy says what follows from them."""

import enum
from dataclasses import dataclass, field

from ..checkpoints import Checkpoint
from ..errors import RankError
from ..protocol.messages import NotFinite


class Reason(enum.Enum):
    """The reason why the ranks were told to save and end."""

    SIGTERM = enum.auto()  # A rank received it, which is a preemption.
    DRAINING = enum.auto()  # Ray is taking a node away, which is a preemption too.
    CANCELLED = enum.auto()  # The task was cancelled or has timed out.
    GROWING = enum.auto()  # There is room for more ranks.
    SAVING = enum.auto()  # A save was asked for, and the code saves only when it stops.


@dataclass(frozen=True)
class Interruption:
    reason: Reason
    error: RankError
    node: str | None = None  # the name of the one on which a preemption's notice arrived first
    failed_save: str = ""  # what went wrong after the notice

    @property
    def is_preemption(self) -> bool:
        return self.reason in (Reason.SIGTERM, Reason.DRAINING)


@dataclass(frozen=True)
class Culprit:
    """The place at which a rank failed in a way that a faulty GPU or node could explain."""

    places: frozenset[str]  # its GPUs, or without any, its host
    name: str
    certain: bool = False  # none of the user's code had run


@dataclass(frozen=True)
class Outcome:
    error: Exception | None = None  # the first cause
    interruption: Interruption | None = None
    stacks: tuple[tuple[int, str], ...] = ()  # by rank
    suspects: frozenset[str] = frozenset()  # the ids of the hosts that were lost or preempted
    culprit: Culprit | None = None
    lost_capacity: bool = False  # a node or a GPU is gone, and the gang could go on without it
    stalled: bool = False
    disconnected: bool = False  # The connection to the cluster was lost.
    failed_resume: Checkpoint | None = None  # the ranks opened it, and failed before they got any further
    not_finite: NotFinite | None = None
    newest: Checkpoint | None = None  # the newest checkpoint of the fit whose weights are not finite
    result: bytes = field(default=b"", repr=False)

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.interruption is None
