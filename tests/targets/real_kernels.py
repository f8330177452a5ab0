"""Trainings on what only a real GPU has: fused attention, cuDNN, Inductor and CUDA graphs."""

import math
import signal

import torch
from loops import digest, strike
from torch import nn

from prefect_gpusafe import current_rank
from prefect_gpusafe.snapshots import schedule

STEPS = 24
PLAN = (9, "step", signal.SIGKILL), (16, "step", signal.SIGKILL), (20, "step", signal.SIGTERM)


def attention():
    """Its backward pass adds with atomics, in an order that differs from run to run."""
    layer = nn.TransformerEncoderLayer(256, 4, 512, batch_first=True)
    return nn.Sequential(nn.Linear(32, 256), nn.TransformerEncoder(layer, 2), nn.Linear(256, 32)), (4, 2048, 32)


def convolutions():
    """cuDNN times its algorithms in each process, and may choose others after a restart."""
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*blocks, nn.Dropout(0.1)), (16, 32, 64, 64)


def layers():
    return nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 32)), (256, 32)


def compiled(mode=None):
    model, shape = layers()
    return torch.compile(model, mode=mode), shape


MODELS = {
    "attention": attention,
    "convolutions": convolutions,
    "compiled": compiled,
    "compiled into graphs": lambda: compiled("reduce-overhead"),
    "captured by hand": layers,
}


def learn(name, plan=(), deterministic=True, forget=False):
    """Returns the last loss and a digest of the weights. `forget` is the unsafe way, without the optimizer's state.

    A training with noise saves only in every sixth step, so that each kill leaves steps to redo and to compare.
    """
    schedule.Schedule.interval = 0 if deterministic else math.inf
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(deterministic)
    model, shape = MODELS[name]()
    model, batch, by_hand = model.cuda(), torch.zeros(shape, device="cuda"), name == "captured by hand"
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True, capturable=by_hand)
    scaler = torch.amp.GradScaler(enabled=name == "convolutions")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16 if scaler.is_enabled() else torch.bfloat16, cache_enabled=False):
            loss = nn.functional.mse_loss(model(batch).float(), batch.sin())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    run = captured(step) if by_hand else step
    with current_rank().resumable(model=model, scaler=scaler, **{} if forget else {"optimizer": optimizer}) as loop:
        loop.ignore(*["optimizer", "run"] * forget)
        for _ in loop.steps(STEPS):
            batch.normal_()
            loss = run().item()
            strike(plan, loop.step)
            if loop.step % 6 == 0:
                loop.save()
    return loss, digest(*model.parameters())


def captured(step):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()

    def replay():
        graph.replay()
        return loss

    return replay
