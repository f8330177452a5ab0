"""Runs functions in forks of a process that has imported torch, so that each starts CUDA afresh and at little cost."""

import json
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist


def start_fork(function, *args, describe=lambda error: str(error).splitlines()[0]):
    """Returns a function that waits for the answer: the result as JSON, or the description of an exception."""
    read, write = os.pipe()
    if not (pid := os.fork()):
        try:
            answer = function(*args)
        except BaseException as error:
            answer = describe(error)
        os.write(write, json.dumps(answer).encode())
        os._exit(0)
    os.close(write)

    def wait():
        with open(read) as pipe:
            answer = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return json.loads(answer) if answer else f"ended with status {status}"

    return wait


def in_a_fork(function, *args):
    return start_fork(function, *args)()


def with_traceback(error):
    return "".join(traceback.format_exception(error))


def in_nccl_ranks(count, function):
    """Each rank's answer to `function(rank)`. All share GPU 0, as NCCL takes them for different hosts."""

    def join_and_call(rank, file):
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
        options = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=60)}
        dist.init_process_group("nccl", store=dist.FileStore(file, count), device_id=torch.device("cuda", 0), **options)
        return function(rank)

    with tempfile.TemporaryDirectory() as folder:
        waits = [start_fork(join_and_call, rank, f"{folder}/store", describe=with_traceback) for rank in range(count)]
        return [wait() for wait in waits]
