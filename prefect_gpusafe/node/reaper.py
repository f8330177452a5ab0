"""Outlives its agent just long enough to kill every process below it and remove the scratch folder.

Ray kills an actor's own children before they can clean up, so the reaper detaches itself.
"""

import os
import select
import shutil
import signal
import subprocess
import sys

from . import processes


def main(liveness: int, wire: int, scratch: str) -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    processes.adopt_orphans()
    signals = processes.signal_pipe(signal.SIGCHLD, signal.SIGTERM)
    try:
        # Exec'ed, not forked: the launcher could not see that CUDA had been started before a fork.
        command = [sys.executable, "-uP", "-m", f"{__package__}.launcher", str(wire)]
        launcher = subprocess.Popen(command, pass_fds=[wire])
        os.close(wire)
        while liveness not in select.select([liveness, signals], [], [])[0]:
            if signal.SIGTERM in os.read(signals, 1024):
                print("The reaper received SIGTERM.")
                break
            if (status := launcher.poll()) is not None:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
                print(f"The launcher {how}.")
                break
    finally:
        processes.kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
