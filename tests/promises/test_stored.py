"""What the release at commit 3ed3ae5 stored still opens. tests/stored/record.py wrote it."""

import runpy
import shutil
from pathlib import Path

import pytest
from prefect import flow, runtime
from prefect.results import ResultRecord

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner

STORED = Path(__file__).parents[1] / "stored"
RECORDED = runpy.run_path(STORED / "record.py")


@pytest.mark.parametrize(("name", "expected"), RECORDED["RESULTS"].items(), ids=RECORDED["RESULTS"])
def test_a_result_that_prefect_pickled_loads_whole(name, expected):
    loaded = ResultRecord.deserialize((STORED / "3ed3ae5" / "results" / f"{name}.json").read_bytes()).result["value"]
    assert type(loaded) is type(expected)
    assert (repr(loaded), vars(loaded)) == (repr(expected), vars(expected))
    assert getattr(loaded, "parameters", {}) == {}


def test_a_flow_run_that_began_under_that_release_finds_its_checkpoints(cpus, tmp_path):
    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path))
    def retried():
        shutil.copytree(STORED / "3ed3ae5" / "flow-run", tmp_path / runtime.flow_run.id)
        return RECORDED["call_all"]()

    assert retried() == dict.fromkeys(RECORDED["CALLS"], 1)


def test_a_stored_checkpoint_of_format_1_opens_whole_and_is_resumed_from(cpus, tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path / "moved")
    ran = train("jobs:save_many", [], runner=GPUSafeTaskRunner(storage=tmp_path / "moved"), checkpoint_key="kept")
    last = ran.result[0]
    assert (last.step, repr(last.metrics)) == (7, "{'loss': 0.25, 'spike': inf, 'note': 'é', 'count': 3}")
    files = {str(file.relative_to(last.path)): file.read_text() for file in last.path.rglob("*.txt")}
    assert files == {"shards/0.txt": "rank 0\n", "shards/1.txt": "rank 1\n"}
