"""Generated training programs end the same, however and wherever they are disturbed."""

import contextlib
import itertools
import textwrap
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from programs import HALF_READ, OUTCOME, PRELUDE, Program, nightly_programs, programs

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


@contextlib.contextmanager
def refusing_used_gradients(program):
    """A program that lets used gradients reach a later step may get an error or a warning. None may differ silently."""
    try:
        yield
    except (StorageError, UserWarning) as error:
        if not (program.clears_in_two_ways and "gradients that were left" in str(error)):
            raise


def check(program, kind, moment, with_snapshots):
    with refusing_used_gradients(program):
        result = program.disturbed(kind, moment, with_snapshots=with_snapshots)
        assert result == program.undisturbed, f"{kind} at moment {moment}, {with_snapshots=}, in\n{program.source}"


def accepted(source):
    """Returns None for a program that is refused in its undisturbed run. No ordinary one may be."""
    try:
        program = Program(source)
    except GPUSafeError as error:
        if HALF_READ not in source or "cycle` is a half-read iterator" not in str(error):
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


def check_over_nights(source, kind, place):
    program = Program(source)
    moment = place % program.moments
    with refusing_used_gradients(program):
        result = program.over_nights(kind, moment, with_snapshots=kind == "kill")
        assert result == program.undisturbed, f"{kind} at moment {moment} of the second call, in\n{source}"


NIGHTLY = nightly_programs(), st.sampled_from([None, *KINDS]), st.integers(0, 10_000)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [25, pytest.param(1500, marks=pytest.mark.long)])
def test_a_program_that_makes_one_more_round_in_each_call_ends_as_one_call_does(count):
    seed(count)(examples(count)(given(*NIGHTLY)(check_over_nights)))()


def test_the_grammar_finds_a_loop_that_restores_no_variable(monkeypatch):
    monkeypatch.setattr(Rebuilder, "restore", lambda *_: None)
    search = settings(examples(100), phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises((AssertionError, StorageError), match=r"at moment|without coming to"):
        seed(0)(search(given(programs().filter(lambda source: "total +=" in source))(check_everywhere)))()


FOUND = {
    "the set-up changes the state, which the code after the last iterator reads": """
        with me.resumable(trace=trace) as loop:
            note(trace, 1)
            for item in loop.steps(2):
                note(trace, item)
                moment()
                loop.save()
            total += int(trace)
    """,
    "the set-up adds to a set, and had not the first time": """
        seen.add(0)
        with me.resumable(trace=trace) as loop:
            seen.add(int(trace))
            for item in loop.steps(2):
                note(trace, item)
                moment()
    """,
    "a prefetcher gives the step that ends a while": """
        with me.resumable(trace=trace) as loop:
            while done < 4:
                for item in one_ahead(loop.batches([1, 2])):
                    done += 1
            for item in loop.steps(2):
                note(trace, item)
                moment()
    """,
    "a half-read iterator moves after a break that the loop cannot see": """
        with me.resumable(trace=trace) as loop:
            epochs = bar(loop.epochs(2))
            for epoch in epochs:
                moment()
                break
            for _ in range(2):
                note(trace, next(cycle))
    """,
    "the code still needs a half-read iterator after the block": """
        with me.resumable(trace=trace) as loop:
            for item in loop.batches([1]):
                note(trace, next(cycle))
                moment()
        note(trace, next(cycle))
    """,
    "a later fit is stopped before it has a safe boundary": """
        with me.resumable(trace=trace) as loop:
            total += int(trace)
            for item in loop.steps(2):
                note(trace, item)
                break
        with me.resumable(trace=trace) as loop:
            for epoch in loop.epochs(1):
                for item in itertools.islice(loop.steps(3), 3):
                    note(trace, item)
                    moment()
    """,
}


def program_of(body):
    lines = f"{textwrap.dedent(body)}moment()\nreturn {OUTCOME}, torch.rand(1).item()"
    return PRELUDE + textwrap.indent(lines, "    ") + "\n"


@pytest.mark.parametrize("case", FOUND)
def test_a_program_that_the_grammar_seldom_makes_ends_the_same(case):
    program = Program(program_of(FOUND[case]))
    for moment, kind in itertools.product(range(program.moments - 1), KINDS):
        check(program, kind, moment, with_snapshots=kind == "kill")
    check(program, "kill", program.moments - 1, with_snapshots=False)
