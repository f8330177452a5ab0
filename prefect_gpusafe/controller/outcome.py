"""The facts of an attempt that has ended. The policy says what follows from them."""

from dataclasses import dataclass, field

from ..errors import RankError


@dataclass(frozen=True)
class Preemption:
    node: str  # the name of the one on which the notice arrived first
    error: RankError
    draining: bool  # the notice came from the cluster, and not to a rank
    to_save: bool = False  # no machine is going: a save was asked for, and the code saves only when it stops


@dataclass(frozen=True)
class Outcome:
    error: Exception | None = None  # the first cause
    preemption: Preemption | None = None
    stacks: tuple[tuple[int, str], ...] = ()  # by rank
    suspects: frozenset[str] = frozenset()  # the ids of the hosts that were lost or preempted
    result: bytes = field(default=b"", repr=False)

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.preemption is None
