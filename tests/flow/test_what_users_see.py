"""Logs and artifacts on a real server: text stays text, secrets stay out, and an absent API harms nothing."""

import base64
import re
import time
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from prefect.blocks.system import Secret
from prefect.settings import PREFECT_API_URL, temporary_settings
from processes import eventually, unused_port
from pydantic import SecretStr
from tables import rows

from flows import Server, artifacts_of, train
from prefect_gpusafe import GPUSafeTaskRunner


def test_secrets_show_in_no_log_artifact_or_error(cpus, tmp_path):
    token, key = "tok" + "3n-9f8e7d6c5b4a", "-----BEGIN KEY-----\nMIIEvQIBADANBg\n-----END KEY-----"
    env = {"TOKEN": Secret(value=token), "PEM": SecretStr(key), "HF_TOKEN": "hf_abcdefgh"}
    ran = train("faults:leak", env=env, runner=GPUSafeTaskRunner(storage=tmp_path))
    [marker] = [file.read_text() for file in tmp_path.rglob("*.rank-0.json")]
    [output] = [file.read_text() for file in tmp_path.rglob("*.log")]
    assert "***" in output
    assert '"note": "***"' in marker
    assert f"cannot log in with *** ({len(token)})" in str(ran.error)
    shown = repr([ran.logs, ran.artifacts, ran.error, ran.error.remote_traceback, ran.state.message, marker, output])
    assert [secret for secret in (token[:6], token[6:], "MIIEvQIBADANBg", "hf_abcdefgh") if secret in shown] == []


@pytest.mark.timeout(600)
@pytest.mark.long
def test_training_goes_on_while_the_api_is_down_for_two_minutes_and_artifacts_catch_up(cpus, tmp_path):
    server = Server(unused_port(), tmp_path)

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


def test_artifacts_show_odd_values_and_names_as_text(cpus):
    artifacts = train("jobs:report_oddities", workers=2, retries=1).artifacts
    assert artifacts["progress"] == 100
    assert [(row["Rank"], row["Device"]) for row in rows(artifacts["devices"])] == [("0", "cpu"), ("1", "cpu")]

    metrics = {row["Metric"]: row for row in rows(artifacts["metrics"])}
    assert {name: row["Last"] for name, row in metrics.items()} == {
        "loss": "0.1",
        "a|b <script>": "10",
        "only 1": "7",
        "nan": "NaN",
        "inf": "-inf",
        "vector": "tensor([0, 1, 2])",
        "text": "*[x](y)*\\n`",
    }
    assert [metrics["loss"][column] for column in ("Min", "Max", "Rank")] == ["0.1", "1", "0"]
    page = MarkdownIt().enable("table").render(artifacts["metrics"] + "\n\n" + artifacts["checkpoints"])
    assert "<code>a|b &lt;script&gt;</code>" in page
    assert not re.search("<script|<a |<em", page)
    picture = ElementTree.fromstring(base64.b64decode(re.search(r"base64,(.*?)\)", artifacts["metrics"])[1]))
    assert {"loss", "a|b <script>"} <= set(picture.itertext())

    assert "nan=NaN, inf=-inf" in rows(artifacts["checkpoints"])[0]["Metrics"]
    first, second = rows(artifacts["attempts"])
    assert first["Cause"] == "Rank 1 on node 127.0.0.1 raised ValueError: <b>first</b> ``` try"
    assert (first["Outcome"], second["Outcome"]) == ("failed", "succeeded")
    assert "````text\nRank 1" in artifacts["attempts"]
