"""in_process.py for the release at commit 864050c, whose modules these are. It imports only beside that release."""

from pathlib import Path

from prefect_gpusafe.messages import ActAt
from prefect_gpusafe.rank.lines import Lines
from prefect_gpusafe.rank.setting import Setting

from prefect_gpusafe.checkpoints.manager import CheckpointManager
from prefect_gpusafe.rank.channel import Channel
from prefect_gpusafe.rank.context import Rank
from prefect_gpusafe.rank.saving import Saver


def next_attempt(folder, *, call="a", **actions):
    """The rank of an attempt, which is offered what the folder holds. Each action is due from the given poll on."""
    manager = CheckpointManager(str(folder), print)
    plan = manager.begin_attempt()
    manager.close(None)
    Path(folder).mkdir(exist_ok=True)
    channel = Channel(0, None)
    channel._actions = [ActAt(action, poll, poll) for action, poll in actions.items()]
    saver = Saver(channel, str(folder), Path(folder), plan.token, plan.generation, 0, 1, Lines(channel, plan.offered))
    return Rank(Setting(call_id=call), saver)


def ask(me, action):
    """As the controller does: the action is due at the rank's next poll."""
    channel = me._channel
    channel._actions.append(ActAt(action, channel._polls + 1, 10**9))
