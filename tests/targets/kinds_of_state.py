"""A training for each kind of state that a loop must keep. Each function gives one's parts and its step."""

import collections
import dataclasses
import os
import signal

import torch
from jobs import gather
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from prefect_gpusafe import current_rank, trainable

STEPS = 8


@dataclasses.dataclass
class Training:
    parts: dict
    step: object  # It is called with the step's number.
    outcome: object  # It gives the tensors that are compared.


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 1)).to(current_rank().device)


def loss_of(model, dtype=torch.float32):
    x = torch.randn(4, 6).to(next(model.parameters()).device, dtype)
    return (model(x) - x[:, :1]).float().square().mean()


def plain(model, optimizer=None, *, before=lambda step: None, after=lambda step: None, **more):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.05)

    def step(number):
        before(number)
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        after(number)

    return Training({"model": model, "optimizer": optimizer} | more, step, lambda: model.state_dict().values())


def thawed_layer():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    model[0].requires_grad_(False)
    return plain(model, optimizer, before=lambda step: step == 2 and model[0].requires_grad_(True))


def added_group():
    model = network()
    optimizer = torch.optim.AdamW(model[2].parameters(), lr=0.05)
    group = {"params": model[0].parameters(), "lr": 0.01}
    return plain(
        model,
        optimizer,
        before=lambda step: step == 2 and optimizer.add_param_group(group),
        after=lambda _: model.zero_grad(),
    )


def lazy_layers():
    torch.manual_seed(0)
    return plain(nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(1)).to(current_rank().device))


def observers():
    from torch.ao import quantization

    model = network()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return plain(quantization.prepare_qat(model.train()))


def growing_buffer():
    model = network()
    model.register_buffer("history", None)

    def grow(step):
        new = model[2].bias.detach().clone()
        model.history = new if model.history is None else torch.cat([model.history, new])

    return plain(model, after=grow)


class MasterWeights(torch.optim.Optimizer):
    """Its state has another dtype than the parameters, holds text, and has a key that is no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        count = self.state["global"].setdefault("count", torch.zeros(()))
        count += 1
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().double())
            assert self.state[parameter].setdefault("note", "text") == "text"
            parameter.data.copy_(master.sub_(0.05 / count.item() * parameter.grad.double()))


def odd_optimizer_state():
    return plain(model := network(), MasterWeights(model.parameters()))


class RampThen(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch >= 2:
            self.later.step()


def scheduler_within_a_scheduler():
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.1)
    schedule = RampThen(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    return plain(model, optimizer, after=lambda _: schedule.step(), schedule=schedule)


def zeroed_gradients():
    """The first layer gets a gradient only in step 1. While that is zero and not None, AdamW goes on moving it."""
    optimizer = torch.optim.AdamW((model := network()).parameters(), lr=0.05)

    def step(number):
        optimizer.zero_grad(set_to_none=False)
        (loss_of(model) if number == 1 else model[2].weight.square().sum()).backward()
        optimizer.step()

    return dataclasses.replace(plain(model, optimizer), step=step)


def gradients_that_are_never_cleared():
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.01)
    return dataclasses.replace(plain(model, optimizer), step=lambda _: (loss_of(model).backward(), optimizer.step()))


def alternating_optimizers():
    """As in a GAN, each pass also leaves gradients with the optimizer that does not step."""
    model = network()
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in (model[0], model[2])]

    def step(number):
        optimizers[number % 2].zero_grad()
        loss_of(model).backward()
        optimizers[number % 2].step()

    return dataclasses.replace(plain(model, optimizers[0], other=optimizers[1]), step=step)


class Recent:
    """Its tensors are within an object of another class."""

    def __init__(self):
        self.values = collections.deque(maxlen=3)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def tensors_within_objects():
    model, recent = network(), Recent()

    def after(_):
        recent.values.append(model[2].bias.detach().clone())
        model[2].bias.data.copy_(torch.stack(list(recent.values)).mean(0))

    return plain(model, after=after, recent=recent)


class Wrapped(torch.Tensor):
    """A wrapper subclass whose data_ptr() is 0, as torchao's float8 weight is."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, storage_offset=inner.storage_offset(), **layout)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        unwrapped_args, unwrapped_kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        result = func(*unwrapped_args, **unwrapped_kwargs)
        return args[0] if func._schema.is_mutable else tree_map_only(torch.Tensor, cls, result)

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Wrapped(parts["inner"])

    def __repr__(self):
        return f"Wrapped({self.inner})"


def with_made_up_gradients(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)

    def step(number):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() * number
        optimizer.step()
        optimizer.zero_grad()

    return dataclasses.replace(plain(model, optimizer), step=step)


def wrapper_subclass():
    """Under FSDP2, a weight is a DTensor around such a wrapper."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    me = current_rank()
    torch.manual_seed(me.rank)
    mesh, shards = (
        init_device_mesh(me.device.type, (me.world_size,)),
        [Wrapped(torch.randn(4, 4).to(me.device)) for _ in range(3)],
    )
    return with_made_up_gradients(
        nn.ParameterList(nn.Parameter(DTensor.from_local(shard, mesh, [Shard(0)])) for shard in shards)
    )


class Quantized(nn.Linear):
    """As bitsandbytes' 4-bit layers, it writes a key into its state that it cannot load."""

    def __init__(self):
        super().__init__(6, 6)
        self.scale = torch.rand(()).to(current_rank().device)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.scale"] = self.scale

    def forward(self, x):
        return super().forward(x) * self.scale


def layer_that_rejects_its_own_state():
    model = network()
    return plain(nn.Sequential(Quantized().to(current_rank().device), model))


def frozen_base():
    """As with LoRA. In step 2 a frozen weight is merged into, through `.data`."""
    model = network()
    model[0].requires_grad_(False)
    training = plain(model, after=lambda step: step == 2 and model[0].bias.data.add_(1).sum())
    return dataclasses.replace(training, parts=training.parts | {"model": trainable(model)})


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    me = current_rank()
    return fully_shard(model, mesh=init_device_mesh(me.device.type, (me.world_size,)))


def accumulating(model, synchronizing):
    """The optimizer steps after every third pass, which a local variable counts."""
    optimizer, passes = torch.optim.AdamW(model.parameters(), lr=0.05), []

    def step(_):
        passes.append(None)
        synchronizing(len(passes) % 3 == 0)
        loss_of(model).backward()
        if len(passes) % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    return dataclasses.replace(plain(model, optimizer), step=step)


def fsdp_accumulation():
    return accumulating(model := sharded(network()), model.set_requires_gradient_sync)


def ddp_accumulation():
    return accumulating(
        model := DistributedDataParallel(network()), lambda on: setattr(model, "require_backward_grad_sync", on)
    )


def accelerate_accumulation():
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=3), network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    model, optimizer, schedule = accelerator.prepare(
        model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    )

    def step(_):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    return dataclasses.replace(plain(model, optimizer, schedule=schedule), step=step)


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    return plain(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05))


def with_engine(engine):
    def step(_):
        engine.backward(loss_of(engine, torch.bfloat16))
        engine.step()

    return Training({"engine": engine}, step, engine.parameters)


def like_deepspeed():
    """The shape of DeepSpeed's engine and its optimizer, under their names: master weights, and a count of passes."""
    import sys
    import types

    class DeepSpeedOptimizer:
        def __init__(self, model):
            self.optimizer = torch.optim.AdamW(
                [parameter.detach().float().requires_grad_() for parameter in model.parameters()], 0.001
            )

        state_dict = load_state_dict = None

    class DeepSpeedEngine(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module, self.optimizer, self.lr_scheduler, self.micro_steps = (
                module,
                DeepSpeedOptimizer(module),
                None,
                0,
            )

        def forward(self, x):
            return self.module(x)

        def backward(self, loss):
            (loss * (1 + self.micro_steps)).backward()

        def step(self):
            pairs = list(zip(self.module.parameters(), self.optimizer.optimizer.param_groups[0]["params"], strict=True))
            for parameter, master in pairs:
                master.grad, parameter.grad = parameter.grad.float(), None
            self.optimizer.optimizer.step()
            for parameter, master in pairs:
                parameter.data.copy_(master.detach())
            self.micro_steps += 1

    for name, kind in (("engine", DeepSpeedEngine), ("base_optimizer", DeepSpeedOptimizer)):
        sys.modules[f"deepspeed.runtime.{name}"] = types.SimpleNamespace(**{kind.__name__: kind})
    return with_engine(DeepSpeedEngine(network().bfloat16()))


def deepspeed_zero(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # It is optional, and slow to compile.
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3, "bf16": {"enabled": True}}
    config |= {
        "zero_optimization": {"stage": stage},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}},
    }
    optimizer = torch.optim.AdamW((model := network()).parameters(), lr=0.01)
    return with_engine(deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0])


def deepspeed_zero_1():
    return deepspeed_zero(1)


def deepspeed_zero_2():
    return deepspeed_zero(2)


def deepspeed_zero_3():
    return deepspeed_zero(3)


def torchao_float8():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True))
    return with_made_up_gradients(sharded(model))


def bitsandbytes_4bit():
    import bitsandbytes

    torch.manual_seed(0)
    quantized = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4").to("cpu")
    return plain(nn.Sequential(nn.Linear(6, 64), quantized, nn.Linear(64, 1)))


def values_of(tensor):
    if hasattr(tensor, "__tensor_flatten__"):
        return [
            values_of(getattr(tensor, name))
            for name in tensor.__tensor_flatten__()[0]
            if torch.is_tensor(getattr(tensor, name))
        ]
    return tensor.detach().double().flatten().tolist()


def train(kind, me=None, after_step=lambda loop: None):
    """Returns the restored step and the outcome."""
    me, training = me or current_rank(), globals()[kind]()
    torch.manual_seed(me.rank)
    with me.resumable(**training.parts) as loop:
        restored = loop.step
        for step in loop.steps(STEPS):
            training.step(step)
            after_step(loop)
    return restored, [values_of(tensor) for tensor in training.outcome()]


def train_each(kinds, disturbed):
    """Attempt N saves the Nth kind in each step, and dies in step 6. A kind that has ended is not trained again."""
    me, results = current_rank(), {}

    def disturb(loop):
        if loop.step == 6:
            torch.distributed.barrier()
            if me.rank == me.world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            torch.distributed.barrier()
        loop.save()

    for number, kind in enumerate(kinds, 1):
        results[kind] = train(kind, after_step=disturb if disturbed and number == me.attempt else lambda loop: None)[1]
    return gather(results)


def same_batches(kind, fail_at):
    """It saves in each step. Returns the restored step, and the weights."""
    me, training = current_rank(), globals()[kind]()
    with me.resumable(**training.parts) as loop:
        restored = loop.step
        for step in loop.steps(9):
            if step == fail_at:
                raise RuntimeError("This run ends here, on purpose.")
            torch.manual_seed(step)
            training.step(step)
            loop.save()
    return restored, list(training.outcome())
