"""What a rank is given, and what it refuses."""

import pytest
from local import train
from processes import TARGETS, python

from prefect_gpusafe import PayloadError, RankError
from prefect_gpusafe.controller import events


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
    assert [event.on_gpu for event in ran.of_kind(events.DeviceKindChosen)] == [False]


@pytest.mark.slow
def test_without_a_backend_the_function_makes_its_own_group():
    assert train("jobs:own_group", workers=2, backend=None).result == [0, 1]


@pytest.mark.slow
def test_a_plain_python_run_is_a_single_rank_and_each_call_starts_afresh():
    code = """if True:
        import sys, jobs
        first, second = jobs.learn(10), jobs.learn(10)
        assert first["weights"] == second["weights"] and first["checkpoint"] != second["checkpoint"]
        [me] = jobs.describe()
        print(me["rank"], me["world_size"], me["modules"], *(f.name for f in first["checkpoint"].path.iterdir()))
    """
    assert python("-c", code, cwd=TARGETS, env={"CUDA_VISIBLE_DEVICES": ""}).stdout == "0 1 [] rank-0.pt\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from jobs import *", "defines no 'work'"),
        ("from jobs import scale as work", "missing a required argument: 'x'"),
        ("from jobs import fake_cuda_tensor as work", "A CUDA tensor cannot be an argument or a result"),
        ("import threading\ndef work(): return threading.Lock()", "The result cannot be pickled"),
        ("import not_installed\ndef work(): pass", "node 127.0.0.1: The module 'not_installed' is missing"),
    ],
)
@pytest.mark.slow
def test_what_only_a_rank_can_find_out_uses_no_retry_either(project, source, message):
    project("late.py", source)
    ran = train("late:work", retries=2)
    assert isinstance(ran.error, PayloadError)
    assert message in str(ran.error)
    assert not ran.errors


def test_a_module_that_raises_at_import_shows_its_own_traceback(project):
    file = project("raising.py", "def work(): pass\n\n1 / 0")
    error = train("raising:work").error
    assert isinstance(error, RankError)
    assert error.remote_type == "ZeroDivisionError"
    assert error.remote_traceback.splitlines()[1] == f'  File "{file}", line 3, in <module>'
