"""What the simulated driver's answers mean for a GPU's health."""

import json
import os
import sys

import pytest
from processes import background, eventually, python
from sim import Machine, needs_sim

pytestmark = [needs_sim, pytest.mark.slow]

EXAMINE = """
import json, sys
from prefect_gpusafe.node.agent import Agent
from prefect_gpusafe.common.timeouts import Timeouts

count = int(sys.argv[1])
timeouts = Timeouts(transient_gpu_fault=0, driver_ready=float(sys.argv[2]))
gpus = Agent("node", count, {}, timeouts).examine(range(count), 1)
print(json.dumps([gpu.fault and [gpu.fault.text, gpu.fault.transient] for gpu in gpus]))
"""
HOLD = "import ctypes, signal; ctypes.CDLL('libcuda.so.1'); print('loaded', flush=True); signal.pause()"
CASES = {
    "ecc=2": "2 uncorrected ECC errors",
    "ecc=2 remap=0": None,
    "ecc=2 remap=0 recovery=0": None,
    "remap=1 recovery=0": "waits to be remapped",
    "remap=2": "Have the card replaced",
    "remap=0 recovery=1": "needs a reset",
    "recovery=2": "needs a reboot",
    "recovery=7": "the recovery action 7",
    "compute_mode=3 used_mib=30 mps=1": None,
    "compute_mode=3 used_mib=30 pid={holder}": "exclusive mode, and held by process {holder} (python",
    "used_mib=16000 pid={unrelated}": "held by process {unrelated} (16000 MiB, perhaps an id on the host)",
}


def examine(machine, patience=0):
    return json.loads(python("-c", EXAMINE, machine.gpus, patience, prefix=machine.prefix).stdout)


def test_only_a_gpu_that_cannot_be_used_is_refused_and_only_its_real_holder_is_named(tmp_path):
    machine = Machine(tmp_path, len(CASES))
    with background(*machine.prefix, sys.executable, "-c", HOLD, log=tmp_path / "log") as holder:
        eventually(lambda: "loaded" in (tmp_path / "log").read_text())
        pids = {"holder": holder.pid, "unrelated": os.getppid()}
        machine.set(" ".join(f"{gpu}.{word}" for gpu, case in enumerate(CASES) for word in case.split()).format(**pids))
        faults = examine(machine)
    for (case, expected), fault in zip(CASES.items(), faults, strict=True):
        assert expected.format(**pids) in fault[0] if expected else fault is None, (case, fault)


def test_error_802_is_waited_for_and_then_names_fabric_manager_and_may_be_retried(tmp_path):
    machine = Machine(tmp_path, 1)
    machine.set("all.cuda_init_error=802")
    [(text, transient)] = examine(machine)
    assert ("nvidia-fabricmanager" in text, transient) == (True, True)
    machine.log.write_text("")
    with background(*machine.prefix, sys.executable, "-c", EXAMINE, 1, 60, log=tmp_path / "log") as waiting:
        eventually(machine.log.read_text)
        machine.set()
        waiting.wait(60)
    assert json.loads((tmp_path / "log").read_text()) == [None]
