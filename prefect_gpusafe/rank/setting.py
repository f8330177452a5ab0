"""What a rank knows of its task, beside where to save."""

import math
from dataclasses import dataclass, field

from ..checkpoints.snapshots import NodeMemory
from ..marks import NanPlan, RehearsalPlan
from ..messages import RankInfo


@dataclass(frozen=True)
class Setting:
    """The defaults are those of a plain Python run."""

    info: RankInfo = field(default_factory=RankInfo)
    attempt: int = 1
    call_id: str = ""
    task_run_id: str | None = None
    flow_run_id: str | None = None
    first_launch: float = math.inf  # Unix time, of the task run's first attempt
    seconds_between_failures: float = math.inf
    save_every_seconds: float | None = None
    elastic: tuple[int, int] | None = None  # the least and the most ranks
    memory: NodeMemory | None = None
    nan: NanPlan = field(default_factory=NanPlan)
    rehearsal: RehearsalPlan | None = None
