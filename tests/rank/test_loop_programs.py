"""Generated training programs end the same, however and wherever they are disturbed."""

from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from programs import HALF_READ, Program, programs

from prefect_gpusafe import GPUSafeError, StorageError
from prefect_gpusafe.loop.variables.rebuilding import Rebuilder

KINDS = "kill", "preemption", "stop"
OUTCOMES = Counter()


@pytest.fixture(autouse=True)
def as_in_a_rank():
    """A rank has one thread. More would spin while they wait for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    print(dict(OUTCOMES))
    OUTCOMES.clear()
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


def accepted(source):
    """Returns None for a program that is refused in its undisturbed run. No ordinary one may be."""
    try:
        program = Program(source)
    except GPUSafeError as error:
        if HALF_READ not in source or "`cycle` is a half-read iterator" not in str(error):
            raise
        program = None
    OUTCOMES["ordinary" if HALF_READ not in source else "half read, exact" if program else "half read, refused"] += 1
    return program


def check_everywhere(source):
    program = accepted(source)
    for moment in range(program.moments if program else 0):
        for kind in KINDS:
            check(program, kind, moment, with_snapshots=kind == "kill" and moment % 4 > 0)


def check_at_drawn_moments(source, places, with_snapshots):
    program = accepted(source)
    for kind, place in zip(KINDS, places, strict=True) if program else ():
        check(program, kind, place % program.moments, with_snapshots and kind == "kill")


DRAWN = programs(), st.lists(st.integers(0, 10_000), min_size=3, max_size=3), st.booleans()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [1, pytest.param(30, marks=pytest.mark.long)])
def test_a_program_that_is_disturbed_at_every_moment_ends_the_same(count):
    seed(count)(examples(count)(given(programs())(check_everywhere)))()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("part", "count"), [(0, 15), *(pytest.param(n, 400, marks=pytest.mark.long) for n in range(1, 11))]
)
def test_many_programs_that_are_each_disturbed_in_every_way_end_the_same(part, count):
    seed(part)(examples(count)(given(*DRAWN)(check_at_drawn_moments)))()


def test_the_grammar_finds_a_loop_that_restores_no_variable(monkeypatch):
    monkeypatch.setattr(Rebuilder, "restore", lambda *_: None)
    search = settings(examples(100), phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises((AssertionError, StorageError), match=r"at moment|without coming to"):
        seed(0)(search(given(programs().filter(lambda source: "total +=" in source))(check_everywhere)))()
