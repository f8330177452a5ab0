"""Starts processes on the simulated driver, and reads the driver's log."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import prefect_gpusafe

SIMGPU = Path(__file__).parents[1] / "simgpu" / "simgpu"


def _missing():
    if not shutil.which("gcc"):
        return "the simulated driver needs gcc"
    if not any("cu13" in requirement for requirement in importlib.metadata.requires("torch")):
        return "the simulated driver needs the CUDA 13 build of torch"
    return ""


needs_sim = pytest.mark.skipif(bool(_missing()), reason=_missing())


def uuid(gpu):
    return f"GPU-51a9b0{gpu:02x}-0000-4000-8000-0000000000{gpu:02x}"


class Machine:
    def __init__(self, folder, gpus, *flags):
        folder.mkdir(exist_ok=True)
        self.log, self._state = folder / "driver.jsonl", folder / "state"
        self.prefix = [SIMGPU, "--gpus", str(gpus), "--log", self.log, "--state", self._state, *flags, "--"]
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
        """Puts the processes that are started within the block on this machine."""
        listing = subprocess.check_output([*self.prefix, "env", "-0"], text=True)
        rig = dict(item.split("=", 1) for item in listing.split("\0") if item.startswith(("SIMGPU_", "LD_")))
        with pytest.MonkeyPatch.context() as patch:
            for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
                patch.delenv(name, raising=False)
            for name, value in (rig | variables).items():
                patch.setitem(os.environ, name, value)
            yield self

    @contextlib.contextmanager
    def ray(self, variables=None, **init_kwargs):
        options = {"num_cpus": 4, "num_gpus": self.gpus} | init_kwargs
        with self.environment(**variables or {}), prefect_gpusafe.GPUSafeTaskRunner(init_kwargs=options):
            yield self
