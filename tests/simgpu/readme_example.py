"""Runs the README's example as it stands, and kills one of its ranks in the middle: make demo-simulated"""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pynvml

from prefect_gpusafe.checkpoints.snapshots import read_header

KILL_AFTER_STEP = 20


def rank_on(gpu):
    """The process with tensors on this GPU. A bare context takes 256 MiB."""
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(gpu))
    return next((psutil.Process(one.pid) for one in processes if one.usedGpuMemory > 256 << 20), None)


def step_of_newest_snapshot(rank):
    """A rank's launcher holds the snapshots. A file that is being rewritten has no header that could be read."""
    steps = [0]
    for file in Path(f"/proc/{rank.ppid()}/fd").iterdir():
        with contextlib.suppress(Exception):
            if "gpusafe-snapshot" in str(file.readlink()):
                steps.append(read_header(file).part.step)
    return max(steps)


def main():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "flow.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
        with subprocess.Popen([sys.executable, "flow.py"], cwd=folder) as flow:
            while not ((rank := rank_on(1)) and step_of_newest_snapshot(rank) >= KILL_AFTER_STEP):
                if flow.poll() is not None:
                    sys.exit("The example ended before a rank could be killed.")
                time.sleep(0.05)
            print(f"Killing the rank on GPU 1, which is process {rank.pid}.", flush=True)
            rank.kill()
    sys.exit(flow.returncode)


if __name__ == "__main__":
    main()
