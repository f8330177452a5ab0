"""Starts processes on the simulated driver, and reads the driver's log."""

import contextlib
import ctypes
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prefect_gpusafe

SIMGPU = Path(__file__).parents[1] / "simgpu" / "simgpu"


def _missing():
    if not (shutil.which("gcc") and shutil.which("g++")):
        return "the simulated driver needs gcc and g++"
    if not any("cu13" in requirement for requirement in importlib.metadata.requires("torch")):
        return "the simulated driver needs the CUDA 13 build of torch"
    return ""


needs_sim = pytest.mark.skipif(bool(_missing()), reason=_missing())

# From this release on, torch has another NCCL backend, which takes one GPU and cannot tell that a collective has begun.
HAS_NCCL2 = tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) >= (2, 16)

# For a fixture that is parametrized with where its GPUs come from.
REAL = pytest.param("real", marks=pytest.mark.gpu)
SIMULATED = pytest.param("simulated", marks=[needs_sim, pytest.mark.slow])


def uuid(gpu):
    return f"GPU-51a9b0{gpu:02x}-0000-4000-8000-0000000000{gpu:02x}"


class Counters(ctypes.Structure):
    """As in tests/simgpu/device/runtime.h."""

    NAMES = "synchronizations kernels copies_to_host bytes_to_host copies_to_device bytes_to_device pinned_bytes races"
    _fields_ = tuple((name, ctypes.c_longlong) for name in NAMES.split())


@contextlib.contextmanager
def counting():
    """In a process on the simulated driver: yields a dict, which afterwards holds what the block has done."""
    read = ctypes.CDLL(None).simgpu_counters
    read.restype = ctypes.POINTER(Counters)
    before, counts = Counters.from_buffer_copy(read().contents), {}
    yield counts
    counts.update({name: getattr(read().contents, name) - getattr(before, name) for name in Counters.NAMES.split()})


class Machine:
    def __init__(self, folder, gpus, *flags, expected_race=None):
        """`expected_race` is text that is in the report of each race that the test allows."""
        self._expected_race = expected_race
        folder.mkdir(exist_ok=True)
        self.log, self._state = folder / "driver.jsonl", folder / "state"
        self.races = folder / "races"
        files = "--log", self.log, "--state", self._state, "--races", self.races, "--python", sys.executable
        self.prefix = [SIMGPU, "--gpus", str(gpus), *files, *flags, "--"]
        self.gpus = gpus

    def set(self, words=""):
        self._state.with_suffix(".new").write_text(words)
        self._state.with_suffix(".new").replace(self._state)

    def events(self, pid):
        return [event for event in map(json.loads, self.log.read_text().splitlines()) if event["pid"] == pid]

    def used_by(self, pid):
        """The physical GPUs on which this process made a context."""
        return {event["gpu"] for event in self.events(pid) if event["event"] == "setDevice"}

    @contextlib.contextmanager
    def environment(self, **variables):
        """Puts the processes that are started within the block on this machine. None of them may race on a GPU."""
        listing = subprocess.check_output([*self.prefix, "env", "-0"], text=True)
        rig = dict(item.split("=", 1) for item in listing.split("\0") if item.startswith(("SIMGPU_", "LD_")))
        # The local transport's agents ask NVML in this process. Outside the block it finds no GPU.
        ctypes.CDLL(f"{rig['LD_LIBRARY_PATH'].partition(':')[0]}/libnvidia-ml.so.1")
        with pytest.MonkeyPatch.context() as patch:
            for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
                patch.delenv(name, raising=False)
            for name, value in (rig | variables).items():
                patch.setitem(os.environ, name, value)
            yield self
        races = self.races.read_text().splitlines() if self.races.exists() else []
        assert not [race for race in races if not (self._expected_race and self._expected_race in race)], races

    @contextlib.contextmanager
    def ray(self, variables=None, **init_kwargs):
        options = {"num_cpus": 4, "num_gpus": self.gpus} | init_kwargs
        with self.environment(**variables or {}), prefect_gpusafe.GPUSafeTaskRunner(init_kwargs=options):
            yield self
