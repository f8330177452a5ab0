"""Takes a new process from its final mask to the user's function, in the order that keeps it safe."""

import asyncio
import atexit
import contextlib
import faulthandler
import functools
import hashlib
import importlib
import inspect
import os
import pickle
import random
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ..common import torch_private
from ..common.redaction import secrets_in
from ..common.timeouts import TIMEOUTS, Timeouts
from ..errors import GPUSafeError, PayloadError
from ..protocol.assignment import ARGUMENTS_FILE, RESULT_FILE, Assignment, Job
from ..protocol.messages import Began, CheckFailed, Raised, Returned, Starting
from ..protocol.wire import Wire
from ..task import payload
from ..task.targets import INTERNAL_FILES, FunctionTarget, ScriptTarget, Target
from . import current, gpu_work, importing, with_prefect, with_ray
from .channel import Channel
from .context import RankContext
from .distributed import (
    give_each_group_its_own_keys,
    join_group,
    patch_ddp,
    patch_fsdp,
    require_gpu_build,
    set_default_timeouts,
    verify_device,
)
from .importing import (
    after_import,
    enter_working_folder,
    import_target,
    no_flow_may_start,
    patch_after_import,
    run_as_main,
    show_logging,
)
from .rendezvous import allow_other_ports, store_address

STACK_SIGNAL = signal.SIGRTMIN + 3  # frameworks take the USR signals


@dataclass(frozen=True)
class Handover:
    """What a launcher gives a new process: its assignment, and its connections to the launcher."""

    assignment: Assignment
    timeouts: Timeouts
    channel_fd: int
    signals_fd: int
    stack_fd: int


def main(handover: Handover) -> NoReturn:
    assignment = handover.assignment
    TIMEOUTS.adopt(handover.timeouts)
    gpu_work.granted = tuple(ordinal for ordinal, _ in assignment.info.gpus)
    channel = _connect(handover)
    current.launched = current.Rank(RankContext(assignment, channel))
    importing.warn = channel.warn_once
    with_prefect.provide_context(current.context_of(current.launched))
    with_ray.join_on_init(list(map(os.path.abspath, assignment.job.import_paths)))
    rank = assignment.info.rank
    allow_other_ports(store_address(), assignment.info.world_size)
    match assignment.job.target:
        case FunctionTarget() as function:
            channel.take_sigterm()
            with _reporting_failure(assignment, channel):
                _run_function(function, assignment, channel)
            channel.send(channel.heartbeat(), Returned(rank))
            if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
                dist.destroy_process_group()
        case ScriptTarget() as script:  # it ends on SIGTERM, until it calls current_rank()
            with _reporting_failure(assignment, channel, unless=(SystemExit,)):  # its exit status speaks for it
                _run_script(script, assignment, channel)
            channel.send(channel.heartbeat())
    sys.exit(0)


@contextlib.contextmanager
def _reporting_failure(
    assignment: Assignment, channel: Channel, unless: tuple[type[BaseException], ...] = ()
) -> Iterator[None]:
    rank = assignment.info.rank
    try:
        yield
    except GPUSafeError as error:
        _refuse(assignment, channel, error)
    except unless:
        channel.send()
        raise
    except BaseException as error:
        channel.send(channel.heartbeat(), Raised(rank, type(error).__name__, str(error), _trace(error)))
        _exit_after_failure()


def _exit_after_failure() -> NoReturn:
    """Runs the exit handlers, with which trackers close their runs. An orderly exit could wait for peers too."""
    threading.Timer(TIMEOUTS.failed_exit_handlers, os._exit, [1]).start()
    try:
        atexit._run_exitfuncs()
    finally:
        os._exit(1)


def _run_function(target: FunctionTarget, assignment: Assignment, channel: Channel) -> None:
    job, attempt, info = assignment.job, assignment.attempt, assignment.info
    _reseed()
    _seed_for_rehearsal(assignment)
    if info.gpus:
        channel.send(Starting(info.rank, "device"))
        require_gpu_build()
        verify_device(info, attempt.gpu_share, select=True)
    channel.send(Starting(info.rank, "group"))
    timeout = job.options.collective_timeout_seconds
    patch_after_import("torch", lambda: set_default_timeouts(timeout), "Subgroups keep torch's own timeout.")
    patch_after_import("torch", give_each_group_its_own_keys, "A second default process group may hang.")
    join_group(job.options, info)
    channel.send(Starting(info.rank, "import"))

    # The mask is locked and the device is proved. Only from here on may the user's code load.
    sys.path[:0] = map(os.path.abspath, job.import_paths)
    show_logging()
    _check_source(job.target, job.source_digest)
    _attach_integration(job)
    with _naming_missing_modules(), no_flow_may_start(target):
        module = sys.modules[payload.TARGET_MODULE] = import_target(job)
        args, kwargs = _read_arguments(assignment)
    function = target.find_function(module)
    if inspect.isfunction(function):  # a decorator may take other arguments than what it wraps
        target.check_call(inspect.signature(function, follow_wrapped=False), args, kwargs)
    with contextlib.suppress(TypeError, ValueError):
        (call := inspect.signature(function).bind(*args, **kwargs)).apply_defaults()
        with_prefect.parameters.update(call.arguments)

    _begin(assignment, channel)
    with _finishing_work(job):
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
    writers = info.world_size if job.options.results == "all" else 1
    if info.rank < writers:
        with open(assignment.scratch / f"{RESULT_FILE}-{info.rank:06}", "wb") as file:
            payload.write_result(result, file, module, job.module_in_flow, writers)


def _run_script(target: ScriptTarget, assignment: Assignment, channel: Channel) -> None:
    """Runs a script. The proof of its GPU waits until it starts CUDA, since it may first set CUDA's variables."""

    def guarded(check: Callable[[], None]) -> None:
        try:
            check()
        except GPUSafeError as error:  # raised into the script, it could be caught
            _refuse(assignment, channel, error)

    def when_torch_is_imported() -> None:
        guarded(require_gpu_build)
        prove = functools.partial(verify_device, assignment.info, assignment.attempt.gpu_share, select=False)
        guarded(lambda: torch_private.when_cuda_starts(lambda: guarded(prove)))

    if assignment.info.gpus:
        after_import("torch", when_torch_is_imported)
    _seed_for_rehearsal(assignment)
    target = enter_working_folder(target, assignment.job.cwd)
    _check_source(target, assignment.job.source_digest)
    _attach_integration(assignment.job)
    arguments, _ = _read_arguments(assignment)
    _begin(assignment, channel)
    with _naming_missing_modules(), _finishing_work(assignment.job):
        run_as_main(target, (*arguments, *assignment.attempt.more_arguments))


def _begin(assignment: Assignment, channel: Channel) -> None:
    info = assignment.info
    if info.world_size > 1:
        patch_after_import("torch", lambda: patch_ddp(channel.stopwatch), "DDP may round otherwise after a resume.")
        patch_after_import("torch.distributed.fsdp", lambda: patch_fsdp(channel.stopwatch), "FSDP's waits go untimed.")
    patch_after_import("torch", _protect_loader_workers, "A loader's workers may die before the last save.")
    if (offer := assignment.attempt.offered.get(0)) and not offer.is_own:
        after_import("torch", _notice_training)
    channel.send(Began(info.rank))
    channel.stopwatch.target_is_called()


def _notice_training() -> None:
    """Code that saves by hand has no fit to tell that it has trained on."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    assert current.launched
    known = current.launched._context.known
    register_optimizer_step_post_hook(lambda *_: setattr(known, "has_trained", True))


def _protect_loader_workers() -> None:
    from .loader_workers import protect_workers

    protect_workers()


def _attach_integration(job: Job) -> None:
    if job.options.integration:
        importlib.import_module("prefect_gpusafe.integrations.attach").attach(job.options.integration)


@contextlib.contextmanager
def _finishing_work(job: Job) -> Iterator[None]:
    """A target has succeeded only when its GPUs have finished without an error, and its saves are committed."""
    assert current.launched
    context = current.launched._context

    def finish() -> None:
        gpu_work.finish()
        context.channel.profiler.finish()
        context.readbacks.deliver_finished()
        context.channel.stopwatch.catch_up()
        context.saver.commits.finish()
        if context.rank == 0 and not context.assignment.attempt.finishing:
            context.known.require_chosen_is_opened()
            context.known.judge_reuse()

    try:
        yield
    except SystemExit as exit:
        if exit.code:  # The attempt fails anyway, and a peer may never join the collectives that are queued.
            context.saver.commits.finish()
        else:
            finish()
        raise
    except Exception:
        with contextlib.suppress(RuntimeError):  # CUDA's own error may be the cause.
            context.readbacks.deliver_finished()
        raise
    finish()
    if job.options.integration and not context.fit_ids.labels:
        context.channel.warn_once(
            f"integration={job.options.integration!r} found no Trainer that trained, so nothing was saved."
        )


def _refuse(assignment: Assignment, channel: Channel, error: GPUSafeError) -> NoReturn:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == GPUSafeError.__module__)
    refusal = kind(f"Rank {assignment.info.rank} on {assignment.node}: {error}")
    refusal.retryable = error.retryable
    channel.send(CheckFailed(refusal))
    _exit_after_failure()


@contextlib.contextmanager
def _naming_missing_modules() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PayloadError(
            f"The module {error.name!r} is missing. Install its package on that node, or name it in "
            f"runtime_env.\n\n{_trace(error)}"
        ) from error


def _connect(handover: Handover) -> Channel:
    attempt, info = handover.assignment.attempt, handover.assignment.info
    for descriptor in (handover.channel_fd, handover.signals_fd, handover.stack_fd):
        os.set_inheritable(descriptor, False)
    channel = Channel(info.rank, Wire(socket.socket(fileno=handover.channel_fd)), finishing=attempt.finishing)

    def leave_to_parent() -> None:  # SIGTERM to a pool's worker is no preemption, and must end it
        channel.leave_to_parent()
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) == channel.note_preemption:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    # The launcher reads the wakeup pipe, so it learns of SIGTERM even after the handler is replaced.
    set_wakeup_fd = signal.set_wakeup_fd
    set_wakeup_fd(handover.signals_fd, warn_on_full_buffer=False)

    def lend_wakeup_fd(descriptor: int, /, **options: Any) -> int:  # asyncio takes it, and leaves none behind
        if descriptor == -1 and channel.connected:
            return set_wakeup_fd(handover.signals_fd, warn_on_full_buffer=False)
        return set_wakeup_fd(descriptor, **options)

    signal.set_wakeup_fd = lend_wakeup_fd
    os.register_at_fork(after_in_child=leave_to_parent)
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, file=handover.stack_fd)

    return channel


def _reseed() -> None:
    """Reseeds the generators whose states forked ranks would share. Python reseeds its own `random` at a fork."""
    import numpy
    import torch

    numpy.random.seed()
    torch.seed()


def _seed_for_rehearsal(assignment: Assignment) -> None:
    """Code that seeds nothing then builds the same data and weights in each run. It imports neither library."""
    if (plan := assignment.attempt.rehearsal) and plan.seed is not None:
        random.seed(seed := plan.seed + assignment.info.rank)
        after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
        after_import("torch", lambda: sys.modules["torch"].manual_seed(seed))


def _check_source(target: Target, digest: str | None) -> None:
    assert current.launched
    file = current.launched._context.code = target.locate()
    if digest and file and hashlib.sha256(file.read_bytes()).hexdigest() != digest:
        raise PayloadError(
            f"{file} differs from the flow's copy, so the nodes would not run the same code. Keep it in the "
            "project folder, unignored and unchanged during the run, or install one version everywhere."
        )


def _read_arguments(assignment: Assignment) -> Any:
    with open(assignment.scratch / ARGUMENTS_FILE, "rb") as packed:
        try:
            arguments = payload.read_arguments(packed, functools.partial(with_ray.open_shard, assignment))
        except (AttributeError, pickle.UnpicklingError) as error:
            raise PayloadError(
                "The arguments cannot be unpickled. Install the same packages as beside the flow, and define their "
                f"classes outside any `if __name__` block.\n\n{_trace(error)}"
            ) from error
    assert current.launched
    current.launched._context.redact.add(secrets_in(arguments))
    return arguments


def _trace(error: BaseException) -> str:
    """Returns the traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(INTERNAL_FILES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
