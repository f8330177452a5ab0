"""The random state of a process, as values that a safe `torch.load` accepts, and private states beside it."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..rank.gpu_work import local_gpus
from ..rank.modes import default_modes


@default_modes()
def get_random_state() -> list[Any]:
    """Returns the random states of Python, NumPy, torch on the CPU, and each of this rank's GPUs or one None."""
    (version, words, gauss), (name, keys, *rest) = random.getstate(), np.random.get_state()
    # As bytes, the two states take a tenth of the time to pickle that their 1,250 numbers would.
    python, numpy = (version, _packed(words), gauss), (name, _packed(keys), *rest)
    on_cpu, *on_gpus = (generator.get_state() for generator in torch_generators())
    return [python, numpy, on_cpu, *on_gpus] if on_gpus else [python, numpy, on_cpu, None]


@default_modes()
def random_state_as_bytes() -> list[Any]:
    """Does what `get_random_state` does, with bytes in the place of each tensor."""
    return [state.numpy().tobytes() if isinstance(state, torch.Tensor) else state for state in get_random_state()]


@default_modes()
def set_random_state(state: list[Any]) -> None:
    python, numpy, cpu, *gpus = state
    random.setstate((python[0], tuple(_unpacked(python[1])), python[2]))
    name, keys, place, has_gauss, gauss = numpy
    np.random.set_state((name, np.array(_unpacked(keys), dtype=np.uint32), place, has_gauss, gauss))
    torch.set_rng_state(_as_tensor(cpu))
    for gpu, saved in zip(local_gpus(), gpus, strict=False):
        if saved is not None:
            torch.cuda.set_rng_state(_as_tensor(saved), gpu)


def _as_tensor(state: Any) -> torch.Tensor:
    values = np.frombuffer(state, np.uint8).copy() if isinstance(state, bytes) else state
    return torch.as_tensor(values, dtype=torch.uint8, device="cpu")


def _packed(words: Any) -> bytes:
    return np.asarray(words, dtype="<u4").tobytes()


def _unpacked(words: Any) -> list[int]:
    """Returns the numbers of a packed state. An older release stored the numbers themselves."""
    return list(np.frombuffer(words, dtype="<u4").tolist() if isinstance(words, bytes) else words)


def derived_seed(source: object) -> int:
    """Returns a number that depends only on the value's `repr`."""
    return int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:7])


class Seeds(NamedTuple):
    """One for each library. Code may seed one of them alike on all ranks, and another apart."""

    python: int
    numpy: int
    torch: int

    @classmethod
    @default_modes()
    def draw(cls) -> "Seeds":
        """Draws new seeds. From torch it draws what a DataLoader draws when a pass begins."""
        of_torch = torch.empty((), dtype=torch.int64).random_()
        return cls(random.getrandbits(32), int(np.random.randint(2**31)), int(of_torch))

    def derived(self, purpose: object) -> "Seeds":
        return Seeds(*(derived_seed((seed, purpose)) for seed in self))

    def apply(self) -> None:
        """Seeds the global generators. It leaves the GPUs alone, which a loader's worker must not touch."""
        random.seed(self.python)
        np.random.seed(self.numpy % 2**32)
        torch.default_generator.manual_seed(self.torch)

    def apply_on_gpus(self) -> None:
        for generator in torch_generators()[1:]:
            generator.manual_seed(self.torch)


def reseed_from_present_state() -> None:
    """Makes all later random numbers other ones, which are still the same in every attempt."""
    seeds = Seeds.draw()
    seeds.apply()
    seeds.apply_on_gpus()


def seed_all(seed: int) -> None:
    Seeds(seed, seed, seed).apply()


class SeededRequest:
    """A loader's worker unpickles a request just before it loads the batch, and is seeded by that."""

    def __init__(self, request: Any, seed: int) -> None:
        self._request, self._seed = request, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_give, (self._request, self._seed)


def _seed_and_give(request: Any, seed: int) -> Any:
    seed_all(seed)
    return request


class PrivateRandom:
    """A random state of its own.

    Within `with`, the host's global generators go on from it. After that, they are as they were before. It leaves the
    GPUs' alone, since setting one makes cuDNN's RNNs wait for the GPU and draw their dropout state anew.
    """

    def __init__(self, seeds: Seeds) -> None:
        self._seeds = seeds
        self._outer: list[Any] = []
        self.state: list[Any] | None = None  # the state as the last block left it

    def __enter__(self) -> None:
        self._outer = _raw_state()
        if self.state:
            set_raw_state(self.state)
        else:
            self._seeds.apply()

    def __exit__(self, *_: object) -> None:
        self.state = _raw_state()
        set_raw_state(self._outer)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    state, on_gpus = _raw_state(), gpu_random_state()
    try:
        yield
    finally:
        set_raw_state(state)
        if gpu_random_state() != on_gpus:
            set_gpu_random_state(on_gpus)


def gpu_random_state() -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in torch_generators()[1:]]


def set_gpu_random_state(states: list[bytes]) -> None:
    for generator, state in zip(torch_generators()[1:], states, strict=False):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _raw_state() -> list[Any]:
    """Returns the host's random state as it is. That is quicker than `get_random_state`, which packs the numbers."""
    return [random.getstate(), np.random.get_state(), torch.default_generator.get_state()]


def set_raw_state(state: list[Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.default_generator.set_state(state[2])


def torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in local_gpus())]
