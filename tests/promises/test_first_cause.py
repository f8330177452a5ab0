"""Promise 3: a failure names its first cause, and an interrupted run is never a success."""

from processes import TARGETS, python
from tables import rows

from flows import train
from prefect_gpusafe import RankError


def test_a_crash_and_a_hang_are_blamed_on_their_rank_and_not_on_those_that_lost_it(cpus):
    ran = train("faults:in_turn", ["raise_and_linger", "hang_here"], workers=3, retries=2, stall_timeout_seconds=6)
    assert ran.state.is_completed()
    raised, hung = ran.errors
    assert (raised.rank, raised.remote_type, hung.rank) == (2, "ValueError", 2)
    assert "in hang_here" in str(hung)
    assert "Stack of rank 2" in ran.artifacts["attempts"]


def test_torchrun_blames_the_victim_of_the_same_fault(tmp_path):
    (tmp_path / "late.py").write_text(
        "import faults, torch.distributed as d\nd.init_process_group('gloo')\nd.barrier()\n"
        "faults.raise_and_linger() if d.get_rank() else d.barrier()"
    )
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    stderr = python(*launch, tmp_path / "late.py", env={"PYTHONPATH": str(TARGETS)}, check=False).stderr
    assert "rank      : 0" in stderr.partition("Root Cause")[2]


def test_ranks_that_return_after_sigterm_restart_without_a_retry_until_max_preemptions_is_used_up(cpus):
    ran = train("faults:terminated", ["return"] * 2, workers=2, max_preemptions=1)
    assert isinstance(ran.error, RankError)
    assert "interrupted, and max_preemptions=1 is used up" in str(ran.error)
    assert [row["Outcome"] for row in rows(ran.artifacts["attempts"])] == ["preempted"] * 2
