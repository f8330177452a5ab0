"""What a rank is given, and what the user sees of it."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rig import TARGETS, python, rows, train

pytestmark = pytest.mark.usefixtures("cpus")


def test_ranks_get_their_place_a_group_and_random_states_of_their_own():
    ran = train("jobs:describe", workers=3, gpus_per_worker="auto", env={"NUMBER": 3, "TEXT": "a b; $(x)"})
    for index, rank in enumerate(ran.result):
        assert (rank["rank"], rank["local_rank"], rank["node_rank"], rank["num_nodes"]) == (index, index, 0, 1)
        assert (rank["world_size"], rank["local_world_size"], rank["attempt"]) == (3, 3, 1)
        assert (rank["device"], rank["backend"], rank["modules"]) == ("cpu", "gloo", [])
        expected = {"RANK": str(index), "WORLD_SIZE": "3", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        assert (expected | {"NUMBER": "3", "TEXT": "a b; $(x)"}).items() <= rank["env"].items()
    for draws in zip(*(rank["random"] for rank in ran.result), strict=True):
        assert len(set(draws)) == 3
    assert "The cluster has no GPU: training on CPU." in ran.logs


@pytest.mark.parametrize(("code", "imports"), [("", 1), ("threading.Timer(600, print).start()", 5)])
def test_a_preloaded_module_is_imported_once_for_all_ranks_and_attempts_unless_it_starts_a_thread(
    project, code, imports
):
    text = f"import threading\nthreading.Timer.daemon = True\nprint(file=open('imports', 'a'))\n{code}"
    heavy = project("site/heavy.py", text)
    text = """
        import heavy, torch.distributed
        from prefect_gpusafe import current_rank
        def train():
            torch.distributed.barrier()
            return 1 / (current_rank().attempt - 1)
    """
    project("light.py", text)
    ran = train("light:train", workers=2, retries=1, preload="json, heavy", env={"PYTHONPATH": heavy.parent})
    assert ran.result == 1
    assert Path("imports").read_text().count("\n") == imports


def test_a_preload_that_is_missing_is_named_and_uses_no_retry():
    ran = train("jobs:describe", preload=["transfromers"], retries=1)
    assert re.match("transfromers cannot be imported on .* leave it out of preload", str(ran.error))
    assert not ran.errors


def test_without_a_backend_the_function_makes_its_own_group():
    assert train("jobs:own_group", workers=2, backend=None).result == [0, 1]


def test_a_plain_python_run_is_a_single_rank_and_each_call_starts_afresh():
    code = """if True:
        import sys, jobs
        first, second = jobs.learn(10), jobs.learn(10)
        assert first["weights"] == second["weights"] and first["checkpoint"] != second["checkpoint"]
        [me] = jobs.describe()
        print(me["rank"], me["world_size"], me["modules"], *(f.name for f in first["checkpoint"].path.iterdir()))
    """
    assert python("-c", code, cwd=TARGETS, env={"CUDA_VISIBLE_DEVICES": ""}).stdout == "0 1 [] rank-0.pt\n"


def test_all_kinds_of_output_reach_the_logs_and_a_progress_bar_does_not_flood_them():
    records = train("jobs:speak", workers=2).records
    levels = {record["message"]: record["level"] for record in records}
    for rank in (0, 1):
        for text in ("printed by", "complained by", "INFO:user:logged by", "native from", "child of"):
            assert levels[f"[rank {rank}] {text} {rank}"] == 20
        assert levels[f"[rank {rank}] WARNING:user:warned by {rank}"] == 30
        assert f"[rank {rank}] no newline" in levels
        assert f"[rank {rank}] 100%|###| 5000/5000" in levels
    assert sum("%|" in record["message"] for record in records) <= 6


def test_artifacts_show_odd_values_and_names_as_text():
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
