"""A worker_process_setup_hook that locks the worker to all GPUs, before Ray sets any mask."""

import ctypes


def start_cuda():
    ctypes.CDLL("libcuda.so.1").cuInit(0)
