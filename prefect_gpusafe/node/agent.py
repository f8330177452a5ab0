"""The controller's agent on a node. It finalizes the mask, starts the reaper and the launcher, and relays messages.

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
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import psutil

from ..common.host import available_memory
from ..common.redaction import Redactor, inherited_secrets, named_as_secrets
from ..common.timeouts import TIMEOUTS, Timeouts, polling
from ..devices import vendor_here
from ..devices.claims import Claims
from ..devices.gpu import CLAIMED, NO_GPUS, Environment, Fault, Gpu, Reading, hung, with_masks
from ..protocol.assignment import ARGUMENTS_FILE, RESULT_FILE, Launch
from ..protocol.messages import Command, Event, NodeLoad, NodeLost, Poll, Setup
from ..protocol.wire import Wire

# On a server with a large cache, glibc's own threshold is above most tensors, and a snapshot copies a third slower.
LARGE_COPIES_SKIP_THE_CACHE = f"glibc.cpu.x86_non_temporal_threshold={2 << 20}"
HUNG_CALLS = 2  # After this many, it is the driver that hangs, and not one card.

# These are the pauses between samples. The first is short, so that a short task gets some too.
FIRST_SECONDS, LATER_SECONDS = 1, 5
WARM_UP_SECONDS = 120

T = TypeVar("T")

POLL_SECONDS = 1


class LauncherLink:
    """The agent's hold on its launcher, which runs below a reaper."""

    def __init__(self, setup: Setup, env: dict[str, str], folder: str | None) -> None:
        """Starts both processes. The reaper ends everything below it when this process closes the link, or dies."""
        self.scratch = Path(setup.scratch)
        self._node, self._redact = setup.node, Redactor(setup.secrets)
        self._polling = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the link
        (self._liveness, far_liveness), (ours, far_wire) = socket.socketpair(), socket.socketpair()
        with far_liveness, far_wire:
            descriptors = far_liveness.fileno(), far_wire.fileno()
            subprocess.run(
                [sys.executable, "-Pm", f"{__package__}.reaper", *map(str, descriptors), self.scratch],
                env=env,
                cwd=folder,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self._wire = Wire(ours)
        self.send(setup)

    def send(self, command: Command) -> None:
        with contextlib.suppress(OSError):  # the next poll says why the launcher is gone
            self._wire.send(command)

    def poll(self) -> list[Event] | None:
        """Returns the launcher's next events, or None if it has not answered yet."""
        if not self._polling:
            self._polling = True
            self.send(Poll())
        try:
            while select.select([self._wire.socket], [], [], POLL_SECONDS)[0]:
                for events in self._wire.receive():
                    self._polling = False
                    return list(events)
        except EOFError:
            self.close()
            self._log.seek(0)
            return [NodeLost(self._node, self._redact(self._log.read().decode(errors="replace").strip(), 4000))]
        return None

    def close(self) -> None:
        """Returns when the reaper has killed everything below it, or has not managed that in time."""
        with contextlib.suppress(OSError):
            self._liveness.settimeout(TIMEOUTS.close_node)
            self._liveness.send(b".")
            self._liveness.recv(1)


class Agent:
    def __init__(self, name: str, declared_gpus: int, inherited: Environment, timeouts: Timeouts) -> None:
        """`inherited` holds the masks that the node was started with."""
        TIMEOUTS.adopt(timeouts)
        self._name, self._declared = name, declared_gpus
        self._vendor = vendor_here(inherited)
        self._launcher: LauncherLink | None = None
        self._sampler: Sampler | None = None
        self._hung: set[int] = set()  # the slots about which the driver has not answered

    @functools.cached_property
    def _inventory(self) -> list[Gpu]:
        for _ in polling(TIMEOUTS.driver_ready, interval=1):
            try:  # the probe has its own deadline, but may be stuck where no signal reaches it
                gpus = call_driver(
                    TIMEOUTS.device_probe + TIMEOUTS.unkillable, lambda: self._vendor.inventory(self._declared)
                )
            except TimeoutError:
                fault = hung("CUDA", TIMEOUTS.device_probe)
                return [Gpu(slot, str(slot), fault=fault) for slot in range(self._declared)]
            if not any(gpu.fault and gpu.fault.transient for gpu in gpus):
                break
        return gpus

    @functools.cached_property
    def _claims(self) -> Claims:
        return Claims()

    def examine(self, slots: Sequence[int], share: float) -> list[Gpu]:
        """Returns the GPUs behind these slots, and their health. The last user gets a moment to leave."""
        inventory = self._inventory
        for _ in polling(TIMEOUTS.transient_gpu_fault, interval=0.1):
            gpus = [self._health(inventory[slot], share) for slot in slots]
            if not any(gpu.fault and gpu.fault.transient for gpu in gpus):
                break
        return gpus

    def claim(self, slots: Sequence[int], share: float) -> list[Gpu]:
        """Does what `examine` does, but first takes each share from the other flows that have embedded a Ray here."""
        gpus = [self._inventory[slot] for slot in slots]
        taken = [gpu.slot for gpu in gpus if not gpu.uuid or self._claims.take(gpu.uuid, share)]
        return self.examine(taken, share) + [replace(gpu, fault=CLAIMED) for gpu in gpus if gpu.slot not in taken]

    def release_claims(self, waiting: bool) -> None:
        self._claims.release(waiting=waiting)

    def unusable(self, slots: Sequence[int], share: float) -> dict[int, Fault]:
        """Returns the slots that the gang could not move to now, with the reason.

        A waiting gang of another flow comes first.
        """
        gpus = [self._inventory[slot] for slot in slots]
        waits = self._claims.another_waits()
        faults = {
            gpu.slot: CLAIMED
            if waits or not self._claims.could_take(gpu.uuid, share)
            else self._health(gpu, share).fault
            for gpu in gpus
        }
        return {slot: fault for slot, fault in faults.items() if fault}

    def _health(self, gpu: Gpu, share: float) -> Gpu:
        try:
            if len(self._hung) < HUNG_CALLS and gpu.slot not in self._hung:
                return call_driver(TIMEOUTS.driver_answer, lambda: self._vendor.examine(gpu, share))
        except TimeoutError:
            self._hung.add(gpu.slot)
        return replace(gpu, fault=hung("NVML", TIMEOUTS.driver_answer))

    def set_up(self, launch: Launch, gpus: Sequence[Gpu], address: str | None) -> str:
        """Finalizes the mask, starts the launcher under it, and returns it.

        `address` is None for a gang of one node.
        """
        self._claims.stop_waiting()
        mask = self._vendor.mask(gpus) if gpus else NO_GPUS
        env = self._environment()
        if launch.threads:
            env.setdefault("OMP_NUM_THREADS", str(launch.threads))
        if launch.job.target.can_fork:  # a script gets torchrun's environment
            env.setdefault("GLIBC_TUNABLES", LARGE_COPIES_SKIP_THE_CACHE)
        if not gpus:  # Accelerate would otherwise train a separate copy on each rank.
            env["ACCELERATE_USE_CPU"] = "true"
        env = with_masks(_network_defaults(address) | env | launch.env, mask)
        secrets = (*launch.secrets, *named_as_secrets(launch.env), *inherited_secrets(env))
        secrets += tuple(env[name] for name in ("RAY_AUTH_TOKEN", "PREFECT_API_KEY") if env.get(name))  # of any length
        folder, is_a_copy = self._working_folder(launch)
        setup = Setup(launch.job, self._name, tempfile.mkdtemp(prefix="gpusafe-"), TIMEOUTS, secrets, is_a_copy)
        self._launcher = LauncherLink(setup, env, folder)
        self._sampler = Sampler(self._name, self._vendor.readings(gpus) if gpus else iter(()))
        return next(iter(value for key, value in mask.items() if key.endswith("_DEVICES"))) or "none"

    def deliver(self, arguments: bytes) -> None:
        (self._link().scratch / ARGUMENTS_FILE).write_bytes(arguments)

    def fetch_result(self) -> bytes:
        """Returns the pickled results of the ranks that have written one, in the order of the ranks."""
        return b"".join(file.read_bytes() for file in sorted(self._link().scratch.glob(f"{RESULT_FILE}-*")))

    def send(self, command: Command) -> None:
        self._link().send(command)

    def poll(self) -> list[Event] | None:
        events = self._link().poll()
        return [*self._sampler.take(), *events] if self._sampler and events is not None else events

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        if self._sampler:
            self._sampler.close()
        self._claims.release()

    def _link(self) -> LauncherLink:
        if not self._launcher:
            raise RuntimeError("The node has not been set up.")
        return self._launcher

    def _environment(self) -> dict[str, str]:
        return dict(os.environ)

    def _working_folder(self, launch: Launch) -> tuple[str | None, bool]:
        """Returns the ranks' folder, or None for this process's own, and whether that is a copy that will not last."""
        return launch.folder if launch.folder and os.path.isdir(launch.folder) else None, False


def _network_defaults(address: str | None) -> dict[str, str]:
    """Left alone, gloo listens where the host name points, which is often useless to other nodes."""
    # The watchdog only ends the process. With torchrun's 1 it first aborts the collective, which frees unreduced data.
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    if address is None:
        return defaults | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            defaults["GLOO_SOCKET_IFNAME"] = interface
    return defaults


class Sampler:
    """Samples the GPUs and the memory in a thread, so that a hung driver holds up nothing else."""

    def __init__(self, node: str, readings: Iterator[dict[str, Reading]]) -> None:
        self._node, self._readings = node, readings
        self._samples: deque[NodeLoad] = deque(maxlen=100)
        self._closed = threading.Event()
        threading.Thread(target=self._sample, name="gpusafe-sampler", daemon=True).start()

    def take(self) -> list[NodeLoad]:
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        began = time.monotonic()
        while not self._closed.wait(FIRST_SECONDS if time.monotonic() < began + WARM_UP_SECONDS else LATER_SECONDS):
            self._samples.append(NodeLoad(self._node, available_memory(), next(self._readings, {})))


def call_driver(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call behind in a thread that does not keep the process from ending."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="gpusafe-driver", daemon=True).start()
    return answer.result(seconds)
