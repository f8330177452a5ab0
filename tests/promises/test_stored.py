"""What each release has stored still opens. tests/stored/record.py wrote it, into a folder for its commit or layout."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from prefect import flow, runtime
from prefect.results import ResultRecord
from sim import Machine, needs_sim
from tables import rows

from flows import artifacts_of, train
from prefect_gpusafe import GPUSafeTaskRunner

STORED = Path(__file__).parents[1] / "stored"
RECORDED = runpy.run_path(STORED / "record.py")
RELEASES = "3ed3ae5", "864050c", "a5c9004", "layout-3"
ONE_OF_EACH_LAYOUT = ("864050c", "ddp"), ("864050c", "lightning"), ("a5c9004", "fsdp"), ("a5c9004", "trainer")
ONE_OF_EACH_LAYOUT += (("layout-3", "own-loader"),)

pytestmark = needs_sim


@pytest.fixture(scope="module")
def machine(api, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("sim"), 2).ray(num_cpus=8) as machine:
        yield machine


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, file.stem) for release in RELEASES for file in sorted((STORED / release / "results").iterdir())],
)
def test_a_result_that_prefect_pickled_loads_whole(release, name):
    expected = RECORDED["RESULTS"][name]
    loaded = ResultRecord.deserialize((STORED / release / "results" / f"{name}.json").read_bytes()).result["value"]
    assert type(loaded) is type(expected)
    assert (repr(loaded), {name: getattr(loaded, name) for name in vars(expected)}) == (repr(expected), vars(expected))


@pytest.mark.parametrize("release", [release for release in RELEASES if release != "3ed3ae5"])
def test_a_flow_run_that_began_under_that_release_finds_its_checkpoints(machine, tmp_path, release):
    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path))
    def retried():
        shutil.copytree(STORED / release / "flow-run", tmp_path / runtime.flow_run.id)
        return RECORDED["call_all"]()

    # The folders were named under Python 3.11. From 3.13 on, a path is pickled otherwise, in those releases too.
    assert retried() == dict.fromkeys(RECORDED["CALLS"], 1) | ({"objects": None} if sys.version_info >= (3, 13) else {})


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(*stored, marks=() if stored in ONE_OF_EACH_LAYOUT else pytest.mark.long)
        for stored in sorted((key.parts[-3], key.name) for name in RELEASES for key in STORED.glob(f"{name}/keys/*"))
    ],
)
def test_a_stored_training_resumes_to_the_weights_that_it_would_have_reached(machine, tmp_path, release, name):
    shutil.copytree(STORED / release / "keys" / name, tmp_path / "keys" / name)

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path))
    def next_night():
        state = RECORDED["train"](name, key=name)
        return state.result(), state.state_details.task_run_id

    (first_step, weights), run_id = next_night()
    if release != "layout-3" or name in ("trainer", "lightning"):  # Otherwise its list of steps is restored too.
        assert first_step == RECORDED["TRAININGS"][name][-1] + 1
    assert rows(artifacts_of(run_id)["attempts"])[0]["Resumed from"] == f"step {RECORDED['TRAININGS'][name][-1]}"
    # Another processor rounds otherwise. One wrong step moves a weight by about the learning rate, which is 0.01.
    assert weights == pytest.approx(json.loads((STORED / release / "weights.json").read_text())[name], abs=1e-4)


def test_a_stored_checkpoint_of_format_1_opens_whole_and_is_resumed_from(machine, tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path / "moved")
    ran = train("jobs:save_many", [], runner=GPUSafeTaskRunner(storage=tmp_path / "moved"), checkpoint_key="kept")
    last = ran.result[0]
    assert (last.step, repr(last.metrics)) == (7, "{'loss': 0.25, 'spike': inf, 'note': 'é', 'count': 3}")
    files = {str(file.relative_to(last.path)): file.read_text() for file in last.path.rglob("*.txt")}
    assert files == {"shards/0.txt": "rank 0\n", "shards/1.txt": "rank 1\n"}
