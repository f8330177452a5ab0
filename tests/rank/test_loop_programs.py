"""Generated training programs end the same, however and wherever they are disturbed."""

import json
import shutil
import signal
import subprocess
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from processes import ROOT, python
from programs import UNHIDE, Program, programs

from prefect_gpusafe import StorageError
from prefect_gpusafe.rank.loop.loop import Loop

KINDS = "kill", "preemption", "stop"


@pytest.fixture(autouse=True)
def as_in_a_rank():
    """A rank has one thread. More would spin while they wait for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def examples(count):
    return settings(
        max_examples=count, derandomize=False, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def check(program, kind, moment, with_snapshots):
    """A program that lets used gradients reach a later step may get an error or a warning. None may differ silently."""
    try:
        result = program.disturbed(kind, moment, with_snapshots=with_snapshots)
    except (StorageError, UserWarning) as error:
        if program.clears_in_two_ways and "gradients that were left" in str(error):
            return
        raise
    assert result == program.undisturbed, f"{kind} at moment {moment}, {with_snapshots=}, in\n{program.source}"


def check_everywhere(source):
    program = Program(source)
    for moment in range(program.moments):
        for kind in KINDS:
            check(program, kind, moment, with_snapshots=kind == "kill" and moment % 4 > 0)


def check_at_drawn_moments(source, places, with_snapshots):
    program = Program(source)
    for kind, place in zip(KINDS, places, strict=True):
        check(program, kind, place % program.moments, with_snapshots and kind == "kill")


DRAWN = programs(), st.lists(st.integers(0, 10_000), min_size=3, max_size=3), st.booleans()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [3, pytest.param(100, marks=pytest.mark.long)])
def test_a_program_that_is_disturbed_at_every_moment_ends_the_same(count):
    seed(count)(examples(count)(given(programs())(check_everywhere)))()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("part", "count"), [(0, 100), *(pytest.param(n, 2000, marks=pytest.mark.long) for n in range(1, 11))]
)
def test_many_programs_that_are_each_disturbed_in_every_way_end_the_same(part, count):
    seed(part)(examples(count)(given(*DRAWN)(check_at_drawn_moments)))()


def test_the_grammar_finds_a_loop_that_resumes_where_gradients_are_pending(monkeypatch):
    monkeypatch.setattr(Loop, "_is_safe", lambda self: True)
    accumulates = programs().filter(lambda source: UNHIDE in source)
    search = settings(examples(100), phases=[Phase.generate])
    with pytest.raises(AssertionError, match="at moment"):
        seed(0)(search(given(accumulates)(check_everywhere)))()


@pytest.mark.long
def test_the_grammar_finds_the_faults_of_the_release_that_guessed_its_position(tmp_path):
    archive = subprocess.check_output(["git", "archive", "864050c", "prefect_gpusafe"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    support = ROOT / "tests" / "support"
    shutil.copy(support / "rank_internals_released.py", tmp_path / "rank_internals.py")
    done = python(__file__, env={"PYTHONPATH": f"{tmp_path}:{support}"})
    print(done.stdout)
    assert json.loads(done.stdout).keys() >= {*KINDS, "spins"}


def count_faults(count):
    """By kind of disturbance, how many programs end otherwise. A program that takes 2 s of CPU time spins."""
    faults = Counter()

    def interrupt(*_):
        raise TimeoutError

    @seed(0)
    @examples(count)
    @given(*DRAWN)
    def count_one(source, places, with_snapshots):
        for kind, place in zip(KINDS, places, strict=True):
            signal.setitimer(signal.ITIMER_VIRTUAL, 2)
            try:
                program = Program(source)
                check(program, kind, place % program.moments, with_snapshots and kind == "kill")
            except AssertionError:
                faults[kind] += 1
            except Exception as error:
                faults["spins" if isinstance(error, TimeoutError) else "raises"] += 1
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    signal.signal(signal.SIGVTALRM, interrupt)
    torch.optim.SGD([torch.ones(1)])  # The first optimizer imports much, which must not look like a spin.
    count_one()
    return faults


if __name__ == "__main__":
    print(json.dumps(count_faults(60)))
