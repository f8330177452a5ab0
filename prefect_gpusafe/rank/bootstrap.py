"""Takes a new process from its final mask to the user's function, in the order that keeps it safe."""

import asyncio
import faulthandler
import hashlib
import inspect
import logging
import os
import pickle
import signal
import socket
import sys
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from .. import payload
from ..errors import GPUSafeError, PayloadError
from ..messages import ARGUMENTS_FILE, RESULT_FILE, Attempt, Began, Job, Pulse, Raised, Refused, Returned, Seat
from ..wire import Wire
from . import context
from .channel import Channel, collectives
from .device import claim_device
from .saving import Saver

STACK_SIGNAL = signal.SIGRTMIN + 3  # frameworks take the USR signals


@dataclass(frozen=True)
class Assignment:
    """All that a launcher tells a rank."""

    job: Job
    attempt: Attempt
    seat: Seat
    node: str
    scratch: Path
    channel_fd: int
    signals_fd: int
    stack_fd: int


def main(assignment: Assignment) -> NoReturn:
    channel = _connect(assignment)
    rank = assignment.seat.rank
    try:
        _run(assignment, channel)
    except GPUSafeError as error:
        message = f"Rank {rank} on {assignment.node}: {error}"
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == GPUSafeError.__module__)
        refusal = kind(message)
        refusal.retryable = error.retryable
        channel.send(Refused(refusal))
    except BaseException as error:
        channel.send(Pulse(rank, collectives()), Raised(rank, type(error).__name__, str(error), _trace(error)))
    else:
        channel.send(Pulse(rank, collectives()), Returned(rank))
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        sys.exit(0)
    os._exit(1)  # an orderly exit could wait for peers that are gone


def _run(assignment: Assignment, channel: Channel) -> None:
    job, attempt, seat = assignment.job, assignment.attempt, assignment.seat
    _reseed()
    claim_device(seat, attempt.gpu_share)
    _join_group(attempt, seat)

    # The mask is locked and the device is proved. Only from here on may the user's code load.
    sys.path[:0] = map(os.path.abspath, job.import_paths)
    _show_logging()
    _check_source(job)
    try:
        module = job.target.import_module()
        args, kwargs = _read_arguments(assignment.scratch / ARGUMENTS_FILE)
    except ModuleNotFoundError as error:
        raise PayloadError(
            f"The module {error.name!r} is missing. Install its package on that node, or name it in "
            f"runtime_env.\n\n{_trace(error)}"
        ) from error
    function = job.target.find_function(module)
    if inspect.isfunction(function):  # a decorator may take other arguments than what it wraps
        job.target.check_call(inspect.signature(function, follow_wrapped=False), args, kwargs)

    channel.send(Began(seat.rank))
    result = function(*args, **kwargs)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    if seat.rank == 0:
        with open(assignment.scratch / RESULT_FILE, "wb") as file:
            payload.write_result(result, file, by_value=None if job.flow_has_module else module)


def _connect(assignment: Assignment) -> Channel:
    job, attempt, seat = assignment.job, assignment.attempt, assignment.seat
    for descriptor in (assignment.channel_fd, assignment.signals_fd, assignment.stack_fd):
        os.set_inheritable(descriptor, False)
    channel = Channel(seat.rank, Wire(socket.socket(fileno=assignment.channel_fd)))

    def note_preemption(*_: object) -> None:
        channel.preempted = True

    def leave_to_parent() -> None:  # SIGTERM to a pool's worker is no preemption, and must end it
        channel.leave_to_parent()
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) is note_preemption:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    # The launcher reads the wakeup pipe, so it learns of SIGTERM even after the handler is replaced.
    signal.set_wakeup_fd(assignment.signals_fd, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, note_preemption)
    os.register_at_fork(after_in_child=leave_to_parent)
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, file=assignment.stack_fd)

    saver = Saver(
        channel,
        job.checkpoint_folder,
        assignment.scratch,
        attempt.token,
        attempt.generation,
        seat.rank,
        seat.local_world_size * seat.num_nodes,
        attempt.resume,
    )
    context.launched = context.Rank(seat, attempt.number, saver)
    return channel


def _reseed() -> None:
    """Forked ranks would share these states. Python reseeds its own `random` at a fork."""
    import numpy
    import torch

    numpy.random.seed()
    torch.seed()


def _join_group(attempt: Attempt, seat: Seat) -> None:
    import torch
    import torch.distributed as dist

    if attempt.backend:
        backend = attempt.backend.replace("auto", "nccl" if seat.gpus else "gloo")
        timeout = timedelta(seconds=attempt.collective_timeout_seconds)
        device = torch.device("cuda", seat.local_rank) if seat.gpus and "nccl" in backend else None
        dist.init_process_group(backend, timeout=timeout, device_id=device)


def _show_logging() -> None:
    """Lets INFO records out without a root handler, which would turn the user's basicConfig off."""
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    logging.getLogger().setLevel(logging.INFO)


def _check_source(job: Job) -> None:
    file = job.target.locate()
    if job.source_digest and file and hashlib.sha256(file.read_bytes()).hexdigest() != job.source_digest:
        raise PayloadError(
            f"{file} differs from the flow's copy, so the nodes would not run the same code. Keep it in the "
            "project folder, unignored and unchanged during the run, or install one version everywhere."
        )


def _read_arguments(file: Path) -> Any:
    with open(file, "rb") as packed:
        try:
            return pickle.load(packed)
        except (AttributeError, pickle.UnpicklingError) as error:
            raise PayloadError(
                f"The arguments cannot be unpickled. Install the same packages as beside the flow.\n\n{_trace(error)}"
            ) from error


def _trace(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    ours = (str(Path(__file__).parents[1]) + os.sep, "<frozen ", os.path.dirname(os.__file__) + "/importlib")
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
