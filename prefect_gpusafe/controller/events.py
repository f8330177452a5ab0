"""What the controller tells its sinks, beside the nodes' own events in protocol/messages.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..checkpoints import Checkpoint
from ..devices.gpu import Gpu
from ..protocol.assignment import RankInfo
from ..protocol.messages import Action, Event

Sink = Callable[[Event], None]
AttemptResult = Literal["succeeded", "failed", "preempted", "resized", "stopped"]


@dataclass(frozen=True)
class AttemptStarted(Event):
    """The attempt may still have to wait for GPUs."""

    number: int


@dataclass(frozen=True)
class DeviceKindChosen(Event):
    """What gpus_per_worker="auto" turned out to mean."""

    on_gpu: bool


@dataclass(frozen=True)
class Waiting(Event):
    reason: str


@dataclass(frozen=True)
class GpuPassedOver(Event):
    node: str
    gpu: str
    fault: str


@dataclass(frozen=True)
class Moving(Event):
    """The gang leaves a node or a GPU of the last attempt."""

    reason: str


@dataclass(frozen=True)
class Resized(Event):
    before: int
    after: int


@dataclass(frozen=True)
class CheckpointPassedOver(Event):
    uri: str
    reason: str


@dataclass(frozen=True)
class Reserved(Event):
    """The gang's resources count from now on, until they are released."""

    ranks: int
    gpus: float  # the total of all ranks


@dataclass(frozen=True)
class Released(Event):
    pass


@dataclass(frozen=True)
class SlowRank(Event):
    rank: int
    percent: int  # by which its own work takes longer than the others'
    cause: str  # empty if none is known


@dataclass(frozen=True)
class ResumeAgrees(Event):
    """A step that the attempt has done again went as it did before."""

    step: int


@dataclass(frozen=True)
class PlacedRank:
    info: RankInfo
    address: str
    node: str  # its name
    node_gpus: Sequence[Gpu]  # in the order of the mask
    mask: str


@dataclass(frozen=True)
class Placed(Event):
    ranks: Sequence[PlacedRank]


@dataclass(frozen=True)
class Launching(Event):
    """The ranks are about to start."""

    number: int
    offered: Checkpoint | None  # the user's code may yet ignore it
    has_resume_args: bool = False  # A script gets them, and resumes from its own files.
    fit_id: int = 0  # the fit that saved the offered checkpoint


@dataclass(frozen=True)
class Asking(Event):
    """The ranks are asked to do something at their next step."""

    action: Action
    reason: str


@dataclass(frozen=True)
class NotListening(Event):
    """The ranks were asked to stop or save, but none has ever looked for such a request."""


@dataclass(frozen=True)
class AttemptEnded(Event):
    result: AttemptResult
    cause: str = ""
    stacks: Sequence[tuple[int, str]] = ()  # by rank
    failed_save: str = ""  # what went wrong after the ranks were interrupted
    rank: int | None = None  # the first cause
    stalled: bool = False


@dataclass(frozen=True)
class Restarting(Event):
    """Another attempt follows, and uses no retry."""

    cause: str
    preemptions: int | None  # None if this one is not counted
    limit: int
    weights_are_not_finite: bool = False
