"""Trainings in the shapes that people write. Each takes its rank and `tick`, which it calls last in each step.

A test loads this file anew for each attempt, since a new process has new globals.
"""

import argparse
import collections
import contextlib
import copy
import dataclasses
import io
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from in_process import ask
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm, trange

from prefect_gpusafe import current_rank
from prefect_gpusafe.rank.commits import CommitQueue

best_score = 0.0


def setup():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(2, 1))
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
        DataLoader(torch.randn(6, 2), 2, shuffle=True),
    )


def update(model, optimizer, x, scale=1.0):
    optimizer.zero_grad()
    loss = (model(x) - 1).square().mean() * scale
    loss.backward()
    optimizer.step()
    return loss


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0
    count: int = 0


def one_epoch(model, optimizer, loader, tick):
    meter = Meter()
    for index, x in enumerate(tqdm(loader, disable=True)):
        meter.total += update(
            model, optimizer, x, (index + 1) / len(loader) * loader.batch_size / len(loader.dataset)
        ).item()
        meter.count += 1
        tick()
    return meter.total / meter.count


def note_score(score):
    global best_score
    best_score = max(best_score, score)


def early_stopping(me, tick):
    model, optimizer, loader = setup()
    best, patience, best_model = 0, 2, None
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in loop.epochs(9):
            one_epoch(model, optimizer, loop.batches(loader), tick)
            note_score(score := [0.2, 0.7, 0.4, 0.3][epoch])
            if score > best:
                best, best_model = score, copy.deepcopy(model)
            elif not (patience := patience - 1):
                break
    return weights(best_model), best, score, epoch, best_score


def values_on_the_stack(me, tick):
    model, optimizer, loader = setup()
    total, history = 0.0, {"loss": []}
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in trange(3, disable=True):
            total += one_epoch(model, optimizer, loop.batches(loader), tick)
        for _ in range(2):
            history["loss"].append(one_epoch(model, optimizer, loop.batches(loader), tick))
    return total, history


def plain_epochs_that_write_files(me, tick):
    """No finished epoch's code may run again, with later weights."""
    model, optimizer, loader = setup()
    folder = Path(me._context.folder)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in range(1, 4):
            one_epoch(model, optimizer, loop.batches(loader), tick)
            (folder / f"epoch-{epoch}").write_text(str(weights(model)))
    return [(folder / f"epoch-{epoch}").read_text() for epoch in range(1, 4)]


def appends_rows_and_saves_before_an_iterator(me, tick):
    """A kill after a row makes it come again, and a resume comes to the save with later weights."""
    model, optimizer, loader = setup()
    folder = Path(me._context.folder)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in loop.epochs(3):
            torch.save(weights(model), folder / f"before-{epoch}")
            with (folder / "log").open("a") as log:
                print("Epoch", epoch, file=log)
            for x in loop.batches(loader):
                with open(folder / "losses", "a") as losses:
                    print(update(model, optimizer, x).item(), file=losses)
                time.sleep(0.03)  # A file's times come from a coarse clock.
                tick()
    texts = [(folder / name).read_text() for name in ("log", "losses")]
    return texts, [torch.load(folder / f"before-{epoch}") for epoch in range(3)]


def has_a_file_and_a_second_loader_in_each_plain_epoch(me, tick):
    model, optimizer, loader = setup()
    folder, shards = Path(me._context.folder), itertools.cycle([1, 2])
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in range(3):
            unlabelled = iter(DataLoader(torch.randn(6, 2), 2))
            with open(folder / f"log-{epoch}", "w") as log:
                for x in loop.batches(loader):
                    print(update(model, optimizer, x + next(unlabelled)).item(), file=log)
                    time.sleep(0.03)  # A file's times come from a coarse clock.
                    tick()
            (folder / f"weights-{epoch}").write_text(str(weights(model)))
        for _ in range(3):
            one_epoch(model, optimizer, loop.batches(DataLoader(loader.dataset * next(shards), 2)), tick)
    return weights(model), {file.name: file.read_text() for file in sorted(folder.glob("[lw][oe]*"))}


def phases_at_one_line(me, tick):
    model, optimizer, loader = setup()
    loaders, history = {"train": loader, "val": DataLoader(torch.randn(4, 2), 2)}, collections.defaultdict(list)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in range(2):
            for phase, data in loaders.items():
                model.train(phase == "train")
                running = 0
                for x in loop.batches(data):
                    running += (update(model, optimizer, x) if phase == "train" else model(x).sum()).item()
                    tick()
                history[phase].append(running)
    return dict(history)


def nothing_is_given(me, tick):
    model, optimizer, loader = setup()
    schedule, scaler = (
        torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )
    average = torch.optim.swa_utils.AveragedModel(model)
    with me.resumable() as loop:
        batches = loop.batches(loader)
        for _ in loop.epochs(3):
            for x in batches:
                scaler.scale(model(x).square().mean()).backward()
                if loop.step % 2 == 0:
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), schedule.step()
                    average.update_parameters(model)
                tick()
    return weights(model), weights(average), scaler.get_scale()


def updates_by_hand_with_a_hidden_state(me, tick):
    torch.manual_seed(0)
    model, data, rate = nn.GRU(2, 3), torch.randn(12, 1, 2), 0.5
    with me.resumable(model=model) as loop:
        for _ in loop.epochs(2):
            hidden = torch.zeros(1, 1, 3)
            for start in loop.batches(range(0, 12, 3)):
                output, hidden = model(data[start : start + 3], hidden.detach())
                output.sum().backward()  # The gradients are never cleared.
                for parameter in model.parameters():
                    parameter.data.add_(parameter.grad, alpha=-rate)
                tick()
            rate /= 4
    return weights(model)


def another_optimizer_and_loader_from_the_second_epoch(me, tick):
    model, optimizer, loader = setup()
    with me.resumable(model=model) as loop:
        for epoch in loop.epochs(4):
            one_epoch(model, optimizer, loop.batches(loader), tick)
            if epoch == 0:
                optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
                loader = DataLoader(torch.utils.data.Subset(loader.dataset, [0, 2, 4, 5]), 2, shuffle=True)
                model[0].p = 0.5
    return weights(model)


def derives_from_the_state_before_its_first_iterator(me, tick):
    model, optimizer, loader = setup()
    history = []
    with me.resumable(model=model, optimizer=optimizer) as loop:
        teacher, positive = copy.deepcopy(model).eval(), int(1000 * model[1].bias)
        history.append(model[1].bias.item())
        for _ in loop.epochs(2):
            for x in loop.batches(loader):
                update(model, optimizer, x, teacher(x).mean().item() + positive / 1000)
                tick()
    return weights(model), history


def a_teacher_from_the_first_phase(me, tick):
    model, optimizer, _ = setup()
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.steps(3):
            loss = update(model, optimizer, torch.randn(2, 2))
            tick()
        teacher, name = copy.deepcopy(model).eval(), f"{model[1].bias.item()}"
        for _ in loop.steps(3):
            update(model, optimizer, x := torch.randn(2, 2), teacher(x).mean().item() * loss.item())
            tick()
    return weights(model), name


class Trainer:
    fits = 0

    def __init__(self, me, tick):
        self.me, self.tick, self.options = me, tick, argparse.Namespace(noise=1.0, seen=0)
        self.model, self.optimizer, self.loader = setup()
        self.groups = self.optimizer.param_groups

    @contextlib.contextmanager
    def session(self):
        with self.me.resumable(model=self.model, optimizer=self.optimizer) as self.loop:
            yield

    def batches(self):
        for x in self.loader:
            self.options.seen += len(x)
            yield x + self.options.noise

    @torch.enable_grad()
    def fit(self):
        with self.session():
            for _ in self.loop.epochs(3):
                self.options.noise /= 2
                for x in self.loop.batches(self.batches()):
                    Trainer.fits += 1
                    self.groups[0]["lr"] = 1 / (Trainer.fits + self.options.seen)
                    update(self.model, self.optimizer, x)
                    self.tick()
        return weights(self.model), self.options, Trainer.fits


def a_class_with_a_context_manager(me, tick):
    return Trainer(me, tick).fit()


def an_exit_stack(me, tick):
    model, optimizer, loader = setup()
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(me.resumable(model=model, optimizer=optimizer))
        return [one_epoch(model, optimizer, loop.batches(loader), tick) for _ in loop.epochs(2)]


def makes_functions_and_hooks_on_the_way(me, tick):
    model, optimizer, loader = setup()
    schedule, history, factor = None, [], 1.0
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in loop.epochs(4):
            totals = collections.defaultdict(lambda: 0.5)
            totals[epoch] += one_epoch(model, optimizer, loop.batches(loader), tick)
            history.append(totals)
            factor /= 2
            if epoch == 0:
                schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step, *, base=0.9: base**step)
                model[1].register_forward_hook(lambda _, inputs, output: output * factor)  # noqa: B023
            schedule.step()
    return weights(model), [entry[0] for entry in history]


def trains_on_its_own_predictions(me, tick):
    """A resume comes to these lines with later weights."""
    model, optimizer, loader = setup()
    shared = DataLoader(Curriculum(loader.dataset), 2, num_workers=1)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in loop.epochs(4):
            rollouts = loader.dataset * model(loader.dataset).detach()
            shared.dataset.level = rollouts.mean().item()
            pieces = (rollouts[start : start + 2] for start in range(0, 6, 2))
            for x in loop.batches([DataLoader(rollouts, 2), rollouts.split(2), pieces, shared][epoch]):
                update(model, optimizer, x)
                tick()
    return weights(model)


def wraps_its_loader_once(me, tick):
    model, optimizer, _ = setup()
    with me.resumable(model=model, optimizer=optimizer) as loop:
        loader = loop.batches(DataLoader(torch.randn(6, 2), 2, True, generator=torch.Generator().manual_seed(0)))
        return [one_epoch(model, optimizer, loader, tick) for _ in loop.epochs(3)]


def looks_at_a_batch_first(me, tick):
    model, optimizer, loader = setup()
    with me.resumable(model=model, optimizer=optimizer) as loop:
        loader = loop.batches(loader)
        example = next(iter(loader))
        return [(one_epoch(model, optimizer, loader, tick), model(example).tolist()) for _ in loop.epochs(2)]


def begins_a_pass_when_one_has_ended(me, tick):
    model, optimizer, loader = setup()
    with me.resumable(model=model, optimizer=optimizer) as loop:
        batches = iter(loop.batches(loader))
        for step in range(1, 11):
            try:
                x = next(batches)
            except StopIteration:
                batches = iter(loop.batches(loader))
                x = next(batches)
            update(model, optimizer, x, 1 / step)
            tick()
    return weights(model)


def endless(data):
    while True:
        for index in torch.randperm(len(data)):
            yield data[index]


def draws_from_its_own_generators(me, tick):
    model, optimizer, _ = setup()
    samples, numbers, generator = endless(torch.randn(4, 1, 2)), iter(range(100)), np.random.default_rng(0)
    ahead, own = next(samples), random.Random(1)
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.steps(7):
            update(model, optimizer, ahead, generator.random() + own.random() + next(numbers) / 9)
            ahead = next(samples)
            tick()
    return weights(model)


def kinds_of_data(me, tick):
    import pandas

    class Local:
        pass

    Point = collections.namedtuple("Point", "x y")
    table, large, small = pandas.DataFrame({"step": []}), np.zeros(300_000), np.zeros((2, 2))
    losses, records, by_step, buffer = (
        [torch.zeros(())] * 300,
        [{"step": 0}] * 300,
        dict.fromkeys(range(4095)),
        io.BytesIO(),
    )
    ordered, latest = collections.OrderedDict(a=0, b=0), None
    with me.resumable() as loop:
        for step in loop.steps(4):
            table.loc[len(table)], large[step], small[0, 0] = [step], step, small[0, 0] + step
            losses.append(torch.tensor(1.0 * step)), records.append({"step": step}), buffer.write(b"x")
            by_step[-step], ring = step, Local()
            ring.next, ring.point, ring.before = ring, Point(step, {step}), latest and latest.point
            ordered.move_to_end("ab"[step % 2])
            latest = ring
            tick()
    plain = table["step"].tolist(), large.sum(), small.tolist(), records, by_step, buffer.getvalue(), list(ordered)
    return plain, torch.stack(losses).tolist(), latest.next is latest, tuple(latest.before)


def aliases_stay_aliases(me, tick):
    model, optimizer, loader = setup()
    not_a_copy, window = None, None
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in loop.epochs(3):
            window = loader.dataset[epoch : epoch + 2]
            one_epoch(model, optimizer, loop.batches(loader), tick)
            window *= 2
            not_a_copy = not_a_copy or model.state_dict()
    return not_a_copy["1.bias"].tolist(), loader.dataset.tolist()


def persistent_workers(me, tick):
    model, optimizer, _ = setup()
    loader, held_out = (
        DataLoader(torch.randn(4, 2), 2, True, num_workers=1, persistent_workers=True) for _ in range(2)
    )
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.epochs(3):
            one_epoch(model, optimizer, loop.batches(loader), tick)
            last = [x.tolist() for x in held_out]
    return weights(model), last


class Curriculum(TensorDataset):
    level = 1.0

    def __getitem__(self, index):
        return self.tensors[0][index] * self.level


class OwnOrder:
    def __init__(self):
        self.order, self.passes = list(range(6)), 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 6


def the_loader_and_the_training_change_each_other(me, tick):
    model, optimizer, _ = setup()
    loader = DataLoader(Curriculum(torch.randn(6, 2)), 2, sampler=OwnOrder())
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in range(3):
            for x in (batches := loop.batches(loader)):
                batches.dataset.level = 1 + update(model, optimizer, x).item() / 9
                tick()
    return weights(model)


def sets_its_own_epochs(me, tick):
    sampler, wanted, seen = DistributedSampler(range(6), 1, 0), [], []
    with me.resumable() as loop:
        for epoch in loop.epochs(4):
            sampler.set_epoch([100, 0, 0, 2][epoch])
            wanted += sampler
            for x in loop.batches(DataLoader(range(6), 3, sampler=sampler)):
                seen += x.tolist()
                tick()
    assert seen == wanted
    return seen


def things_of_its_process(me, tick):
    model, optimizer, loader = setup()
    with tempfile.TemporaryDirectory() as root, open(Path(root, "log"), "w") as log, tqdm(file=io.StringIO()) as bar:  # noqa: SIM117
        with me.resumable(model=model, optimizer=optimizer) as loop:
            entered, process = time.monotonic(), os.urandom(8).hex()
            os.environ["THIS_PROCESS"] = process
            for _ in loop.epochs(2):
                folder, began = tempfile.mkdtemp(dir=root), time.monotonic()
                with open(Path(folder, "losses"), "w") as losses:
                    for x in loop.batches(loader):
                        print(update(model, optimizer, x).item(), file=losses)
                        print(os.listdir(folder), bar.update(), file=log)
                        assert (began >= entered, process) == (True, os.environ["THIS_PROCESS"])
                        tick()
    return weights(model)


def returns_from_within(me, tick):
    model, optimizer, loader = setup()
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for epoch in loop.epochs(9):
            for x in loop.batches(loader):
                update(model, optimizer, x)
                tick()
                if epoch == 1:
                    return weights(model)
    return "It has not converged."


def has_an_else(me, tick):
    with me.resumable() as loop:
        for step in loop.steps(9):
            tick()
            if step == 4:
                break
        else:
            raise RuntimeError("It has not converged.")
    return step


def takes_a_part_of_each_epoch(me, tick):
    model, optimizer, loader = setup()
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.epochs(3):
            for index, x in enumerate(itertools.islice(loop.batches(loader), 2)):
                update(model, optimizer, x, 1 / (1 + index))
                tick()
    return weights(model)


def sums_in_a_builtin(me, tick):
    model, optimizer, loader = setup()
    totals = []
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for _ in loop.epochs(3):
            totals.append(sum((update(model, optimizer, x).item(), tick())[0] for x in loop.batches(loader)))
    return totals


def keeps_a_graph_over_several_steps(me, tick):
    model, optimizer, _ = setup()
    loss = 0
    with me.resumable(model=model, optimizer=optimizer) as loop:
        for step in loop.steps(9):
            loss = loss + model(torch.randn(2, 2)).square().mean()
            if step % 3 == 0:
                optimizer.zero_grad(), loss.backward(), optimizer.step()
                loss = 0
            tick()
    return weights(model)


# With another number of ranks


def meters_by_rank(fail_at):
    """Returns the sum of all ranks' samples in each epoch, and what only rank 0 keeps."""
    me, counts, best = current_rank(), [], None
    with me.resumable() as loop:
        for epoch in loop.epochs(3):
            total = torch.zeros((), dtype=torch.long)
            for x in loop.batches(range(12), 6):
                if loop.step == fail_at:
                    raise RuntimeError("This run ends here, on purpose.")
                total += x.sum()
                if loop.step == 3:
                    loop.save()
            torch.distributed.all_reduce(total)
            counts.append(int(total))
            best = epoch if me.rank == 0 else None
            loop.save()
    return counts, best


def sums_by_rank_between_passes(fail_at, is_reduced_in_each_epoch):
    """No step changes `total`. The last sample and the offset differ by rank too, but nothing carries them on."""
    me, total = current_rank(), 0
    with me.resumable() as loop:
        for _ in loop.epochs(3):
            offset = me.rank
            for step in loop.steps(3):
                if loop.step == fail_at:
                    raise RuntimeError("This run ends here, on purpose.")
                last = step + offset
                loop.save()
            print(last)
            total += 12 if is_reduced_in_each_epoch else sum(range(6)[me.rank :: me.world_size])
    return total


def fails_after_a_save_while_rank_0_lags():
    """Rank 0 is slow at the boundary after the save, and rank 1 fails as soon as it is in the next step."""
    me, commit_position = current_rank(), CommitQueue.commit_position
    CommitQueue.commit_position = lambda *arguments: time.sleep(0.5) or commit_position(*arguments)
    with me.resumable() as loop:
        restored = loop.step
        for step in loop.steps(5):
            if (step, me.rank, me.attempt) == (5, 1, 1):
                raise RuntimeError("This run ends here, on purpose.")
            if step == 4:
                loop.save()
    return restored


def returns_its_own_last_sample(steps):
    """That differs by rank, but no step reads the one before."""
    with current_rank().resumable() as loop:
        for step in loop.steps(steps):
            last = step + current_rank().rank
    return last


def killed_in_each_attempt(name):
    """Runs one of the trainings above. It saves after each step, and dies in the fourth step of each attempt."""
    me, steps = current_rank(), threading.local()

    def tick():
        steps.count = getattr(steps, "count", 0) + 1
        if steps.count == 4 and os.environ.get("KILLS"):
            os.kill(os.getpid(), signal.SIGKILL)
        ask(me, "save")

    return globals()[name](me, tick)
