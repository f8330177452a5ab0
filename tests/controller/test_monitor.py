"""When an attempt is over, in simulated time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_gpusafe import DeviceError
from prefect_gpusafe.common.timeouts import Timeouts
from prefect_gpusafe.controller.monitor import AttemptMonitor, MonitorSettings
from prefect_gpusafe.protocol import messages as m

RAISED = m.Raised(1, "ValueError", "cause", "ValueError: cause")
LOST_PEER = m.Raised(0, "RuntimeError", "", "[../gloo/transport/tcp/pair.cc:547] Connection closed by peer")
REPORT = m.Reports(0, [], 0)
BEGAN = m.Began(0), m.Began(1)


def entered(rank, count):
    return m.Heartbeat(rank, {"gloo 0": m.Collectives(count)})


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
        pytest.param([*BEGAN, entered(0, 1), entered(1, 2)], 100, id="a wait in a collective"),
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


def test_silence_before_the_first_report_is_a_stall_too_and_without_a_stall_timeout_any_silence_is_borne():
    assert monitor_after(*BEGAN).over(10**6)
    assert not monitor_after(*BEGAN, REPORT, stall=None).over(10**6)


@pytest.mark.parametrize(
    ("event", "script", "counts"),
    [
        (REPORT, False, True),
        (m.IoActivity(10**7), False, True),
        (m.IoActivity(10**6), False, False),
        (entered(0, 5), False, True),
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
    assert monitor_after(*BEGAN, RAISED, m.Terminated(0)).outcome().interruption is None
    assert monitor_after(*BEGAN, m.Returned(0), m.Returned(1), m.Draining("node a")).outcome().succeeded


@given(st.permutations([m.Returned(0), m.Exited(0, 0), m.Returned(1), m.Exited(1, 0)]))
def test_ranks_that_return_after_a_notice_are_never_a_success(rest):
    monitor = monitor_after(*BEGAN, m.Terminated(1), *rest)
    assert monitor.over(0)
    assert monitor.outcome().interruption.node == "node b"


@pytest.mark.parametrize(
    ("gone", "gathering", "at", "over"),
    [(True, True, 3, True), (True, True, 1, False), (True, False, 3, False), (False, True, 3, False)],
)
def test_the_grace_ends_early_only_for_a_loop_that_waits_for_a_rank_that_has_gone(gone, gathering, at, over):
    monitor = monitor_after(*BEGAN, m.Terminated(0), *[RAISED, m.Exited(1, 1)] * gone)
    monitor.record(m.Heartbeat(0, None, gathering=gathering), at)
    assert monitor.over(10) == over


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


@pytest.mark.parametrize(("reported", "ends"), [(True, True), (False, False)])
def test_once_the_training_has_reported_a_download_puts_a_stall_off_only_so_long(reported, ends):
    monitor = monitor_after(*BEGAN, *([REPORT] if reported else [entered(0, 1), entered(1, 2)]))
    over = [monitor.record(m.IoActivity(10**6), now) or monitor.over(now) for now in range(1200)]
    assert not any(over[:1000])
    assert any(over) == ends


def test_cuda_that_does_not_start_is_a_device_error_and_its_gpu_is_suspected():
    monitor = monitor_after(m.Starting(0, "group"), m.Starting(1, "device"), stall=None)
    assert [monitor.over(119), monitor.over(121)] == [False, True]
    error = monitor.outcome().error
    assert (type(error), error.retryable, monitor.suspect_rank(error)) == (DeviceError, True, 1)


@pytest.mark.parametrize("others", [[], [m.Starting(0, "import"), m.Starting(1, "group")]])
def test_a_rendezvous_that_hangs_names_the_rank_that_never_joined(others):
    monitor = monitor_after(m.Starting(0, "group"), *others, stall=None)
    assert [monitor.over(119), monitor.over(121)] == [False, True]
    assert "rank 1 on node b never joined" in str(monitor.outcome().error)
    assert "NCCL_SOCKET_IFNAME" in str(monitor.outcome().error)


@pytest.mark.parametrize(
    ("event", "suspected"),
    [
        (m.Exited(1, -11), True),
        (m.Raised(1, "AcceleratorError", "CUDA error: an illegal memory access was encountered", ""), True),
        (m.Raised(1, "AcceleratorError", "CUDA error: device-side assert triggered", ""), False),
        (m.Raised(1, "OutOfMemoryError", "CUDA error: out of memory", ""), False),
        (m.Exited(1, -9), False),
        (RAISED, False),
    ],
)
def test_only_what_hardware_could_cause_makes_a_place_suspect(event, suspected):
    monitor = monitor_after(*BEGAN, event)
    assert (monitor.suspect_rank(monitor.outcome().error) == 1) == suspected


@pytest.mark.parametrize(
    ("events", "stuck_at"),
    [
        ([RAISED], None),
        ([m.Resumed(0, 7), RAISED], 7),
        ([m.Resumed(0, 7), m.Reports(0, [(7, None, {})], 0), RAISED], 7),
        ([m.Resumed(0, 7), m.Reports(0, [(8, None, {})], 0), m.Resumed(1, 7), RAISED], None),
        ([m.Resumed(0, 7), m.Exited(1, -9)], None),
    ],
)
def test_a_checkpoint_is_suspect_if_the_ranks_opened_it_and_failed_before_any_progress(events, stuck_at):
    assert monitor_after(*BEGAN, *events).stuck_at() == stuck_at
