"""A GPU task is a whole Prefect task: its ranks use Prefect and Ray, and its log can be read in the morning."""

import logging

import pytest
import ray
from prefect import flow
from prefect.blocks.system import Secret
from prefect.variables import Variable
from processes import eventually, python, unused_port

from flows import read, train
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

pytestmark = pytest.mark.usefixtures("cpus")


def test_prefect_works_within_a_rank_for_its_own_task_run_and_hides_a_secret_that_it_loads():
    Secret(value="hunter2-of-the-night").save("of-the-night", overwrite=True)
    Variable.set("rate", 0.5, overwrite=True)
    ran = train("nightly:uses_prefect", retries=1)
    ids = {"task": ran.id, "flow": str(ran.state.state_details.flow_run_id), "flow name": "one-task", "try": 2}
    assert ran.result == ids | {"was imported": False, "parameters": {"number": 3}, "variable": 0.5}
    assert ran.artifacts["rank"] == "the artifact has ***"
    line = "[rank 0] WARNING: the logger has ***"
    assert [log["level"] for log in ran.records if log["message"] == line] == [logging.WARNING] * 2
    assert "hunter2" not in f"{ran.logs} {ran.artifacts} {ran.errors}"


@pytest.mark.long
def test_the_logger_and_the_runtime_need_no_api():
    ran = train("nightly:logs_without_the_api", env={"PREFECT_API_URL": f"http://127.0.0.1:{unused_port()}/api"})
    assert ran.result == ran.id
    assert [log["level"] for log in ran.records if "no ERROR here" in log["message"]] == [logging.INFO]


def test_ray_init_in_a_rank_joins_the_flows_ray():
    assert train("nightly:which_ray").result == (ray.get_runtime_context().gcs_address, 8, True)


STARTS_RAY_ITSELF = """
import ray
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, PlacementError, gpu_task

ray.init(num_cpus=2, num_gpus=0, include_dashboard=False)

@gpu_task(gpus_per_worker=0)
def address():
    return ray.get_runtime_context().gcs_address

if __name__ == "__main__":
    own = ray.get_runtime_context().gcs_address
    assert flow(task_runner=GPUSafeTaskRunner(own))(lambda: address.submit().result())() == own
    try:
        GPUSafeTaskRunner("127.0.0.1:9").__enter__()
    except PlacementError as error:
        print(error)
"""


@pytest.mark.long
def test_a_flows_file_may_start_ray_itself_but_no_other_address_is_ignored(project):
    assert "cannot join '127.0.0.1:9'" in python(project("mine.py", STARTS_RAY_ITSELF)).stdout


@pytest.mark.long
def test_the_training_id_lasts_as_long_as_the_checkpoints(tmp_path):
    task, seen = gpu_task("nightly:training_id", gpus_per_worker=0, preload=[]), []

    @flow(task_runner=GPUSafeTaskRunner(storage=tmp_path), retries=1)
    def night():
        calls = [task, task.with_options(checkpoint_key="k")]
        order = -1 if len(seen) == 1 else 1  # Calls that are submitted together may begin in either order.
        seen.append([call.submit().result()[0] for call in calls[::order]][::order])
        assert len(seen) > 1, "the flow's first try fails"

    night()
    night()
    (own, keyed), retried, (next_own, next_keyed) = seen
    assert (retried, next_keyed, len({own, keyed, next_own})) == ([own, keyed], keyed, 3)


def test_an_undisturbed_gang_logs_a_few_lines_one_bar_and_no_warning():
    ran = train("nightly:draws_bars", workers=2)
    assert {log["level"] for log in ran.records} == {logging.INFO}
    assert (len(ran.records) <= 5, ran.logs.count("/100")) == (True, 1)


def test_a_failure_shows_its_traceback_once_in_all_of_a_flow_runs_log():
    task = gpu_task("on_gpu:fail", workers=2, gpus_per_worker=0, retries=1, preload=[])
    state = flow(task_runner=GPUSafeTaskRunner())(lambda: task.submit().result())(return_state=True)

    def whole_log():
        found = read("logs", logs={"flow_run_id": {"any_": [str(state.state_details.flow_run_id)]}})
        text = "\n".join(log["message"] for log in found)
        return text.count("Finished in state") == 2 and text

    assert eventually(whole_log).count("raise ValueError") == 1
    assert "raise ValueError" in state.message
