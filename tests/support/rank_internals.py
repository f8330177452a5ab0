"""What in_process.py needs of the package that differs between releases. rank_internals_released.py is its twin."""

from pathlib import Path

from prefect_gpusafe.protocol.assignment import Assignment, Attempt, Job, RankInfo
from prefect_gpusafe.protocol.messages import ActAt
from prefect_gpusafe.rank.context import Rank
from prefect_gpusafe.rank.saving import Saver
from prefect_gpusafe.task.targets import ScriptTarget

__all__ = ["ActAt", "make_rank"]


def make_rank(folder, call, plan, channel):
    job = Job(target=ScriptTarget(file=__file__), call_id=call, checkpoint_folder=str(folder))
    attempt = Attempt(token=plan.token, generation=plan.generation, offered=plan.offered)
    return Rank(Saver(Assignment(job, attempt, RankInfo(), scratch=Path(folder)), channel))
