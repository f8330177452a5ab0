"""Masks and health, against the simulated driver."""

import local
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sim import Machine, needs_sim, uuid

from prefect_gpusafe.devices import nvidia
from prefect_gpusafe.devices.gpu import arrange, mask_order


@given(st.integers(1, 8), st.integers(1, 4), st.data())
def test_each_rank_owns_different_gpus_and_its_first_is_its_local_rank(ranks, each, data):
    slots = data.draw(st.lists(st.integers(0, 63), min_size=ranks * each, max_size=ranks * each, unique=True))
    order, ordinals = mask_order(slots, ranks), arrange(len(slots), ranks)
    assert [own[0] for own in ordinals] == list(range(ranks))
    assert [order[ordinal] for own in ordinals for ordinal in own] == sorted(slots)


ENTRIES = st.sampled_from(["0", "1", "2", "3", " 2", "3 ", "01", "4", "-1", "", "x", "1x"])
UUID_ENTRIES = st.sampled_from([*map(uuid, range(5)), uuid(1)[:12], uuid(3)[:13], "GPU-51a9", "2"])


@needs_sim
@pytest.mark.parametrize("flags", [(), ("--reverse-order",)])
def test_a_final_mask_shows_exactly_the_granted_gpus_within_any_inherited_one(tmp_path, flags):
    @settings(max_examples=40)
    @given(
        st.none() | st.lists(ENTRIES, max_size=4) | st.lists(UUID_ENTRIES, min_size=1, max_size=4),
        st.sampled_from([{}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}]),
        st.randoms(),
    )
    def check(entries, order, random):
        inherited = order | ({} if entries is None else {"CUDA_VISIBLE_DEVICES": ",".join(entries)})
        vendor = nvidia.Nvidia(inherited)
        usable = [gpu for gpu in vendor.inventory(4) if not gpu.fault]
        assert entries is None or len(usable) <= len(entries)
        if granted := random.sample(usable, random.randint(0, len(usable))):
            seen = [gpu.uuid for gpu in nvidia.Nvidia(vendor.mask(granted)).inventory(4) if not gpu.fault]
            assert seen == [gpu.uuid for gpu in granted]

    with Machine(tmp_path, 4, *flags).environment():
        check()


def test_a_mig_instance_in_the_inherited_mask_is_refused():
    [gpu] = nvidia.match_slots(1, {"CUDA_VISIBLE_DEVICES": "MIG-0f3c"}, [uuid(0)])
    assert "MIG is not supported" in gpu.fault.text


@needs_sim
@pytest.mark.slow
def test_ranks_prove_and_use_the_healthy_gpus_of_a_machine_with_neither_ray_nor_prefect(tmp_path):
    with Machine(tmp_path, 3, "--set", "0.ecc=1").environment() as machine:
        ran = local.train("jobs:describe", workers=2, gpus_per_worker=1, cluster=local.LocalCluster(gpus=3))
    ranks, logs = ran.result, ran.logs
    assert [rank["uuids"] for rank in ranks] == [[uuid(1)], [uuid(2)]]
    assert [machine.used_by(rank["pid"]) for rank in ranks] == [{1}, {2}]
    assert "Passing over GPU 0" in logs
