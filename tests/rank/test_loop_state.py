"""Each kind of state comes back exactly, or is named."""

import os

import kinds_of_state
import pytest
import torch
from in_process import ask, next_attempt
from local import train, train_on_gpus
from processes import OUTSIDE, needs_outside
from sim import Machine, needs_sim
from torch import nn

from prefect_gpusafe import StorageError, trainable
from prefect_gpusafe.controller.events import Launching

OF_ONE_RANK = [
    "thawed_layer",
    "added_group",
    "lazy_layers",
    "observers",
    "growing_buffer",
    "odd_optimizer_state",
    "scheduler_within_a_scheduler",
    "zeroed_gradients",
    "gradients_that_are_never_cleared",
    "alternating_optimizers",
    "tensors_within_objects",
    "layer_that_rejects_its_own_state",
    "frozen_base",
]
OF_A_GANG = ["fsdp_accumulation", "ddp_accumulation", "accelerate_accumulation", "zero_redundancy", "wrapper_subclass"]
WITH_OUTSIDE = {"env": {"PYTHONPATH": str(OUTSIDE)}, "workers": 2, "preload": None}


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch, tmp_path):
    """The trainings ask current_rank() for the device, which would make a process group in this process."""
    monkeypatch.setattr(kinds_of_state, "current_rank", lambda: next_attempt(tmp_path / "unused"))


@pytest.mark.parametrize("kind", OF_ONE_RANK)
@pytest.mark.parametrize("poll", [1, 5])
def test_a_kind_of_state_that_is_interrupted_ends_the_same(tmp_path, kind, poll):
    _, calm = kinds_of_state.train(kind, next_attempt(tmp_path / "calm"))
    with pytest.raises(SystemExit):
        kinds_of_state.train(kind, next_attempt(tmp_path / "rough", interrupt=poll))
    assert kinds_of_state.train(kind, next_attempt(tmp_path / "rough")) == (poll - 1, calm)


def assert_each_resumes(run, kinds, **options):
    calm = run("kinds_of_state:train_each", kinds, False, **options).result
    rough = run("kinds_of_state:train_each", kinds, True, retries=len(kinds), **options)
    assert ["SIGKILL" in str(error) for error in rough.errors] == [True] * len(kinds), rough.errors
    for calm_rank, rough_rank in zip(calm, rough.result, strict=True):
        assert [kind for kind in kinds if rough_rank[kind] != calm_rank[kind]] == []
    return [event.offered.step for event in rough.of_kind(Launching) if event.offered]


@needs_sim
@pytest.mark.slow
@pytest.mark.long
def test_with_device_tensors_each_kind_resumes_exactly_and_never_with_gradients_pending(tmp_path):
    kinds = [*OF_A_GANG, *(kind for kind in OF_ONE_RANK if kind != "observers"), "like_deepspeed"]
    with Machine(tmp_path, 2).environment():
        resumed_at = assert_each_resumes(
            train_on_gpus, kinds, workers=2, preload=["torch._dynamo", "torch.distributed.fsdp"]
        )
    assert resumed_at == [3, 3, 3] + [5] * (len(kinds) - 3)


@pytest.mark.long
@needs_outside
@pytest.mark.parametrize("kind", ["deepspeed_zero_1", "deepspeed_zero_2", "torchao_float8", "bitsandbytes_4bit"])
def test_the_state_of_an_outside_package_resumes_exactly(kind):
    assert assert_each_resumes(train, [kind], **WITH_OUTSIDE) == [3 if "deepspeed" in kind else 5]


@pytest.mark.long
@needs_outside
def test_deepspeeds_zero_3_is_refused_at_the_start():
    ran = train(
        "kinds_of_state:train_each",
        kwargs={"kinds": ["deepspeed_zero_3"], "disturbed": True},
        retries=1,
        **WITH_OUTSIDE,
    )
    assert "resumable(engine=...) is a model under DeepSpeed's ZeRO 3" in str(ran.error)
    assert isinstance(ran.error, StorageError)


def test_a_part_that_cannot_be_kept_is_refused_at_once_with_its_remedy(tmp_path):
    model = nn.Linear(1, 1)
    model.weight.ds_id = 0  # as under DeepSpeed's ZeRO 3
    with pytest.raises(StorageError, match=r"ZeRO 3.*Use ZeRO 1 or 2"):
        next_attempt(tmp_path).resumable(model=model).__enter__()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp_accumulation", "zero_redundancy"])
def test_across_a_resize_no_gradient_and_no_partition_is_lost(tmp_path, kind):
    """All ranks draw the same batches, so the number of ranks changes only the rounding."""
    options = {"folder": tmp_path / "keys" / "resized", "preload": None}
    calm = train("kinds_of_state:same_batches", kind, kwargs={"fail_at": None}, workers=2, preload=None).result
    assert "on purpose" in str(
        train("kinds_of_state:same_batches", kind, kwargs={"fail_at": 6}, workers=2, **options).error
    )
    restored, resized = train(
        "kinds_of_state:same_batches", kind, kwargs={"fail_at": None}, workers=3, **options
    ).result
    assert restored == (3 if kind == "ddp_accumulation" else 5)
    torch.testing.assert_close(resized, calm[1])


class Leaky:
    def __init__(self, load):
        self.state, self._load = {"weights": torch.rand(3), "count": os.urandom(4).hex()}, load

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = self._load(self.state, state)


@pytest.mark.parametrize(
    ("load", "problem"),
    [
        (lambda own, saved: saved, None),
        (lambda own, saved: own | {"count": saved["count"]}, "part.weights has other values than were saved"),
        (lambda own, saved: saved | {"weights": saved["weights"].half()}, "part.weights was saved as torch.float32"),
        (lambda own, saved: {"count": saved["count"]}, "part.weights is missing"),
        (lambda own, saved: own | {"weights": saved["weights"]}, "part.count was saved as '.*', but is still"),
    ],
    ids=["sound", "ignored tensor", "cast", "dropped key", "ignored value"],
)
def test_a_restore_that_did_not_take_is_an_error(tmp_path, load, problem):
    with next_attempt(tmp_path).resumable(part=(saved := Leaky(load))):
        pass
    resuming = next_attempt(tmp_path).resumable(part=(restored := Leaky(load)))
    if problem:
        with pytest.raises(StorageError, match=f"did not take: {problem}"):
            resuming.__enter__()
    else:
        with resuming:
            assert restored.state["count"] == saved.state["count"]


class LazyLoader:
    """As torchdata's and Hugging Face's do, it takes up a loaded state only when it is iterated."""

    def __init__(self):
        self.taken = self.start = 0

    def __iter__(self):
        for self.taken in range(self.start + 1, 7):  # noqa: B020
            yield self.taken

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.start = state["taken"]


def test_a_loader_that_takes_up_its_state_later_is_not_refused(tmp_path):
    def program(me, *, interrupt):
        loader, seen = LazyLoader(), []
        with me.resumable(loader=loader) as loop:
            for step, batch in zip(loop.steps(6), loader, strict=False):
                seen.append(batch)
                if interrupt and step == 2:
                    ask(me, "interrupt")
        return seen

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path), interrupt=True)
    assert program(next_attempt(tmp_path), interrupt=False) == [1, 2, 3, 4, 5, 6]


def test_an_edit_through_data_is_seen_after_the_last_save_and_in_a_replay(tmp_path):
    def program(me, *, interrupt):
        torch.manual_seed(0)
        model = nn.Linear(256, 256)
        with me.resumable(model=model) as loop:
            model.weight.data[3, 5] += 1
            for step in loop.steps(2):
                loop.save()
                if step == 1 and interrupt:
                    ask(me, "interrupt")
            model.weight.data[7, 1] = 0
        assert torch.equal(me.latest_checkpoint().state_dict("model")["weight"], model.weight)
        return model.weight

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path / "rough"), interrupt=True)
    resumed = program(next_attempt(tmp_path / "rough"), interrupt=False)
    assert torch.equal(resumed, program(next_attempt(tmp_path / "calm"), interrupt=False))


def test_code_that_adds_a_group_at_the_top_of_an_epoch_may_do_so_again_in_a_replay(tmp_path):
    def program(me):
        model = kinds_of_state.network()
        optimizer = torch.optim.AdamW(model[2].parameters())
        with me.resumable(model=model, optimizer=optimizer) as loop:
            for epoch in loop.epochs(2):
                if epoch == 1:
                    optimizer.add_param_group({"params": model[0].parameters()})
                for step in loop.steps(3):
                    kinds_of_state.plain(model, optimizer).step(step)
        return model[0].weight.tolist()

    with pytest.raises(SystemExit):
        program(next_attempt(tmp_path / "rough", interrupt=5))
    assert program(next_attempt(tmp_path / "rough")) == program(next_attempt(tmp_path / "calm"))


def test_trainable_keeps_a_checkpoint_small_and_checks_the_frozen_rest(tmp_path):
    def lora(seed):
        torch.manual_seed(seed)
        return nn.ModuleDict({"base": nn.Linear(2048, 2048).requires_grad_(False), "adapter": nn.Linear(2048, 2)})

    with (me := next_attempt(tmp_path)).resumable(model=trainable(saved := lora(0))):
        saved["adapter"].bias.data.fill_(7)
    last = me.latest_checkpoint()
    assert list(last.state_dict("model")) == ["adapter.weight", "adapter.bias"]
    assert sum(file.stat().st_size for file in last.path.iterdir()) < 50_000
    with next_attempt(tmp_path).resumable(model=trainable(restored := lora(0))):
        assert restored["adapter"].bias.tolist() == [7, 7]
    with pytest.raises(StorageError, match=r"the frozen model\.base\.bias, which trainable\(\) does not store"):
        next_attempt(tmp_path).resumable(model=trainable(lora(1))).__enter__()
