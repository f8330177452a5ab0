"""`loop.batches(loader)` resumes each kind of loader to the same samples and weights, and warns where it cannot."""

import itertools
import random
import sys
import warnings
from collections import Counter

import loaders
import pytest
import torch
import with_loaders
from in_process import next_attempt
from loaders import BATCH, SAMPLES, Augmented, Threaded, one_ahead
from local import train, train_on_gpus, with_room_to_grow
from sim import Machine, needs_sim
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from prefect_gpusafe import GPUSafeError
from prefect_gpusafe.loop.data.passes import Pass
from prefect_gpusafe.protocol.messages import ResumeDiffers

IN_THIS_PROCESS = [
    "distributed",
    "shuffled",
    "with_workers",
    "with_generator",
    "persistent_workers_and_generator",
    "made_for_each_epoch",
    "dataset_with_generator",
    "list_that_the_epoch_shuffles",
    "torchdata",
    "torchdata_shuffled",
    "stream",
    "shuffled_stream",
    "stream_in_torchdata",
    "cursor",
    "prefetched_distributed",
    "prefetched_torchdata",
    "prefetched_stream",
    "prefetched_by_a_thread",
    "begun_before",
    "sampler_without_a_length",
]
PREPARED = ["prepared", "prepared_and_stateful", "prepared_stream", "prefetched_prepared"]
ON_TWO_GPUS = ["with_workers", "torchdata", "stream", "prefetched_distributed", "prefetched_stream", *PREPARED]
PRELOAD = ["torch._dynamo", "accelerate", "torchdata.stateful_dataloader"]


@pytest.fixture(autouse=True)
def quick_shutdown(monkeypatch):
    """A loader that an exception's traceback has kept alive waits this long for each of its workers."""
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its state for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def attempt(tmp_path):
    """Makes the rank of a first attempt, or of the attempt after that of another rank."""
    folders = (tmp_path / str(number) for number in itertools.count())
    return lambda after=None, **options: next_attempt(after._context.folder if after else next(folders), **options)


@pytest.fixture
def warned():
    """Gives the texts of the package's warnings so far."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield lambda: "\n".join(str(warning.message) for warning in caught if "prefect_gpusafe" in warning.filename)


def interrupted_at(poll, attempt, program):
    with pytest.raises(SystemExit):
        program(first := attempt(interrupt=poll))
    loaders.loaded.clear()
    return program(attempt(first))


@pytest.mark.parametrize("kind", IN_THIS_PROCESS)
def test_a_loader_that_is_interrupted_within_or_between_epochs_ends_the_same(attempt, warned, kind):
    calm = with_loaders.train(kind, first := attempt())
    polls = first._channel._polls
    for poll in (3, polls // 2, polls // 2 + 1, polls // 2 + 2, polls):
        assert interrupted_at(poll, attempt, lambda me: with_loaders.train(kind, me)) == calm, poll
    by_epoch = [[samples for epoch, samples in calm[0] if epoch == number] for number in range(2)]
    assert len(by_epoch[0]) == len(by_epoch[1]) >= 6
    assert by_epoch[0] != by_epoch[1] or kind.startswith("stream"), "each epoch has its own order"
    assert not warned()


def polls_that_end_otherwise(attempt, kind):
    """Interrupts the training at each boundary of its first epoch."""
    calm = with_loaders.train(kind, first := attempt())
    polls = range(1, first._channel._polls // 2 + 2)
    return [poll for poll in polls if interrupted_at(poll, attempt, lambda me: with_loaders.train(kind, me)) != calm]


READING_AHEAD = ["sharing_with_workers", "sharing_with_prefetched_workers", "counting_sampler_with_workers"]
SELDOM = ["sharing_with_persistent_workers", "sharing_with_a_prefetcher", "replacing_with_workers", *IN_THIS_PROCESS]


@pytest.mark.parametrize(
    "kind", ["sharing_its_generator", *READING_AHEAD, *(pytest.param(kind, marks=pytest.mark.long) for kind in SELDOM)]
)
def test_a_sampler_goes_on_from_where_it_was_however_far_its_loader_had_read_ahead(attempt, warned, kind):
    assert polls_that_end_otherwise(attempt, kind) == []
    assert not warned()


@pytest.mark.parametrize("kind", ["sharing_with_replacement", "sharing_with_its_dataset"])
def test_a_pass_is_not_taken_up_once_the_loader_and_the_steps_have_drawn_from_one_generator_in_turn(
    attempt, warned, kind
):
    assert polls_that_end_otherwise(attempt, kind) == []
    assert "draw from one random generator" in warned()


CHANGED_WITHIN_A_PASS = {
    "multi_scale_with_a_prefetcher": "`dataset.scale`",
    "multi_scale_under_accelerate": "`dataset.scale`",
    "counting_under_accelerate": "`dataset.scale`",
    "global_scale_with_a_prefetcher": "`SCALE`",
    "mining": "sampler.losses",
    "mining_in_a_large_array_with_workers": "sampler.losses`",
    "weights_updated_in_place": "sampler.weights`",
    "large_array_shuffled_in_place": "sampler.order`",
    "table_without_workers": "`dataset.scale`",
    "table_that_workers_have_copied": "`dataset.scale`",
}


@pytest.mark.parametrize("kind", CHANGED_WITHIN_A_PASS)
def test_a_pass_is_not_taken_up_once_something_has_changed_that_the_resume_would_load_it_with(attempt, warned, kind):
    assert polls_that_end_otherwise(attempt, kind) == []
    assert CHANGED_WITHIN_A_PASS[kind] in warned()


@pytest.mark.parametrize(
    "kind",
    [
        "multi_scale",
        "multi_scale_with_workers",
        "mining_between_epochs",
        "sampler_with_a_cursor",
        "collator_that_holds_the_training",
    ],
)
def test_a_change_that_a_resume_can_follow_leaves_each_boundary_safe(attempt, warned, kind):
    assert polls_that_end_otherwise(attempt, kind) == []
    assert not warned()


def test_a_tensor_that_only_moves_to_shared_memory_leaves_each_boundary_safe(attempt):
    dataset = TensorDataset(torch.zeros(8))
    with pytest.raises(SystemExit), (me := attempt(interrupt=3)).resumable() as loop:  # noqa: PT012
        for _ in loop.batches(DataLoader(dataset)):
            dataset.tensors[0].share_memory_()  # as the start of a worker does under spawn
    assert attempt(me).latest_checkpoint().step == 2


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_a_dataset_that_the_loop_splits_may_have_its_labels_refined_by_the_steps(attempt, options):
    def program(me):
        dataset, seen = TensorDataset(torch.arange(8), torch.arange(8.0)), []
        with me.resumable() as loop:
            for _ in loop.epochs(2):
                for _, labels in loop.batches(dataset, 2, **options):
                    seen += labels.tolist()
                    dataset.tensors[1].mul_(0.5)
        return seen

    assert interrupted_at(3, attempt, program) == program(attempt())


def test_a_spoiled_pass_that_a_variable_still_holds_leaves_the_next_epochs_start_safe(attempt):
    loader = DataLoader(dataset := TensorDataset(torch.zeros(8)))
    with pytest.raises(SystemExit), (me := attempt(interrupt=3)).resumable() as loop:  # noqa: PT012
        for _ in loop.epochs(3):
            batches = iter(loop.batches(loader))
            for _ in batches:
                if dataset.tensors[0].add_(1)[0] % 4 == 0:
                    break
    assert attempt(me).latest_checkpoint().step == 4


@pytest.mark.parametrize("kind", ["with_generator", "torchdata_shuffled", "stream", "cursor"])
def test_a_save_after_an_epochs_last_batch_is_followed_by_a_whole_epoch(attempt, warned, kind):
    calm = with_loaders.train(kind, attempt())

    def save_and_die(loop):
        if loop.step == len(calm[0]) // 2:
            loop.save()
        if loop.step > len(calm[0]) // 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        with_loaders.train(kind, first := attempt(), save_and_die)
    assert with_loaders.train(kind, attempt(first)) == calm
    assert not warned()


@pytest.mark.parametrize("kind", ["torchdata", "torchdata_shuffled", "stream_in_torchdata", "cursor"])
def test_a_loader_may_be_given_to_resumable_too(attempt, kind):
    calm = with_loaders.train(kind, first := attempt())
    for poll in (3, first._channel._polls // 2 + 1):
        assert interrupted_at(poll, attempt, lambda me: with_loaders.train(kind, me, give_it_too=True)) == calm


def test_a_pass_that_began_anew_would_end_otherwise(attempt, monkeypatch):
    calm, load = with_loaders.train("shuffled", attempt()), Pass.load
    monkeypatch.setattr(Pass, "load", lambda self, start, done: itertools.islice(load(self, 0, done), start, None))
    assert interrupted_at(3, attempt, lambda me: with_loaders.train("shuffled", me))[0] != calm[0]


@pytest.mark.parametrize(
    ("kind", "poll", "most"),
    [("distributed", 11, 3 * BATCH), ("torchdata", 11, 3 * BATCH), ("stream", 11, SAMPLES // 2), ("cursor", 6, 2)],
)
def test_a_resume_skips_by_the_sampler_or_by_the_loaders_own_state(attempt, kind, poll, most):
    interrupted_at(poll, attempt, lambda me: with_loaders.train(kind, me, epochs=1))
    assert 0 < len(loaders.loaded) <= most


def test_with_a_distributed_sampler_the_batches_and_the_random_numbers_are_those_of_a_plain_loop(attempt):
    def steps(batches_of, epochs):
        torch.manual_seed(0)
        return [(batch.tolist(), torch.rand(1).item()) for epoch in epochs for batch in batches_of(epoch)]

    loader = DataLoader(range(10), 3, sampler=DistributedSampler(range(10), 1, 0))
    plain = steps(lambda epoch: loader.sampler.set_epoch(epoch) or loader, range(3))
    loader.sampler.set_epoch(0)
    with attempt().resumable() as loop:
        assert steps(lambda _: loop.batches(loader), loop.epochs(3)) == plain
    with attempt().resumable() as loop:
        assert steps(lambda _: loop.batches(loader), range(3)) == plain


@pytest.mark.parametrize("wrap", [lambda loader: loader, one_ahead], ids=["by its sampler", "by its batches"])
def test_a_loader_that_gives_other_batches_after_a_restart_is_refused(attempt, wrap):
    def program(me):
        order = random.Random(next(seeds)).sample(range(20), 20)
        with me.resumable() as loop:
            for _ in loop.batches(wrap(DataLoader(range(20), 2, sampler=order))):
                pass

    seeds = itertools.count()
    with pytest.raises(GPUSafeError, match="gives other batches than before the restart"):
        interrupted_at(4, attempt, program)


def test_a_loader_whose_epoch_cannot_be_set_in_time_is_refused(attempt):
    loader = DataLoader(range(8), 4, sampler=DistributedSampler(range(8), 1, 0), num_workers=1)
    with pytest.raises(GPUSafeError, match="had begun to read before"), attempt().resumable() as loop:
        [list(loop.batches(iter(loader))) for _ in loop.epochs(3)]


def test_an_iterator_that_goes_on_through_several_passes_is_refused(attempt):
    batches = iter(DataLoader(range(8)))
    with pytest.raises(GPUSafeError, match="`batches` is a half-read iterator"), attempt().resumable() as loop:
        [[batch for batch in loop.batches(itertools.islice(batches, 2))] for _ in loop.epochs(2)]  # noqa: C416


def test_what_is_no_loader_is_refused(attempt):
    with attempt().resumable() as loop:
        with pytest.raises(TypeError, match="was given a Augmented, but no batch_size"):
            loop.batches(Augmented())
        with pytest.raises(TypeError, match=r"has shuffle=\.\.\., but no batch_size"):
            loop.batches([1], shuffle=True)
        with pytest.raises(TypeError, match=r"Write loop.batches\(loader\), without one"):
            loop.batches(DataLoader([1]), 1)


def holds_the_next(batches):
    ahead = next(batches, None)
    while ahead is not None:
        now, ahead = ahead, next(batches, None)
        yield now


def passes_on(batches):
    yield from batches


@pytest.mark.parametrize("wrap", [holds_the_next, one_ahead, passes_on, iter])
def test_a_prefetcher_around_the_loops_batches_is_kept_or_goes_back_to_the_epochs_start(attempt, warned, wrap):
    def program(me):
        seen = []
        with me.resumable() as loop:
            for _ in loop.epochs(3):
                for batch in wrap(loop.batches(range(6), 1)):
                    seen.append(batch.item())
        return seen

    assert interrupted_at(10, attempt, program) == program(attempt())
    assert ("goes back to the start of the epoch" in warned()) == (wrap is holds_the_next)


def test_no_boundary_is_safe_while_another_thread_reads_the_loops_batches(attempt, warned):
    with attempt().resumable() as loop:
        assert len(list(Threaded(loop.batches(range(8), 1)))) == 8
    assert "read on another thread" in warned()


def zipped(loop, loader):
    return zip(loader, loop.steps(len(loader)), strict=False)


def zipped_after(loop, loader):
    return ((batch, step) for step, batch in zip(loop.steps(len(loader)), loader, strict=False))


def drawn_in_the_step(loop, loader):
    batches = iter(loader)
    return ((next(batches), step) for step in loop.steps(len(loader)))


@pytest.mark.parametrize("feed", [zipped, zipped_after, drawn_in_the_step])
def test_a_plain_loader_beside_the_loops_steps_is_refused(attempt, feed):
    def program():
        with attempt().resumable() as loop:
            for _ in feed(loop, DataLoader(range(4))):
                pass

    with pytest.raises(GPUSafeError, match=r"half.read.*Give the data to loop.batches\(\)"):
        program()


def test_a_validation_within_each_step_is_not_taken_for_that(attempt, warned):
    with attempt().resumable() as loop:
        assert [len(list(DataLoader(range(3)))) for _ in loop.steps(4)] == [3] * 4
    assert not warned()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("steps_first", [False, True])
def test_a_stateful_loader_beside_the_loops_steps_resumes_exactly(attempt, warned, steps_first, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def program(me, save_at=None):
        torch.manual_seed(0)
        sampler, seen = StatefulDistributedSampler(range(6), 1, 0), with_loaders.Seen()
        loader = StatefulDataLoader(range(6), 2, sampler=sampler, num_workers=workers)
        with me.resumable(loader=loader, seen=seen) as loop:
            for epoch in loop.epochs(3):
                sampler.set_epoch(epoch)
                for pair in zip(*(loader, loop.steps(3))[:: -1 if steps_first else 1], strict=False):
                    seen.steps.append((pair[steps_first].tolist(), torch.rand(1).item()))
                    if loop.step == save_at:
                        loop.save()
                    if save_at and loop.step > save_at:
                        raise InterruptedError
        return seen.steps

    calm = program(attempt())
    assert len(calm) == 9
    for poll in (2, 4, 5, 6):
        assert interrupted_at(poll, attempt, program) == calm
    for step in (5, 6):
        with pytest.raises(InterruptedError):
            program(first := attempt(), step)
        assert program(attempt(first)) == calm
    assert "DataLoader feeds" not in warned()


@needs_sim
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "kill_at"),
    [
        (["prepared"], 6),
        pytest.param(ON_TWO_GPUS, 6, marks=pytest.mark.long),
        pytest.param(ON_TWO_GPUS, 11, marks=pytest.mark.long),
    ],
)
def test_on_two_gpus_each_loader_is_killed_late_in_an_epoch_and_ends_the_same(tmp_path, kinds, kill_at):
    with Machine(tmp_path, 2).environment():
        options = {"workers": 2, "preload": PRELOAD}
        calm = train_on_gpus("with_loaders:train_each", kinds, kwargs={"kill_at": None}, **options).result
        rough = train_on_gpus(
            "with_loaders:train_each", kinds, kwargs={"kill_at": kill_at}, retries=len(kinds), **options
        )
    assert ["SIGKILL" in str(error) for error in rough.errors] == [True] * len(kinds), rough.errors
    assert [kind for kind in kinds for rank in range(2) if rough.result[rank][kind] != calm[rank][kind]] == []
    assert not rough.of_kind(ResumeDiffers)
    for kind in kinds:
        assert samples_of(1, [of_rank[kind][0] for of_rank in rough.result]) == Counter(range(SAMPLES)), kind


def samples_of(epoch, steps_by_rank, first_step=0):
    steps = (step for steps in steps_by_rank for step in steps[first_step:])
    return Counter(sample for own_epoch, samples in steps if own_epoch == epoch for sample in samples)


@pytest.mark.slow
@pytest.mark.long
def test_after_a_resize_each_sample_is_seen_once_or_the_call_fails(tmp_path):
    kinds = ["distributed", "torchdata", "prepared", "prefetched_distributed", "stream"]
    options = {"folder": tmp_path / "keys" / "resized", "preload": PRELOAD}
    before = train(
        "with_loaders:train_each_until", kinds, kwargs={"last_step": None}, workers=2, preload=PRELOAD
    ).result
    train("with_loaders:train_each_until", kinds, kwargs={"last_step": 2}, workers=2, **options)
    after = train("with_loaders:train_each_until", kinds[:-1], kwargs={"last_step": None}, workers=3, **options)
    refused = train("with_loaders:train_each_until", kinds, kwargs={"last_step": None}, workers=3, **options)
    for kind in kinds[:-1]:
        first = samples_of(0, [of_rank[kind][:2] for of_rank in before])
        assert first + samples_of(0, [of_rank[kind] for of_rank in after.result], first_step=2) == Counter(
            range(SAMPLES)
        ), kind
        assert samples_of(1, [of_rank[kind] for of_rank in after.result]) == Counter(range(SAMPLES)), kind
    assert "went from 2 ranks to 3 after 2 batches of an epoch" in str(refused.error)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pytest.param("distributed", marks=pytest.mark.long), "prefetched_distributed"])
def test_a_gang_grows_within_an_epoch_only_where_the_loader_can_be_split_anew(shorten, kind):
    shorten(growth_check=0.2)
    by_rank, first_step = train("with_loaders:grows", kind, preload=None, **with_room_to_grow(1, 2)).result
    assert first_step == (3 if kind == "distributed" else SAMPLES // BATCH + 1)
    for epoch in range(2):
        seen = samples_of(epoch, by_rank[:1]) + samples_of(epoch, by_rank[1:], first_step - 1)
        assert seen == Counter(range(SAMPLES))


@pytest.mark.parametrize("is_stream", [pytest.param(False, marks=pytest.mark.long), True])
def test_ranks_that_drop_their_surplus_end_each_epoch_together(is_stream):
    assert train("with_loaders:unequal", is_stream, workers=2).result == [6, 6]


def test_only_a_stream_needs_an_agreement_in_each_step():
    assert train("with_loaders:agreements", kwargs={"is_stream": False}, workers=2).result < 200
    assert train("with_loaders:agreements", kwargs={"is_stream": True}, workers=2).result > 1000


@pytest.mark.parametrize("is_split", [True, False])
def test_a_stream_that_differs_by_rank_is_refused_if_it_comes_with_a_batch_size(is_split):
    ran = train("with_loaders:stream_with_a_batch_size", is_split, workers=2)
    if is_split:
        assert "Write loop.batches(DataLoader(stream, batch_size=...))" in str(ran.error)
    else:
        assert ran.result == 4


def test_a_stream_whose_state_only_its_own_loader_can_ask_for_is_read_through(attempt):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(6))

        def state_dict(self, samples_yielded):
            return {"place": samples_yielded}

        def load_state_dict(self, state):
            raise NotImplementedError

    def program(me):
        seen = []
        with me.resumable() as loop:
            for batch in loop.batches(DataLoader(Stream())):
                seen += batch.tolist()
        return seen

    assert interrupted_at(4, attempt, program) == list(range(6))
