"""When an attempt is over, in simulated time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_gpusafe import DeviceError
from prefect_gpusafe import messages as m
from prefect_gpusafe.controller.monitor import AttemptMonitor, MonitorSettings
from prefect_gpusafe.timeouts import Timeouts

RAISED = m.Raised(1, "ValueError", "cause", "ValueError: cause")
LOST_PEER = m.Raised(0, "RuntimeError", "", "[../gloo/transport/tcp/pair.cc:547] Connection closed by peer")
REPORT = m.Reports(0, [], 0)
BEGAN = m.Began(0), m.Began(1)


def monitor_after(*events, stall=100, output_is_progress=False):
    """Two ranks, whose events all come at time 0."""
    monitor = AttemptMonitor(["node a", "node b"], MonitorSettings(stall, 20, output_is_progress, Timeouts()), 0)
    for event in events:
        monitor.record(event, 0)
    return monitor


@pytest.mark.parametrize(
    ("events", "seconds"),
    [
        pytest.param([*BEGAN, REPORT], 100, id="a stall"),
        pytest.param([m.Began(0)], 1000, id="imports"),
        pytest.param([*BEGAN, REPORT, m.Busy(0, True)], 1000, id="a save"),
        pytest.param([*BEGAN, m.Heartbeat(0, 1), m.Heartbeat(1, 2)], 100, id="a wait in a collective"),
        pytest.param([*BEGAN, LOST_PEER], 10, id="a cause that lags"),
        pytest.param([*BEGAN, m.Terminated(0)], 20, id="grace"),
        pytest.param([*BEGAN, m.Returned(0), m.Returned(1)], 30, id="exit handlers"),
    ],
)
def test_each_wait_ends_at_its_deadline(events, seconds):
    monitor = monitor_after(*events)
    assert [monitor.over(seconds - 0.1), monitor.over(seconds + 0.1)] == [False, True]


@pytest.mark.parametrize(
    "event", [RAISED, m.Exited(1, -9), m.NodeLost("node b", "gone"), m.CheckFailed(DeviceError("wrong GPU"))]
)
def test_a_real_failure_ends_the_attempt_at_once(event):
    monitor = monitor_after(*BEGAN, event)
    assert monitor.over(0)
    assert not monitor.outcome().succeeded


def test_silence_before_the_first_report_is_preparation_and_without_a_stall_timeout_any_silence_is_borne():
    assert not monitor_after(*BEGAN).over(10**6)
    assert not monitor_after(*BEGAN, REPORT, stall=None).over(10**6)


@pytest.mark.parametrize(
    ("event", "script", "counts"),
    [
        (REPORT, False, True),
        (m.IoActivity(), False, True),
        (m.Heartbeat(0, 5), False, True),
        (m.Heartbeat(0, None), False, False),
        (m.Output(0, "line"), False, False),
        (m.Output(0, "line"), True, True),
    ],
)
def test_what_counts_as_progress(event, script, counts):
    monitor = monitor_after(*BEGAN, REPORT, output_is_progress=script)
    monitor.record(event, 90)
    assert monitor.over(150) != counts


def test_in_a_stall_the_rank_whose_heartbeat_stopped_is_blamed_with_its_stack():
    monitor = monitor_after(*BEGAN, REPORT)
    monitor.record(m.Heartbeat(0, None), 100)
    assert monitor.over(101)
    assert monitor.wants_stacks
    monitor.record(m.Stack(1, "in forward"), 101)
    assert monitor.outcome().error.rank == 1
    assert "in forward" in str(monitor.outcome().error)


def test_ranks_are_told_to_stop_at_a_call_that_none_has_made():
    monitor = monitor_after(*BEGAN)
    assert monitor.record(m.Terminated(1), 1) == [m.Ask("interrupt")]
    assert monitor.record(m.Terminated(0), 1) == monitor.record(m.Ack(0, "interrupt", 7, 3), 1) == []
    assert monitor.record(m.Ack(1, "interrupt", 9, 2), 1) == [m.ActAt("interrupt", 10, 4)]


def test_sigterm_after_a_failure_or_after_all_have_returned_is_no_preemption():
    assert monitor_after(*BEGAN, RAISED, m.Terminated(0)).outcome().preemption is None
    assert monitor_after(*BEGAN, m.Returned(0), m.Returned(1), m.Draining("node a")).outcome().succeeded


@given(st.permutations([m.Returned(0), m.Exited(0, 0), m.Returned(1), m.Exited(1, 0)]))
def test_ranks_that_return_after_a_notice_are_never_a_success(rest):
    monitor = monitor_after(*BEGAN, m.Terminated(1), *rest)
    assert monitor.over(0)
    assert monitor.outcome().preemption.node == "node b"


@pytest.mark.parametrize(("listens", "seconds_left", "ends"), [(True, 99, 20), (True, 5, 5), (False, 99, 0)])
def test_cancelled_ranks_get_their_grace_within_the_time_that_is_left_if_they_can_use_it(listens, seconds_left, ends):
    monitor = monitor_after(*BEGAN)
    assert monitor.cancel(0, seconds_left) == [m.Ask("interrupt")]
    for rank in (0, 1):
        monitor.record(m.Ack(rank, "interrupt", 0, listens=listens), 0)
    assert monitor.over(ends - 0.1) == (not listens)
    assert monitor.over(ends + 0.1)
    assert not monitor.outcome().succeeded


def test_a_request_waits_until_every_rank_can_answer_and_to_finish_is_a_success():
    monitor = monitor_after(m.Began(0))
    assert monitor.request("finish", 0) == []
    assert monitor.record(m.Began(1), 0) == [m.Ask("finish")]
    for event in (m.Ack(0, "finish", 0, 1), m.Ack(1, "finish", 0, 1), m.Returned(0), m.Returned(1)):
        monitor.record(event, 0)
    assert monitor.outcome().succeeded


@pytest.mark.parametrize(("calls", "in_loop", "stopped"), [(5, False, True), (5, True, False), (0, False, False)])
def test_only_code_that_saves_on_should_stop_is_stopped_for_a_save(calls, in_loop, stopped):
    monitor = monitor_after(*BEGAN)
    monitor.request("save", 0, stop_to_save=True)
    monitor.record(m.Ack(0, "save", 9, calls, in_loop), 0)
    assert (m.Ask("interrupt") in monitor.record(m.Ack(1, "save", 9, calls, in_loop), 0)) == stopped
