"""What a node and a rank are told about their work.

A `Job` holds for all attempts of a task run, an `Attempt` for all ranks of one launch, and a `RankInfo` for one rank.
An `Assignment` puts the three together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..checkpoints.resume_plan import Offer
from ..checkpoints.snapshots import NodeMemory
from ..common.host import KnownFolder
from ..common.metrics import Value
from ..task.rank_options import OUTSIDE_A_TASK, RankOptions
from ..task.targets import TaskTarget
from .step_digests import NanPlan, RedoPlan, RehearsalPlan

# Names in a node's scratch folder
ARGUMENTS_FILE = "arguments"
RESULT_FILE = "result"  # The rank's number is appended.


RAY_VARIABLE = "PREFECT_GPUSAFE_RAY"  # It tells a rank the address and the runtime_env of the flow's Ray.

# A script's folder, within the task's folder in the storage, or within the scratch folder as a mirror of that
SCRIPT_FOLDER = "files"
WORKING_FILES = "working-files"  # It has what a task wrote into Ray's copy of the project.


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the ranks run, in every attempt of a task run. Relative paths start at the project that Ray shipped."""

    # The flow knows these when the task is called.
    target: TaskTarget
    task_run_id: str | None = None
    flow_run_id: str | None = None
    call_id: str = ""  # It is the same on a flow's retry, and no other call has it.
    turn: tuple[int, ...] = ()  # as in a marker
    call: dict[str, str] = field(default_factory=dict)  # a short digest of each argument, for the markers
    parameters: dict[str, Value] = field(default_factory=dict)  # the plain arguments, for the markers
    cwd: str | None = None
    import_paths: tuple[str, ...] = ()
    source_digest: str | None = None
    module_in_flow: str | None = None  # the name under which the flow process has the target's module
    storage_problem: str | None = None  # why nothing may be saved
    modules_of_flow: tuple[str, ...] = ()  # the user's modules that the flow has imported, if it has a command line

    # The controller adds these when it sets up the nodes.
    options: RankOptions = OUTSIDE_A_TASK
    max_restarts: int = 0
    checkpoint_folder: str = ""
    lease: str = ""  # The controller has written this file there, and every node must see it.
    output_folder: str | None = None  # The ranks' whole output goes to this folder of the storage.


@dataclass(frozen=True)
class Launch:
    """What a node needs to start its launcher."""

    job: Job
    folder: str | None  # the flow's working folder, unless Ray has shipped one
    threads: int | None
    env: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    project: KnownFolder | None = None  # the folder that Ray has shipped a copy of


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One launch of a gang. It is the same for all ranks."""

    token: str  # It is in the name of each checkpoint that the attempt saves.
    number: int = 1
    generation: int = 0
    offered: dict[int, Offer] = field(default_factory=dict)  # by fit, newest first
    gpu_share: float = 1
    first_launch: float = 0  # Unix time, of the task run's first attempt
    seconds_between_failures: float = math.inf  # the mean of the task run so far
    finishing: bool = False  # the ranks were asked to finish before this attempt began
    more_arguments: tuple[str, ...] = ()  # A script gets these after its own arguments.
    nan: NanPlan = field(default_factory=NanPlan)
    redo: RedoPlan = field(default_factory=RedoPlan)
    rehearsal: RehearsalPlan | None = None
    prefect_context: str = field(default="", repr=False)  # JSON, which is empty outside a task run
    shards: Sequence[Sequence[bytes]] = field(default=(), repr=False)  # of each of Ray Data's datasets, by rank


@dataclass(frozen=True)
class RankInfo:
    """One rank's place in its gang."""

    rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    local_world_size: int = 1
    num_nodes: int = 1
    world_size: int = 1
    gpus: tuple[tuple[int, str], ...] = ()  # ordinal under the mask, and UUID


@dataclass(frozen=True)
class Assignment:
    """All that a rank knows of its task."""

    job: Job
    attempt: Attempt
    info: RankInfo
    scratch: Path  # the node's private temporary folder
    node: str = ""  # its name
    memory: NodeMemory | None = None  # the node's snapshot memory
    secret_variables: tuple[str, ...] = ()  # These are names, since an assignment may be written to a file.
