"""A rank's output, on its way to the log."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from local import train
from tables import rows

from prefect_gpusafe.common.redaction import Redactor
from prefect_gpusafe.controller.sinks import BURST_LINES, LINES_PER_SECOND, OutputLimit
from prefect_gpusafe.node.output import BURST_CHARACTERS, CHARACTERS_PER_SECOND, LINE_BYTES, Log, Stream


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r\n", "é".encode(), b"\xff", b"hunter2"]), max_size=40), st.data())
def test_lines_do_not_depend_on_how_the_output_was_cut(pieces, data):
    def lines(chunks):
        log = Log(Redactor(["hunter2"]), 0)
        stream = Stream(log)
        for chunk in chunks:
            stream.feed(chunk)
        stream.finish()
        return log.take(0, final=True)

    whole = b"".join(pieces)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(whole))))), len(whole)]
    expected = [line for line in whole.decode(errors="replace").replace("hunter2", "***").splitlines() if line]
    assert lines(whole[start:end] for start, end in itertools.pairwise(cuts)) == expected


def logged(data, secrets=()):
    log = Log(Redactor(secrets), 0)
    Stream(log).feed(data)
    return [*log.take(0, final=True), *filter(None, [log.take_bar(0, final=True)])]


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"\x1b[31mred\x1b[0m\n", ["red"]),
        (b"a\x1b]52;c;eA==\x07b\n", [r"a\x1b]52;c;eA==\x07b"]),
        (b"windows\r\n", ["windows"]),
        (b"\n  \n", []),
        (
            b"a: 3.1 it/s, x\nERROR: 3 MB/s, y\n[cpu 5%|3 it/s]\n",
            ["a: 3.1 it/s, x", "ERROR: 3 MB/s, y", "[cpu 5%|3 it/s]"],
        ),
        (
            b"1it [00:01, 2.9it/s]\n 5%|#| 1/20 [00:03<?, ?it/s]\n2it [00:02, 3.0s/it, a=1]\n",
            ["2it [00:02, 3.0s/it, a=1]"],
        ),
        (b"\r 1%|#|\r 2%|#|\r 3%|#|\n", [" 3%|#|"]),
    ],
)
def test_a_line_is_logged_as_a_terminal_would_show_it(data, lines):
    assert logged(data) == lines


def test_a_long_line_is_cut_without_leaving_half_a_secret():
    [line] = logged(b"x" * (LINE_BYTES + 2) + b"hunter2" * 100 + b"\n", ["hunter2"])
    assert "more bytes dropped" in line
    assert "hu" not in line


def test_past_the_burst_lines_are_counted_and_the_rate_lets_later_ones_through():
    log, line = Log(Redactor([]), 0), b"x" * 1000
    for _ in range(BURST_CHARACTERS // 1000 + 7):
        log.add(line)
    assert log.take(1)[-1] == "WARNING: 7 lines of output came too fast, and were dropped."
    for _ in range(100):
        log.add(line)
    assert len(log.take(1)) == CHARACTERS_PER_SECOND // 1000


def test_all_kinds_of_output_reach_the_logs_and_a_progress_bar_does_not_flood_them():
    records = train("jobs:speak", workers=2).records
    levels = {record["message"]: record["level"] for record in records}
    for rank in (0, 1):
        for text in ("printed by", "complained by", "INFO:user:logged by", "native from", "child of"):
            assert levels[f"[rank {rank}] {text} {rank}"] == 20
        assert levels[f"[rank {rank}] WARNING:user:warned by {rank}"] == 30
        assert f"[rank {rank}] no newline" in levels
    assert sum("%|" in record["message"] for record in records) == 1


@pytest.mark.slow
@pytest.mark.long
def test_floods_take_no_more_memory_than_a_quiet_run_and_say_what_was_dropped():
    quiet, ran = train("faults:launcher_peak_kb"), train("faults:flood")
    assert ran.result - quiet.result < 50_000  # the flood is 200,000 kB of output and a million reports
    assert len(ran.logs) < 2_000_000
    assert re.search(r"WARNING: [\d,]+ lines of output came too fast, and were dropped", ran.logs)
    assert re.search(r"xxx \[about 99,99\d,\d+ more bytes dropped\]", ran.logs)
    assert "bad \ufffd\ufffd bytes" in ran.logs
    [loss] = rows(ran.artifacts["metrics"])
    dropped = re.search(r"([\d,]+) reports came too fast", ran.artifacts["metrics"])[1]
    assert int(loss["Reports"]) + int(dropped.replace(",", "")) == 1_000_000
    assert loss["Last"] == "1e-06"
    assert len(rows(ran.artifacts["checkpoints"])) == 1


@pytest.mark.parametrize("ranks", [2, 64])
def test_a_tasks_output_is_bounded_whatever_its_ranks_and_errors_and_last_lines_get_through(ranks):
    limit, lines = OutputLimit(), []
    for count in range(20_000):
        lines += limit.add(count % ranks, f"line {count}", now=count / 1000)
    assert limit.add(1, "ERROR: disk full", now=20, backed_up=True) == [(40, "[rank 1] ERROR: disk full")]
    assert limit.add(1, "waits", now=30, backed_up=True) == []
    lines += limit.end_attempt()
    assert len(lines) <= BURST_LINES + 20 * LINES_PER_SECOND + ranks + 2
    assert all(
        f"line {count}" in "".join(text for _, text in lines[-ranks:]) for count in range(20_000 - ranks, 20_000)
    )
