"""NVIDIA GPUs: CUDA says which card an index means, and NVML says how that card is."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import pynvml

from .gpu import POWER_CAP, Environment, Fault, Gpu, Reading, ask_runtime, undeclared

_MIG = "MIG is not supported, as NCCL cannot join MIG instances. Turn it off, or leave this GPU out of Ray."
_DRIVER = "Install or reload the NVIDIA driver (reboot after an upgrade), and give containers access to it."
_FABRIC = (
    "CUDA error 802: Fabric Manager is missing or not ready yet. Check `systemctl status nvidia-fabricmanager`, and "
    "that its version is the driver's."
)
_PROBE = "-IS", str(Path(__file__).with_name("cuda_probe.py"))
_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older releases of pynvml do not name
_RECOVERIES = {1: "a reset", 2: "a reboot of the node", 3: "its peer-to-peer traffic to end", 4: "a drain and a reset"}
_THROTTLES = {0x04: POWER_CAP, 0x08: "hardware slowdown", 0x60: "heat", 0x80: "power brake"}
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the inode of the host's


def match_slots(declared: int, inherited: Environment, uuids: Sequence[str]) -> list[Gpu]:
    """Ray's slot N is entry N of the node's mask, and so CUDA's device N under that mask, if it has one."""
    mask = inherited.get("CUDA_VISIBLE_DEVICES")
    entries = [str(slot) for slot in range(declared)] if mask is None else mask.split(",")
    gpus = []
    for slot in range(declared):
        entry = entries[slot].strip() if slot < len(entries) else ""
        if entry.startswith("MIG-"):
            gpus.append(Gpu(slot, entry, fault=Fault(_MIG)))
        elif slot < len(uuids):
            gpus.append(Gpu(slot, entry, uuids[slot]))
        else:
            gpus.append(Gpu(slot, entry, fault=undeclared(declared, len(uuids), inherited)))
    return gpus


class Nvidia:
    def __init__(self, inherited: Environment) -> None:
        self._inherited = inherited

    @staticmethod
    def present() -> bool:
        with contextlib.suppress(pynvml.NVMLError), _nvml():
            return True
        return False

    def inventory(self, declared: int) -> list[Gpu]:
        answer = ask_runtime(_PROBE, self._inherited)
        if "error" in answer:
            fault = Fault(f"The CUDA driver does not start: {answer['error']}. {_DRIVER}")
            fault = Fault(_FABRIC, transient=True) if "CUDA error 802" in answer["error"] else fault
            return [Gpu(slot, str(slot), fault=fault) for slot in range(declared)]
        return match_slots(declared, self._inherited, answer["uuids"])

    def examine(self, gpu: Gpu, share: float) -> Gpu:
        if not gpu.uuid:
            return gpu
        try:
            with _nvml():
                card = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                name = _optional(pynvml.nvmlDeviceGetName, card) or ""
                return replace(gpu, name=name, fault=_fault(card, gpu.uuid, share))
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_FOUND):
                return replace(gpu, fault=Fault("The GPU is lost. Reboot the node, or have the card checked."))
            return replace(gpu, fault=_driver_fault(error))

    def readings(self, gpus: Sequence[Gpu]) -> Iterator[dict[str, Reading]]:
        with contextlib.suppress(pynvml.NVMLError), _nvml():
            while True:
                found = {}
                for gpu in gpus:
                    with contextlib.suppress(pynvml.NVMLError):
                        found[gpu.uuid] = _reading(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
                yield found

    def mask(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        order = {name: value for name, value in self._inherited.items() if name == "CUDA_DEVICE_ORDER"}
        return order | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in gpus)}

    def trouble(self, built_for: str | None = None) -> str | None:
        try:
            with _nvml():
                newest = pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
        except pynvml.NVMLError as error:
            absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
            return None if absent else _driver_fault(error).text
        if built_for and int(built_for.partition(".")[0]) > newest:
            return f"Torch needs CUDA {built_for}, but the driver serves {newest}. Upgrade it, or take an older build."
        return None

    def driver_version(self) -> str | None:
        with contextlib.suppress(pynvml.NVMLError), _nvml():
            return str(pynvml.nvmlSystemGetDriverVersion())
        return None


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _driver_fault(error: Exception) -> Fault:
    return Fault(f"The NVIDIA driver fails: {error}. {_DRIVER}")


def _optional(query: Callable[..., Any], *args: object) -> Any:
    """Returns NVML's answer, or None where the card, the driver or our rights do not allow the question."""
    try:
        return query(*args)
    except pynvml.NVMLError as error:
        unanswered = ("NOT_SUPPORTED", "NO_PERMISSION", "FUNCTION_NOT_FOUND")
        if error.value in (getattr(pynvml, f"NVML_ERROR_{name}") for name in unanswered):
            return None
        raise


def _reading(card: object) -> Reading:
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, card)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, card)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, card)
    reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, card) or 0
    return Reading(
        rates.gpu if rates else None,
        memory.used if memory else None,
        milliwatts and milliwatts / 1000,
        _optional(pynvml.nvmlDeviceGetTemperature, card, pynvml.NVML_TEMPERATURE_GPU),
        tuple(reason for bits, reason in _THROTTLES.items() if reasons & bits),
        len(_optional(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or ()),
        _optional(pynvml.nvmlDeviceGetClockInfo, card, pynvml.NVML_CLOCK_SM),
    )


def _damage(card: object) -> Fault | None:
    """Returns a fault of the card's memory.

    From the A100 on, a card contains most ECC errors and goes on working, and its driver says when it does not.
    """
    _, _, pending, failed = rows = _optional(pynvml.nvmlDeviceGetRemappedRows, card) or [None] * 4
    if failed:
        return Fault("The GPU could not remap a bad row of its memory. Have the card replaced.")
    if pending:
        return Fault("The GPU has a bad row of memory that waits to be remapped. Reset it, or reboot the node.")
    fields = _optional(pynvml.nvmlDeviceGetFieldValues, card, [_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
        action = fields[0].value.uiVal
        needed = _RECOVERIES.get(action, f"the recovery action {action}")
        return Fault(f"The driver says that the GPU needs {needed}. See `nvidia-smi -q`.") if action else None
    kinds = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if rows[0] is None and (errors := _optional(pynvml.nvmlDeviceGetTotalEccErrors, card, *kinds)):
        return Fault(f"The GPU has had {errors} uncorrected ECC errors since boot. Reset it, or reboot the node.")
    return None


def _fault(card: object, uuid: str, share: float) -> Fault | None:
    if (_optional(pynvml.nvmlDeviceGetMigMode, card) or [0])[0]:
        return Fault(_MIG)
    if damage := _damage(card):
        return damage
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, card)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return Fault("The GPU's compute mode is prohibited. Allow it with `nvidia-smi -c DEFAULT`.")
    users = [_describe(user) for user in _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or ()]
    holders = ", ".join(users) or "a process that cannot be seen from here"
    # Exclusive mode is the usual setting under MPS, whose server then lets other processes in. So it is tried.
    held = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and users
    if held and "error" in ask_runtime([*_PROBE, "context"], {"CUDA_VISIBLE_DEVICES": uuid}):
        return Fault(f"The GPU is in exclusive mode, and held by {holders}. End that, or wait.", transient=True)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, card)
    if memory and memory.free < memory.total * share / 2:
        free = f"{memory.free >> 20} of {memory.total >> 20} MiB"
        return Fault(f"Only {free} are free: the memory is held by {holders}. End that, or wait.", transient=True)
    return None


def _describe(user: Any) -> str:
    details = [f"{user.usedGpuMemory >> 20} MiB"] if user.usedGpuMemory else []
    name = _name_of(user.pid)
    details = [name, *details] if name else [*details, "perhaps an id on the host"]
    return f"process {user.pid} ({', '.join(details)})"


def _name_of(pid: int) -> str | None:
    """Returns a process's name, and not its command line, which may hold secrets.

    In a container, NVML's id may belong to an unrelated process here.
    """
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        try:
            uses_cuda = any("libcuda.so" in mapping.path for mapping in process.memory_maps())
        except psutil.AccessDenied:
            uses_cuda = os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE
        return process.name() if uses_cuda else None
    return None
