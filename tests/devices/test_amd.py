"""AMD's three masks, against Ray's manager, torch's parser and AMD's own runtime."""

import itertools
import os
import subprocess
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import CONDA, ROOT, needs_conda, python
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


@pytest.fixture(scope="module")
def hip_sees(tmp_path_factory):
    """Returns, for each set of masks, the UUIDs of the cards that the real HIP library shows."""
    build, source = tmp_path_factory.mktemp("rocm"), ROOT / "tests" / "rocm"
    (build / "drm").mkdir()
    (build / "drm" / "drm.h").write_text("#include <linux/types.h>\n")
    subprocess.run(
        ["gcc", f"-I{build}", "-shared", "-fPIC", "-o", build / "kfd.so", source / "kfd.c", "-ldl"], check=True
    )
    subprocess.run(["gcc", "-o", build / "see", source / "see.c", "-ldl"], check=True)

    def sees(masks):
        variables = [f"{name}={value}" for name, value in masks.items()] + [f"LD_LIBRARY_PATH={CONDA}/lib"]
        command = ["unshare", "--mount", source / "cards", "env", *variables, build / "see"]
        env = with_masks(os.environ, {}) | {"ROCM_BUILD": str(build)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.split()

    return sees


@pytest.mark.long
@needs_conda
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make device files")
@pytest.mark.parametrize("rocr", [None, "2,3", "3,0,1"])
def test_hip_itself_reads_each_inherited_and_each_built_mask_as_the_package_does(hip_sees, rocr):
    def masks(*values):
        names = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
        return {name: value for name, value in zip(names, values, strict=True) if value is not None}

    left = hip_sees(masks(rocr, None, None))
    assert len(left) == (len(rocr.split(",")) if rocr else 4)
    cards = [(f"GPU-{uuid.encode().hex()}", uuid) for uuid in left]
    lists = [None, "", "1", "1,0", "0, 1", "0,0,1", "1,-1,0", "-1", "0,7,1", "01", "0,", "none", f"GPU-{left[1]},0"]
    for hip, cuda in itertools.chain(itertools.product(lists, [None, "1"]), itertools.product([None], lists)):
        inherited = masks(rocr, hip, cuda)
        usable = [gpu for gpu in amd.match_slots(4, inherited, cards) if not gpu.fault]
        names, seen = [gpu.name for gpu in usable], hip_sees(inherited)
        assert names == (seen if hip is not None else [card for card in left if card in seen]), inherited
        if usable and not cuda:
            assert hip_sees(amd.Amd(inherited).mask(usable[::-1])) == names[::-1], inherited
    assert hip_sees(NO_GPUS) == []


AMDSMI = """
class AmdSmiInitFlags: INIT_AMD_GPUS = 0
AmdSmiMemoryType, AmdSmiLibraryException = None, Exception
def amdsmi_init(flags): pass
def amdsmi_shut_down(): pass
def amdsmi_get_processor_handles(): return [0, 1, 2, 3]
def amdsmi_get_gpu_id(handle): return 0x740F
"""


@pytest.mark.long
def test_with_only_rocrs_mask_as_under_slurm_the_embedded_ray_starts_on_those_cards(tmp_path):
    (tmp_path / "amdsmi.py").write_text(AMDSMI)
    env = {"PYTHONPATH": str(tmp_path), "ROCR_VISIBLE_DEVICES": "2,3"}
    code = (
        "import prefect_gpusafe, ray\nwith prefect_gpusafe.GPUSafeTaskRunner(): print(ray.cluster_resources()['GPU'])"
    )
    assert python("-c", code, env=env).stdout.split()[-1] == "2.0"
    alone = python(
        "-c", "import ray._private.utils as utils; utils.get_visible_accelerator_ids()", env=env, check=False
    )
    assert "instead of ROCR_VISIBLE_DEVICES" in alone.stderr
