"""Starts, finds and waits for processes."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TARGETS = ROOT / "tests" / "targets"
ISOLATED = "LOOPBACK_ISOLATED" in os.environ

SUPPORT = ROOT / "tests" / "support"
OUTSIDE = ROOT / "build" / "outside"  # `make test-long` installs some packages there, apart from all other tests.
needs_outside = pytest.mark.skipif(not OUTSIDE.exists(), reason="needs the packages that `make test-long` installs")
CONDA = ROOT / "build" / "conda"
needs_conda = pytest.mark.skipif(not CONDA.exists(), reason="needs the programs that `make test-long` installs")


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return value


def unused_port():
    """It lies above Ray's ports and below those that the kernel hands out, so nothing takes it before it is needed."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(12000))) as probe,
        ):
            return probe.getsockname()[1]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def marked(mark):
    """The live processes whose environment has MARK=mark."""
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == str(mark)]


@contextlib.contextmanager
def background(*command, log, **options):
    """A process that is killed, with those below it, when the block ends."""
    with open(log, "ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [] if process.poll() is not None else psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
        process.wait()


def python(*arguments, env=None, cwd=None, prefix=(), check=True, timeout=240):
    done = subprocess.run(
        list(map(str, [*prefix, sys.executable, *arguments])),
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def node_process(mark, part):
    """The "reaper" or the "launcher" among the marked processes, and not one that was forked from it."""
    named = [p for p in marked(mark) if f"prefect_gpusafe.node.{part}" in p.cmdline()]
    return next(p for p in named if p.parent() not in named)
