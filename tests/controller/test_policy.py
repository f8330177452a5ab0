"""What follows an attempt."""

from dataclasses import replace

import pytest

from prefect_gpusafe import Checkpoint, DeviceError, PayloadError, PlacementError, RankError, StorageError
from prefect_gpusafe.common.timeouts import Timeouts
from prefect_gpusafe.controller.monitor import Culprit, Interruption, Outcome, Reason
from prefect_gpusafe.controller.policy import Finish, GiveUp, History, Policy, Restart, Retry
from prefect_gpusafe.controller.requests import Growth

POLICY = Policy(max_preemptions=2, timeouts=Timeouts())
SIGTERM = Interruption(Reason.SIGTERM, RankError("Rank 1 received SIGTERM.", rank=1), "node a")
DRAIN = Interruption(Reason.DRAINING, RankError("Ray is draining node a."), "node a")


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


@pytest.mark.parametrize("outcome", [Outcome(None, SIGTERM), Outcome(RankError("lost"), lost_capacity=True)])
def test_only_the_preemptions_and_losses_since_the_training_last_advanced_count(outcome):
    def actions(advances):
        history = History()
        for advanced in advances:
            decision = POLICY.decide(replace(outcome, advanced=advanced), history, other_hosts=True)
            history = decision.history
            yield type(decision.action)

    assert list(actions([False] * 3)) == [Restart, Restart, Retry]
    assert list(actions([True] * 9 + [False] * 2)) == [Restart] * 10 + [Retry]


@pytest.mark.parametrize(
    ("preemption", "other_hosts", "move"),
    [(SIGTERM, False, False), (SIGTERM, True, True), (DRAIN, False, True), (None, True, True), (None, False, False)],
)
def test_a_gang_leaves_a_suspect_node_if_there_is_another_or_the_node_is_going(preemption, other_hosts, move):
    decision = decide(Outcome(RankError("lost"), preemption, suspects=frozenset("a")), other_hosts=other_hosts)
    assert (decision.move, decision.history.avoid) == (move, {"a"})


def test_gpus_are_given_back_over_a_long_retry_delay():
    assert [POLICY.holds_reservation_over(seconds) for seconds in (0, 30, 31)] == [True, True, False]


def in_turn(*outcomes, room=True, policy=POLICY):
    decisions = [policy.decide(outcomes[0], History(), other_hosts=False, room_elsewhere=room)]
    for outcome in outcomes[1:]:
        decisions.append(policy.decide(outcome, decisions[-1].history, other_hosts=False, room_elsewhere=room))
    return decisions


def crash(place, **facts):
    return Outcome(RankError("crash"), culprit=Culprit(frozenset([place]), place), **facts)


@pytest.mark.parametrize("room", [True, False])
def test_a_gang_moves_after_the_second_crash_in_one_place_if_there_is_room(room):
    decisions = in_turn(crash("a/0"), crash("a/1"), crash("a/0"), room=room)
    assert [decision.move for decision in decisions] == [False, False, room]
    assert decisions[-1].history.faulty == {"a/0"}


def test_a_checkpoint_is_passed_over_after_two_failures_in_a_row_unless_the_gang_moves_instead():
    one, other = (Outcome(RankError("bad"), failed_resume=Checkpoint(1, uri)) for uri in "ab")
    passed = [decision.pass_over for decision in in_turn(one, other, one, Outcome(RankError("later")), one, one)]
    assert passed == [None] * 5 + [one.failed_resume]
    assert not any(decision.pass_over for decision in in_turn(*[crash("a/0", failed_resume=one.failed_resume)] * 2))


def test_losses_use_no_retry_up_to_a_limit():
    lost, policy = Outcome(RankError("lost"), lost_capacity=True), Policy(1, Timeouts(), spare_workers=2)
    assert [type(decision.action) for decision in in_turn(*[lost] * 4, policy=policy)] == [Restart] * 3 + [Retry]


@pytest.mark.parametrize(
    ("room", "left", "budget", "size"),
    [(4, 100, 999, 4), (2, 100, 999, None), (4, 25, 999, None), (4, 100, 25, None), (4, float("nan"), 999, 4)],
)
def test_a_gang_grows_if_that_gains_more_time_than_a_restart_takes(room, left, budget, size):
    growth = Growth(8, lambda: room)
    growth.placed(2, 0)
    assert growth.new_size(10, left, budget) is None
    assert growth.new_size(50, left, budget) == size


def test_after_a_restart_that_brought_no_more_ranks_a_gang_waits_longer_each_time():
    growth, now, stops = Growth(8, lambda: 8), 0, []
    growth.placed(2, now)
    for now in range(1, 500):
        if growth.new_size(now, 10**6, 10**6):
            stops.append(now)
            growth.placed(2, now)
            growth.begin_attempt()
    assert stops == [6, 66, 186, 426]
