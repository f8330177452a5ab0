"""`ps`, `stacks`, `profile` and `logs`, from another process, on gangs under real Ray and Prefect."""

import json
import os
import re
import shlex
import stat
import sys
from pathlib import Path

import psutil
import pytest
import ray
from prefect import flow
from processes import TARGETS, background, eventually, python
from sim import HAS_NCCL2, Machine, needs_sim
from typer.testing import CliRunner

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task
from prefect_gpusafe.cli.__main__ import app
from prefect_gpusafe.cluster.cluster import cluster_board

SECRET = "hf_do_not_show"
ON_CPU = {"gpus_per_worker": 0, "preload": []}

pytestmark = needs_sim


@pytest.fixture(scope="module", autouse=True)
def machine(api, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("sim"), 2).ray(num_cpus=8) as machine:
        yield machine


def command(*arguments, **options):
    return python("-m", "prefect_gpusafe.cli", *arguments, **options)


def invoke(*arguments):
    """In this process, which saves the seconds that a new one takes."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def answer(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def gang(future):
    return next((gang for gang in answer("ps") if gang["task_run_id"] == str(future.task_run_id)), {})


def test_a_running_and_a_waiting_gang_are_listed_and_the_first_is_looked_into(tmp_path):
    training = gpu_task("on_call:trains_until_released", workers=2, env={"HF_TOKEN": SECRET})

    @flow(name="night", task_runner=GPUSafeTaskRunner(storage=tmp_path))
    def night():
        first = training.submit(tmp_path)
        try:
            look_into(first)
        finally:
            first.stop()
        return first.result()

    def look_into(first):
        eventually(lambda: gang(first).get("checkpoint_age") is not None, 180)
        eventually(lambda: gang(first)["snapshot_age"] is not None)
        second = gpu_task("jobs:scale").submit(1)
        assert "GPU" in eventually(lambda: gang(second).get("waits_for"))
        assert "The gang is waiting, for" in str(invoke("stacks", second.task_run_id).exception)

        shown, run = gang(first), str(first.task_run_id)
        assert (shown["flow"], shown["state"], shown["attempt"]) == ("night", "running", 1)
        assert sorted(rank["gpus"] for rank in shown["ranks"]) == [["0"], ["1"]]
        for rank in shown["ranks"]:
            title = " ".join(psutil.Process(rank["pid"]).cmdline()).strip()
            assert title == f"prefect-gpusafe rank {rank['rank']}/2 attempt 1 task-run {run} trains_until_released"
        listing = command("ps").stdout
        assert re.search(rf"{run} +trains_until_released in the flow night .*\n  Running, attempt 1, step \d+", listing)
        assert "It waits for" in listing
        second.stop()

        if not HAS_NCCL2:  # That torch's CUPTI crashes on the simulated driver, also without this package.
            trace = Path(command("profile", run[:8].upper(), "--steps", 3, "--rank", 1).stdout.strip())
            names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
            assert names.count("step with ***") == 3
            assert SECRET not in trace.read_text()
        assert "the ranks 0 to 1" in str(invoke("profile", run, "--rank", 2).exception)

        step = gang(first)["step"]
        assert all("in trains_until_released" in stack["stack"] for stack in main_threads(run))
        eventually(lambda: gang(first)["step"] > step)
        printed = eventually(lambda: invoke("logs", run, "--rank", 1, "--storage", tmp_path).stdout)
        assert "rank 1 has the token ***\n" in printed

    assert night() > 5
    assert answer("ps") == []
    assert stat.S_IMODE(Path(os.environ["PREFECT_HOME"], "gpusafe-gangs").stat().st_mode) == 0o700


def main_threads(run, *flags):
    return [stack for stack in answer("stacks", run, *flags)["stacks"] if stack["thread"] == "MainThread"]


def while_it_runs(folder, look, target, *arguments, workers=1):
    """Returns what `look` saw, and the task's result."""

    @flow(task_runner=GPUSafeTaskRunner(storage=folder))
    def night():
        future = gpu_task(f"on_call:{target}", workers=workers, **ON_CPU).submit(folder, *arguments)
        try:
            eventually(lambda: len(list(folder.glob("begun-*"))) == workers, 120)
            eventually(lambda: gang(future).get("state") == "running")
            seen = look(str(future.task_run_id))
        finally:
            (folder / "release").touch()
        return seen, future.result()

    return night()


@pytest.mark.long
def test_equal_stacks_are_grouped(tmp_path):
    def grouped(run):
        return eventually(lambda: re.search(r"Rank 1, Main.*Ranks 0, 2-3, Main.*", invoke("stacks", run).stdout, re.S))

    printed, _ = while_it_runs(tmp_path, grouped, "waits_in_two_places", workers=4)
    assert printed[0].count("in apart") == 1
    assert "bootstrap.py" not in printed[0]


@pytest.mark.long
def test_a_rank_whose_native_code_holds_the_gil_shows_its_stack_and_goes_on(tmp_path):
    def look(run):
        try:
            return [invoke("stacks", run).stdout for _ in range(2)]
        finally:
            os.close(os.open(tmp_path / "pipe", os.O_WRONLY))

    printed, has_opened = while_it_runs(tmp_path, look, "holds_the_gil")
    assert [stack.count("in holds_the_gil") for stack in printed] == [1, 1]
    assert has_opened


@pytest.mark.parametrize("with_optimizer", [True, pytest.param(False, marks=pytest.mark.long)])
def test_without_a_loop_a_profile_follows_the_optimizer_or_the_reports(tmp_path, with_optimizer):
    profile, _ = while_it_runs(tmp_path, lambda run: answer("profile", run), "steps_by_hand", with_optimizer)
    assert (profile["steps"], Path(profile["trace"]).read_text().count('"one step"')) == (5, 5)


@pytest.mark.long
def test_a_training_with_a_profiler_of_its_own_is_left_alone(tmp_path):
    refused, result = while_it_runs(tmp_path, lambda run: invoke("profile", run), "steps_by_hand", False, True)
    assert "runs a profiler of its own" in str(refused.exception)
    assert result == "went on"


def test_an_error_names_the_command_that_prints_every_line_and_pruning_removes_them(tmp_path):
    storage = tmp_path / "a storage"
    options = {"runner": GPUSafeTaskRunner(storage=storage), "env": {"HF_TOKEN": SECRET}, "retries": 1}
    ran = train("on_call:floods_and_fails", 20_000, **options)
    assert "line 10000 of" not in ran.logs
    assert f"This shows all lines: prefect-gpusafe logs {ran.id}" in ran.logs

    _, *words = shlex.split(str(ran.error).rpartition("has printed: ")[2])
    lines = command(*words).stdout.splitlines()
    assert [number for number in range(20_000) if lines[number] != f"line {number} of ***"][:1] == []
    assert lines[20_000:20_002] == ["", "  redrawn"]
    assert lines[-1] == "ValueError: the end"
    assert [answer("logs", ran.id, "--storage", storage, *flags)["attempt"] for flags in ([], ["--attempt", 1])] == [
        2,
        1,
    ]
    assert "--rank one of these: 0." in str(invoke("logs", ran.id, "--storage", storage, "--rank", 1).exception)

    for flags in (["--older-than", 1], ["--keep", 0, "--task", "other"], ["--keep", 0, "--dry-run"]):
        assert invoke("checkpoints", "prune", "--storage", storage, *flags).exit_code == 0
        assert (storage / "logs" / ran.id).exists()
    assert "the output of 1 task run" in invoke("checkpoints", "prune", "--storage", storage, "--keep", 0).stdout
    assert "it was pruned" in str(invoke("logs", ran.id, "--storage", storage).exception)


@pytest.mark.long
def test_ranks_run_as_nicely_as_their_flow_and_are_no_likelier_to_be_killed():
    _, niceness, oom_score = train("on_call:describes_its_process").result
    assert (niceness, oom_score) == (os.nice(0), Path("/proc/self/oom_score_adj").read_text())
    of_a_plain_worker = ray.get(ray.remote(lambda: Path("/proc/self/oom_score_adj").read_text()).remote())
    assert int(of_a_plain_worker) > int(oom_score)


JOINED = """
import sys
from prefect_gpusafe import gpu_task

gpu_task("on_call:waits_in_two_places", gpus_per_worker=0, preload=[])(sys.argv[1])
"""


@pytest.mark.long
def test_a_flow_with_another_home_is_reached_through_its_cluster_and_vanishes_when_it_is_killed(project, tmp_path):
    address, home = ray.get_runtime_context().gcs_address, tmp_path / "home"
    env = os.environ | {"PREFECT_GPUSAFE_ADDRESS": address, "PREFECT_HOME": str(home), "PYTHONPATH": str(TARGETS)}
    with background(sys.executable, project("joined.py", JOINED), tmp_path, log=tmp_path / "log", env=env):
        eventually((tmp_path / "begun-0").exists, 120)
        assert answer("ps") == []
        [shown] = json.loads(command("ps", "--address", address, "--json").stdout)
        assert "in waits_in_two_places" in command("stacks", shown["task_run_id"], "--address", address).stdout
    assert cluster_board().gangs() == []
