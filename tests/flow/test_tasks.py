"""A GPU task behaves as any Prefect task."""

import asyncio

import pytest
import ray
from prefect import Task, allow_failure, flow, tags, task, unmapped
from prefect.cache_policies import INPUTS, TASK_SOURCE
from prefect.futures import as_completed
from prefect.runtime import flow_run
from prefect.utilities.annotations import quote
from processes import SUPPORT, python

from flows import task_runs
from prefect_gpusafe import GPUSafeError, GPUSafeTaskRunner, PayloadError, gpu_task

scale = gpu_task("jobs:scale", gpus_per_worker=0)
unfit = gpu_task("jobs:scale", name="unfit", gpus_per_worker=0)
gpusafe = flow(task_runner=GPUSafeTaskRunner())

pytestmark = pytest.mark.usefixtures("cpus")


def make(name):
    return task(name=name)(lambda value=None: value)


def test_futures_pass_both_ways_and_draw_their_edges():
    @gpusafe
    def pipeline():
        first, gate = make("first").submit(4), make("gate").submit()
        trained = scale.submit(first, factor=3, wait_for=[gate])
        again = scale.with_options(name="again").submit(trained)
        last = make("last").submit({"nested": [again, first]}, wait_for=[trained])
        return last.result(), flow_run.id

    result, run_id = pipeline()
    assert result == {"nested": [120, 4]}
    runs = task_runs(run_id, 5)
    names = {run["id"]: name for name, run in runs.items()}
    edges = {
        (names[source["id"]], name, parameter)
        for name, run in runs.items()
        for parameter, sources in run["task_inputs"].items()
        for source in sources
        if parameter != "__parents__"  # Prefect adds this edge whenever an argument's task happens to be running.
    }
    assert edges == {
        ("first", "scale", "x"),
        ("gate", "scale", "wait_for"),
        ("scale", "again", "x"),
        ("again", "last", "value"),
        ("first", "last", "value"),
        ("scale", "last", "wait_for"),
    }


@pytest.mark.long
def test_map_makes_a_run_of_each_item_with_names_tags_and_hooks():
    seen = []
    named = scale.with_options(task_run_name="x{x} by {factor}", tags=["own"])
    named.on_completion(lambda task, run, state: seen.append((run.name, sorted(run.tags))))

    @gpusafe
    def sweep():
        with tags("outer"):
            futures = named.with_options(retries=1).map(make("items").submit([1, 2]))
        assert sorted(future.result() for future in as_completed(futures)) == [10, 20]
        return make("after").map(futures).result()

    assert sweep() == [10, 20]
    assert sorted(seen) == [("x1 by 10", ["outer", "own"]), ("x2 by 10", ["outer", "own"])]


@pytest.mark.long
def test_arguments_arrive_as_written_in_an_async_flow():
    echo = gpu_task("jobs.echo", gpus_per_worker=0)

    @gpusafe
    async def pipeline():
        return echo.map([1], unmapped([2]), **{"a-b": [3], "class": 4, "self": 5, "arg_0": quote([6])}).result()

    assert asyncio.run(pipeline()) == [((1, [2]), {"a-b": 3, "class": 4, "self": 5, "arg_0": 6})]


def test_a_failed_upstream_holds_back_downstream_tasks_unless_it_is_allowed():
    failures = []

    @gpusafe
    def pipeline():
        broken = unfit.with_options(on_failure=[lambda *args: failures.append(args[2].type.value)]).submit()
        held = [make("held").submit(broken), scale.submit(1, wait_for=[broken])]
        allowed = make("allowed").submit([allow_failure(broken), quote((1, 2))])
        for future in held:
            future.wait()
        return str([future.state.name for future in held]), allowed.result()

    names, (error, quoted) = pipeline()
    assert names == "['NotReady', 'NotReady']"
    assert isinstance(error, PayloadError)
    assert quoted == (1, 2)
    assert failures == ["FAILED"]


def test_futures_that_nobody_waits_for_finish_before_the_flow_ends(tmp_path):
    @gpusafe
    def careless():
        trained = gpu_task("jobs:touch", gpus_per_worker=0).submit(tmp_path / "gpu")
        task(lambda: (tmp_path / "ordinary").touch()).submit(wait_for=[trained])

    careless()
    assert {file.name for file in tmp_path.iterdir()} == {"gpu", "ordinary"}


@pytest.mark.long
def test_the_cache_tells_targets_and_versions_of_their_source_apart(project, tmp_path):
    project("cached.py", "def one(x): return 1\ndef two(x): return 2")
    options = {"gpus_per_worker": 0, "cache_policy": INPUTS + TASK_SOURCE, "result_storage": tmp_path / "results"}
    one, two = gpu_task("cached:one", **options), gpu_task("cached:two", **options)

    @gpusafe
    def pipeline(which):
        state = {1: one, 2: two}[which].submit(0, return_state=True)
        return state.name, state.result()

    assert [pipeline(1), pipeline(1), pipeline(2)] == [("Completed", 1), ("Cached", 1), ("Completed", 2)]
    project("cached.py", "def one(x): return 111")
    assert pipeline(1) == ("Completed", 111)


@pytest.mark.long
def test_a_direct_call_works_outside_a_flow_and_within_an_ordinary_task():
    assert scale(2, factor=4) == 8

    @gpusafe
    def nested():
        return task(lambda: gpu_task("jobs:scale", gpus_per_worker=0)(3)).submit().result()

    assert nested() == 30


def test_under_another_runner_a_call_works_and_submit_says_what_to_change():
    @flow
    def plain():
        with pytest.raises(GPUSafeError, match=r"task_runner=GPUSafeTaskRunner\(\).*has a ThreadPoolTaskRunner"):
            scale.submit(1)
        return scale(5, return_state=True).result()

    assert plain() == 50
    with pytest.raises(GPUSafeError, match="outside a flow"):
        scale.map([1])
    for unsupported in (scale.delay, scale.fn):
        with pytest.raises(GPUSafeError, match=r"Call the task or \.submit\(\) it"):
            unsupported(1)


@pytest.mark.parametrize(("env", "logged"), [({}, True), ({"RAY_TQDM_PATCH_PRINT": "1"}, False)])
@pytest.mark.long
def test_log_prints_outlasts_the_first_output_of_a_ray_worker(cpus, monkeypatch, env, logged):
    code = """if True:
        import prefect, prefect_gpusafe, ray.experimental.tqdm_ray as bars, flows

        @prefect.flow(task_runner=prefect_gpusafe.GPUSafeTaskRunner(), log_prints=True)
        def chatty():
            prefect.task(lambda: print("from a worker"), name="speak").submit().wait()
            flows.eventually(lambda: bars._manager)  # Ray has passed the output on
            bars.instance()
            print("from the flow")

        chatty()
    """
    monkeypatch.delenv("RAY_TQDM_PATCH_PRINT")
    address = {"PREFECT_GPUSAFE_ADDRESS": ray.get_runtime_context().gcs_address}
    done = python("-c", code, env=env | address, cwd=SUPPORT)
    assert ("' - from the flow" in done.stderr) is logged


def test_with_options_keeps_the_rest_and_takes_both_kinds_of_option():
    changed = gpu_task("jobs:scale", workers="2", retries=3, tags=["a"]).with_options(workers=4, timeout_seconds=9)
    assert isinstance(changed, Task)
    assert changed.with_options(name=None, tags=None, retries=0).tags == {"a"}
    assert gpu_task("jobs:scale", name=None).name == "scale"
    assert (changed.spec.workers, changed.retries, changed.tags, changed.timeout_seconds) == (4, 3, {"a"}, 9)


@pytest.mark.parametrize(
    ("options", "message"), [({"num_workers": 2}, "Did you mean 'workers'"), ({"workers": 0}, "than 0")]
)
def test_bad_options_are_refused_at_definition(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpu_task("jobs:scale", **options)
