"""The loaders that people bring. Each function makes one, and returns what gives an epoch's iterable."""

import collections
import contextlib
import os
import queue
import random
import signal
import threading
import time

import numpy as np
import torch
from jobs import gather
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from prefect_gpusafe import current_rank

SAMPLES, BATCH = 48, 4
loaded = []  # the samples that this process has loaded


class Augmented(torch.utils.data.Dataset):
    """A sample is its number, and noise from all three libraries."""

    def __init__(self, length=SAMPLES):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        loaded.append(index)
        return torch.tensor([index, random.random() + np.random.rand() + torch.rand(1).item()])


def split(me, **options):
    return DistributedSampler(Augmented(), me.world_size, me.rank, **options)


def distributed(me, **options):
    loader = DataLoader(Augmented(), BATCH, sampler=split(me), **options)
    return lambda: loader


def shuffled(me, **options):
    loader = DataLoader(Augmented(SAMPLES // 2), BATCH, shuffle=True, **options)
    return lambda: loader


def with_workers(me):
    return distributed(me, num_workers=2)


def with_generator(me):
    return shuffled(me, generator=torch.Generator().manual_seed(me.rank))


def persistent_workers_and_generator(me):
    return shuffled(me, generator=torch.Generator().manual_seed(me.rank), num_workers=1, persistent_workers=True)


def sharing_its_generator(me, wrap=lambda loader: loader, make=None, **options):
    """The training draws from the generator too."""
    generator = torch.Generator().manual_seed(me.rank)
    loader = make(generator) if make else shuffled(me, generator=generator, **options)()

    def loader_of_epoch():
        return wrap(loader)

    loader_of_epoch.generator = generator
    return loader_of_epoch


def sharing_with_workers(me):
    return sharing_its_generator(me, num_workers=1)


def sharing_with_prefetched_workers(me):
    return sharing_its_generator(me, one_ahead, num_workers=1)


def sharing_with_persistent_workers(me):
    return sharing_its_generator(me, num_workers=1, persistent_workers=True)


def sharing_with_a_prefetcher(me):
    return sharing_its_generator(me, one_ahead)


def with_replacement(generator, **options):
    """Its sampler draws 32 samples at a time."""
    sampler = RandomSampler(Augmented(), replacement=True, num_samples=72, generator=generator)
    return DataLoader(Augmented(), 3 * BATCH, sampler=sampler, **options)


def replacing_with_workers(me):
    loader = with_replacement(torch.Generator().manual_seed(0), num_workers=1)
    return lambda: loader


def sharing_with_replacement(me):
    return sharing_its_generator(me, make=with_replacement)


def sharing_with_its_dataset(me):
    class Own(Augmented):
        def __getitem__(self, index):
            return torch.tensor([index, torch.rand(1, generator=self.generator).item()])

    def make(generator):
        (dataset := Own(SAMPLES // 2)).generator = generator
        return DataLoader(dataset, BATCH, shuffle=True)

    return sharing_its_generator(me, make=make)


class CountingItsPasses:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return SAMPLES // 2

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(len(self)), len(self))
        self.passes += 1


def counting_sampler_with_workers(me):
    loader = DataLoader(Augmented(), BATCH, sampler=CountingItsPasses(), num_workers=1)
    return lambda: loader


def made_for_each_epoch(me):
    generator = torch.Generator().manual_seed(1)
    return lambda: DataLoader(Augmented(SAMPLES // 2), BATCH, shuffle=True, generator=generator)


def dataset_with_generator(me):
    class Own(Augmented):
        def __getitem__(self, index):
            return torch.tensor([index, self.generator.random()])

    dataset = Own(SAMPLES // 2)
    dataset.generator = np.random.default_rng(0)
    return lambda: DataLoader(dataset, BATCH, shuffle=True)


def list_that_the_epoch_shuffles(me):
    return lambda: torch.stack([torch.randperm(24), torch.rand(24)], dim=1).split(BATCH)


def torchdata(me, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    sampler = StatefulDistributedSampler(Augmented(), me.world_size, me.rank)
    loader = StatefulDataLoader(Augmented(), BATCH, sampler=sampler, **options)
    return lambda: loader


def torchdata_shuffled(me):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Augmented(SAMPLES // 2), BATCH, shuffle=True)
    return lambda: loader


def rows(shards):
    for shard in shards:
        for index in range(shard * SAMPLES // 4, (shard + 1) * SAMPLES // 4):
            loaded.append(index)
            yield {"index": index}


def collate(batch):
    return torch.tensor([[row["index"], random.random()] for row in batch])


def hub_stream(me, buffer_size=None):
    import datasets
    from datasets.distributed import split_dataset_by_node

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(4))})
    stream = stream.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else stream
    return split_dataset_by_node(stream, me.rank, me.world_size)


def stream(me, **options):
    loader = DataLoader(hub_stream(me, **options), BATCH, collate_fn=collate)
    return lambda: loader


def shuffled_stream(me):
    return stream(me, buffer_size=16)


def plain_rows(batch):
    return torch.tensor([[row["index"], 0.5] for row in batch])


def stream_in_torchdata(me):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(hub_stream(me), BATCH, collate_fn=plain_rows, num_workers=1)
    return lambda: loader


def prepared(me, dataset=None, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**options))
    loader = accelerator.prepare(DataLoader(dataset or Augmented(), BATCH, shuffle=dataset is None))
    return lambda: loader


def prepared_and_stateful(me):
    return prepared(me, use_stateful_dataloader=True)


class Counting(IterableDataset):
    def __init__(self, length=SAMPLES, rank=0, ranks=1):
        self._indices = range(rank, length, ranks)

    def __iter__(self):
        return (torch.tensor([index, random.random()]) for index in self._indices)


def prepared_stream(me):
    """Rank 0 reads it, and sends the others their parts."""
    return prepared(me, Counting())


class Cursor:
    """It goes on where its last pass ended, and so is never at the same place twice."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        for self.place in range(self.place + 1, self.place // 6 * 6 + 7):  # noqa: B020
            loaded.append(self.place)
            yield torch.tensor([[self.place, random.random()]])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def cursor(me):
    loader = Cursor()
    return lambda: loader


def one_ahead(loader, device="cpu"):
    held = collections.deque()
    for batch in loader:
        held.append(batch.to(device, non_blocking=True))
        if len(held) > 1:
            yield held.popleft()
    yield from held


class Threaded:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        def fill():
            for batch in self.loader:
                held.put(batch)
            held.put(None)

        held = queue.Queue(2)
        threading.Thread(target=fill, daemon=True).start()
        while (batch := held.get()) is not None:
            yield batch


def prefetched(kind):
    def make(me):
        loader = kind(me)
        return lambda: one_ahead(loader(), me.device)

    return make


prefetched_distributed, prefetched_torchdata = prefetched(distributed), prefetched(torchdata_shuffled)
prefetched_stream, prefetched_prepared = prefetched(shuffled_stream), prefetched(prepared)


def prefetched_by_a_thread(me):
    loader = Threaded(distributed(me, num_workers=1)())
    return lambda: loader


def begun_before(me):
    loader = shuffled(me, num_workers=1)()
    return lambda: iter(loader)


def train(kind, me, after_step=lambda loop: None, *, epochs=2, give_it_too=False):
    """The samples that each step saw, the weights, and a random number from after the loop."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader_of_epoch, seen = globals()[kind](me), Seen()
    weights = torch.nn.Parameter(torch.zeros(2, device=me.device))
    optimizer = torch.optim.SGD([weights], lr=0.001, momentum=0.5)
    more = {"loader": loader_of_epoch()} if give_it_too else {}
    with me.resumable(weights=weights, optimizer=optimizer, seen=seen, **more) as loop:
        loop.ignore("loaded")
        for epoch in loop.epochs(epochs):
            for batch in loop.batches(loader_of_epoch()):
                optimizer.zero_grad()
                noise = torch.rand(2, generator=getattr(loader_of_epoch, "generator", None))
                ((batch.to(me.device) * noise.to(me.device)) @ weights - 1).abs().mean().backward()
                optimizer.step()
                seen.steps.append((epoch, batch[:, 0].long().tolist()))
                after_step(loop)
    return seen.steps, weights.tolist(), random.random() + torch.rand(1).item()


class Seen:
    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def train_each(kinds, kill_at):
    """Attempt n is killed in the nth training, one step after a save."""
    me, results = current_rank(), {}
    for number, kind in enumerate(kinds, 1):

        def disturb(loop, is_due=me.attempt == number):
            if is_due and kill_at and loop.step == kill_at - 1:
                loop.save()
            if is_due and loop.step == kill_at:
                gather(None)
                os.kill(os.getpid(), signal.SIGKILL) if me.rank else threading.Event().wait()

        results[kind] = train(kind, me, disturb)
    return gather(results)


def train_each_until(kinds, last_step):
    """Each training is given up one step after a save. Returns the samples of those steps that count."""
    me, samples = current_rank(), {kind: [] for kind in kinds}
    for kind in kinds:

        def give_up(loop):
            if loop.step == last_step:
                loop.save()
            if last_step and loop.step > last_step:
                raise InterruptedError

        with contextlib.suppress(InterruptedError):
            samples[kind] = train(kind, me, give_up)[0]
    return gather(samples)


def unequal(is_stream):
    """Rank 1 has two batches more than rank 0. Each step has a collective."""
    me, steps = current_rank(), 0
    length = BATCH * (3 + 2 * me.rank)
    loader = DataLoader(Counting(length) if is_stream else Augmented(length), BATCH)
    with me.resumable() as loop:
        for _ in loop.epochs(2):
            for _ in loop.batches(loader, uneven="drop"):
                torch.distributed.all_reduce(torch.ones(1))
                steps += 1
    return gather(steps)


def agreements(is_stream):
    """The exchanges between the ranks within a pass of 1,000 steps."""
    me = current_rank()
    with me.resumable() as loop:
        assert len(list(loop.batches(DataLoader(Counting(1000)) if is_stream else range(1000)))) == 1000
        return me._channel.peer_exchanges


def stream_with_a_batch_size(is_split):
    me = current_rank()
    with me.resumable() as loop:
        return len(list(loop.batches(Counting(16, *((me.rank, me.world_size) if is_split else ())), 4)))


def grows(kind):
    """Its second step lasts until the gang is asked to grow. Returns the samples, and this attempt's first step."""
    me = current_rank()

    def wait(loop):
        os.environ.setdefault("FIRST_STEP", str(loop.step))
        while me.attempt == 1 and loop.step == 2 and not me._channel._actions:
            me.report()
            time.sleep(0.05)

    return gather(train(kind, me, wait)[0]), int(os.environ["FIRST_STEP"])
