"""A release of torch that moves a private name is named as the cause, and fails only the code that needs that name."""

import sys
import types

import local
import pytest
import torch

from prefect_gpusafe.common import torch_private
from prefect_gpusafe.common.torch_private import Moved, Patch

PATCHES = [
    patch
    for value in vars(torch_private).values()
    for patch in (value if type(value) is tuple else [value])
    if isinstance(patch, Patch)
]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_each_patch_takes_hold_on_this_release(patch):
    original, replacement = patch.find(), types.SimpleNamespace()
    undo = patch.apply(lambda _: replacement)
    seen = patch.find()
    undo()
    assert (seen is replacement, patch.find() is original) == (True, True)


def test_a_name_that_is_still_there_but_no_longer_used_counts_as_moved(project):
    project("a_later_torch.py", "def _worker_loop(): pass\ndef _new_loop(): pass\ndef start(): _new_loop()")
    Patch("a_later_torch", "_new_loop").apply(lambda original: original)
    with pytest.raises(Moved, match=r"a_later_torch\._worker_loop"):
        Patch("a_later_torch", "_worker_loop").apply(lambda original: original)
    del sys.modules["a_later_torch"]


def test_a_missing_attribute_is_named_with_the_release():
    with pytest.raises(Moved, match=rf"Torch {torch.__version__[:4]}.* `object\._version`"):
        torch_private.version_of(object())


def moving(project, statement):
    folder = project("a_later_release.py", f"import torch\n{statement}").parent
    return {"preload": "a_later_release", "env": {"PYTHONPATH": str(folder)}, "retries": 1}


@pytest.mark.slow
def test_a_task_goes_on_with_a_warning_where_only_a_protection_is_lost(project):
    options = moving(
        project, "import sys; del sys.modules['torch.distributed.distributed_c10d'].default_pg_nccl_timeout"
    )
    ran = local.train("jobs:describe", **options)
    assert ran.result
    assert "default_pg_nccl_timeout" in ran.warnings


@pytest.mark.slow
def test_a_task_fails_without_a_retry_where_its_result_could_be_wrong(project):
    ran = local.train("loops:learn", **moving(project, "import torch._dynamo; del torch._C._get_default_device"))
    assert ("_get_default_device" in str(ran.error), ran.errors) == (True, [])
