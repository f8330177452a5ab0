"""Starts CUDA when it is imported, as some libraries do."""

import os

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
