"""Generated training programs end the same, however and wherever they are disturbed."""

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from programs import Program, programs

KINDS = "kill", "preemption", "stop"


def examples(count):
    return settings(max_examples=count, derandomize=False, suppress_health_check=list(HealthCheck))


def check(program, kind, moment, with_snapshots):
    result = program.disturbed(kind, moment, with_snapshots=with_snapshots)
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
@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.long)])
def test_a_program_that_is_disturbed_at_every_moment_ends_the_same(count):
    seed(count)(examples(count)(given(programs())(check_everywhere)))()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("part", "count"), [(0, 150), *(pytest.param(n, 2000, marks=pytest.mark.long) for n in range(1, 11))]
)
def test_many_programs_that_are_each_disturbed_in_every_way_end_the_same(part, count):
    seed(part)(examples(count)(given(*DRAWN)(check_at_drawn_moments)))()
