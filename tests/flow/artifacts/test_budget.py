"""The budget for the artifacts' requests."""

import time

import httpx
from hypothesis import given
from hypothesis import strategies as st

from prefect_gpusafe.flow.artifacts.budget import Budget


@given(st.integers(10, 400), st.lists(st.tuples(st.floats(0, 20), st.integers(1, 100), st.booleans()), max_size=40))
def test_no_minute_has_more_requests_than_the_budget(per_minute, bursts):
    budget, now, sent = Budget(per_minute), 1000.0, []
    for pause, count, is_routine in bursts:
        now += pause
        sent += [now for _ in range(count) if budget.take(now, is_routine=is_routine)]
    assert all(last - first >= 59.99 for first, last in zip(sent, sent[per_minute:], strict=False))


def test_routine_updates_leave_room_for_a_tasks_last_ones():
    budget = Budget(160)
    assert [sum(budget.take(1, is_routine=is_routine) for _ in range(100)) for is_routine in (True, False)] == [20, 20]


def test_nothing_is_sent_before_the_time_that_a_refusal_names():
    budget = Budget(160)
    budget.pause_after(httpx.Response(429, headers={"Retry-After": "30"}))
    assert [budget.take(time.monotonic() + later, is_routine=False) for later in (29, 31)] == [False, True]
