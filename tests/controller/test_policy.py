"""What follows an attempt."""

import pytest

from prefect_gpusafe import DeviceError, PayloadError, PlacementError, RankError, StorageError
from prefect_gpusafe.controller.outcome import Outcome, Preemption
from prefect_gpusafe.controller.policy import Finish, GiveUp, History, Policy, Restart, Retry
from prefect_gpusafe.timeouts import Timeouts

POLICY = Policy(max_preemptions=2, timeouts=Timeouts())
SIGTERM = Preemption("node a", RankError("Rank 1 received SIGTERM.", rank=1), draining=False)
DRAIN = Preemption("node a", RankError("Ray is draining node a."), draining=True)


def decide(outcome, preemptions=0, other_hosts=False):
    return POLICY.decide(outcome, History(preemptions), other_hosts=other_hosts)


def test_an_attempt_with_neither_an_error_nor_a_notice_finishes():
    assert decide(Outcome()).action == Finish()


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (RankError("crash"), Retry),
        (PlacementError("busy", retryable=True), Retry),
        (KeyError("a fault of this package"), Retry),
        (PayloadError("no module"), GiveUp),
        (DeviceError("wrong GPU"), GiveUp),
        (StorageError("full"), GiveUp),
    ],
)
def test_an_error_is_retried_unless_no_attempt_could_end_otherwise(error, action):
    decision = decide(Outcome(error))
    assert (decision.action, decision.result, decision.move) == (action(error), "failed", False)


@pytest.mark.parametrize("error", [None, RankError("lost its peer"), StorageError("slow", retryable=True)])
def test_a_preemption_restarts_without_a_retry_however_the_ranks_ended(error):
    decision = decide(Outcome(error, SIGTERM), preemptions=1)
    assert (decision.action, decision.result, decision.history.preemptions) == (Restart(), "preempted", 2)


def test_a_preemption_does_not_hide_an_error_that_is_final():
    error = StorageError("full")
    assert decide(Outcome(error, SIGTERM)).action == GiveUp(error)


def test_past_the_limit_a_preemption_uses_a_retry():
    action = decide(Outcome(None, SIGTERM), preemptions=2).action
    assert isinstance(action, Retry)
    assert action.error.rank == 1
    assert "max_preemptions=2 is used up" in str(action.error)


@pytest.mark.parametrize(
    ("preemption", "other_hosts", "move"),
    [(SIGTERM, False, False), (SIGTERM, True, True), (DRAIN, False, True), (None, True, True), (None, False, False)],
)
def test_a_gang_leaves_a_suspect_node_if_there_is_another_or_the_node_is_going(preemption, other_hosts, move):
    decision = decide(Outcome(RankError("lost"), preemption, suspects=frozenset("a")), other_hosts=other_hosts)
    assert (decision.move, decision.history.avoid) == (move, {"a"})


def test_gpus_are_given_back_over_a_long_retry_delay():
    assert [POLICY.holds_reservation_over(seconds) for seconds in (0, 30, 31)] == [True, True, False]
