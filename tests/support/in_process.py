"""Runs the attempts of a task in this process, as one rank whose saves go straight to a folder."""

from dataclasses import replace
from pathlib import Path

from prefect_gpusafe.checkpoints.manager import CheckpointManager
from prefect_gpusafe.protocol.assignment import Assignment, Attempt, Job, RankInfo
from prefect_gpusafe.protocol.messages import ActAt
from prefect_gpusafe.rank.channel import Channel
from prefect_gpusafe.rank.context import RankContext
from prefect_gpusafe.rank.current import Rank
from prefect_gpusafe.task.targets import ScriptTarget


def next_attempt(folder, *, call="a", arguments=None, **actions):
    """The rank of an attempt, which is offered what the folder holds. Each action is due from the given poll on.

    A test calls its program from several lines, which would be taken for several fits if the target were the same.
    """
    manager = CheckpointManager(str(folder), print)
    plan = manager.begin_attempt(call_id=call)
    manager.close(None)
    Path(folder).mkdir(exist_ok=True)
    channel = Channel(0, None)
    channel._actions = [ActAt(action, poll, poll) for action, poll in actions.items()]
    job = Job(target=ScriptTarget(module=f"attempt_{plan.token}"), call_id=call, checkpoint_folder=str(folder))
    job = replace(job, call={f"argument {name}": repr(value) for name, value in (arguments or {}).items()})
    attempt = Attempt(token=plan.token, generation=plan.generation, offered=plan.offered)
    return Rank(RankContext(Assignment(job, attempt, RankInfo(), scratch=Path(folder)), channel))


def ask(me, action):
    """As the controller does: the action is due at the rank's next poll."""
    channel = me._channel
    channel._actions.append(ActAt(action, channel._polls + 1, 10**9))
