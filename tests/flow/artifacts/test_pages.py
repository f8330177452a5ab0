"""What the artifacts show, from events."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tables import rows

from prefect_gpusafe.checkpoints import Checkpoint
from prefect_gpusafe.controller import events
from prefect_gpusafe.flow.artifacts.markup import table
from prefect_gpusafe.flow.artifacts.pages import METRICS, POINTS, ArtifactState, MetricSummary
from prefect_gpusafe.protocol.messages import Reports


@given(st.integers(1, 3000), st.integers(0, 3000))
def test_a_series_stays_small_and_keeps_its_extremes_its_end_and_a_gap(count, gap):
    summary = MetricSummary(rank=0)
    for step in range(count):
        summary.add(step, float("nan") if step == gap else float(step))
    points = summary.series.points()
    assert len(points) <= POINTS
    assert points[-1][0] == count - 1
    assert (gap in dict(points)) == (gap < count)
    assert summary.high == max(set(range(count)) - {gap}, default=None)


def rendered(*happened):
    state = ArtifactState()
    for event in (events.AttemptStarted(1, time=100), *happened):
        state.record(event)
    return {kind: data for kind, (data, _) in state.render([]).items()}


def test_an_attempts_duration_comes_from_the_times_of_its_events():
    page = rendered(events.Launching(1, Checkpoint(7, "/x")), events.AttemptEnded("failed", "why", time=112.5))
    assert [(row["Outcome"], row["Seconds"], row["Cause"]) for row in rows(page["attempts"])] == [
        ("failed", "12.5", "why")
    ]


def test_a_long_error_is_whole_in_lines_that_fit_the_page():
    shown = rendered(events.AttemptEnded("failed", "word " * 300))["attempts"].partition("####")[2]
    assert shown.count("word") == 300
    assert max(map(len, shown.splitlines())) <= 80


def test_the_lowest_rank_that_reports_a_metric_is_shown():
    reports = [Reports(rank, [(1, 4, {"loss": float(rank)})], 0) for rank in (2, 1, 3)]
    page = rendered(*reports)
    assert [(row["Last"], row["Rank"]) for row in rows(page["metrics"])] == [("1", "1")]
    assert page["progress"] == 25


def test_metrics_past_the_limit_are_dropped_with_a_note():
    page = rendered(Reports(0, [(1, None, {f"m{index}": 1.0 for index in range(METRICS + 1)})], 0))["metrics"]
    assert len(rows(page)) == METRICS
    assert f"after the first {METRICS} names were dropped" in page


@pytest.mark.parametrize("text", ["a|b", "<b>x</b>", "*x*", "`x`", "[x](y)", "_x_", "&amp;", "www.example.org"])
def test_text_in_a_cell_stays_text(text):
    [cell] = re.findall("<td.*?>(.*)</td>", MarkdownIt().enable("table").render(table(["Name"], [[text]])))
    assert html.unescape(re.sub("</?code>", "", cell)) == text
    assert not re.search("<(?!/?code>)", cell)
