"""Outlives its agent just long enough to kill every process below it and remove the scratch folder.

Ray kills an actor's own children before they can clean up, so the reaper detaches itself.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time

from . import processes

LAST_SAVE_SIGNAL = signal.SIGUSR1  # A launcher sends it when it has lost its agent, and has work to save.
NOTICE_SECONDS = 1.5  # The launcher has this long to send that signal.
LAST_SAVE_SECONDS = 600
TITLE_BYTES = 100  # The launcher's command line has this much room, which a forked rank overwrites with its title.


def main(liveness: int, wire: int, scratch: str) -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    processes.adopt_orphans()
    signals = processes.signal_pipe(signal.SIGCHLD, signal.SIGTERM, LAST_SAVE_SIGNAL)
    try:
        # Exec'ed, not forked: the launcher could not see that CUDA had been started before a fork.
        arguments = [str(wire), str(os.getpid()), " " * TITLE_BYTES]
        command = [sys.executable, "-uP", "-m", f"{__package__}.launcher", *arguments]
        launcher = subprocess.Popen(command, pass_fds=[wire])
        _watch(launcher, liveness, signals)
        os.close(wire)  # The agent learns of the loss from this, so it must come after the cause is known.
    finally:
        processes.kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        sys.stdout.flush()
    os._exit(0)


def _watch(launcher: subprocess.Popen[bytes], liveness: int, signals: int) -> None:
    """Returns when the launcher has ended, when the agent asks for that, or soon after the agent has died."""
    agent_died_at, seconds = None, NOTICE_SECONDS
    while (status := launcher.poll()) is None:
        if agent_died_at and time.monotonic() > agent_died_at + seconds:
            return
        watched, timeout = ([signals], 0.1) if agent_died_at else ([signals, liveness], None)
        ready = select.select(watched, [], [], timeout)[0]
        if liveness in ready:
            if os.read(liveness, 1):
                return
            agent_died_at = time.monotonic()
        arrived = os.read(signals, 1024) if signals in ready else b""
        if signal.SIGTERM in arrived:  # a preemption, for which the launcher asks the ranks to save
            launcher.terminate()
        if LAST_SAVE_SIGNAL in arrived:
            seconds = LAST_SAVE_SECONDS
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    print(f"The launcher {how}.")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
