"""A checkpoint's module as safetensors."""

import json
import os
from pathlib import Path

import pytest
import torch
from in_process import next_attempt
from local import train_on_gpus
from processes import python
from safetensors.torch import load_file
from sim import Machine, needs_sim

from prefect_gpusafe import Checkpoint, StorageError, trainable

pytestmark = pytest.mark.slow


def saved(folder, **state):
    me = next_attempt(folder)
    with me.resumable(**state) as loop:
        list(loop.steps(1))
    return me.latest_checkpoint()


@needs_sim
def test_from_pretrained_loads_a_model_with_tied_weights_that_three_gpus_had_sharded(tmp_path):
    from on_call import tiny_language_model
    from transformers import AutoModelForCausalLM

    with Machine(tmp_path, 3).environment():
        checkpoint, logits = train_on_gpus("on_call:trains_a_sharded_language_model", workers=3).result
    tiny_language_model().config.save_pretrained(folder := tmp_path / "release")
    for max_shard_bytes, files in ((8000, 6), (1e9, 2)):
        checkpoint.export("model", folder, max_shard_bytes=max_shard_bytes)
        assert len(os.listdir(folder)) == files, "An earlier export is replaced, and the configuration stays."
        model, findings = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(findings.values())
        assert model.lm_head.weight is model.model.embed_tokens.weight
        torch.testing.assert_close(model(torch.arange(8)[None]).logits, torch.tensor(logits))
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")


PEAK = """
import sys, safetensors.torch
from prefect_gpusafe import Checkpoint
from prefect_gpusafe.checkpoints import export

def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) >> 10

checkpoint = Checkpoint(1, sys.argv[1])
checkpoint.path
before = peak()
checkpoint.export("model", sys.argv[2], max_shard_bytes=8 << 20)
exporting = peak()
checkpoint.state_dict("model")
print(exporting - before, peak() - before)
"""


def test_an_export_holds_one_shard_in_memory_where_state_dict_holds_the_model(tmp_path):
    model = torch.nn.ParameterList(torch.ones(1 << 20) for _ in range(48))
    checkpoint = saved(tmp_path / "storage", model=model)
    exporting, loading = map(int, python("-c", PEAK, checkpoint.uri, tmp_path / "release").stdout.split())
    assert exporting < 48 < 192 <= loading
    index = json.loads((tmp_path / "release" / "model.safetensors.index.json").read_text())
    assert (index["metadata"]["total_size"], len(set(index["weight_map"].values()))) == (192 << 20, 24)


def test_views_strides_and_types_come_out_as_they_were(tmp_path):
    model, flat = torch.nn.Module(), torch.arange(12.0)
    odd = {"start": flat[:4], "turned": flat.view(3, 4).t(), "count": torch.tensor(3), "empty": torch.ones(0, 2)}
    for name, tensor in (odd | {"also_empty": torch.ones(0), "half": flat.bfloat16()}).items():
        model.register_buffer(f"{name}_", tensor)
    exported = load_file(
        saved(tmp_path / "storage", model=model).export("model", tmp_path / "out") / "model.safetensors"
    )
    torch.testing.assert_close(exported, dict(model.state_dict()), rtol=0, atol=0)


def test_a_checkpoint_of_the_first_layout_is_exported_too(tmp_path):
    [folder] = (Path(__file__).parents[1] / "stored" / "864050c" / "keys" / "fsdp").glob("*-sharded")
    checkpoint = Checkpoint(0, str(folder))
    exported = load_file(checkpoint.export("model", tmp_path) / "model.safetensors")
    torch.testing.assert_close(exported, dict(checkpoint.state_dict("model")), rtol=0, atol=0)


def test_what_cannot_be_exported_whole_is_refused(tmp_path):
    model, sparse = torch.nn.Linear(2, 2), torch.nn.Module()
    model.weight.requires_grad_(False)
    sparse.register_buffer("table", torch.eye(2).to_sparse())
    optimizer = torch.optim.SGD([model.bias])
    checkpoint = saved(tmp_path / "storage", model=trainable(model), optimizer=optimizer, sparse=sparse)
    for name, folder, problem in [
        ("optimizer", tmp_path / "out", "Only a module can be exported"),
        ("sparse", tmp_path / "out", "sparse.table is none"),
        ("model", tmp_path / "out", "would lack the 1 frozen tensors"),
        ("model", "s3://bucket/out", "a folder on this machine"),
        ("model", checkpoint.path / "out", "within the checkpoint"),
    ]:
        with pytest.raises(StorageError, match=problem):
            checkpoint.export(name, folder)
    assert not (tmp_path / "out").exists()
