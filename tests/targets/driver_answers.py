"""Prints, as JSON, how the NVIDIA driver at hand behaves. Each question is asked in a fork of an untouched process."""

import ctypes
import json
import os
import sys

import pynvml
import torch
import torch._dynamo
from forks import in_a_fork

from prefect_gpusafe.devices.cuda_state import cuda_is_untouched

pynvml.nvmlInit()
COUNT, UUID = pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0))
pynvml.nvmlShutdown()
MASKS = ["", "0", "-1", "{beyond}", "0,{beyond}", "{beyond},0", "0,0", "0,", ",0", "0,x", "0x", " 0", "00", "x"]
MASKS += ["{uuid}", "{prefix}", "{uuid},{uuid}", "{uuid},0", "0,{uuid}", "GPU-none"]


def mask(text):
    os.environ["CUDA_VISIBLE_DEVICES"] = text.format(beyond=COUNT, uuid=UUID, prefix=UUID[:12])


def count():
    number = ctypes.c_int()
    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(number)), number.value


def start(*masks):
    """The driver's status and count after cuInit under each mask in turn."""
    answers = []
    for text in masks:
        mask(text)
        answers.append((ctypes.CDLL("libcuda.so.1").cuInit(0), *count(), cuda_is_untouched()))
    return answers


def torch_locked_to(first, then, ordinal):
    mask(first)
    torch.cuda.is_available()
    mask(then)
    torch.cuda.set_device(ordinal)


def has_context_after(call):
    mask("{uuid}")
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(UUID)
    before = len(pynvml.nvmlDeviceGetComputeRunningProcesses(card))
    call()
    return len(pynvml.nvmlDeviceGetComputeRunningProcesses(card)) > before, cuda_is_untouched()


def nvml_under_an_empty_mask():
    mask("")
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetCount() == COUNT, cuda_is_untouched()


def same_uuid():
    mask("{uuid}")
    return f"GPU-{torch.cuda.get_device_properties(0).uuid}" == UUID


QUESTIONS = {f"cuInit under {text!r}": (start, text) for text in MASKS} | {
    "untouched after importing torch": (cuda_is_untouched,),
    "count before cuInit": (lambda: (count(), cuda_is_untouched()),),
    "a narrower mask after cuInit": (start, "0", ""),
    "a wider mask after a failed cuInit": (start, "", "0"),
    "a fork after cuInit": (lambda: (start("0"), in_a_fork(count), in_a_fork(start, "0")),),
    "a fork after a failed cuInit": (lambda: (start(""), in_a_fork(start, "0")),),
    "NVML under an empty mask": (nvml_under_an_empty_mask,),
    "torch and NVML give one UUID": (same_uuid,),
    "torch's flag after is_available": (lambda: (torch.cuda.is_available(), torch.cuda.is_initialized()),),
    "torch under a mask that was empty": (torch_locked_to, "", "0", 0),
    "torch under a mask that was shorter": (torch_locked_to, "0", "0,1", 1),
    "torch in a fork after is_available": (lambda: (torch.cuda.is_available(), in_a_fork(torch.cuda.set_device, 0)),),
    "context after device_count": (has_context_after, torch.cuda.device_count),
    "context after is_available": (has_context_after, torch.cuda.is_available),
    "context after init": (has_context_after, torch.cuda.init),
    "context after current_device": (has_context_after, torch.cuda.current_device),
    "context after get_device_properties": (has_context_after, lambda: torch.cuda.get_device_properties(0)),
    "context after set_device": (has_context_after, lambda: torch.cuda.set_device(0)),
    "context after mem_get_info": (has_context_after, torch.cuda.mem_get_info),
}

if __name__ == "__main__":
    json.dump({name: in_a_fork(*question) for name, question in QUESTIONS.items()}, sys.stdout, indent=0)
