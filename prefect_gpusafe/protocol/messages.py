"""What the controller, the agents, the launchers and the ranks say to each other.

Messages hold only built-in values and this package's own classes, so that reading one loads no user code.
"""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ..checkpoints.format import Marker, RankSave
from ..checkpoints.markers import StoredCheckpoint
from ..checkpoints.snapshots import RankFiles
from ..common.metrics import Report
from ..common.timeouts import Timeouts
from ..devices.gpu import Reading
from ..errors import GPUSafeError
from .assignment import Attempt, Job, RankInfo
from .step_digests import StepDigest, StepKey

# What all ranks do at one agreed step. To be interrupted is to save and end, and to finish is to save and go on after
# the loop. A save goes to the storage, and a snapshot to memory. To resize is to wait for an interrupt, at the next
# boundary from which another number of ranks can go on.
Action = Literal["interrupt", "finish", "save", "snapshot", "resize"]


# Commands, towards the ranks


@dataclass(frozen=True)
class Setup:
    """The first command to a launcher."""

    job: Job
    node: str
    scratch: str
    timeouts: Timeouts
    secrets: tuple[str, ...] = field(default=(), repr=False)
    works_in_a_copy: bool = False  # The working folder is Ray's copy of the project, which does not last.


@dataclass(frozen=True)
class OpenStore:
    host: str


@dataclass(frozen=True)
class Verify:
    """Asks one of a gang's nodes for its part in verifying a checkpoint."""

    stored: StoredCheckpoint
    node: int
    nodes: int


@dataclass(frozen=True)
class Start:
    attempt: Attempt
    ranks: tuple[RankInfo, ...]  # the ranks of this node
    store_host: str
    store_port: int


@dataclass(frozen=True)
class Poll:
    """Asks a launcher for one list of events."""


@dataclass(frozen=True)
class Ask:
    """Asks each rank how often it has polled, and holds its next poll. To interrupt, it also passes on SIGTERM."""

    action: Action


@dataclass(frozen=True)
class ActAt:
    """The action is due from this poll on, and a stop from this call of should_stop() on."""

    action: Action
    poll: int
    call: int = 0
    ranks: int = 0  # For a resize, there is room for this many ranks.


@dataclass(frozen=True)
class KeepSnapshot:
    """Writes a whole snapshot to the storage, while the next attempt may already run."""

    uri: str


@dataclass(frozen=True)
class Rescue:
    """Writes a snapshot to the storage after the loss of a node.

    It gets a name of its own there, since a node that is only cut off stores its share under the usual one.
    """

    part: RankSave  # rank 0's, with that name
    with_replicas: bool  # The node before this one is lost.


@dataclass(frozen=True)
class End:
    """Kills what is left of the attempt."""

    stacks: bool = False
    waits_for_snapshots: bool = True  # A restart on the same nodes needs only the memory, and not the storage.


@dataclass(frozen=True)
class DumpCollectives:
    """Asks a rank what its flight recorder holds."""


@dataclass(frozen=True)
class ShowStacks:
    """Asks each rank where its threads stand, while it goes on."""

    request: str  # an id, which the answer has too


@dataclass(frozen=True)
class Profile:
    request: str
    rank: int
    steps: int


RankCommand = Ask | ActAt | DumpCollectives | ShowStacks | Profile
Command = Setup | OpenStore | Verify | Start | Poll | KeepSnapshot | Rescue | End | RankCommand


# Events, towards the controller


@dataclass(frozen=True)
class Event:
    time: float = field(default_factory=time.time, kw_only=True, compare=False)  # Unix time, where it happened


@dataclass(frozen=True)
class Ready(Event):
    safe_to_fork: bool


@dataclass(frozen=True)
class StoreOpen(Event):
    port: int


@dataclass(frozen=True)
class IoActivity(Event):
    """The ranks or their children are reading or writing files."""

    size: int  # in bytes, since the last such event


@dataclass(frozen=True)
class NodeLoad(Event):
    node: str
    available_bytes: int  # the host's available memory
    gpus: dict[str, Reading]  # by UUID


@dataclass(frozen=True)
class Saved(Event):
    marker: Marker


@dataclass(frozen=True)
class PositionSaved(Event):
    """Rank 0's marker now says where a loop resumes from this checkpoint."""

    part: RankSave


@dataclass(frozen=True)
class Verified(Event):
    damage: str | None


@dataclass(frozen=True)
class CheckFailed(Event):
    """One of this package's own checks failed on a node."""

    error: GPUSafeError


@dataclass(frozen=True)
class Draining(Event):
    node: str


@dataclass(frozen=True)
class NodeLost(Event):
    node: str
    reason: str


@dataclass(frozen=True)
class Ended(Event):
    """No process of the attempt is left on this node, and its uploads are done."""

    snapshots: tuple[RankSave, ...] = ()  # the snapshots that are whole in the node's memory
    unkillable: bool = False  # a process is left after all, and may hold a GPU
    is_storing: bool = False  # Snapshots or output are still on their way to the storage.
    replicas: tuple[RankSave, ...] = ()  # those of `snapshots` for which it also holds the share of the node before it


@dataclass(frozen=True)
class RankEvent(Event):
    rank: int


@dataclass(frozen=True)
class Spawned(RankEvent):
    pid: int


@dataclass(frozen=True)
class Starting(RankEvent):
    """A function's rank begins to start CUDA, to join its process group, or to import the target."""

    phase: Literal["device", "group", "import"]


@dataclass(frozen=True)
class Began(RankEvent):
    """The target is about to be called."""


@dataclass(frozen=True)
class Output(RankEvent):
    text: str
    is_bar: bool = False


@dataclass(frozen=True)
class Printed(RankEvent):
    """Output for the node's output keeper. Unlike with `Output`, no line is dropped."""

    text: str


@dataclass(frozen=True)
class Reports(RankEvent):
    items: list[Report]
    dropped: int


class Collectives(NamedTuple):
    """How far a rank has come in one group. Only NCCL tells the last two, and `started` only if asked to."""

    launched: int
    started: int = 0  # It counts those that the GPU has begun.
    finished: int = 0


class Spent(NamedTuple):
    """A rank's seconds in this attempt so far, on what is not training."""

    start: float = 0  # from the call of the target to its loop, with the time to fetch and restore a checkpoint
    data: float = 0
    saving: float = 0
    waiting: float = 0  # It is the wait for the other ranks' gradients, which counts as training too.
    backward_passes: int = 0  # the passes in which that wait was measured


@dataclass(frozen=True)
class Heartbeat(RankEvent):
    collectives: dict[str, Collectives] | None  # by the name of each group that the rank is in
    can_stop: bool = False  # it would save, if it were asked to stop
    spent: Spent = Spent()
    step: int | None = None  # the step of the loop that is under way
    gathering: bool = False  # That loop is waiting for the other ranks.
    fit_id: int = 0  # the id of that loop
    snapshot_age: float | None = None  # in seconds, of the newest one that is whole


@dataclass(frozen=True)
class Busy(RankEvent):
    """The rank begins or ends saving or fetching a checkpoint."""

    busy: bool


@dataclass(frozen=True)
class Commit(RankEvent):
    """A job for the node's checkpoint service, which does a rank's jobs in order and removes each one's ticket."""

    part: RankSave
    ticket: Path


@dataclass(frozen=True)
class CommitFiles(Commit):
    """The ticket is the folder that holds the files."""

    # It is set if the rank has committed the files itself, and only checksums are missing.
    marker: Marker | None = None


@dataclass(frozen=True)
class CommitSnapshot(Commit):
    """The ticket is the pin on the slot that holds this rank's share."""

    files: RankFiles
    is_late: bool = False  # The flow has lost this node, so a later attempt may have saved meanwhile.


@dataclass(frozen=True)
class CommitPosition(Commit):
    """Writes the part's position into its marker."""


@dataclass(frozen=True)
class Resumed(RankEvent):
    """The user's code has opened a checkpoint that the attempt was offered."""

    step: int


@dataclass(frozen=True)
class Terminated(RankEvent):
    """The rank received SIGTERM."""


@dataclass(frozen=True)
class Ack(RankEvent):
    """The answer to Ask."""

    action: Action
    polls: int  # by a loop or a callback, between steps
    calls: int = 0  # the code's calls of should_stop()
    saves_on_request: bool = False  # it is in a loop or a fit
    listens: bool = False  # time after a SIGTERM could be of use to it


@dataclass(frozen=True)
class Overdue(RankEvent):
    """A loop's next snapshot is late."""


@dataclass(frozen=True)
class ReadyToResize(RankEvent):
    """The rank waits at a boundary from which another number of ranks can go on."""


@dataclass(frozen=True)
class StepDigested(RankEvent):
    digest: StepDigest


@dataclass(frozen=True)
class StepAgrees(RankEvent):
    """A step that the rank has done again went as it did before."""

    key: StepKey


@dataclass(frozen=True)
class NotFinite(RankEvent):
    """A fit's trained weights hold NaN or an infinity. All ranks end, and none has saved them."""

    fit_id: int
    step: int
    tensor: str
    steps: range | None = None  # the steps that caused it, if each step was checked
    was_restored: bool = False
    has_left: bool = False  # The code has left its loop in the last of those steps.


@dataclass(frozen=True)
class Notice(RankEvent):
    """A line that the task run's log shows once. A warning means that work is at risk, and a person should act."""

    text: str
    is_warning: bool = True


@dataclass(frozen=True)
class ResumeDiffers(RankEvent):
    """There is evidence that the training goes otherwise than it would have without a restart."""

    step: int
    parts: tuple[str, ...]
    text: str
    # With "noise", the attempt ends, and the next does the steps once more to measure that.
    verdict: Literal["harmless", "noise", "wrong"]


@dataclass(frozen=True)
class Reused(RankEvent):
    """The training under the key had finished, so this call has trained nothing."""


@dataclass(frozen=True)
class Dropped(RankEvent):
    """A rank other than 0 has written these files in an unsharded save."""

    part: RankSave
    names: tuple[str, ...]


@dataclass(frozen=True)
class Worked(RankEvent):
    """The rank or its children keep a CPU busy."""


@dataclass(frozen=True)
class Raised(RankEvent):
    type_name: str
    message: str
    traceback: str
    last_output: str = ""


@dataclass(frozen=True)
class Returned(RankEvent):
    pass


@dataclass(frozen=True)
class Exited(RankEvent):
    status: int  # negative for a signal
    last_output: str = ""
    oom_killer_ran: bool = False


@dataclass(frozen=True)
class Stack(RankEvent):
    text: str


@dataclass(frozen=True)
class FlightRecord(RankEvent):
    """The rank's last collectives, which the launcher adds to its stack."""

    text: str


@dataclass(frozen=True)
class StacksShown(RankEvent):
    """The answer to ShowStacks."""

    request: str
    threads: dict[str, str]  # each one's stack, by its name


@dataclass(frozen=True)
class TraceWritten(RankEvent):
    """A profile is ready for the node's output keeper, which stores it and answers with Profiled."""

    request: str
    file: Path
    steps: int


@dataclass(frozen=True)
class Profiled(RankEvent):
    """The answer to Profile."""

    request: str
    uri: str = ""
    steps: int = 0
    problem: str = ""
