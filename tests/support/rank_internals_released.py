"""rank_internals.py for the release at commit 864050c. It imports only beside that release."""

from pathlib import Path

from prefect_gpusafe.messages import ActAt
from prefect_gpusafe.rank.lines import Lines
from prefect_gpusafe.rank.setting import Setting

from prefect_gpusafe.rank.context import Rank
from prefect_gpusafe.rank.saving import Saver

__all__ = ["ActAt", "make_rank"]


def make_rank(folder, call, plan, channel):
    saver = Saver(channel, str(folder), Path(folder), plan.token, plan.generation, 0, 1, Lines(channel, plan.offered))
    return Rank(Setting(call_id=call), saver)
