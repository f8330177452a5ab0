"""A task that ends as Completed has the result that its author expects. Anything else fails, with its cause."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prefect import flow
from prefect.cache_policies import INPUTS
from processes import SUPPORT, eventually, python
from typer.testing import CliRunner

from flows import read, train
from prefect_gpusafe import GPUSafeTaskRunner, StorageError, gpu_task, list_checkpoints
from prefect_gpusafe.cli.__main__ import app


@pytest.fixture
def keyed(cpus, tmp_path):
    def run(*args, **options):
        runner = GPUSafeTaskRunner(storage=tmp_path / "storage")
        return train(*args, **{"runner": runner, "checkpoint_key": "nightly"} | options)

    return run


def prune(tmp_path, *arguments):
    result = CliRunner().invoke(app, ["checkpoints", "prune", "--storage", str(tmp_path / "storage"), *arguments])
    assert result.exit_code == 0, result.output
    return [checkpoint.step for checkpoint in list_checkpoints(tmp_path / "storage")]


# It comes first, since it starts its own Ray, which must inherit the variable.
def test_inherited_credentials_and_passwords_in_arguments_reach_no_log_artifact_or_storage(api, tmp_path, monkeypatch):
    secrets = "hf_abcdefghijklmnop", "s3cr3t-of-the-db", "key-0123456789"
    monkeypatch.setenv("HF_TOKEN", secrets[0])
    runner = GPUSafeTaskRunner(storage=tmp_path, init_kwargs={"num_cpus": 2, "num_gpus": 0})
    dsn, settings = f"postgresql://me:{secrets[1]}@db/sales", {"api_key": secrets[2], "label_key": "category"}
    ran = train("wrong:prints_its_settings", dsn, settings, runner=runner)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()).decode(errors="replace")
    seen = f"{ran.logs} {ran.artifacts} {ran.error} {stored}"
    assert "postgresql://me:***@db/sales" in ran.logs
    assert "category" in ran.logs
    assert [secret for secret in secrets if secret in seen] == []


def test_a_key_gives_its_model_to_the_same_call_trains_on_at_a_new_rate_and_refuses_another_call(keyed):
    first = keyed("wrong:towards", 1, 0.5, 3)
    again = keyed("wrong:towards", 1, 0.5, 3, checkpoint_key=" nightly ")
    assert (first.state.name, again.state.name, again.result) == ("Completed", "Cached", (first.result[0], []))
    other = keyed("wrong:towards", 5, 0.5, 3, retries=2)
    assert isinstance(other.error, StorageError)
    assert "differs in argument goal" in str(other.error)
    longer = keyed("wrong:towards", 5, 0.125, 5)
    assert (longer.state.name, longer.result[1]) == ("Completed", [0.125, 0.125])


@pytest.mark.long
def test_a_key_that_has_lost_its_checkpoints_fails_unless_they_were_pruned_by_name(keyed, tmp_path):
    keyed("wrong:towards", 1, 0.5, 3)
    assert prune(tmp_path, "--keep", "0") == [3]
    away = shutil.move(tmp_path / "storage" / "keys", tmp_path / "away")
    assert "none is there now" in str(keyed("wrong:towards", 1, 0.5, 5).error)
    shutil.rmtree(tmp_path / "storage" / "keys", ignore_errors=True)
    shutil.move(away, tmp_path / "storage" / "keys")
    [state] = Path(list_checkpoints(tmp_path / "storage")[0].uri).glob("state-0.pt")
    state.write_bytes(b"torn")
    assert "damaged" in str(keyed("wrong:towards", 1, 0.5, 5).error)
    assert prune(tmp_path, "--keep", "0", "--key", "nightly") == []
    assert len(keyed("wrong:towards", 1, 0.5, 5).result[1]) == 5


def test_a_second_run_waits_for_the_key_and_goes_on_from_the_first(keyed, tmp_path):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(keyed, "wrong:adds", tmp_path, "a", 3)
        eventually((tmp_path / "a-began").exists)
        second = pool.submit(keyed, "wrong:adds", tmp_path, "b", 5)
        eventually(lambda: any("give up the checkpoint_key" in log["message"] for log in newest_logs()), 120)
        assert not (tmp_path / "b-began").exists()
        (tmp_path / "go").touch()
        assert (first.result().result, second.result().result) == (0, 3)


def newest_logs():
    return read("logs", sort="TIMESTAMP_DESC", limit=50)


@pytest.mark.long
def test_a_cached_result_serves_only_its_own_key_and_a_chosen_checkpoint_must_be_opened(cpus, tmp_path):
    options = {"gpus_per_worker": 0, "preload": [], "cache_policy": INPUTS, "persist_result": True}
    task = gpu_task("wrong:adds", **options)

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"))
    def nights():
        tasks = [task.with_options(checkpoint_key=key) for key in "aab"]
        return [fit(str(tmp_path), "a", 2, return_state=True).name for fit in tasks]

    (tmp_path / "go").touch()
    assert nights() == ["Completed", "Cached", "Completed"]
    [chosen] = list_checkpoints(tmp_path / "storage", key="b")
    assert "has not opened the checkpoint" in str(train("wrong:ignores_its_checkpoint", resume_from=chosen).error)
    assert train("wrong:adds", tmp_path, "a", 4, resume_from=chosen).result == 2


def test_a_retry_of_the_flow_gets_its_own_finished_model_although_an_argument_has_changed(cpus, tmp_path):
    task, states = gpu_task("wrong:adds", gpus_per_worker=0, preload=[], checkpoint_key="nightly"), []

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path / "storage"), retries=1)
    def night():
        states.append(task(tmp_path, f"temporary-{len(states)}", 2, return_state=True).name)
        assert len(states) == 2, "The first try fails after the training."

    (tmp_path / "go").touch()
    night()
    assert states == ["Completed", "Cached"]


@pytest.mark.long
def test_on_one_machine_a_relative_path_is_the_projects_own_although_ray_ships_a_copy(api, project, tmp_path):
    project("writer.py", "def write(): open('model.pt', 'w').write('model')")
    code = """if True:
        import flows, prefect_gpusafe
        runner = prefect_gpusafe.GPUSafeTaskRunner(init_kwargs={"runtime_env": {"working_dir": "."}})
        flows.train("writer:write", runner=runner).result
    """
    python("-c", code, env={"PYTHONPATH": str(SUPPORT)}, cwd=tmp_path)
    assert (tmp_path / "model.pt").read_text() == "model"
