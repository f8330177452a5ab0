"""NVIDIA GPUs: CUDA says which card an index means, and NVML says how that card is."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import pynvml

from .gpu import Environment, Fault, Gpu, ask_runtime, undeclared

_MIG = "MIG is not supported, as NCCL cannot join MIG instances. Turn it off, or leave this GPU out of Ray."
_DRIVER = "Install or reload the NVIDIA driver (reboot after an upgrade), and give containers access to it."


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
        answer = ask_runtime(["-IS", str(Path(__file__).with_name("cuda_probe.py"))], self._inherited)
        if "error" in answer:
            fault = Fault(f"The CUDA driver does not start: {answer['error']}. {_DRIVER}")
            return [Gpu(slot, str(slot), fault=fault) for slot in range(declared)]
        return match_slots(declared, self._inherited, answer["uuids"])

    def examine(self, gpu: Gpu, share: float) -> Gpu:
        if not gpu.uuid:
            return gpu
        try:
            with _nvml():
                card = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                name = _optional(pynvml.nvmlDeviceGetName, card) or ""
                return replace(gpu, name=name, fault=_fault(card, share))
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_FOUND):
                return replace(gpu, fault=Fault("The GPU is lost. Reboot the node, or have the card checked."))
            return replace(gpu, fault=_driver_fault(error))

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
    """None where the card, the driver or our rights do not allow the question."""
    try:
        return query(*args)
    except pynvml.NVMLError as error:
        unanswered = ("NOT_SUPPORTED", "NO_PERMISSION", "FUNCTION_NOT_FOUND")
        if error.value in (getattr(pynvml, f"NVML_ERROR_{name}") for name in unanswered):
            return None
        raise


def _fault(card: object, share: float) -> Fault | None:
    if (_optional(pynvml.nvmlDeviceGetMigMode, card) or [0])[0]:
        return Fault(_MIG)
    kinds = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if errors := _optional(pynvml.nvmlDeviceGetTotalEccErrors, card, *kinds):
        return Fault(f"The GPU has had {errors} uncorrected ECC errors since boot. Reset it, or reboot the node.")
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, card)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return Fault("The GPU's compute mode is prohibited. Allow it with `nvidia-smi -c DEFAULT`.")
    users = [_describe(user) for user in _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or ()]
    holders = ", ".join(users) or "a process that cannot be seen from here"
    # Exclusive mode is the usual setting under MPS, whose server then lets other processes in.
    if mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and users and "nvidia-cuda-mps" not in holders:
        return Fault(f"The GPU is in exclusive mode, and held by {holders}. End that, or wait.", transient=True)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, card)
    if memory and memory.free < memory.total * share / 2:
        free = f"{memory.free >> 20} of {memory.total >> 20} MiB"
        return Fault(f"Only {free} are free: the memory is held by {holders}. End that, or wait.", transient=True)
    return None


def _describe(user: Any) -> str:
    """By name and not by command line, which may hold secrets."""
    details = [f"{user.usedGpuMemory >> 20} MiB"] if user.usedGpuMemory else []
    with contextlib.suppress(psutil.Error):
        details.insert(0, psutil.Process(user.pid).name())
    return f"process {user.pid} ({', '.join(details)})" if details else f"process {user.pid}"
