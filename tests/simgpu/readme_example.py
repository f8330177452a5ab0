"""Runs the README's example as it stands, and kills one of its ranks in the middle: make demo-simulated"""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pynvml

from prefect_gpusafe.checkpoints.snapshots import read_header

RANKS = 2
# The first few snapshots come at a fixed interval. Later ones follow their cost, and on a busy machine the example
# may end before the next.
KILL_AFTER_SNAPSHOTS = 2


def rank_on(gpu):
    """The process with tensors on this GPU. A bare context takes 256 MiB."""
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(gpu))
    return next((psutil.Process(process.pid) for process in processes if process.usedGpuMemory > 256 << 20), None)


def steps_of_whole_snapshots(rank):
    """A rank's launcher holds the snapshots. A file that is being rewritten has no header that could be read."""
    headers = Counter()
    for file in Path(f"/proc/{rank.ppid()}/fd").iterdir():
        with contextlib.suppress(Exception):
            if "gpusafe-snapshot" in str(file.readlink()):
                headers[read_header(file).part.step] += 1
    return {step for step, count in headers.items() if count == RANKS}


def main():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "flow.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
        with subprocess.Popen([sys.executable, "flow.py"], cwd=folder) as flow:
            steps = set()
            while len(steps) < KILL_AFTER_SNAPSHOTS:
                if flow.poll() is not None:
                    sys.exit("The example ended before a rank could be killed.")
                time.sleep(0.05)
                if rank := rank_on(1):
                    steps |= steps_of_whole_snapshots(rank)
            print(f"Killing process {rank.pid} on GPU 1, after the snapshot of step {max(steps)}.", flush=True)
            rank.kill()
    sys.exit(flow.returncode)


if __name__ == "__main__":
    main()
