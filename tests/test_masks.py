"""The pure logic of masks and shapes, against the simulated driver, Ray's AMD manager and torch's parser."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray._private.accelerators import AMDGPUAcceleratorManager
from sim import Machine, needs_sim, uuid

from prefect_gpusafe.cluster.shapes import Host, ResourceRequest, shapes, why_not
from prefect_gpusafe.devices import amd, nvidia
from prefect_gpusafe.devices.gpu import NO_GPUS, arrange, mask_order, with_masks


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


def rocm_sees(env, machine=4):
    """The cards that a ROCm torch would see: ROCR's filter by its documentation, then torch's own parser."""
    rocr = env.get("ROCR_VISIBLE_DEVICES")
    cards = list(range(machine)) if rocr is None else [int(entry) for entry in rocr.split(",")]
    with mock.patch.dict(os.environ, with_masks(os.environ, env), clear=True), mock.patch("torch.version.hip", "7"):
        indices = torch.cuda._parse_visible_devices()
    beyond = [position for position, index in enumerate(indices) if index >= len(cards)]
    return [cards[index] for index in indices[: min(beyond, default=None)]]


def amd_inventory(inherited, declared):
    filtered = {name: value for name, value in inherited.items() if name.startswith("ROCR")}
    return amd.match_slots(declared, inherited, [(f"GPU-{card}", "MI300X") for card in rocm_sees(filtered)])


def ray_mask_for(inherited, slot):
    """The variables of a Ray task that was granted one slot."""
    with mock.patch.dict(os.environ, with_masks(os.environ, inherited), clear=True):
        ids = AMDGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
        AMDGPUAcceleratorManager.set_current_process_visible_accelerator_ids([ids[slot] if ids else slot])
        return with_masks({}, os.environ)


def test_on_amd_sharing_only_the_cuda_variable_leaves_rank_1_without_its_device():
    assert rocm_sees(ray_mask_for({}, 1) | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}) == [1]
    assert rocm_sees(amd.Amd({}).mask(amd_inventory({}, 4))) == [0, 1, 2, 3]
    assert rocm_sees(NO_GPUS) == []


@given(st.data())
def test_on_amd_the_three_variables_show_the_cards_that_ray_granted(data):
    def some(count):
        return data.draw(st.lists(st.integers(0, count - 1), min_size=1, unique=True))

    inherited, count = {}, 4
    for name in data.draw(st.sampled_from([[], ["HIP"], ["ROCR", "HIP"]])):  # Ray refuses ROCR's alone
        chosen = some(count)
        inherited[f"{name}_VISIBLE_DEVICES"], count = ",".join(map(str, chosen)), len(chosen)
    gpus, slots = amd_inventory(inherited, count), some(count)
    mask = amd.Amd(inherited).mask([gpus[slot] for slot in slots])
    assert rocm_sees(mask) == [card for slot in slots for card in rocm_sees(ray_mask_for(inherited, slot))]
    assert [f"GPU-{card}" for card in rocm_sees(mask)] == [gpus[slot].uuid for slot in slots]
    assert mask["CUDA_VISIBLE_DEVICES"] == mask["HIP_VISIBLE_DEVICES"]


@pytest.mark.parametrize(
    ("inherited", "usable"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "2,3"}, []),
        ({"CUDA_VISIBLE_DEVICES": "1,3"}, ["GPU-1"]),
        ({"HIP_VISIBLE_DEVICES": "3,-1,0"}, ["GPU-3"]),
    ],
)
def test_on_amd_masks_that_are_out_of_step_are_never_overstepped(inherited, usable):
    gpus = amd_inventory(inherited, 2)
    assert [gpu.uuid for gpu in gpus if not gpu.fault] == usable
    assert all("Ray follows only HIP_VISIBLE_DEVICES" in gpu.fault.text for gpu in gpus if gpu.fault)


@given(st.lists(st.integers(0, 8), min_size=1, max_size=4), st.integers(1, 12), st.sampled_from([0.1, 0.5, 1, 2]))
def test_a_shape_has_equal_shares_that_fit_and_the_fewest_nodes_come_first(counts, workers, gpus):
    hosts = [Host(str(index), f"10.0.0.{index}", {"GPU": count}) for index, count in enumerate(counts)]
    need, each = ResourceRequest(workers, gpus=gpus), max(1, gpus)
    found = [shape.ranks_per_node for shape in shapes(need, hosts, {})]
    possible = [
        n for n in range(1, workers + 1) if workers % n == 0 and sum(c >= n * each for c in counts) * n >= workers
    ]
    assert found == possible[::-1]
    assert found or str(need) in why_not(need, hosts)
