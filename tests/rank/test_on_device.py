"""Ranks with device tensors under NCCL, on the simulated driver."""

import pytest
from local import train_on_gpus as train
from sim import HAS_NCCL2, Machine, needs_sim

from prefect_gpusafe import RankError

pytestmark = [needs_sim, pytest.mark.slow]

# After a timeout, the watchdog waits four times this long for a dump before it ends the process.
QUICK_WATCHDOG = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 250}


@pytest.fixture(autouse=True)
def machine(tmp_path):
    with Machine(tmp_path, 4).environment() as machine:
        yield machine


def calm_and_killed(target, die_at, workers=1, gpus_per_worker=1, **kwargs):
    # A hang then fails with the ranks' stacks, and not at the test's own timeout.
    options = {"workers": workers, "gpus_per_worker": gpus_per_worker, "stall_timeout_seconds": 90}
    killed = train(target, kwargs=kwargs | {"die_at": die_at}, retries=1, **options)
    assert ["SIGKILL" in str(error) for error in killed.errors] == [True], killed.errors
    return train(target, kwargs=kwargs, **options).result, killed.result


@pytest.mark.parametrize(("aborts", "then"), [(False, "return"), (True, "return"), (True, "save")])
def test_a_collective_that_times_out_is_never_a_success_and_never_saved(tmp_path, aborts, then):
    """The watchdog's abort hands back unreduced data. With 2 the process outlives it, and with torchrun's 1 it may."""
    env = QUICK_WATCHDOG | ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2} if aborts else {})
    journal = tmp_path / "handed-back"
    ran = train(
        "on_device:lonely_collective", journal, then, workers=2, collective_timeout_seconds=6, env=env, preload=[]
    )
    assert isinstance(ran.error, RankError)
    assert "Rank 1 on node 127.0.0.1 returned while others were in a collective" in str(ran.error)
    assert (journal.exists() and journal.read_text()) == (aborts and "1.0")
    assert not ran.kept


def test_a_rank_that_returns_and_then_dies_of_the_watchdog_is_no_success():
    def end_with(last_words):
        return train("on_device:dies_after_returning", last_words, preload=[])

    assert isinstance(end_with("Watchdog caught collective operation timeout").error, RankError)
    assert end_with("a library's destructor fails").result == "a result"


@pytest.mark.parametrize("timing", [False] if HAS_NCCL2 else [False, True])
@pytest.mark.long
def test_a_hung_kernel_that_the_watchdog_ends_is_called_that(timing):
    env = QUICK_WATCHDOG | {"TORCH_NCCL_ENABLE_TIMING": int(timing)}
    error = train("on_device:hung_kernel", workers=2, collective_timeout_seconds=6, env=env, preload=[]).error
    assert error.rank == (1 if timing else None)
    assert ("a kernel before it hangs" if timing else "Most likely a kernel hangs on one GPU") in str(error)
    assert "check the network" not in str(error)


@pytest.mark.parametrize(
    "mode",
    [
        "default device",
        "inference",
        *(pytest.param(mode, marks=pytest.mark.long) for mode in ("default tensor type", "dispatch")),
    ],
)
def test_no_global_mode_reaches_the_loops_own_tensors(mode):
    calm, killed = calm_and_killed("on_device:under_a_mode", die_at=6, mode=mode)
    assert killed == calm
    assert calm[1] == 2 * sum(range(8))


@pytest.mark.skipif(HAS_NCCL2, reason="this torch has no DDP for a model that spans GPUs")
def test_ranks_with_two_gpus_each_train_with_ddp_and_resume_exactly():
    calm, killed = calm_and_killed("on_device:two_gpus_for_each_rank", die_at=4, workers=2, gpus_per_worker=2)
    assert killed == calm


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.long
def test_a_resume_restores_in_place_and_takes_no_more_device_memory_than_the_training(sharded):
    calm, killed = calm_and_killed("on_device:memory_and_addresses", die_at=3, workers=1 + sharded, sharded=sharded)
    (weights, peak, _), (resumed_weights, resumed_peak, stayed_in_place) = calm, killed
    assert resumed_weights == weights
    assert resumed_peak[0] <= peak[0]
    assert resumed_peak[1] < peak[1] + (1 << 20), "Nothing holds on to the tensors that the restore has replaced."
    assert stayed_in_place


def test_a_save_waits_for_a_copy_on_another_stream_where_a_bare_torch_save_stores_the_last_value(tmp_path):
    assert train("on_device:copy_in_flight", tmp_path).result == [5, 6, 6]


@pytest.mark.parametrize("static_graph", [False, pytest.param(True, marks=pytest.mark.long)])
def test_three_ddp_ranks_resume_bit_for_bit_and_still_reduce_the_last_layer_first(static_graph):
    calm, killed = calm_and_killed("on_device:three_ranks", die_at=4, workers=3, static_graph=static_graph)
    assert killed == calm
    assert calm[1][:2] == [3, 3 * 64]


@pytest.mark.long
def test_with_ddps_own_layout_they_do_not():
    calm, killed = calm_and_killed("on_device:three_ranks", die_at=4, workers=3, fixed_layout=False)
    assert killed[0] != calm[0]


def test_usage_counts_only_the_time_in_which_the_gpu_waits():
    """Loading takes 8 x 0.2 s. Twice it finds the GPU idle, at the start and after a save."""
    overlapped = train("on_device:ahead_of_the_gpu", kwargs={"load_seconds": 0.2, "kernel_seconds": 1}).result
    starved = train("on_device:ahead_of_the_gpu", kwargs={"load_seconds": 0.2, "kernel_seconds": 0}).result
    assert overlapped[0] < starved[0] - 0.6
    assert overlapped[1] < 4, "The saves wait for 6.4 s of queued kernels."


def test_a_loss_that_is_read_a_step_later_through_an_event_survives_a_kill():
    assert calm_and_killed("on_device:read_each_loss_a_step_later", 4) == (35, 35)
