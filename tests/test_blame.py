"""A failure names its first cause, and an interrupted attempt is never a success."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import TARGETS, alive, python, rows, train

from prefect_gpusafe import RankError
from prefect_gpusafe.controller.blame import RankStatus, blame_failure, blame_stall
from prefect_gpusafe.messages import Exited, Raised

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
    "return_early": ["returned while others were in a collective"],
}


def test_the_rank_that_crashed_is_blamed_and_not_those_that_lost_it(cpus):
    ran = train("faults:in_turn", list(CRASHES), workers=3, retries=len(CRASHES))
    assert ran.state.is_completed()
    for error, (fault, expected) in zip(ran.errors, CRASHES.items(), strict=True):
        assert error.rank == 2, fault
        assert [text for text in expected if text not in str(error)] == [], str(error)
    assert ran.errors[0].remote_type == "ValueError"


def test_torchrun_blames_the_victim_of_the_same_fault(tmp_path):
    (tmp_path / "late.py").write_text(
        "import faults, torch.distributed as d\nd.init_process_group('gloo')\nd.barrier()\n"
        "faults.raise_and_linger() if d.get_rank() else d.barrier()"
    )
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    stderr = python(*launch, tmp_path / "late.py", env={"PYTHONPATH": str(TARGETS)}, check=False).stderr
    assert "rank      : 0" in stderr.partition("Root Cause")[2]


def test_a_hang_is_traced_to_its_rank_or_said_to_be_unknown(cpus):
    plan = ["hang_here", "hang_with_the_gil", "all_hang"]
    ran = train("faults:in_turn", plan, workers=3, retries=3, stall_timeout_seconds=4)
    sleeping, frozen, everyone = ran.errors
    assert (sleeping.rank, frozen.rank, everyone.rank) == (2, 2, None)
    assert "in hang_here" in str(sleeping)
    assert "in hang_with_the_gil" in str(frozen)
    assert "The culprit is unknown" in str(everyone)
    assert [ran.artifacts["attempts"].count(f"Stack of rank {rank}") for rank in range(3)] == [3, 3, 3]


def test_preparing_downloading_saving_and_silent_collectives_are_no_stall(cpus, tmp_path):
    assert train("faults:slow_but_sound", 5, tmp_path, workers=2, stall_timeout_seconds=3).result == 1


def test_a_detached_child_is_gone_between_attempts_and_at_the_end_as_is_the_scratch_folder(cpus, tmp_path):
    earlier, scratch, mode = train("faults:leave_a_daemon", tmp_path, retries=1).result
    assert earlier == [False]
    assert [alive(int(file.name)) for file in tmp_path.iterdir()] == [False, False]
    assert mode & 0o777 == 0o700
    assert not tmp_path.joinpath(scratch).exists()


def test_however_a_rank_meets_sigterm_the_attempt_is_no_success_and_uses_no_retry(cpus):
    plan = ["exit_0", "system_exit", "return", "default", "carry_on"]
    ran = train("faults:terminated", plan, workers=2, max_preemptions=5, grace_seconds=2)
    assert ran.result == "trained"
    assert [(row["Outcome"], row["Cause"]) for row in rows(ran.artifacts["attempts"])[:-1]] == [
        ("preempted", "Rank 1 on node 127.0.0.1 received SIGTERM.")
    ] * 5


def test_past_max_preemptions_an_interrupted_run_fails(cpus):
    error = train("faults:terminated", ["return"] * 2, workers=2, max_preemptions=1).error
    assert isinstance(error, RankError)
    assert "interrupted, and max_preemptions=1 is used up" in str(error)


def test_all_ranks_stop_at_the_same_step_and_resume_from_it(cpus, tmp_path):
    (tmp_path / "finish").touch()
    ran = train("faults:obedient", tmp_path, range(1, 7), workers=3, max_preemptions=6)
    first, *others = ran.result
    assert len(first) == 6
    assert others == [first, first]
    assert [row["Resumed from"] for row in rows(ran.artifacts["attempts"])[1:]] == [f"step {step}" for step in first]


LOST_PEER = "RuntimeError: [../gloo/transport/tcp/pair.cc:547] Connection closed by peer"


@given(st.integers(2, 12), st.sampled_from(["raised", -9, -11, 1, 0]), st.data())
def test_whenever_the_victims_fail_the_cause_is_blamed(ranks, kind, data):
    culprit, statuses = data.draw(st.integers(0, ranks - 1)), []
    for rank in range(ranks):
        if rank == culprit:
            end = {"raised": Raised(rank, "KeyError", "", "")} if kind == "raised" else {"exited": Exited(rank, kind)}
        else:
            victim = {"raised": Raised(rank, "RuntimeError", "", LOST_PEER)}, {"exited": Exited(rank, -6, LOST_PEER)}
            end = data.draw(st.sampled_from([{}, *victim]))
        statuses.append(RankStatus(rank, "node", failed_at=data.draw(st.floats(0, 9)) if end else None, **end))
    assert blame_failure(statuses).rank == culprit


@given(st.lists(st.none() | st.integers(0, 3), min_size=2, max_size=6))
def test_a_stall_is_blamed_only_on_a_rank_that_is_behind_all_others(counts):
    blamed = blame_stall([RankStatus(rank, "node", collectives=count) for rank, count in enumerate(counts)], 9).rank
    clear = None not in counts and counts.count(min(counts)) == 1
    assert blamed == (counts.index(min(counts)) if clear else None)


@pytest.mark.parametrize("struck", [True, False])
def test_the_oom_killer_is_named_only_if_the_kernel_counted_a_kill(struck):
    error = blame_failure([RankStatus(0, "node", exited=Exited(0, -signal.SIGKILL, "", struck), failed_at=1)])
    assert ("The kernel's OOM killer struck" in str(error)) == struck
