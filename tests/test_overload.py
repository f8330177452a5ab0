"""Floods, secrets and an absent API never harm the training, or leak."""

import itertools
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prefect.blocks.system import Secret
from prefect.settings import PREFECT_API_URL, temporary_settings
from pydantic import SecretStr
from rig import Server, artifacts_of, eventually, rows, train

from prefect_gpusafe.flow.artifacts.series import POINTS, Series
from prefect_gpusafe.node.output import Log, Stream
from prefect_gpusafe.redaction import Redactor


def test_floods_keep_memory_bounded_and_say_what_was_dropped(cpus):
    ran = train("faults:flood")
    peak, now = (int(re.search(rf"{name}:\s+(\d+) kB", ran.result)[1]) for name in ("VmHWM", "VmRSS"))
    assert peak - now < 50_000
    assert len(ran.logs) < 2_000_000
    assert re.search(r"WARNING: [\d,]+ lines of output came too fast, and were dropped", ran.logs)
    assert re.search(r"xxx \[about 99,99\d,\d+ more bytes dropped\]", ran.logs)
    assert "bad \ufffd\ufffd bytes" in ran.logs
    [loss] = rows(ran.artifacts["metrics"])
    dropped = re.search(r"([\d,]+) reports came too fast", ran.artifacts["metrics"])[1]
    assert int(loss["Reports"]) + int(dropped.replace(",", "")) == 1_000_000
    assert loss["Last"] == "1e-06"
    assert len(rows(ran.artifacts["checkpoints"])) == 1


def test_secrets_show_in_no_log_artifact_or_error(cpus):
    token, key = "tok" + "3n-9f8e7d6c5b4a", "-----BEGIN KEY-----\nMIIEvQIBADANBg\n-----END KEY-----"
    ran = train("faults:leak", env={"TOKEN": Secret(value=token), "PEM": SecretStr(key), "HF_TOKEN": "hf_abcdefgh"})
    assert f"cannot log in with *** ({len(token)})" in str(ran.error)
    shown = repr([ran.logs, ran.artifacts, ran.error, ran.error.remote_traceback, ran.state.message])
    assert [secret for secret in (token[:6], token[6:], "MIIEvQIBADANBg", "hf_abcdefgh") if secret in shown] == []


@pytest.mark.timeout(600)
def test_training_goes_on_while_the_api_is_down_for_two_minutes_and_artifacts_catch_up(cpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1], tmp_path)

    def step():
        return int(eventually((tmp_path / "running-1-0").read_text))

    def run():
        with temporary_settings({PREFECT_API_URL: server.url}):
            return train("faults:save_and_wait", tmp_path, keep_checkpoints=1)

    with ThreadPoolExecutor() as pool:
        with server:
            running = pool.submit(run)
            eventually((tmp_path / "running-1-0").exists, 120)
        back_at = time.monotonic() + 120
        while time.monotonic() < back_at:
            goal = step() + 10
            eventually(lambda: step() > goal, 30)  # noqa: B023
        with server:
            (tmp_path / "finish-1").touch()
            ran = running.result()
            artifacts = artifacts_of(ran.id, server.url)
    last = str(ran.result[1].step)
    assert [row["Outcome"] for row in rows(artifacts["attempts"])] == ["succeeded"]
    assert [rows(artifacts["metrics"])[0][column] for column in ("Last", "Reports")] == [last, last]
    assert rows(artifacts["checkpoints"])[0]["Step"] == last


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


@given(st.integers(1, 3000), st.integers(0, 3000))
def test_a_series_stays_small_and_keeps_its_extremes_its_end_and_a_gap(count, gap):
    series = Series(0)
    for step in range(count):
        series.add(step, float("nan") if step == gap else float(step))
    assert len(series.points) <= POINTS
    assert series.points[-1][0] == count - 1
    assert (gap in dict(series.points)) == (gap < count)
    assert series.high == max(set(range(count)) - {gap}, default=None)
