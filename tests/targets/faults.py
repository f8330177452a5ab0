"""Training functions that go wrong on purpose."""

import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from jobs import gather, wait_for

from prefect_gpusafe import current_rank


def raise_and_linger():
    try:
        raise ValueError("the real cause")
    finally:
        dist.destroy_process_group()
        time.sleep(3)


def hang_here():
    time.sleep(600)


def hang_with_the_gil():
    ctypes.PyDLL(None).pause()


def segfault():
    ctypes.string_at(0)


def exit_3():
    os._exit(3)


def exit_0():
    os._exit(0)


def system_exit():
    sys.exit(0)


def out_of_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def own_connection_error():
    raise ConnectionResetError("Connection reset by peer")


def outlive_a_watchdog():
    wait_for(lambda: len(psutil.Process().parent().children()) < 2 + current_rank().world_size)
    raise ValueError("the real cause")


def abort_as_nccl_does():
    print("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=77)", file=sys.stderr)
    print(*(f"#{frame} <unknown function> + 0x1 in libtorch_cuda.so" for frame in range(40)), sep="\n", file=sys.stderr)
    os.abort()


def in_turn(plan):
    """In attempt N, the last rank does plan[N - 1] while the others wait in a collective."""
    me = current_rank()
    dist.barrier()
    me.report({}, step=1)
    fault = plan[me.attempt - 1] if me.attempt <= len(plan) else None
    if fault == "all_hang":
        hang_here()
    if fault == "outlive_a_watchdog" and me.rank == 0:
        abort_as_nccl_does()
    if fault and me.rank == me.world_size - 1:
        print(f"about to {fault}")
        if fault == "return_early":
            return
        globals()[fault]()
    dist.barrier()


def slow_but_sound(seconds, folder):
    me = current_rank()
    prepared = time.monotonic() + seconds
    while time.monotonic() < prepared:  # Before the first report, work on the CPU is progress.
        pass
    me.report({}, step=1)
    if me.rank == 0:
        with open(Path(folder, "download"), "wb", buffering=0) as file:
            for _ in range(seconds * 10):
                file.write(bytes(50_000))
                time.sleep(0.1)
        with me.save_checkpoint(1) as saved:
            time.sleep(seconds)
            (saved / "state").touch()
    dist.barrier()
    subgroup = dist.new_group()
    for _ in range(seconds * 10):  # collectives in a subgroup, but no reports
        dist.barrier(subgroup)
        time.sleep(0.1)
    with multiprocessing.get_context("fork").Pool(1) as pool:  # A pool ends its worker with SIGTERM.
        pool.apply(os.getpid)
    return me.attempt, subgroup._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def leave_a_daemon(folder):
    me = current_rank()
    earlier = [psutil.pid_exists(int(file.name)) for file in Path(folder).iterdir()]
    daemon = subprocess.check_output(["sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"], text=True)
    Path(folder, daemon.strip()).touch()
    assert me.attempt > 1
    return earlier, os.environ["PREFECT_GPUSAFE_SCRATCH"], os.stat(os.environ["PREFECT_GPUSAFE_SCRATCH"]).st_mode


def terminated(plan):
    """In attempt N, rank 1 gets SIGTERM and meets it as plan[N - 1] says."""
    me = current_rank()
    if me.attempt > len(plan):
        return "trained"
    handlers = {
        "exit_0": lambda *_: os._exit(0),
        "system_exit": lambda *_: sys.exit(0),
        "return": lambda *_: None,
        "carry_on": lambda *_: None,
        "default": signal.SIG_DFL,
    }
    signal.signal(signal.SIGTERM, handlers[plan[me.attempt - 1]])
    dist.barrier()
    if me.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    if plan[me.attempt - 1] != "return":
        time.sleep(600)
    return "half trained"


def obedient(folder, preempt_in=()):
    """Steps until it is told to stop, saves, and in the end returns the step at which each attempt resumed."""
    me = current_rank()
    last = me.latest_checkpoint()
    history = eval((last.path / f"rank-{me.rank}").read_text()) if last else []
    step = last.step if last else 0
    while me.attempt in preempt_in or not (last and Path(folder, "finish").exists()):
        step += 1
        time.sleep(0.002 * me.rank)
        if step % 5 == 0:  # between collectives the ranks drift apart
            dist.barrier()
            me.report({}, step=step)
        if step == (last.step if last else 0) + 22:
            Path(folder, f"running-{me.attempt}").touch()
            if me.attempt in preempt_in and me.rank == me.attempt % me.world_size:
                subprocess.Popen(["kill", "-TERM", str(os.getpid())])
        if me.should_stop():
            with me.save_checkpoint(step, sharded=True) as shard:
                (shard / f"rank-{me.rank}").write_text(repr([*history, step]))
            dist.barrier()
            return None
    return gather(history)


def save_and_wait(folder):
    """Saves at every step, with no collective, until the file finish-ATTEMPT appears."""
    me = current_rank()
    last = me.latest_checkpoint()
    step = last.step if last else 0
    while not Path(folder, f"finish-{me.attempt}").exists():
        step += 1
        with me.save_checkpoint(step) as saved:
            (saved / "attempt").write_text(str(me.attempt))
        me.report({"step": step}, step=step)
        Path(folder, f"running-{me.attempt}-{me.rank}").write_text(str(step))
        time.sleep(0.1)
    dist.barrier()
    return last, me.latest_checkpoint()


def stay(folder):
    """Runs until it is killed, with a detached child. A second attempt returns."""
    me = current_rank()
    if me.attempt == 1:
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        dist.barrier()
        Path(folder, "running").touch()
        wait_for(lambda: False, 600)
    return me.attempt


def flood():
    me = current_rank()
    for _ in range(100):
        sys.stderr.write("x" * 1_000_000)
    sys.stderr.write("\n")
    for _ in range(100):
        sys.stderr.write(("y" * 999 + "\n") * 1000)
    for step in range(1, 1_000_001):
        me.report({"loss": 1 / step}, step=step, total=1_000_000)
    with me.save_checkpoint(1) as saved:
        (saved / "state").touch()
    os.write(1, b"bad \xff\xfe\x00 bytes\n")
    return launcher_peak_kb()


def launcher_peak_kb():
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{os.getppid()}/status").read_text())[1])


def leak():
    me = current_rank()
    token, key, named = os.environ["TOKEN"], os.environ["PEM"], os.environ["HF_TOKEN"]
    print("token", token, named, key, repr(key), "x" * 7990 + token * 500, sep="\n")
    sys.stdout.write(token[:5])
    time.sleep(0.3)
    print(token[5:])
    me.report({token: token})
    with me.save_checkpoint(1, metrics={"note": token}) as saved:
        (saved / "state").touch()
    commands = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
    assert not any(token in command for command in commands)
    raise RuntimeError(f"cannot log in with {token} ({len(token)})")
