"""Watching and stopping trials, sweeps, and experiment trackers."""

import json
import re
import runpy
import sys

import pytest
import ray
from prefect import flow
from prefect.runtime import flow_run
from processes import ROOT, eventually, python
from sim import Machine, needs_sim

from flows import all_free, artifacts_of, task_runs, train
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task, list_checkpoints


@pytest.mark.usefixtures("class_cpus")
class TestOnCpu:
    def test_a_flow_watches_a_trial_stops_it_and_gets_every_ranks_result(self):
        trial = gpu_task("paced:trial", workers=2, gpus_per_worker=0, results="all", preload=[])

        @flow(task_runner=GPUSafeTaskRunner())
        def watch():
            future = trial.submit(0.5, name="short", token="a-secret-by-its-name", table=[1])
            eventually(lambda: len(future.metrics().get("sum", ())) > 3, 120)
            future.stop()
            return future.result(), future.metrics(), str(future.task_run_id), flow_run.id

        results, metrics, *ids = watch()
        assert [result[:3] for result in results] == [(0, *ids), (1, *ids)]
        steps = range(1, results[0][3].step + 1)
        assert metrics == {"sum": [(step, 3) for step in steps], "own": [(step, 0) for step in steps]}
        assert results[0][3].parameters == {"lr": 0.5, "name": "short"}
        assert list_checkpoints(flow_run_id=ids[1])[0].parameters == {"lr": 0.5, "name": "short"}

    def test_stopping_a_task_that_waits_gives_its_place_to_the_next(self):
        small = gpu_task("jobs:scale", gpus_per_worker=0, preload=[])
        theirs = ray.util.placement_group([{"CPU": 1}])
        assert theirs.wait(30)

        @flow(task_runner=GPUSafeTaskRunner())
        def give_way():
            large = small.with_options(name="large", cpus_per_worker=8).submit(1)
            eventually(lambda: any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()))
            behind = small.submit(2)
            large.stop()
            large.wait()
            assert large.state.is_cancelled()
            return behind.result(), flow_run.id

        result, run_id = give_way()
        ray.util.remove_placement_group(theirs)
        assert result == 20
        assert task_runs(run_id, 2)["large"]["state_type"] == "CANCELLED"
        assert eventually(all_free)

    @pytest.mark.parametrize(("by_id", "runs"), [(True, 1), (False, 2)])
    @pytest.mark.long
    def test_one_task_run_stays_one_mlflow_run_across_its_attempts(self, project, tmp_path, monkeypatch, by_id, runs):
        """It runs the manual's example. Without the id, each attempt has a run of its own."""
        [example] = re.findall(r"```python\n(# tracked.py\n.*?)```", (ROOT / "docs/experiments.md").read_text(), re.S)
        kill = "\n            if (step, me.attempt) == (12, 1): os.kill(os.getpid(), 9)"
        example = "import os\n" + example.replace("in loop.steps(steps):", f"in loop.steps(steps):{kill}")
        project("tracked.py", example if by_id else example.replace("me.training_id", "str(me.attempt)"))
        env = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
        ran = train("tracked:train", 20, retries=1, env=env)
        assert (len(ran.errors), ran.result.step) == (1, 20)
        code = """if True:
            import json, mlflow
            runs, client = mlflow.search_runs(output_format="list"), mlflow.MlflowClient()
            steps = {metric.step for metric in client.get_metric_history(runs[0].info.run_id, "loss")}
            print(json.dumps([len(runs), runs[0].info.status, sorted(steps)]))
        """
        count, status, steps = json.loads(python("-c", code, env=env).stdout.splitlines()[-1])
        assert (count, status) == (runs, "FINISHED")
        assert not by_id or steps == list(range(1, 21))


@needs_sim
def test_the_usage_of_a_starved_run_with_a_kill_adds_up_and_is_shown(api, tmp_path):
    machine = Machine(tmp_path, 2)
    machine.set("all.util=30")
    starved = gpu_task("paced:starved_and_killed", workers=2, retries=1, preload=[])

    @flow(task_runner=GPUSafeTaskRunner())
    def night():
        future = starved.submit()
        future.result()
        return future.usage(), future.task_run_id

    with machine.ray():
        usage, run_id = night()
    assert list(usage.gpu_seconds) == ["start", "training", "data", "saving", "redone", "recovery"]
    assert min(usage.gpu_seconds[part] for part in ("start", "training", "data", "recovery")) > 0
    assert (usage.utilization, usage.slow_ranks) == ({0: 30, 1: 30}, [])
    page = artifacts_of(run_id)["usage"]
    assert page.startswith("**Attempt 2 succeeded, after 1 failed attempt.** It reserved")
    assert "the GPUs were only 30% busy" in page


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_sweep_prunes_promotes_its_best_trial_and_repeats_none_on_a_retry(api, tmp_path, monkeypatch):
    import optuna
    import torch

    monkeypatch.setattr(sys, "path", [str(ROOT / "flows"), *sys.path])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    module = runpy.run_path(ROOT / "flows" / "sweep.py")["sweep"].fn.__globals__
    launched, submit = [], module["submit"]

    def submit_or_fail(trial, *arguments):
        launched.append(trial.number)
        if launched == [0, 1, 2, 3]:
            raise RuntimeError("the flow fails while a trial is running")
        return submit(trial, *arguments)

    module["submit"] = submit_or_fail
    runner = GPUSafeTaskRunner(storage=tmp_path / "storage")
    best = module["sweep"].with_options(retries=1, task_runner=runner)(trials=8, epochs=12, at_once=2, models=tmp_path)
    [journal] = tmp_path.glob("studies/*.log")
    trials = module["open_study"](journal).trials
    assert len(trials) == 8
    assert {trial.state for trial in trials} == {optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED}
    assert sum(launched.count(number) == 1 for number in (0, 1, 2)) >= 2, "at most one was still running"
    winner = min((trial for trial in trials if trial.state.name == "COMPLETE"), key=lambda trial: trial.value)
    assert (best.parameters["lr"], best.metrics["val_loss"]) == (winner.params["lr"], winner.value)
    assert torch.equal(torch.load(tmp_path / "digits.pt")["model"]["0.weight"], best.state_dict("model")["0.weight"])
