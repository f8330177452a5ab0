"""What the release at commit 3ed3ae5 stored still opens. tests/stored/record.py wrote it."""

import runpy
import shutil
from pathlib import Path

import pytest
from prefect import flow, runtime
from prefect.results import ResultRecord

from prefect_gpusafe import GPUSafeTaskRunner

STORED = Path(__file__).parent / "stored"
RECORDED = runpy.run_path(STORED / "record.py")


@pytest.mark.parametrize(("name", "expected"), RECORDED["RESULTS"].items(), ids=RECORDED["RESULTS"])
def test_a_result_that_prefect_pickled_loads_whole(name, expected):
    loaded = ResultRecord.deserialize((STORED / "3ed3ae5" / "results" / f"{name}.json").read_bytes()).result["value"]
    assert type(loaded) is type(expected)
    assert (repr(loaded), vars(loaded)) == (repr(expected), vars(expected))


def test_a_flow_run_that_began_under_that_release_finds_its_checkpoints(cpus, tmp_path):
    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path))
    def retried():
        shutil.copytree(STORED / "3ed3ae5" / "flow-run", tmp_path / runtime.flow_run.id)
        return RECORDED["call_all"]()

    assert retried() == dict.fromkeys(RECORDED["CALLS"], 1)
