"""Blame, from what each rank did."""

import importlib
import importlib.util
import mmap
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sim import HAS_NCCL2

from prefect_gpusafe.controller.blame import RankStatus, blame_failure, blame_stall
from prefect_gpusafe.protocol.messages import Collectives, Exited, Raised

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


def with_counts(*ranks):
    counts = [groups and {name: Collectives(*count) for name, count in groups.items()} for groups in ranks]
    return [RankStatus(rank, "node", collectives=groups) for rank, groups in enumerate(counts)]


def stalled(*ranks):
    return blame_stall(with_counts(*ranks), 9)


def test_a_stall_is_traced_through_subgroups_to_the_rank_that_waits_for_nobody():
    """A mesh of 2 x 2. Rank 3 hangs, 1 and 2 wait for it, and 0 waits for 1."""
    rows, columns = [(6,), (5,), (5,), (4,)], [(5,), (5,), (5,), (4,)]
    ranks = [{"all": (1,), f"row {rank // 2}": rows[rank], f"column {rank % 2}": columns[rank]} for rank in range(4)]
    assert stalled(*ranks).rank == 3


def test_a_hung_kernel_is_blamed_on_the_rank_whose_gpu_has_not_started_the_collective():
    counts = {"0": (9, 9, 8)}, {"0": (9, 8, 8)}, {"0": (9, 9, 8)}
    assert stalled(*counts).rank == 1
    aborted = Exited(0, -signal.SIGABRT, "Watchdog caught collective operation timeout")
    assert blame_failure([replace(status, exited=aborted, failed_at=1) for status in with_counts(*counts)]).rank == 1


WATCHDOG = Exited(0, -signal.SIGABRT, "Watchdog caught collective operation timeout")


@pytest.mark.parametrize("dead", [1, 2, 3])
def test_without_timing_a_hung_kernel_is_explained_and_not_blamed_on_the_rank_whose_watchdog_is_late(dead):
    ranks = with_counts(*[{"0": (9, 0, 8)}] * 3)
    error = blame_failure([replace(status, exited=WATCHDOG, failed_at=1) for status in ranks[:dead]] + ranks[dead:])
    assert error.rank is None
    assert "TORCH_NCCL_ENABLE_TIMING" in str(error)
    assert "check the network" not in str(error)


@pytest.mark.parametrize(("end", "failed"), [(WATCHDOG, True), (Exited(0, -signal.SIGSEGV, "in a library"), False)])
def test_a_rank_that_has_returned_still_fails_by_the_watchdog_but_by_no_other_crash(end, failed):
    assert RankStatus(0, "node", returned=True, exited=end).failed == failed


@pytest.mark.parametrize("text", ["No backend type associated with device type cpu", "A CPU backend must be enabled"])
def test_a_group_with_only_nccl_gets_its_remedy(text):
    error = blame_failure([RankStatus(0, "node", raised=Raised(0, "RuntimeError", text, text), failed_at=1)])
    assert 'backend="cpu:gloo,cuda:nccl"' in str(error)


@given(st.lists(st.none() | st.integers(0, 3), min_size=2, max_size=6))
def test_a_stall_is_blamed_only_on_a_rank_that_is_behind_all_others(counts):
    blamed = stalled(*(None if count is None else {"0": (count,)} for count in counts)).rank
    clear = None not in counts and counts.count(min(counts)) == 1
    assert blamed == (counts.index(min(counts)) if clear else None)


@pytest.mark.parametrize("struck", [True, False])
def test_the_oom_killer_is_named_only_if_the_kernel_counted_a_kill(struck):
    error = blame_failure([RankStatus(0, "node", exited=Exited(0, -signal.SIGKILL, "", struck), failed_at=1)])
    assert ("The kernel's OOM killer struck" in str(error)) == struck


# What torch prints under NCCL: the way in which the rank ends, its text, and the part of it that is fixed in torch.
NCCL_VICTIMS = {
    "peer gone": (
        "raised",
        "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error\n",
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
    ),
    "peer gone, seen by the watchdog": (
        "aborted",
        "terminate called after throwing an instance of 'c10::DistBackendError'\n",
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
    ),
    "timeout": (
        "aborted",
        "[rank0]:[E ProcessGroupNCCL.cpp] [Rank 0] ",
        "Watchdog caught collective operation timeout: ",
    ),
    "a peer's timeout": (
        "aborted",
        "[rank0]:[E ProcessGroupNCCL.cpp] ",
        "Received a dump signal due to a collective timeout from ",
    ),
    "a peer's dump": (
        "aborted",
        "[rank0]:[E] ",
        "Observed flight recorder dump signal from another rank via TCPStore.",
    ),
    "aborted": ("raised", "torch.distributed.DistBackendError: ", "NCCL communicator was aborted on rank "),
}
NCCL2_VICTIMS = {
    "timeout in 2.16": ("aborted", "[rank0]:[E WorkNCCL.cpp:379] [TC][rank=0][name=0] ", "Operation timed out after "),
    "its abort": (
        "aborted",
        "Aborting process on rank 0 due to ",
        "timeout - timeout watchdog detected operation timeout",
    ),
}
OF_THE_INSTALLED = NCCL2_VICTIMS if HAS_NCCL2 else NCCL_VICTIMS.copy()
NCCL_VICTIMS |= NCCL2_VICTIMS
NCCL_CAUSES = {
    "driver": ("aborted", "[rank1]:[F ProcessGroupNCCL.cpp] ", "ProcessGroupNCCL's watchdog got stuck for "),
    "usage": (
        "raised",
        "Duplicate GPU detected\n",
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    ),
    "memory": ("raised", "Cuda failure 2 'out of memory'\n", "ncclUnhandledCudaError: Call to CUDA function failed."),
    "kernel": (
        "aborted",
        "CUDA error: an illegal memory access was encountered\n",
        "Process group watchdog thread terminated with exception: ",
    ),
}


def ended(rank, at, way, context, fixed):
    if way == "raised":
        return RankStatus(rank, "node", raised=Raised(rank, "DistBackendError", fixed, context + fixed), failed_at=at)
    return RankStatus(rank, "node", exited=Exited(rank, -signal.SIGABRT, context + fixed), failed_at=at)


@pytest.mark.parametrize("victim", NCCL_VICTIMS)
@pytest.mark.parametrize("cause", NCCL_CAUSES)
def test_under_nccl_a_later_cause_is_blamed_and_not_its_victim(victim, cause):
    error = blame_failure([ended(0, 1, *NCCL_VICTIMS[victim]), ended(1, 5, *NCCL_CAUSES[cause])])
    assert error.rank == 1
    assert "Collateral: rank 0 lost its peer" in str(error)


@pytest.mark.parametrize("victim", NCCL_VICTIMS)
def test_under_nccl_the_one_rank_that_did_not_complain_is_blamed_and_else_nobody(victim):
    victims = [ended(rank, 1, *NCCL_VICTIMS[victim]) for rank in (0, 1)]
    assert blame_failure([*victims, RankStatus(2, "node")]).rank == 2
    assert blame_failure(victims).rank is None


def test_those_texts_are_in_the_installed_torch():
    library = Path(importlib.util.find_spec("torch").origin).with_name("lib") / "libtorch_cuda.so"
    if not library.exists():
        pytest.skip("needs a CUDA build of torch")
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        texts = {fixed for _, _, fixed in (OF_THE_INSTALLED | ({} if HAS_NCCL2 else NCCL_CAUSES)).values()}
        assert [text for text in texts if content.find(text.encode()) < 0] == []
