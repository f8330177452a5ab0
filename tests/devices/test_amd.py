"""AMD's three masks, against Ray's manager and torch's parser."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray._private.accelerators import AMDGPUAcceleratorManager

from prefect_gpusafe.devices import amd
from prefect_gpusafe.devices.gpu import NO_GPUS, with_masks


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
