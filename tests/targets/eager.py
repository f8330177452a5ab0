"""Starts CUDA when it is imported, as some libraries do."""

import os
import sys

import torch

torch.cuda.is_available()


class Config:
    pass


def pid(*_):
    from jobs import gather

    return gather(os.getpid())


def context_pid():
    torch.cuda.set_device(0)
    return os.getpid()


def pid_and_is_forked():
    from jobs import gather

    return gather((os.getpid(), "prefect_gpusafe.rank" not in sys.orig_argv))
