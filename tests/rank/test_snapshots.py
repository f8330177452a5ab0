"""What a snapshot costs, that a torn one never counts, and that snapshots never stop in silence."""

import concurrent.futures
import itertools
import os
import pickle
import socket
import statistics
import threading
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from local import train, train_on_gpus
from processes import eventually
from saved import FakeRun
from sim import Machine, needs_sim

from prefect_gpusafe.checkpoints import writing
from prefect_gpusafe.checkpoints.format import RankSave
from prefect_gpusafe.checkpoints.markers import scan
from prefect_gpusafe.checkpoints.opening import files_of_node
from prefect_gpusafe.controller.events import ResumeAgrees
from prefect_gpusafe.protocol.messages import Notice, Reports, Resumed, ResumeDiffers
from prefect_gpusafe.rank import links, peers, rendezvous
from prefect_gpusafe.snapshots.arena import allocate, stripes
from prefect_gpusafe.state.bundles import bundles_of
from prefect_gpusafe.state.checksums import COLUMNS, checksums, checksums_of_pieces, pieces_of

MIB = 1 << 20


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path, 2).environment() as machine:
        yield machine


@needs_sim
@pytest.mark.slow
@pytest.mark.parametrize("tensors", [1, 432])
def test_a_snapshot_hardly_synchronizes_and_moves_a_share_of_what_has_changed(machine, tensors):
    ran = train_on_gpus("snapshots:costs", tensors, workers=2)
    for found in ran.result:
        assert found["snapshot"]["synchronizations"] <= 2
        assert found["snapshot"]["bytes_to_host"] == pytest.approx(found["changing bytes"] / 2, rel=0.02)
        assert found["save"]["synchronizations"] <= 8
        assert found["report"]["synchronizations"] == 0
        assert found["held"] < (8 + 3 * 4 + 2) * MIB, "What never changes is held once."
        assert found["registered"] < 0.6 * found["held"], "Each rank registers only its own stripes."
    reported = [metrics for event in ran.of_kind(Reports) for _, _, metrics in event.items if metrics]
    assert reported == [{"first": ran.result[0]["first"], "text": "a"}] * 2


@needs_sim
@pytest.mark.slow
def test_a_save_of_3000_small_tensors_takes_few_kernels_and_copies_and_keeps_them_all(machine):
    counts, is_equal = train_on_gpus("snapshots:saves_many_tensors").result
    assert counts["kernels"] + counts["copies_to_host"] + counts["copies_to_device"] <= 250
    assert is_equal


@given(
    st.lists(st.tuples(st.integers(0, 6000), st.sampled_from([torch.bool, torch.bfloat16, torch.cfloat])), max_size=9)
)
def test_bundles_hold_each_tensor_once_and_have_the_checksums_of_their_bytes(kinds):
    tensors = {str(n): (torch.arange(2 * size) % 7).to(dtype).view(2, size) for n, (size, dtype) in enumerate(kinds)}
    bundles = bundles_of(tensors, lambda key: int(key) % 2)
    assert sorted(key for bundle in bundles for key in bundle.shapes) == sorted(tensors)
    joined = [torch.cat([tensors[key].flatten() for key in bundle.shapes]) for bundle in bundles]
    for same in (bundles, [bundle.clone() for bundle in bundles]):
        assert checksums_of_pieces([bundle.pieces() for bundle in same]) == checksums(joined)


@needs_sim
@pytest.mark.slow
def test_a_strided_tensor_of_64_mib_takes_little_device_memory(machine):
    more, is_equal = train_on_gpus("snapshots:device_memory_for_a_strided_tensor", preload=[]).result
    assert is_equal
    assert more < 40 * MIB


@needs_sim
@pytest.mark.slow
@pytest.mark.parametrize("how", ["in the forward pass", "through .data, and back again"])
def test_state_that_changes_during_the_copy_is_never_restored_half_copied(tmp_path, how):
    """The copy races with that change on purpose, and the checksums find it."""
    with Machine(tmp_path, 1, expected_race="aten::copy_ does not wait").environment():
        (step, values), (unchecked_step, unchecked_values) = (
            train_on_gpus("snapshots:changes_while_it_is_copied", how, checked, retries=1).result
            for checked in (True, False)
        )
    assert step > 0
    assert values == [step]
    assert unchecked_values != [unchecked_step]


@pytest.mark.slow
def test_a_host_tensor_that_begins_to_differ_by_rank_is_never_restored_as_a_shared_one():
    checked, unchecked = (
        train("snapshots:diverges_on_the_host", checked, workers=2, retries=1).result for checked in (True, False)
    )
    assert checked == [(4, [4]), (4, [4])]
    assert unchecked == [(5, [5, 6]), (5, [5, 6])]


@needs_sim
@pytest.mark.slow
def test_a_digested_step_leaves_no_work_for_its_boundary_and_agrees_in_spite_of_edits_by_hand(machine):
    ran = train_on_gpus("snapshots:edits_its_weights_by_hand", retries=1, preload=None)
    assert ran.result["kernels"] == 0
    assert ran.of_kind(ResumeAgrees)
    assert not ran.of_kind(ResumeDiffers)


@needs_sim
@pytest.mark.slow
def test_a_timed_snapshot_waits_on_the_gpu_for_the_work_of_other_streams(machine):
    assert train_on_gpus("snapshots:averaged_on_a_side_stream", retries=1, preload=[]).result == (2, 2)


@pytest.mark.slow
def test_a_restore_is_checked_against_the_checksums_of_the_boundary():
    assert train("snapshots:restores_from_memory", False, retries=1).result == (2, [2])
    assert "has other values than were saved" in str(train("snapshots:restores_from_memory", True, retries=1).error)


def change(tensor, edit):
    edit(changed := tensor.clone())
    return changed


@given(st.integers(0, 6 * COLUMNS), st.integers(1, 2 * COLUMNS) | st.sampled_from([2, 2 * COLUMNS]))
def test_a_checksum_sees_swapped_and_paired_changes(first, distance):
    tensor, pair = torch.arange(1.0, 8 * COLUMNS + 8), [first, first + distance]
    edits = [
        lambda tensor: tensor.index_put_([torch.tensor(pair)], tensor[pair[::-1]]),
        lambda tensor: tensor.index_put_([torch.tensor(pair)], -tensor[pair]),
        lambda tensor: tensor.view(torch.int32).index_add_(
            0, torch.tensor(pair), torch.tensor([1, -1], dtype=torch.int32)
        ),
        lambda tensor: tensor[1::2].neg_(),
    ]
    found = checksums([tensor, *(change(tensor, edit) for edit in edits)])
    assert len(set(found)) == len(found)


@given(st.permutations(range(3)), st.sampled_from([torch.bool, torch.bfloat16, torch.complex64]), st.integers(0, 3))
def test_pieces_and_checksums_do_not_depend_on_the_layout(order, dtype, skip):
    tensor = (torch.rand(7, 40, 33, generator=torch.Generator().manual_seed(0)) * 2).long().to(dtype).permute(order)
    strided = tensor[skip:, ::2].conj()
    dense = strided.resolve_conj().contiguous()
    assert checksums([strided]) == checksums([dense.clone()])
    copied = [piece.copy_to(torch.empty(512, dtype=torch.uint8)) for piece in pieces_of(strided, 512)]
    assert torch.equal(torch.cat(copied), dense.flatten().view(torch.uint8))


@given(st.lists(st.lists(st.integers(0, 300), max_size=6), min_size=2, max_size=8))
def test_a_new_snapshot_never_overlaps_the_last_and_the_memory_stays_bounded(snapshots):
    last = []
    for sizes in snapshots:
        new = list(zip(allocate(sizes, last), sizes, strict=True))
        used = [byte for offset, size in last + new for byte in range(offset, offset + size)]
        assert len(used) == len(set(used))
        assert max(used, default=0) < 4 * 6 * 320
        last = new


def exchanging(ranks, monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monkeypatch.setattr(rendezvous, "_of_launcher", rendezvous.Address("127.0.0.1", store.port))
    group = [peers.Peers(rank, ranks, 60) for rank in range(ranks)]
    for member in group:
        member._store = dist.TCPStore("127.0.0.1", store.port)
    return store, group


@pytest.mark.parametrize(("ranks", "size"), [(8, 1000), (64, 1000), (2, 9 * MIB)])
def test_a_rank_receives_three_values_at_most_however_many_ranks_there_are(monkeypatch, ranks, size):
    (_store, group), received, receive = exchanging(ranks, monkeypatch), Counter(), links.Link.receive
    monkeypatch.setattr(links.Link, "receive", lambda link: received.update([threading.get_ident()]) or receive(link))
    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        results = set(pool.map(lambda peers: peers.reduce(bytes(size) + bytes([peers.rank]), max), group))
    assert results == {bytes(size) + bytes([ranks - 1])}
    assert max(received.values()) <= 3


def test_a_connection_without_the_token_is_turned_away(monkeypatch):
    store, (first, second) = exchanging(2, monkeypatch)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(first.gather, "first")
        with socket.create_connection(pickle.loads(store.get("listener-0"))[0]) as stranger:
            stranger.sendall(bytes(links.TOKEN_BYTES) + (1).to_bytes(4))
            assert stranger.recv(1) == b""
        assert second.gather("second") == waiting.result() == ["first", "second"]


@pytest.mark.long
def test_three_ranks_with_50000_tensors_each_come_to_their_end():
    assert train("snapshots:many_tensors", workers=3).result == 2


@pytest.mark.slow
def test_a_tensor_that_grows_does_not_turn_the_snapshots_off():
    step, length = train("snapshots:one_tensor_grows", retries=1).result
    assert length == 64 * step > 0


@pytest.mark.slow
def test_far_more_work_at_risk_than_planned_is_said_once_with_its_reason(shorten):
    shorten(work_at_risk=1)
    assert train("snapshots:never_steps", 4, preload=None).warnings_about("at risk", "gradients") == 1


@pytest.mark.slow
def test_a_checkpoint_service_that_dies_is_started_again_and_loses_neither_its_jobs_nor_the_snapshots():
    ran = train("snapshots:loses_its_service", retries=1)
    assert ran.result == (4, 4)
    assert 2 in [stored.step for stored in ran.kept]
    assert ran.warnings_about("checkpoint service") == 1


@pytest.mark.slow
def test_a_restart_does_not_wait_for_the_storage(tmp_path):
    ran = train("snapshots:with_a_frozen_service", tmp_path, kwargs={"die": True}, retries=1)
    assert ran.result == 2
    assert ran.resumed == {2: 1}
    assert [(stored.step, stored.resumable) for stored in ran.kept] == [(3, True), (1, True)]


@pytest.mark.slow
def test_a_storage_that_is_too_slow_for_a_last_save_is_named_while_the_training_goes_on(tmp_path):
    def go_on(event, controller):
        if isinstance(event, Notice):
            (tmp_path / "go").touch()

    ran = train("snapshots:with_a_frozen_service", tmp_path, kwargs={"die": False}, grace_seconds=1, sink=go_on)
    assert ran.warnings_about("grace") == 1


@pytest.mark.slow
def test_ranks_that_hear_no_more_from_their_flow_store_their_newest_snapshot(tmp_path, shorten):
    shorten(orphaned_ranks=2)
    folder, reached = tmp_path / "storage", []

    def fall_silent(event, controller):
        if isinstance(event, Reports) and not reached and event.items[-1][0] > 50:
            reached.append(event.items[-1][0])
            eventually(lambda: scan(str(folder)).stored)

    ran = train("loops:count", tmp_path, folder=folder, sink=fall_silent)
    assert "No word from the flow" in str(ran.error)
    assert scan(str(folder)).stored[0].step > 0


@pytest.mark.parametrize(("is_late", "resumed"), [(True, 9), (False, 5)])
def test_such_a_late_snapshot_does_not_displace_a_later_runs_work(tmp_path, is_late, resumed):
    folder, staged = tmp_path / "keys" / "shared", tmp_path / "staged"
    folder.parent.mkdir()
    staged.mkdir()
    (staged / "state").write_text("old")
    orphaned = RankSave(f"{folder}/00000005-{os.urandom(6).hex()}", 5, 0, 1, time.time_ns() // 10**6 - 1000, 1, {})
    with FakeRun(folder) as later:
        later.save(9)
    writing.Writer(str(folder)).commit(orphaned, staged, is_late=is_late)
    with FakeRun(folder) as next_night:
        assert next_night.attempt.resume.step == resumed


@pytest.mark.slow
def test_a_checkpoint_is_no_longer_mapped_once_the_training_goes_on(tmp_path):
    assert "on purpose" in str(train("snapshots:mapped_checkpoints", True, folder=tmp_path).error)
    ran = train("snapshots:mapped_checkpoints", False, folder=tmp_path)
    assert ran.resumed == {1: 1}
    assert ran.result == []


def test_every_file_of_a_loop_is_some_nodes_and_no_node_has_anothers_shards():
    names = [f"{kind}-{rank}.pt" for kind in ("state", "tensors") for rank in range(4)] + ["shared-0.pt"]
    assert files_of_node(names, 1, 2) == [
        "state-0.pt",
        "state-2.pt",
        "state-3.pt",
        "tensors-2.pt",
        "tensors-3.pt",
        "shared-0.pt",
    ]
    for nodes in range(1, 7):
        assert {name for node in range(nodes) for name in files_of_node(names, node, nodes)} == set(names)
    assert files_of_node(["model-0.pt", "model-1.pt"], 1, 2) == ["model-0.pt", "model-1.pt"]


@needs_sim
@pytest.mark.slow
def test_variables_on_a_gpu_resume_exactly_from_a_snapshot_and_add_no_wait(machine):
    calm, waits = train_on_gpus("snapshots:with_variables").result
    killed = train_on_gpus("snapshots:with_variables", 13, retries=1)
    assert (killed.result[0], [emitted.step for emitted in killed.of_kind(Resumed)]) == (calm, [12])
    # Any snapshot waits twice. A wait does not count if another thread has already seen the work finished.
    assert statistics.median(waits) <= 2, waits


@needs_sim
@pytest.mark.slow
def test_reading_a_batch_sets_a_gpus_generator_only_if_the_loader_draws_from_it(machine):
    assert train_on_gpus("snapshots:generator_sets", False).result == 0
    assert train_on_gpus("snapshots:generator_sets", True).result > 0


@given(st.integers(1, 8), st.lists(st.integers(0, 1 << 24), min_size=1, max_size=4))
def test_the_stripes_of_a_nodes_ranks_cover_its_memory_once_however_it_grows(ranks, pages):
    sizes = [0, *sorted(4096 * count for count in pages)]
    of_ranks = [
        [run for grown in itertools.pairwise(sizes) for run in stripes(rank, ranks, *grown)] for rank in range(ranks)
    ]
    runs = sorted(itertools.chain(*of_ranks))
    assert [0] + [end for _, end in runs] == [start for start, _ in runs] + [sizes[-1]]
    assert max(sum(end - start for start, end in own) for own in of_ranks) <= 1.13 * sizes[-1] / ranks + (64 << 10)
