"""Gives one Prefect task run, or one rehearsal, its controller, checkpoints and sinks.

Each of Prefect's tries is one call of `Run.train`. A rehearsal is no task run, so it needs no Prefect server, and
touches no cache.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast
from uuid import uuid4

from prefect import Task
from prefect.client.schemas.objects import TaskRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import MissingContextError, TerminationSignal
from prefect.logging import get_logger, get_run_logger

from ..checkpoints import resume_plan
from ..checkpoints.manager import CheckpointManager
from ..cluster import datasets
from ..cluster.cluster import PlacementConfig, RayCluster
from ..cluster.connection import Connection
from ..cluster.project import import_paths, user_modules
from ..common.timeouts import TIMEOUTS
from ..controller.controller import Controller
from ..controller.events import Sink
from ..controller.inspection import GangStatus, Inspector
from ..controller.rehearsal import Director, Rehearsal
from ..controller.requests import Cancellation, Requests
from ..controller.sinks import LogSink, RehearsalLogSink, ResumeLogSink
from ..controller.training import KeptOutput, Training
from ..controller.usage.monitor import summary
from ..controller.waiter import SLICE_SECONDS
from ..errors import RankError, StorageError
from ..protocol.assignment import Job
from ..task import payload
from ..task.options import TaskOptions
from ..task.payload import Arguments
from .artifacts.publisher import ArtifactSink
from .call import Call
from .earlier_runs import had_checkpoints
from .failure_log import FailureLog
from .for_ranks import prefect_context, prefect_secrets, prefect_variables
from .futures import Handle
from .identity import Identity, identify
from .notifications import EventSink
from .ordinary import logs_are_backed_up
from .reruns import AdvanceSink
from .settings import vanishing_storage
from .showing import showing

T = TypeVar("T")


@dataclass(frozen=True)
class RunnerConfig:
    """Says where a runner's tasks train and save."""

    connection: Connection
    storage: str
    storage_name: str  # the storage as the command line takes it
    wait_for_nodes: bool
    faulty_places: set[str]  # the faulty GPUs and nodes that the runner's tasks have found

    def cluster(self, options: TaskOptions) -> RayCluster:
        return RayCluster(PlacementConfig(options.runtime_env, self.connection.embedded, self.wait_for_nodes))


@dataclass(frozen=True)
class _Session:
    """What lasts from a task run's first attempt to its last."""

    controller: Controller
    checkpoints: CheckpointManager
    artifacts: ArtifactSink
    notifications: EventSink
    logger: logging.LoggerAdapter[logging.Logger]


class Run:
    def __init__(self, task: Task[Any, Any], config: RunnerConfig, cancellation: Cancellation, handle: Handle) -> None:
        self._task, self._call = task, cast(Call, task.fn)
        self._config, self._cancellation, self._handle = config, cancellation, handle
        self._requests = Requests((cancellation,), handle.finish)
        self._identity: Identity | None = None
        self._session: _Session | None = None
        self._shown, self._failures = contextlib.ExitStack(), FailureLog()
        self.was_cut_short = False  # The result came from ranks that had been asked to finish.
        self.has_reused = False  # It is that of a training which had finished before.

    def train(self, arguments: Arguments) -> Any:
        run_controller = functools.partial(self._run_controller, arguments)
        packed, checkpoints = in_controller_thread(run_controller, self._requests, self._cancellation)
        self.was_cut_short = bool(self._session and self._session.controller.was_cut_short)
        self.has_reused = bool(self._session and self._session.controller.has_reused)
        self.close()
        return self._call.result(packed, checkpoints)

    @property
    def may_retry(self) -> bool:
        return not (self._session and self._session.controller.gives_up)

    def must_finish(self) -> bool:
        """Returns whether stop() was called or the time budget is used up, which ends a retry delay."""
        return self._session.controller.must_finish() if self._session else self._handle.finish.is_set()

    def before_retry_delay(self, seconds: float) -> None:
        if self._session:
            self._session.controller.before_retry_delay(seconds)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            seconds = TIMEOUTS.close_when_stopped if self._requests.is_cancelled() else None
            try:
                session.controller.release()
            finally:
                self._shown.close()
                if self._identity and session.checkpoints.has_saved:
                    self._identity.note_saved()
                self._sum_up(session)
                session.checkpoints.close(seconds)
                session.artifacts.close(seconds)

    def _sum_up(self, session: _Session) -> None:
        usage = self._handle.usage
        usage.finish()
        if sentences := " ".join(summary(usage)):
            session.logger.info("%s", sentences)
            session.notifications.finish(usage.usage(), sentences)

    def _run_controller(self, arguments: Arguments) -> tuple[bytes, CheckpointManager]:
        self._call.check(arguments, nodes_share_files=self._config.connection.embedded)
        session = self._session = self._session or self._open_session(arguments)
        try:
            return session.controller.run(), session.checkpoints
        except RankError as error:
            is_final = not error.retryable or _task_run().run_count > self._task.retries
            self._failures.show(error, session.logger, is_final=is_final)
            raise

    def _open_session(self, arguments: Arguments) -> _Session:
        name, options, config = self._task.name, self._call.options, self._config
        logger = cast("logging.LoggerAdapter[logging.Logger]", get_run_logger())
        training = training_for(self._call, arguments, config.connection, run_id=str(_task_run().id))
        identity = self._identity = self._identity or identify(
            name, self._call, arguments, config.storage, logger.warning
        )
        flow_run = getattr(FlowRunContext.get(), "flow_run", None)
        # A subflow has no deployment of its own, but its process is a deployment's.
        is_deployed = (flow_run and flow_run.deployment_id) or "PREFECT__FLOW_RUN_ID" in os.environ
        if (problem := vanishing_storage(config.storage)) and is_deployed and options.resume_args:
            raise StorageError(problem)
        if problem and not is_deployed:
            logger.warning("%s", problem)
        training = self._in_task_run(training, identity, problem if is_deployed else None)
        goes_back = options.checkpoint_key and options.resume_from  # It needs none of the key's checkpoints.
        checkpoints = CheckpointManager(
            identity.folder,
            logger.warning,
            keep_last=options.keep_checkpoints,
            keep_best=options.keep_best,
            had_checkpoints=lambda: (
                identity.saved_in_earlier_try() or (not goes_back and had_checkpoints(name, identity.folder))
            ),
            flow_try=flow_run and (str(flow_run.id), flow_run.run_count),
            resume_from=options.resume_from and resume_plan.locate_starting_point(options.resume_from, config.storage),
        )
        usage = self._handle.usage
        artifacts, notifications = ArtifactSink(name, checkpoints.kept, usage, logger), EventSink(name)
        log = LogSink(logger, logs_are_backed_up, training.logs_command("--rank", 0))
        inspector = Inspector(self._status(training.run_id), self._requests)
        sinks: list[Sink] = [log, ResumeLogSink(logger), artifacts, notifications, self._handle.metrics, inspector]
        sinks.append(AdvanceSink(checkpoints.kept))
        cluster = config.cluster(options)
        controller = Controller(training, cluster, checkpoints, sinks, self._requests, config.faulty_places, usage)
        self._shown.enter_context(showing(inspector, config.connection))
        return _Session(controller, checkpoints, artifacts, notifications, logger)

    def _status(self, run_id: str) -> GangStatus:
        context = FlowRunContext.get()
        if not (context and context.flow and context.flow_run):
            return GangStatus(run_id, self._task.name)
        return GangStatus(run_id, self._task.name, context.flow.name, context.flow_run.name, str(context.flow_run.id))

    def _in_task_run(self, training: Training, identity: Identity, storage_problem: str | None) -> Training:
        run = _task_run()
        flow_run_id = str(run.flow_run_id) if run.flow_run_id else None
        job = replace(training.job, flow_run_id=flow_run_id, call=identity.parts, call_id=identity.call_id)
        job = replace(job, turn=self._call.turn, storage_problem=storage_problem)
        output = KeptOutput(self._config.storage, self._config.storage_name)
        training = replace(training, env=prefect_variables(), secrets=(*training.secrets, *prefect_secrets()))
        context = functools.partial(prefect_context, self._config.storage)
        return replace(training, job=job, retries=self._task.retries, output=output, prefect_context=context)


def _task_run() -> TaskRun:
    return cast(TaskRunContext, TaskRunContext.get()).task_run


def training_for(
    call: Call, arguments: Arguments, connection: Connection, *, run_id: str, is_rehearsal: bool = False
) -> Training:
    options, source, target = call.options, call.source, call.target
    found = payload.check_arguments(arguments, target.flow_module)
    cpus = options.cpus_per_worker
    leaves_cpus = bool(found) and (cpus is None or datasets.leaves_no_cpu(cpus * options.most_workers))
    if target.file and source.file:
        as_written = source.file == Path(target.file).absolute() and connection.project.root is None
        target = target if as_written else replace(target, file=connection.project.on_node(source.file))
    is_absolute = options.cwd and os.path.isabs(options.cwd)
    job = Job(
        target=target,
        task_run_id=run_id,
        parameters=call.plain_arguments(arguments),
        cwd=connection.project.on_node(Path(options.cwd)) if options.cwd and is_absolute else options.cwd,
        import_paths=tuple(map(connection.project.on_node, import_paths())),
        source_digest=None if connection.embedded or options.runtime_env else source.digest,
        module_in_flow=call.module_in_flow(),
        modules_of_flow=user_modules() if target.argv else (),
    )
    return Training(
        job=job,
        options=options,
        pack_arguments=functools.partial(payload.pack_arguments, arguments, target.flow_module),
        secrets=call.secrets(arguments),
        uses=source.uses,
        borrows_cpus=connection.in_ray_task or leaves_cpus,
        shards=functools.partial(datasets.shards_of, found, in_order=is_rehearsal),
        project=connection.project.original(options.runtime_env),
    )


def in_controller_thread(work: Callable[[], T], requests: Requests, cancellation: Cancellation) -> T:
    """A timeout or Ctrl-C is raised in this thread at any instruction, so another one holds the resources."""
    interruption = Cancellation()
    requests.cancellations = cancellation, interruption
    with concurrent.futures.ThreadPoolExecutor(1, "gpusafe-controller") as pool:
        running = None
        try:
            running = pool.submit(contextvars.copy_context().run, work)
            _wait_for(running)
        except BaseException as error:
            with cancelling(interruption, type(error)):
                _wait_for(running)
            raise
    return running.result()


def _wait_for(running: concurrent.futures.Future[Any] | None) -> None:
    while running and not concurrent.futures.wait([running], SLICE_SECONDS).done:
        pass


def rehearse(
    call: Call, arguments: Arguments, steps: int, config: RunnerConfig, cancellation: Cancellation
) -> Rehearsal:
    call.check(arguments, nodes_share_files=config.connection.embedded)
    run_id, requests, logger = str(uuid4()), Requests((cancellation,)), _logger()
    training = training_for(call, arguments, config.connection, run_id=run_id, is_rehearsal=True)
    folder, sinks = f"{config.storage}/rehearsal-{run_id}", [RehearsalLogSink(logger)]
    director = Director(training, lambda: config.cluster(call.options), folder, sinks, requests, steps)
    rehearsal = in_controller_thread(director.rehearse, requests, cancellation)
    logger.log(logging.INFO if rehearsal.same and not rehearsal.doubts else logging.WARNING, "%s", rehearsal)
    for doubt in rehearsal.doubts:
        warnings.warn(doubt, stacklevel=4)
    return rehearsal


def _logger() -> logging.Logger | logging.LoggerAdapter[Any]:
    try:
        return get_run_logger()
    except MissingContextError:
        return get_logger("gpusafe")


@contextlib.contextmanager
def cancelling(cancellation: Cancellation, cause: type[BaseException] | None) -> Iterator[None]:
    """Asks the ranks to save and end, while the block waits for them. A second interruption ends them at once."""
    try:
        cancellation.request(TIMEOUTS.after_sigterm if cause and issubclass(cause, TerminationSignal) else math.inf)
        yield
    except BaseException:
        cancellation.request(0)
        raise
