"""The memory that a resize and an export take for a checkpoint of many ranks. `many_ranks` is the part."""

import concurrent.futures
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import psutil
import torch

from prefect_gpusafe.checkpoints.loop_files import LAYOUT, TENSOR, LoopCheckpoint

TENSORS, ROWS = 20_000, 512


def many_ranks(options):
    print(f"\nReading a sharded checkpoint of {TENSORS:,} tensors, each in a new process")
    for ranks in (8, 512):
        with tempfile.TemporaryDirectory() as folder:
            write_sharded(Path(folder), ranks)
            for read in (resize, put_together):
                with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    megabytes, seconds = pool.submit(measured, read, Path(folder)).result()
                print(f"  {ranks:>3} ranks, {read.__name__:<12} {megabytes:.0f} MB, {seconds:.0f} s", flush=True)


def write_sharded(folder, ranks):
    """All ranks' shards hold the same values, so their files are links to one."""
    rows = ROWS // ranks
    shards = {f"model/{number}": torch.full([rows], float(number)) for number in range(TENSORS)}
    torch.save({"tensors": shards, "shared": {}}, folder / "shards")
    for rank in range(ranks):
        layout = {"offset": (rank * rows,), "size": (rows,), "shape": (ROWS,)}
        state = {"model": {key.partition("/")[2]: {TENSOR: key} | layout for key in shards}}
        tree = {"layout": LAYOUT, "world_size": ranks, "state": state, "kinds": {"model": {"kind": "module"}}}
        torch.save(tree, folder / f"state-{rank}.pt")
        os.link(folder / "shards", folder / f"tensors-{rank}.pt")


def measured(read, folder):
    """Returns by how many MB the peak of this process's resident memory grows, and the seconds."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    read(LoopCheckpoint.in_folder(folder))
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return (peak - before) / 1e6, time.perf_counter() - began


def resize(checkpoint):
    """A new rank reads its share, which is the last two rows of each tensor."""
    saved = checkpoint.of_rank(0)
    for key, stub in saved.tree["state"]["model"].items():
        assert saved.block(stub, ("state", "model", key), (ROWS - 2,), (2,))[0] == int(key)


def put_together(checkpoint):
    """An export does this."""
    assert all(tensor[-1] == int(key) for key, tensor in checkpoint.state_dict("model").items())
