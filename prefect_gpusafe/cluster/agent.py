"""The Ray actor on each node of a gang. It finalizes the mask, starts the reaper, and relays messages.

It never unpickles a payload, starts CUDA or imports Prefect.
"""

import contextlib
import functools
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import ray

from .. import __version__
from ..devices import vendor_here
from ..devices.gpu import NO_GPUS, Gpu, with_masks
from ..messages import ARGUMENTS_FILE, RESULT_FILE, Command, Draining, Event, Job, NodeLost, Poll, Setup
from ..redaction import Redactor, named_as_secrets
from ..timeouts import TIMEOUTS, Timeouts
from ..wire import Wire
from . import ray_private

POLL_SECONDS = 1


@dataclass(frozen=True)
class Launch:
    """What a node needs to start its launcher."""

    job: Job
    folder: str | None  # the flow's working folder, unless Ray has shipped one
    threads: int | None
    env: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)


class Agent:
    def __init__(self, declared_gpus: int, timeouts: Timeouts) -> None:
        TIMEOUTS.adopt(timeouts)
        self._declared = declared_gpus
        self._inherited = ray_private.node_environment()
        self._vendor = vendor_here(self._inherited)
        self._polling = False
        self._drain_check_due = 0.0

    def version(self) -> str:
        return __version__

    @functools.cached_property
    def _inventory(self) -> list[Gpu]:
        return self._vendor.inventory(self._declared)

    def examine(self, slots: Sequence[int], share: float) -> list[Gpu]:
        """The GPUs behind these slots, and their health. The last tenant gets a moment to leave."""
        inventory = self._inventory
        deadline = time.monotonic() + TIMEOUTS.transient_gpu_fault
        while True:
            gpus = [self._vendor.examine(inventory[slot], share) for slot in slots]
            if time.monotonic() > deadline or not any(gpu.fault and gpu.fault.transient for gpu in gpus):
                return gpus
            time.sleep(0.1)

    def setup(self, launch: Launch, gpus: Sequence[Gpu], name: str, address: str | None) -> str:
        """The setup task. `address` is None for a gang of one node. Returns the final mask."""
        self._name = name
        mask = self._vendor.mask(gpus) if gpus else NO_GPUS
        env = dict(os.environ)
        if "OMP_NUM_THREADS" not in psutil.Process().environ():  # Ray sets it from the agent's own 0 CPUs
            env.pop("OMP_NUM_THREADS", None)
            env |= {"OMP_NUM_THREADS": str(launch.threads)} if launch.threads else {}
        if not gpus:  # without it, Accelerate would train a separate copy on each rank
            env["ACCELERATE_USE_CPU"] = "true"
        env = with_masks(_network_defaults(address) | env | launch.env, mask)
        secrets = (*launch.secrets, *named_as_secrets(launch.env))
        secrets += tuple(env[name] for name in ("RAY_AUTH_TOKEN", "PREFECT_API_KEY") if env.get(name))
        self._redact = Redactor(secrets)

        shipped = "working_dir" in ray.get_runtime_context().runtime_env
        folder = launch.folder if launch.folder and not shipped and os.path.isdir(launch.folder) else None
        self._scratch = Path(tempfile.mkdtemp(prefix="gpusafe-"))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the agent
        (self._lifeline, far_lifeline), (ours, far_wire) = socket.socketpair(), socket.socketpair()
        with far_lifeline, far_wire:
            descriptors = far_lifeline.fileno(), far_wire.fileno()
            subprocess.run(
                [sys.executable, "-Pm", "prefect_gpusafe.node.reaper", *map(str, descriptors), self._scratch],
                env=env,
                cwd=folder,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self._wire = Wire(ours)
        self.send(Setup(launch.job, name, str(self._scratch), TIMEOUTS, secrets))
        return next(iter(value for key, value in mask.items() if key.endswith("_DEVICES"))) or "none"

    def deliver(self, arguments: bytes) -> None:
        (self._scratch / ARGUMENTS_FILE).write_bytes(arguments)

    def result(self) -> bytes:
        return (self._scratch / RESULT_FILE).read_bytes()

    def send(self, command: Command, after: None = None) -> None:
        """`after` is the result of the previous call, which makes Ray keep the order."""
        with contextlib.suppress(OSError):  # the next poll says why the launcher is gone
            self._wire.send(command)

    def poll(self) -> list[Event] | None:
        """The launcher's next events, or None if it has not answered yet."""
        if not self._polling:
            self._polling = True
            self.send(Poll())
        try:
            while select.select([self._wire.socket], [], [], POLL_SECONDS)[0]:
                for events in self._wire.receive():
                    self._polling = False
                    return [*self._drain_notice(), *events]
        except EOFError:
            self.close()
            self._log.seek(0)
            return [NodeLost(self._name, self._redact(self._log.read().decode(errors="replace").strip(), 4000))]
        return None

    def close(self) -> None:
        """Returns when the reaper has killed everything below it."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.recv(1)

    def _drain_notice(self) -> list[Event]:
        if time.monotonic() < self._drain_check_due:
            return []
        self._drain_check_due = time.monotonic() + POLL_SECONDS
        return [Draining(self._name)] if ray_private.draining() else []


def _network_defaults(address: str | None) -> dict[str, str]:
    """Left alone, gloo listens where the host name points, which is often useless to other nodes."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if address is None:
        return defaults | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            defaults["GLOO_SOCKET_IFNAME"] = interface
    return defaults
