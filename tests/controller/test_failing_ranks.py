"""Real ranks crash, hang and are preempted."""

import pytest
from local import train
from tables import rows

CRASHES = {
    "raise_and_linger": [
        "raised ValueError: the real cause",
        "in raise_and_linger",
        "Collateral: rank 0 lost its peer",
    ],
    "segfault": ["killed by SIGSEGV", "Native code crashed", "about to segfault", "in segfault"],
    "exit_3": ["exited with status 3", "Its last output:\nabout to exit_3"],
    "exit_0": ["exited with status 0 before its function returned"],
    "system_exit": ["raised SystemExit"],
    "out_of_gpu_memory": ["raised OutOfMemoryError", "Lower the batch size", "about to out_of_gpu_memory"],
    "own_connection_error": ["raised ConnectionResetError"],
    "outlive_a_watchdog": ["raised ValueError: the real cause", "rank 0 lost its peer"],
    "return_early": ["returned while others were in a collective"],
}


def test_the_rank_that_crashed_is_blamed_and_not_those_that_lost_it():
    ran = train("faults:in_turn", list(CRASHES), workers=3, retries=len(CRASHES))
    assert not ran.failure
    for error, (fault, expected) in zip(ran.errors, CRASHES.items(), strict=True):
        assert error.rank == 2, fault
        assert [text for text in expected if text not in str(error)] == [], str(error)
    assert ran.errors[0].remote_type == "ValueError"


@pytest.mark.slow
def test_a_hang_is_traced_to_its_rank_or_said_to_be_unknown():
    plan = ["hang_here", "hang_with_the_gil", "all_hang"]
    ran = train("faults:in_turn", plan, workers=3, retries=3, stall_timeout_seconds=4)
    sleeping, frozen, everyone = ran.errors
    assert (sleeping.rank, frozen.rank, everyone.rank) == (2, 2, None)
    assert "in hang_here" in str(sleeping)
    assert "gloo:barrier of [], done" in str(sleeping)
    assert "in hang_with_the_gil" in str(frozen)
    assert "The culprit is unknown" in str(everyone)
    assert [ran.artifacts["attempts"].count(f"Stack of rank {rank}") for rank in range(3)] == [3, 3, 3]


@pytest.mark.slow
@pytest.mark.long
def test_preparing_downloading_saving_and_silent_collectives_are_no_stall(tmp_path):
    options = {"workers": 2, "stall_timeout_seconds": 3, "collective_timeout_seconds": 777}
    assert train("faults:slow_but_sound", kwargs={"seconds": 5, "folder": tmp_path}, **options).result == (1, 777)


def test_however_a_rank_meets_sigterm_the_attempt_is_no_success_and_uses_no_retry():
    plan = ["exit_0", "system_exit", "return", "default", "carry_on"]
    ran = train("faults:terminated", plan, workers=2, max_preemptions=5, grace_seconds=2)
    assert ran.result == "trained"
    assert [(row["Outcome"], row["Cause"]) for row in rows(ran.artifacts["attempts"])[:-1]] == [
        ("preempted", "Rank 1 on node 127.0.0.1 received SIGTERM.")
    ] * 5


@pytest.mark.slow
@pytest.mark.long
def test_all_ranks_stop_at_the_same_step_and_resume_from_it(tmp_path):
    (tmp_path / "finish").touch()
    ran = train("faults:obedient", tmp_path, range(1, 7), workers=3, max_preemptions=1)  # Each attempt advances.
    first, *others = ran.result
    assert len(first) == 6
    assert others == [first, first]
    assert [row["Resumed from"] for row in rows(ran.artifacts["attempts"])[1:]] == [f"step {step}" for step in first]
