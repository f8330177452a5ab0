"""Runs the attempts of a task in this process, as one rank whose saves go straight to a folder."""

from pathlib import Path

from rank_internals import ActAt, make_rank

from prefect_gpusafe.checkpoints.manager import CheckpointManager
from prefect_gpusafe.rank.channel import Channel


def next_attempt(folder, *, call="a", **actions):
    """The rank of an attempt, which is offered what the folder holds. Each action is due from the given poll on."""
    manager = CheckpointManager(str(folder), print)
    plan = manager.begin_attempt(call_id=call)
    manager.close(None)
    Path(folder).mkdir(exist_ok=True)
    channel = Channel(0, None)
    channel._actions = [ActAt(action, poll, poll) for action, poll in actions.items()]
    return make_rank(folder, call, plan, channel)


def ask(me, action):
    """As the controller does: the action is due at the rank's next poll."""
    channel = me._channel
    channel._actions.append(ActAt(action, channel._polls + 1, 10**9))
