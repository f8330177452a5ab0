"""Reports become combined values, and the lists that `future.metrics()` gives."""

import math

import pytest

from prefect_gpusafe.common.metrics import Shares
from prefect_gpusafe.controller import events
from prefect_gpusafe.controller.reducer import Reducer
from prefect_gpusafe.flow.futures import POINTS, MetricLog
from prefect_gpusafe.protocol.messages import Notice, Reports, Resumed


def logged(*happened):
    reducer, log = Reducer(), MetricLog()
    for event in happened:
        for passed in reducer.apply(event):
            log(passed)
    return log.read()


def shares(rank, reduction, *steps_and_values):
    numbering = Shares()
    return Reports(rank, [(step, None, numbering.of({"x": x}, reduction, step)) for step, x in steps_and_values], 0)


def plain(rank, *steps, value=0):
    return Reports(rank, [(step, None, {"x": value}) for step in steps], 0)


@pytest.mark.parametrize(("reduction", "value"), [("mean", 3), ("sum", 9), ("min", 1), ("max", 6)])
def test_the_ranks_values_for_a_step_are_combined_in_whatever_order_they_come(reduction, value):
    reports = [shares(rank, reduction, (7, x)) for rank, x in [(2, 6), (0, 1), (1, 2)]]
    assert logged(events.Reserved(3, 0), *reports) == {"x": [(7, value)]}


def test_a_step_that_one_rank_has_not_reported_has_no_value():
    reports = shares(0, "sum", (1, 1), (2, 1), (3, 1)), shares(1, "sum", (2, 10), (3, 20))
    assert logged(events.Reserved(2, 0), *reports) == {"x": [(2, 11), (3, 21)]}


def test_values_of_different_attempts_are_never_combined():
    happened = events.Reserved(2, 0), shares(0, "sum", (1, 1)), events.Launching(2, None), shares(1, "sum", (1, 1))
    assert logged(*happened) == {}


@pytest.mark.parametrize("reduction", ["min", "max"])
def test_one_ranks_nan_is_not_hidden(reduction):
    reports = shares(0, reduction, (1, 1)), shares(1, reduction, (1, math.nan))
    assert math.isnan(logged(events.Reserved(2, 0), *reports)["x"][0][1])


def test_a_metric_that_only_some_ranks_reduce_gets_a_warning():
    reducer = Reducer()
    happened = events.Reserved(2, 0), shares(0, "mean", (1, 1)), events.AttemptEnded("succeeded")
    [notice] = [emitted for event in happened for emitted in reducer.apply(event) if isinstance(emitted, Notice)]
    assert notice.is_warning
    assert "'x'" in notice.text


def test_a_wrong_reduction_or_text_is_refused():
    with pytest.raises(ValueError, match="Write 'mean', 'sum', 'min' or 'max'"):
        Shares().of({"x": 1}, "median", 1)
    with pytest.raises(TypeError, match="needs numbers"):
        Shares().of({"x": "text"}, "mean", 1)


def test_the_lowest_rank_counts_and_reports_without_a_step_are_numbered():
    assert logged(plain(1, None, value=1), plain(0, None, None), plain(1, None, value=1)) == {"x": [(1, 0), (2, 0)]}


def test_steps_that_a_retry_does_again_stand_once():
    happened = plain(0, 1, 2, 3), events.Launching(2, None), Resumed(0, 1), plain(0, 2, 3, value=1)
    assert logged(*happened) == {"x": [(1, 0), (2, 1), (3, 1)]}


def test_a_long_run_keeps_its_first_and_all_of_its_newest_values():
    steps = [step for step, _ in logged(plain(0, *range(3 * POINTS)))["x"]]
    assert len(steps) <= POINTS
    assert steps[0] == 0
    assert steps[-POINTS // 2 :] == list(range(3 * POINTS))[-POINTS // 2 :]
