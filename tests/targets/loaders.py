"""The loaders that people bring. Each function makes one, and returns what gives an epoch's iterable."""

import collections
import queue
import random
import threading

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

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


class Scaled(torch.utils.data.Dataset):
    def __init__(self, counts=False):
        self.scale, self.counts = 1, counts

    def __len__(self):
        return SAMPLES // 2

    def __getitem__(self, index):
        if self.counts:
            self.scale += 1 / 16
        return torch.tensor([index, float(self.scale)])


def changed_by_steps(loader_of_epoch, change):
    loader_of_epoch.change = change
    return loader_of_epoch


def multi_scale(me, wrap=lambda loader: loader, **options):
    """Every third step sets another scale."""
    loader = DataLoader(dataset := Scaled(), BATCH, shuffle=True, **options)
    return changed_by_steps(lambda: wrap(loader), lambda step, batch: setattr(dataset, "scale", 1 + step // 3))


def multi_scale_with_workers(me):
    return multi_scale(me, one_ahead, num_workers=1)


def multi_scale_with_a_prefetcher(me):
    return multi_scale(me, one_ahead)


def as_accelerate_wraps(loader):
    """It reads one batch ahead."""
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=False)


def multi_scale_under_accelerate(me):
    return multi_scale(me, as_accelerate_wraps)


def counting_under_accelerate(me):
    loader = as_accelerate_wraps(DataLoader(Scaled(counts=True), BATCH, shuffle=True))
    return lambda: loader


def collator_that_holds_the_training(me):
    """As in Hugging Face's examples, it reads a setting of the accelerator and one of the model."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)

    def collate_fn(batch):
        return torch.stack(batch) * model.in_features * accelerator.num_processes

    def change(step, batch):
        with accelerator.accumulate(model), torch.no_grad():
            model.train(step % 2 == 0).weight.add_(1)

    loader = accelerator.prepare(DataLoader(Scaled(), BATCH, shuffle=True, collate_fn=collate_fn))
    return changed_by_steps(lambda: loader, change)


SCALE = 1


def scaled_by_a_global(batch):
    return torch.stack(batch) * torch.tensor([1, SCALE])


def global_scale_with_a_prefetcher(me):
    def change(step, batch):
        global SCALE
        SCALE = 1 + step // 3

    change(0, None)
    loader = DataLoader(Scaled(), BATCH, shuffle=True, collate_fn=scaled_by_a_global)
    return changed_by_steps(lambda: one_ahead(loader), change)


class HardestFirst:
    def __init__(self, losses):
        self.losses = losses

    def __len__(self):
        return SAMPLES // 2

    def __iter__(self):
        left = list(range(len(self)))
        while left:
            left.remove(hardest := max(left, key=lambda index: self.losses[index]))
            yield hardest


class SortedAtTheStart(HardestFirst):
    def __iter__(self):
        return iter(sorted(range(len(self)), key=lambda index: self.losses[index]))


def mining(me, kind=HardestFirst, losses=None, **options):
    """Each step gives the sampler new losses."""
    sampler = kind([0.0] * (SAMPLES // 2) if losses is None else losses)

    def change(step, batch):
        sampler.losses[: len(sampler)] = torch.rand(len(sampler)).tolist()

    loader = DataLoader(Augmented(), BATCH, sampler=sampler, **options)
    return changed_by_steps(lambda: loader, change)


def mining_in_a_large_array_with_workers(me):
    return mining(me, losses=np.zeros(200_000), num_workers=1)


def mining_between_epochs(me):
    return mining(me, SortedAtTheStart)


def weights_updated_in_place(me):
    sampler = WeightedRandomSampler(torch.ones(SAMPLES // 2), SAMPLES // 2)
    loader = DataLoader(Augmented(), BATCH, sampler=sampler)
    return changed_by_steps(lambda: loader, lambda step, batch: sampler.weights.uniform_())


class ShufflingInPlace:
    def __init__(self):
        self.order = np.arange(200_000) % SAMPLES

    def __iter__(self):
        np.random.shuffle(self.order)
        return iter(self.order[: SAMPLES // 2].tolist())


def large_array_shuffled_in_place(me):
    loader = DataLoader(Augmented(), BATCH, sampler=ShufflingInPlace())
    return lambda: loader


def table_without_workers(me, **options):
    """The steps write to a tensor of the dataset."""
    (dataset := Scaled()).scale = torch.ones(())
    loader = DataLoader(dataset, BATCH, shuffle=True, **options)
    return changed_by_steps(lambda: loader, lambda step, batch: dataset.scale.add_(1))


def table_that_workers_have_copied(me):
    return table_without_workers(me, num_workers=1, multiprocessing_context="fork")  # Others would share it.


class WithACursor(CountingItsPasses):
    def __iter__(self):
        for self.cursor in super().__iter__():
            yield self.cursor


def sampler_with_a_cursor(me):
    loader = DataLoader(Augmented(), BATCH, sampler=WithACursor())
    return lambda: loader


class WithoutALength:
    def __iter__(self):
        return iter(torch.randperm(SAMPLES // 2).tolist())


def sampler_without_a_length(me):
    loader = DataLoader(Augmented(), BATCH, sampler=WithoutALength())
    return lambda: loader


def begun_before(me):
    loader = shuffled(me, num_workers=1)()
    return lambda: iter(loader)
